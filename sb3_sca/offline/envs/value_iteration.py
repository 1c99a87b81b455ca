"""Optimal critics without a trajectory optimizer: fitted value iteration through a model, for all η at once.

Each sweep rolls the greedy policy a few steps from visited states under new conditions, and fits the values to the
λ-returns. An actor that follows their gradient replaces the maximization over actions.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.critic.actor import MlpActor, squash_actions
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.offline.returns import compute_lambda_returns
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression, sample_minibatches
from sb3_sca.utils.networks import Standardize, make_mlp

_ROLLOUT_COUNT = 400  # per sweep
_HORIZON = 10
_TRACE_DECAY = 0.75  # λ
_NOMINAL_FRACTION = 0.1  # of the rollouts, which run at η₀
_MIN_CONTINUATION = (
    0.3  # discount × the probability of not terminating, below which a rollout's later steps are dropped
)
_BATCH_SIZE = 256
_VALUE_UPDATES = 16  # per sweep
_ACTOR_UPDATES = 10  # per sweep
_VALUE_LEARNING_RATE = 1e-2
_ACTOR_LEARNING_RATE = 5e-3
_BANG_BANG_TRIALS = 256  # per sweep
_BANG_BANG_STEPS = 16
_MIN_BANG_BANG_ADVANTAGE = 0.1  # as a fraction of the value's scale


class Targets(NamedTuple):
    inputs: Tensor  # rows of (state, θ)
    returns: Tensor  # λ-returns
    action_gradients: Tensor  # of the returns


class ReturnNetwork(nn.Module):
    """Maps rows of (state, θ) to the discounted return."""

    def __init__(self, n_inputs: int, scale: float) -> None:
        super().__init__()
        self.inputs = Standardize(n_inputs)
        self.body = make_mlp(n_inputs, 96, 1, depth=3)
        self.scale = scale
        nn.init.zeros_(self.body[-1].get_parameter("weight"))

    def forward(self, inputs: Tensor) -> Tensor:
        return self.scale * self.body(self.inputs(inputs))[:, 0]


def sample_theta(space: ConditionSpace, rng: np.random.Generator, count: int, nominal_fraction: float = 0.0) -> Tensor:
    theta = space.encode(space.sample(rng, count, range_scale=1.05))
    theta[: int(nominal_fraction * count)] = space.nominal_theta
    return torch.tensor(theta, dtype=torch.float32)


class ValueIteration:
    """Trains ``value`` and ``actor``. Call ``set_start_states`` before the first sweep.

    :param sample: Rows of (state, θ), on which the networks' inputs are standardized.
    """

    def __init__(
        self, dynamics: LearnedDynamics, space: ConditionSpace, sample: Tensor, discount: float, sweep_count: int
    ) -> None:
        self._dynamics = dynamics
        self._space = space
        self._discount = discount
        n_inputs = sample.shape[1]
        self._n_action = dynamics.n_inputs - n_inputs
        self._n_state = n_inputs - len(space)
        step_reward, terminal_reward = dynamics.rewards.mean.abs().tolist()
        reward_scale = max(dynamics.rewards.std[0].item(), 0.3 * step_reward)
        self.value = ReturnNetwork(n_inputs, max(0.25 * reward_scale / (1 - discount), terminal_reward) or 1.0)
        self.actor = MlpActor(n_inputs, self._n_action)
        for network in (self.value, self.actor):
            network.inputs.calibrate(sample)
        self._value_optimizer = Soap(self.value.parameters(), _VALUE_LEARNING_RATE, sweep_count * _VALUE_UPDATES)
        self._actor_optimizer = Soap(self.actor.parameters(), _ACTOR_LEARNING_RATE, sweep_count * _ACTOR_UPDATES)

    def set_start_states(
        self, states: Tensor, sample_states: Callable[[Tensor], Tensor], disturbances: Tensor | None
    ) -> None:
        """Clamp rollouts to about the range of ``states``, where the model has data.

        :param sample_states: Returns a start state for each θ.
        :param disturbances: A sample of prediction errors, which are added to each step. Without them, the actor has
            no margin for what the state doesn't determine.
        """
        self._sample_states = sample_states
        self._disturbances = disturbances
        margin = 0.1 * states.std(0)
        self._low = states.amin(0) - margin
        self._high = states.amax(0) + margin

    def _step_model(self, inputs: Tensor, actions: Tensor, *, disturb: bool = True) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next rows of (state, θ), the rewards, and the termination probabilities."""
        theta = inputs[:, self._n_state :]
        predicted = self._dynamics.predict(inputs[:, : self._n_state], actions, theta)
        next_states = predicted.next_states
        if disturb and self._disturbances is not None:
            next_states = next_states + self._disturbances[torch.randint(len(self._disturbances), (len(inputs),))]
        next_inputs = torch.cat([next_states.clamp(self._low, self._high), theta], dim=1)
        return next_inputs, predicted.reward, predicted.termination_probability

    @torch.no_grad()
    def sample_visited_inputs(self, theta: Tensor) -> Tensor:
        """Run one rollout for each row of ``theta``, and return every third of the rows (state, θ) that they visit."""
        visited = []
        for chunk in theta.split(1000):
            inputs = torch.cat([self._sample_states(chunk), chunk], dim=1)
            for _ in range(_HORIZON):
                visited.append(inputs)
                inputs, _, terminated = self._step_model(inputs, self.actor(inputs))
                inputs = inputs[self._discount * (1 - terminated) > _MIN_CONTINUATION]
        return torch.cat(visited)[::3]

    def _collect_targets(self, theta: Tensor) -> Targets:
        """Roll the actor out from random start states, and return the steps that precede a termination."""
        inputs = torch.cat([self._sample_states(theta), theta], dim=1)
        # The gradient of the first step's λ-return in these zeros is each step's action gradient, times `weights`.
        action_offsets = torch.zeros(_HORIZON, len(inputs), self._n_action, requires_grad=True)
        steps = []
        for action_offset in action_offsets:
            next_inputs, rewards, terminated = self._step_model(inputs, self.actor(inputs) + action_offset)
            steps.append((inputs, next_inputs, rewards, terminated))
            inputs = next_inputs
        inputs, next_inputs, rewards, terminated = map(torch.stack, zip(*steps, strict=True))
        next_values = self.value(next_inputs.flatten(0, 1)).view_as(rewards)
        returns = compute_lambda_returns(rewards, next_values, terminated, self._discount, _TRACE_DECAY)
        (gradients,) = torch.autograd.grad(returns[0].sum(), action_offsets)
        with torch.no_grad():
            continuation = torch.cat([torch.ones_like(terminated[:1]), self._discount * (1 - terminated[:-1])])
            is_valid = (continuation > _MIN_CONTINUATION).cumprod(0) > 0
            weights = (_TRACE_DECAY * continuation).cumprod(0)[..., None] / _TRACE_DECAY
            return Targets(inputs[is_valid], returns[is_valid], (gradients / weights)[is_valid])

    @torch.no_grad()
    def _search_bang_bang_actions(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return those ``inputs`` from which holding a random saturated action beats the actor, and that action.

        This escapes the local optima in which the gradient leads away from a maneuver, such as a swing-up.
        """
        count = len(inputs)
        saturated_actions = torch.randint(2, (count, self._n_action)) * 2.0 - 1
        hold_steps = torch.randint(2, _HORIZON + 1, (count, 1))
        paired_inputs = inputs.repeat(2, 1)  # the actor's rollouts, then the trials
        returns = torch.zeros(2 * count)
        weights = torch.ones(2 * count)
        for step in range(_BANG_BANG_STEPS):
            actions = self.actor(paired_inputs)
            actions[count:] = torch.where(step < hold_steps, saturated_actions, actions[count:])
            paired_inputs, rewards, terminated = self._step_model(paired_inputs, actions, disturb=False)
            returns = returns + weights * rewards
            weights = weights * self._discount * (1 - terminated)
        actor_returns, trial_returns = (returns + weights * self.value(paired_inputs)).chunk(2)
        is_better = trial_returns > actor_returns + _MIN_BANG_BANG_ADVANTAGE * self.value.scale
        return inputs[is_better], saturated_actions[is_better]

    def run_sweep(self, rng: np.random.Generator) -> None:
        """Collect rollouts, and update the value and then the actor."""
        theta = sample_theta(self._space, rng, _ROLLOUT_COUNT, _NOMINAL_FRACTION)
        inputs, returns, gradients = self._collect_targets(theta)

        def compute_value_loss(batch: Tensor) -> Tensor:
            errors = (self.value(inputs[batch]) - returns[batch]) / self.value.scale
            return compute_robust_loss(errors.square(), epsilon=1e-3)

        batches = sample_minibatches(len(inputs), _VALUE_UPDATES, _BATCH_SIZE)
        run_regression(self._value_optimizer, compute_value_loss, batches)

        norms = gradients.norm(dim=1, keepdim=True)
        gradients = gradients / (norms + 3 * norms.median() + 1e-12)  # so that the largest don't dominate
        trial_indices = torch.randint(len(inputs), (_BANG_BANG_TRIALS,))
        trial_inputs, trial_actions = self._search_bang_bang_actions(inputs[trial_indices])

        def compute_actor_loss(batch: Tensor) -> Tensor:
            preactivation = self.actor.compute_preactivation(torch.cat([inputs[batch], trial_inputs]))
            return _compute_actor_loss(preactivation, torch.cat([gradients[batch], trial_actions]))

        batches = sample_minibatches(len(inputs), _ACTOR_UPDATES, _BATCH_SIZE)
        run_regression(self._actor_optimizer, compute_actor_loss, batches)


def _compute_actor_loss(preactivation: Tensor, directions: Tensor) -> Tensor:
    """Return a loss that moves the actions along ``directions``, but not further into saturation."""
    actions = squash_actions(preactivation.detach())
    directions = torch.where((actions.abs() == 1) & (directions * actions > 0), 0.0, directions)
    saturation_penalty = (preactivation.abs() - 2).clamp(min=0).square()
    return (1e-3 * saturation_penalty - directions * preactivation.tanh()).mean()
