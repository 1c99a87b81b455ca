"""Revert actor updates that don't raise the return on the corrected model."""

import numpy as np
from torch import Tensor

from sb3_sca.algorithms.model_rollouts import rollout_model
from sb3_sca.algorithms.residual_network import is_significantly_positive
from sb3_sca.algorithms.transition_buffer import TransitionBuffer
from sb3_sca.models.model import Model
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array

_MAX_EPISODE_STEPS = 1000
_NON_ACTOR_PARAMETERS = "log_std", "value_net", "critic", "target"


class PolicyRollback:
    """A fitted actor is near the optimum, so errors in a one-step Q or a sampled gradient can outweigh the signal.

    :param step_budget: The model steps for one evaluation of one actor.
    """

    def __init__(self, policy: StructuredPolicy, step_budget: int) -> None:
        self._policy = policy
        self._episode_steps = min(policy.structured.model.episode_steps, _MAX_EPISODE_STEPS)
        self._episode_count = min(max(step_budget // self._episode_steps, 8), 256)
        self._accepted_parameters = self._copy_parameters()

    def _copy_parameters(self) -> dict[str, Tensor]:
        return {
            name: parameter.detach().clone()
            for name, parameter in self._policy.named_parameters()
            if not any(keyword in name for keyword in _NON_ACTOR_PARAMETERS)
        }

    def _load_parameters(self, parameters: dict[str, Tensor]) -> None:
        for name, value in parameters.items():
            self._policy.get_parameter(name).data.copy_(value)

    def _compute_returns(self, parameters: dict[str, Tensor], model: Model, states: Array, theta: Array) -> Array:
        self._load_parameters(parameters)
        returns = np.zeros(len(states))
        for step in rollout_model(self._policy, model, states, theta, self._episode_steps):
            returns[step.indices] += step.survival * model.objective.reward(step.outcomes.cost[:, 0])
        return returns

    def _is_better(
        self, parameters: dict[str, Tensor], model: Model, buffer: TransitionBuffer, rng: np.random.Generator
    ) -> bool:
        states = rng.choice(buffer.get_initial_states(), self._episode_count)
        theta = buffer.sample_steps(rng, self._episode_count).theta
        new_returns = self._compute_returns(parameters, model, states, theta)
        old_returns = self._compute_returns(self._accepted_parameters, model, states, theta)
        return bool(is_significantly_positive(new_returns - old_returns, 1.0))

    def accept_or_revert(self, buffer: TransitionBuffer, rng: np.random.Generator) -> bool:
        """Return whether the updates since the last call were accepted.

        They were trained on the fast batched model, and may only exploit its errors. So a gain there must show again,
        on other episodes of the most exact model.
        """
        parameters = self._copy_parameters()
        exact_model = self._policy.structured.model
        is_better = all(self._is_better(parameters, model, buffer, rng) for model in (exact_model.batched, exact_model))
        if is_better:
            self._accepted_parameters = parameters
        self._load_parameters(self._accepted_parameters)
        return is_better
