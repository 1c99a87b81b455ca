"""Offline fitting: label sampled conditions, fit J₀ and then β, and check the result in closed loop."""
