"""Dynamics and cost models, which estimation, fitting and control share. Start with `model.py`."""
