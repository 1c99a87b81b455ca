"""Follow a reference that moves, or lies far away."""
