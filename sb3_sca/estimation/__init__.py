"""Estimation: identify η online, monitor the estimate's validity, and estimate the model's error."""
