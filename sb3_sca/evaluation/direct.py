"""Direct critic adaptation, the method's baseline: online TD updates of the whole critic, without an estimate of η."""

from collections import deque
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call, vmap

from sb3_sca.critic.critic import Critic
from sb3_sca.critic.modules import build_value_module
from sb3_sca.evaluation.arms import NominalController
from sb3_sca.models.simulation import TimeStep
from sb3_sca.utils.arrays import Array

_WINDOW_STEPS = 48
_UPDATE_INTERVAL = 2  # steps


class DirectAdaptationController(NominalController):
    """The ``direct`` arm. Each run adapts a copy of J₀ to its latest transitions, and looks ahead on the nominal model.

    An input offset and an output offset are trained together with J₀'s weights, because the optimal equilibrium
    moves with η.
    """

    def __init__(self, critic: Critic, learning_rate: float, n: int) -> None:
        adapted = replace(critic.batched, improve="lookahead", network=self._predict_values)  # type: ignore[arg-type]
        super().__init__(adapted, n)
        self._network = build_value_module(critic)
        weights = {name: tensor for name, tensor in self._network.state_dict().items() if name.startswith("base.")}
        weights["input_offset"] = torch.zeros(self._network.shape.n_state)
        weights["output_offset"] = torch.zeros(())
        self._weights = {
            name: tensor.expand(n, *tensor.shape).clone().requires_grad_() for name, tensor in weights.items()
        }
        self._optimizer = torch.optim.Adam(self._weights.values(), learning_rate, fused=True)
        self._feature_std = torch.where(self._network.gain > 0, 1 / self._network.gain, 0.0)
        self._previous_reference = np.empty((n, 0))
        self._window: deque[tuple[Array, Array, Array]] = deque(maxlen=_WINDOW_STEPS + 1)
        self._step_count = 0

    def _forward_single_run(self, weights: dict[str, Tensor], features: Tensor) -> Tensor:
        input_offset = torch.nn.functional.pad(weights["input_offset"], (0, self._network.shape.n_conditions))
        base_weights = {name: tensor for name, tensor in weights.items() if name.startswith("base.")}
        values = functional_call(self._network, base_weights, (features + input_offset * self._feature_std,))
        return values + self._network.scale * weights["output_offset"]

    @torch.no_grad()
    def _predict_values(self, features: Array) -> Array:
        """Return Ĵ for ``features``, (n * rows per run, n_features), each block of rows with its run's weights."""
        features_by_run = torch.from_numpy(features).view(len(self._theta), -1, features.shape[1])
        return vmap(self._forward_single_run)(self._weights, features_by_run).numpy().ravel()

    def _compute_td_loss(self) -> Tensor:
        """Return Σ (Ĵ(x_k) − g_k − α·Ĵ(x_{k+1}))² over the window's valid transitions, with detached targets."""
        features, costs, valid_mask = (
            torch.from_numpy(np.stack(column, axis=1)) for column in zip(*self._window, strict=True)
        )
        values = vmap(self._forward_single_run)(self._weights, features)
        targets = self._critic.model.objective.compute_bellman_target(costs[:, 1:].float(), values[:, 1:].detach())
        return ((values[:, :-1] - targets).square() * valid_mask[:, 1:]).sum()

    def _update_critic(self) -> None:
        self._optimizer.zero_grad()
        self._compute_td_loss().backward()
        for weight in self._weights.values():
            weight.grad.nan_to_num_(0.0, 0.0, 0.0)
        self._optimizer.step()

    def act(self, time_step: TimeStep) -> Array:
        model = self._critic.model
        states = self._estimate_states(time_step)

        # A transition across a reset, or across a change of goal or reference, doesn't satisfy the Bellman equation.
        reference = time_step.measured[:, time_step.measured.shape[1] - model.n_reference :]
        valid_mask = ~time_step.episode_start & ~time_step.ended & (time_step.goal_shift is None)
        if self._step_count:
            valid_mask &= (reference == self._previous_reference).all(axis=1)
        self._previous_reference = reference
        self._window.append((model.features(states, self._theta), model.objective.cost(time_step.reward), valid_mask))

        self._step_count += 1
        if self._step_count % _UPDATE_INTERVAL == 0:
            self._update_critic()
        self._actions = self._select_actions(states, self._theta, self._actions)
        return self._actions
