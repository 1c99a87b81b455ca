"""Learn what a corrected model adds to the frozen critic's value."""

import numpy as np
import torch
from torch import Tensor, nn

from sb3_sca.algorithms.model_rollouts import rollout_model
from sb3_sca.algorithms.residual_network import ResidualModule, to_tensor
from sb3_sca.algorithms.transition_buffer import TransitionBuffer
from sb3_sca.models.correction import Residual
from sb3_sca.offline.returns import compute_lambda_returns
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array

_CALIBRATION_SIZE = 2000  # states that standardize the network's inputs
_ROLLOUT_COUNT = 200
_HORIZON = 12
_TRACE_DECAY = 0.8  # λ
_FIRST_ACTION_STD = 0.5  # so that the states which the actor's alternatives lead to get values too
_MIN_SURVIVAL = 0.3  # of a step that is used as a target
_UPDATE_COUNT = 10
_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3


class ResidualValueTrainer:
    """Fits kept·β·J₀ + a network to the actor's λ-returns on the corrected model."""

    def __init__(self, policy: StructuredPolicy, buffer: TransitionBuffer, rng: np.random.Generator) -> None:
        self._policy = policy
        self._buffer = buffer
        self._rng = rng
        critic = policy.structured
        current = policy.correction.value
        states = buffer.sample_steps(rng, _CALIBRATION_SIZE).states
        features = critic.model.features(states, self._sample_theta(_CALIBRATION_SIZE))
        self._module = ResidualModule(features, np.array([critic.scale])).load_residual(current)
        self._base_weight = nn.Parameter(torch.full((1,), float(current.weights["kept"]) if current else 1.0))
        self._optimizer = Soap([*self._module.parameters(), self._base_weight], _LEARNING_RATE, None)

    def _sample_theta(self, count: int) -> Array:
        space = self._policy.structured.model.space
        return space.encode(space.sample(self._rng, count))

    def _collect_targets(self) -> tuple[Array, Array]:
        """Return the critic's features at the states of new rollouts, and the λ-returns from those states."""
        policy = self._policy
        model = policy.structured.model
        steps = self._buffer.sample_steps(self._rng, _ROLLOUT_COUNT)
        keeps_theta = self._rng.random((_ROLLOUT_COUNT, 1)) < 0.5
        theta = np.where(keeps_theta, steps.theta, self._sample_theta(_ROLLOUT_COUNT))
        noise = _FIRST_ACTION_STD * self._rng.standard_normal(steps.applied.shape)

        # Row k describes step k, and the state that it leads to. A rollout that has stopped counts as terminated.
        shape = (_HORIZON + 1, _ROLLOUT_COUNT)
        features = np.zeros((*shape, len(self._module.mean)), dtype=np.float32)
        costs, survival = np.zeros((2, *shape))
        terminated = np.ones(shape)
        for k, step in enumerate(rollout_model(policy, model.batched, steps.states, theta, _HORIZON + 1, noise)):
            features[k, step.indices] = step.outcomes.features[:, 0]
            costs[k, step.indices] = model.compute_bellman_target(step.outcomes, 0.0)[:, 0]
            terminated[k, step.indices] = step.outcomes.terminal[:, 0]
            survival[k, step.indices] = step.survival
        values = policy.corrected.network(features.reshape(-1, features.shape[2])).reshape(shape)
        targets = compute_lambda_returns(
            to_tensor(costs[1:]), to_tensor(values[1:]), to_tensor(terminated[1:]), model.discount, _TRACE_DECAY
        ).numpy()
        is_valid = (survival[1:] > _MIN_SURVIVAL) & np.isfinite(targets)
        return features[:-1][is_valid], targets[is_valid]

    def update(self) -> Residual:
        """Take a few gradient steps on new rollouts, and return the residual."""
        features, returns = self._collect_targets()
        inputs = to_tensor(features)
        base_values = to_tensor(self._policy.structured.network(features))
        targets = to_tensor(returns)

        def compute_loss(batch: Array) -> Tensor:
            errors = self._base_weight * base_values[batch] + self._module(inputs[batch])[:, 0] - targets[batch]
            return compute_robust_loss((errors / self._module.unit).square(), 1e-3)

        if len(returns):
            batches = self._rng.integers(len(returns), size=(_UPDATE_COUNT, _BATCH_SIZE))
            run_regression(self._optimizer, compute_loss, batches)
        return self._module.to_residual(kept=self._base_weight.item())
