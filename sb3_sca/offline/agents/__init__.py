"""Fit a wrapped env from an agent that was trained at η₀."""
