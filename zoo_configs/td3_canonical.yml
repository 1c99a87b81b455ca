# Stock TD3 with the yaw symmetry removed, and nothing else: Yu and Lee's method.
#   python -m rl_zoo3.train --algo td3 --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/td3_canonical.yml --tensorboard-log runs/zoo

default: &stock
  policy: MlpPolicy
  policy_kwargs:
    net_arch: [64, 64]
  callback:
    - sb3_sca.callbacks.AdaptationMetricsCallback: {reference_episodes: 8}
  n_timesteps: 400000
  n_envs: 4
  learning_starts: 4000
  learning_rate: 0.001
  gamma: 0.99
  noise_type: normal
  noise_std: 0.1
  env_wrapper:
    - sb3_sca.wrappers.CanonicalObservation

# The settings of td3_vanilla.yml.
sca/Quadrotor-v0:
  <<: *stock
  env_wrapper: []
  vec_env_wrapper:
    - sb3_sca.wrappers.ShapedReward
    - sb3_sca.wrappers.VecCanonicalObservation
  n_envs: 16
  gradient_steps: 2
  policy_kwargs:
    net_arch: [128, 128]
  learning_rate: lin_0.0015
  n_steps: 4
  tau: 0.02
  noise_std: 0.3
  n_timesteps: 640000

# Other people's envs, with the same varying physics as in td3.yml. They have no yaw, so these equal td3_vanilla.yml's.
Pendulum-v1:
  <<: *stock
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {m: [0.4, 2.5], g: [5.6, 18.0]}

InvertedPendulum-v5:
  <<: *stock
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {gear_scale: [0.1, 2.0], pole.mass_scale: [0.3, 4.0]}
