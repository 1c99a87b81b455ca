"""Gymnasium and SB3 envs on the compiled plants."""
