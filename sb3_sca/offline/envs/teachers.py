"""Per-condition critics that users already have, as trained TD3, SAC or TQC models."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.objective import bellman_backup
from sb3_sca.offline.agents.agent import Agent
from sb3_sca.offline.agents.loading import build_agent, get_gamma
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import concatenate_inputs

_MAX_RESIDUAL = 0.5  # as a fraction of the mean absolute reward, after removing a constant entropy bonus


class Teachers:
    """The returns and actions of `fit.teachers`, looked up by θ."""

    def __init__(self, model: EnvModel, factory: EnvFactory) -> None:
        teachers = model.task.fit.teachers
        self._discount = model.task.discount
        self._runs = [find_run(teacher.model) for teacher in teachers]
        self.eta = np.array([model.space.values(teacher.eta) for teacher in teachers])
        self._theta = torch.tensor(model.space.encode(self.eta), dtype=torch.float32)
        self._agents = [build_agent(run, model, factory) for run in self._runs]
        for run, agent in zip(self._runs, self._agents, strict=True):
            if not hasattr(agent.policy, "critic"):
                raise ValueError(f"{run.model} isn't a TD3, SAC or TQC model.")
            if abs(get_gamma(run) - self._discount) > 1e-9:
                raise ValueError(
                    f"{run.model} was trained with gamma={get_gamma(run)}, but the task's discount is {self._discount}."
                )
        if len({"target_entropy" in run.data for run in self._runs}) > 1:
            raise ValueError("The teachers' objectives differ: SAC and TQC add an entropy bonus, and TD3 doesn't.")
        if not np.isclose(self.eta, model.space.nominal).all(axis=1).any() or len(np.unique(self.eta, axis=0)) < 2:
            raise ValueError("Give one teacher at η₀ (with no `eta`), and at least one at another condition.")

    def _evaluate_nearest(self, inputs: Tensor, evaluate: Callable[[Agent, Tensor], Tensor]) -> Tensor:
        """Evaluate each row (state, θ) of `inputs` with the teacher that is nearest in θ."""
        n_state = inputs.shape[1] - self._theta.shape[1]
        nearest = torch.cdist(inputs[:, n_state:].detach(), self._theta).argmin(dim=1)
        parts = [evaluate(self._agents[index], inputs[nearest == index, :n_state]) for index in nearest.unique()]
        return torch.cat(parts)[nearest.argsort(stable=True).argsort()]

    def compute_actions(self, inputs: Tensor) -> Tensor:
        """Return scaled actions for rows of (state, θ)."""
        return self._evaluate_nearest(inputs, Agent.forward)

    def compute_returns(self, inputs: Tensor) -> Tensor:
        return self._evaluate_nearest(inputs, Agent.value)

    def act(self, states: Array, theta: Array) -> Array:
        return self.compute_actions(concatenate_inputs(states, theta)).detach().numpy()

    @torch.no_grad()
    def check_objective(self, index: int, data: Transitions) -> None:
        """Compare the reward that a critic implies, Q(x, u) − α·V(x'), with the env's at the teacher's η."""
        states, actions, _, next_states, rewards, terminated = (torch.tensor(column).float() for column in data)
        agent = self._agents[index]
        targets = bellman_backup(rewards, agent.value(next_states), terminated, self._discount, 0.0)
        residual = agent.compute_q_value(states, actions) - targets
        error = float((residual - residual.median()).abs().mean() / rewards.abs().mean())
        if not error <= _MAX_RESIDUAL:
            raise ValueError(
                f"The critic of {self._runs[index].model} doesn't match the task's objective: the reward that it "
                f"implies is off by {error:.0%}. It had another reward, η or observation, or too few steps."
            )
