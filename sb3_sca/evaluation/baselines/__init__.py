"""Baselines: classical and predictive controllers that use the same estimator, and model-free SB3 algorithms."""
