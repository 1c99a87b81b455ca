"""The actor-critic trainer for Gymnasium envs: β·J₀ improves a residual actor, and β is refitted to that actor."""
