"""Learn the state of a partially observed env before an agent's fit, during which the observer is frozen."""

import numpy as np
import torch
from torch.nn.functional import pad

from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.history import ObserverConfig
from sb3_sca.offline.agents.agent import Agent
from sb3_sca.offline.envs.exploration import collect_transitions
from sb3_sca.offline.envs.trainers import LatentDynamicsTrainer
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.progress import show_progress


def learn_state(
    model: EnvModel,
    config: ObserverConfig,
    agent: Agent | None,
    factory: EnvFactory,
    rng: np.random.Generator,
    progress: bool,
) -> EnvModel:
    """Return the probed ``model`` on a learned state. The ``agent`` then reads that state's denoised observation."""
    settings = model.task.fit
    trainer = LatentDynamicsTrainer(factory, config)

    @torch.no_grad()
    def act(histories: Array, theta: Array) -> Array:
        assert agent is not None
        return agent(torch.from_numpy(histories[:, : model.n_observed])).double().numpy()

    with show_progress("Learning the state", 1, show=progress):
        trainer.collect(rng, settings.transitions // 2)
        trainer.add_transitions(
            collect_transitions(trainer.pool, rng, settings.transitions // 2, act if agent else None)
        )
        trainer.train(settings.updates)
    trainer.pool.close()
    if agent:
        agent.matrix = pad(agent.matrix, (0, 0, 0, config.n_hidden))
        agent.limits = pad(agent.limits, (0, config.n_hidden), value=1e30)
    return trainer.export_model(model)
