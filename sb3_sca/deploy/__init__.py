"""``Controller``: the online loop as users call it."""
