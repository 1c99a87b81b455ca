"""Train a vanilla zoo config on the quadrotor, with some settings changed, and evaluate it at the nominal condition.

python benchmarks/vanilla.py FOLDER ALGO:SEED[:'{SETTING: VALUE, ...}'] ...
"""

import contextlib
import io
import sys
import time
from pathlib import Path

import numpy as np
import torch
import yaml
from learning import CONFIGS, load_config_entry, make_manager, run_episodes

from sb3_sca import PlantVecEnv

ENV = "sca/Quadrotor-v0"
EPISODES = 200
torch.set_num_threads(1)
torch.set_flush_denormal(True)
output_directory = Path(sys.argv[1])
output_directory.mkdir(parents=True, exist_ok=True)

for job in sys.argv[2:]:
    algo, seed, changes = [*job.split(":", 2), "{}"][:3]
    settings = load_config_entry(CONFIGS / f"{algo}_vanilla.yml", ENV) | {"callback": []} | yaml.safe_load(changes)
    with contextlib.redirect_stdout(io.StringIO()):
        manager = make_manager(output_directory, algo, ENV, settings, seed=int(seed))
        start_time = time.process_time()
        model = manager.setup_experiment()[0]
        manager.learn(model)
    seconds = time.process_time() - start_time
    envs = PlantVecEnv("quadrotor", EPISODES, "constant")
    episodes = run_episodes(model, envs, EPISODES)
    plant = envs.sca_model
    costs = plant.cost_bound * (plant.episode_steps - np.array(episodes["returns"]))
    crashes = np.less(episodes["lengths"], plant.episode_steps).sum()
    print(f"{job}: {crashes} of {EPISODES} crash, median cost {np.median(costs):.0f}, {seconds:.0f} CPU s", flush=True)
