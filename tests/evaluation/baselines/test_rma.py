import io
from functools import partial

import numpy as np
import pytest
import torch
from stable_baselines3 import SAC

from sb3_sca import Parameter, Plant, register_plant
from sb3_sca.config.schedules import Abrupt
from sb3_sca.evaluation.baselines.rma import train_rma
from sb3_sca.evaluation.baselines.vanilla_settings import load_vanilla_settings
from sb3_sca.evaluation.peer_arms import RMAController
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.cache import build_model

# The optimal action is −load, and the load can't be inferred from a single observation.
LOADED_LAG = Plant(
    name="loaded-lag",
    dt=1.0,
    parameters={"load": Parameter(0.0, range=(-0.7, 0.7))},
    derivative=lambda x, u, p: (u[0] + p.load - x[0],),
    cost=lambda x, u, r, p: x[0] ** 2 + (u[0] + p.load) ** 2,
    cost_bound=12.0,
    equilibrium=lambda x, r, p: ((0.0,), (-p.load,)),
    start=lambda rng, p: rng.uniform(-1, 1, 1),
    episode_steps=40,
    schedule={"kind": "jumps", "every": 20},
    substeps=4,
)


@pytest.mark.slow
def test_rma_infers_an_unobserved_load_from_the_history(tmp_path):
    register_plant(LOADED_LAG)
    model = build_model({"plant": LOADED_LAG.name, "discount": 0.5})
    stream = io.BytesIO()
    train_rma(model, load_vanilla_settings(model.task, "sac", 800).hyperparameters, 0, tmp_path).save(stream)
    algorithm = SAC.load(stream)

    def compute_cost():
        trial = run_trial(model, partial(RMAController, algorithm, model), Scenario(Abrupt(at=20), 40), 64, 1)
        return trial.cost[25:].mean()

    adaptive_cost = compute_cost()
    nominal_latent = algorithm.actor.features_extractor.encode(torch.zeros(64, 1))
    algorithm.sca_encoder = lambda history: nominal_latent
    zero_action_cost = 2 * np.var(np.linspace(-0.7, 0.7, 100))  # with no action, x settles at the load
    assert adaptive_cost < 0.15 * zero_action_cost
    assert adaptive_cost < 0.3 * compute_cost()
