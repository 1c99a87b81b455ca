# Any stock algorithm, with the estimated condition in its observation. It needs no critic.
#   python -m rl_zoo3.train --algo ppo --env sca/Quadrotor-v0 --gym-packages sb3_sca \
#     --conf-file zoo_configs/estimate.yml --tensorboard-log runs/zoo
# It holds only settings that every algorithm has. Add your own with -params, such as policy:"'MlpLstmPolicy'".

# Any registered plant, your own included.
default: &estimate
  policy: MlpPolicy
  env_wrapper:
    - sb3_sca.wrappers.IdentifyCondition
  callback:
    - sb3_sca.callbacks.AdaptationMetricsCallback: {reference_episodes: 8}
  n_timesteps: 400000
  n_envs: 4

# Other people's envs. Keep the conditions in alphabetical order: the zoo sorts them in the config that `enjoy` reads.
Pendulum-v1:
  <<: *estimate
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {g: [5.6, 18.0], m: [0.4, 2.5]}
    - sb3_sca.wrappers.IdentifyCondition
  n_timesteps: 100000

InvertedPendulum-v5:
  <<: *estimate
  env_wrapper:
    - sb3_sca.wrappers.VaryCondition:
        conditions: {gear_scale: [0.1, 2.0], pole.mass_scale: [0.3, 4.0]}
    - sb3_sca.wrappers.IdentifyCondition
