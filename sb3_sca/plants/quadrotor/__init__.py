"""The quadrotors, and their yaw symmetry."""
