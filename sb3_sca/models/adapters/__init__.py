"""Adapters that write a condition η to the physics of third-party Gymnasium envs."""
