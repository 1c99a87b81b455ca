# TQC on the frozen structured critic. The critic is fitted on first use, and cached.
#   python -m rl_zoo3.train --algo tqc --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/tqc.yml --tensorboard-log runs/zoo

# Any registered plant, your own included.
default: &structured
  policy: sb3_sca.policies.StructuredTQCPolicy
  policy_kwargs:
    critic: from_env  # or a critic file, a task file, or a task's name
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
  callback:
    - sb3_sca.callbacks.IdentificationCallback
    - sb3_sca.callbacks.AdaptationMetricsCallback: {reference_episodes: 8}
    - sb3_sca.callbacks.StructuredSearch  # what -optimize tunes
  n_timesteps: 50000
  n_envs: 8
  buffer_size: 200000
  learning_rate: lin_0.002
  gamma: 0.99  # must equal the critic's discount
  ent_coef: auto_0.02  # Q is in units of cost, and varies little with one action

sca/Quadrotor-v0: &quadrotor
  <<: *structured
  policy_kwargs:
    critic: quadrotor
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
    - sb3_sca.wrappers.CanonicalObservation

sca/QuadrotorPath-v0: *quadrotor
sca/PMSM-v0: *structured
sca/DCMotor-v0: *structured
sca/Vehicle-v0: *structured

# Other people's envs. The fit leaves an actor, which training only polishes.
Pendulum-v1: &wrapped
  <<: *structured
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {m: [0.4, 2.5], g: [5.6, 18.0]}
    - sb3_sca.wrappers.IdentifyCondition
  n_timesteps: 16000
  gradient_steps: 2
  learning_rate: lin_0.001

InvertedPendulum-v5:
  <<: *wrapped
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {gear_scale: [0.1, 2.0], pole.mass_scale: [0.3, 4.0]}
    - sb3_sca.wrappers.IdentifyCondition
