# SAC on the frozen structured critic. The critic is fitted on first use, and cached.
#   python -m rl_zoo3.train --algo sac --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/sac.yml --tensorboard-log runs/zoo

# Any registered plant, your own included.
default: &structured
  policy: sb3_sca.policies.StructuredSACPolicy
  policy_kwargs:
    critic: from_env  # or a critic file, a task file, or a task's name
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
  callback:
    - sb3_sca.callbacks.IdentificationCallback
    - sb3_sca.callbacks.AdaptationMetricsCallback
  n_timesteps: 50000
  n_envs: 8
  gradient_steps: 2
  buffer_size: 200000
  learning_rate: lin_0.002
  gamma: 0.99  # must equal the critic's discount
  ent_coef: auto_0.02  # Q is in units of cost, and varies little with one action

sca/Quadrotor-v0:
  <<: *structured
  policy_kwargs:
    critic: quadrotor
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
    - sb3_sca.wrappers.CanonicalObservation
