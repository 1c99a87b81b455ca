# As td3.yml, with all envs and their filters stepped by compiled loops. It pays from about 16 envs.
#   python -m rl_zoo3.train --algo td3 --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/td3_batched.yml --tensorboard-log runs/zoo

default:
  policy: sb3_sca.policies.StructuredTD3Policy
  policy_kwargs:
    critic: from_env
  vec_env_wrapper:
    - sb3_sca.wrappers.batched
    - sb3_sca.wrappers.VecIdentifyCondition
  callback:
    - sb3_sca.callbacks.AdaptationMetricsCallback:
        log_every: 1000
    - sb3_sca.callbacks.StructuredSearch  # what -optimize tunes
  n_timesteps: 400000
  n_envs: 64
  buffer_size: 400000
  learning_rate: lin_0.002
  gamma: 0.99
  policy_delay: 1
