"""Estimation for a wrapped env that observes its state: the filter, its noise levels and the action delay."""
