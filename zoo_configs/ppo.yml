# PPO or A2C, starting from the fit's own actions and values. The critic is fitted on first use, and cached.
#   python -m rl_zoo3.train --algo ppo --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/ppo.yml --tensorboard-log runs/zoo

# Any registered plant, your own included.
default: &structured
  policy: sb3_sca.policies.StructuredPPOPolicy
  policy_kwargs:
    critic: from_env  # or a critic file, a task file, or a task's name
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
  callback:
    - sb3_sca.callbacks.AdaptationMetricsCallback: {reference_episodes: 8}
    - sb3_sca.callbacks.StructuredSearch  # what -optimize tunes
  n_timesteps: 50000
  n_envs: 8
  n_steps: 256
  learning_rate: lin_0.0001
  gamma: 0.99  # must equal the critic's discount

# Other people's envs.
Pendulum-v1: &wrapped
  <<: *structured
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {m: [0.4, 2.5], g: [5.6, 18.0]}
    - sb3_sca.wrappers.IdentifyCondition
  n_timesteps: 16000

InvertedPendulum-v5:
  <<: *wrapped
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {gear_scale: [0.1, 2.0], pole.mass_scale: [0.3, 4.0]}
    - sb3_sca.wrappers.IdentifyCondition
