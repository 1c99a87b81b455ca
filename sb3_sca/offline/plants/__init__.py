"""Fit a critic for a compiled plant, on labels from optimal trajectories."""
