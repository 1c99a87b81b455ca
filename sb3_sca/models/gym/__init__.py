"""Models of third-party Gymnasium envs: a private copy of the env, or a learned network."""
