"""Export critics and actors as ONNX graphs that include their preprocessing."""
