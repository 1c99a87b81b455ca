"""Fit a wrapped env that has no agent and no known equations, through a learned model."""
