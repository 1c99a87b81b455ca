"""Compile a `Plant`'s Python equations with Numba, and run them in batches as a model or a simulator."""
