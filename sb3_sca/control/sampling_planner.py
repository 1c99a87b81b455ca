"""Sampling-based MPC: roll out perturbations of the stored actor in the model, with β·J₀ as the terminal cost."""

from dataclasses import dataclass, field

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat

from sb3_sca.config.fit_settings import PlanSettings
from sb3_sca.critic.critic import Critic
from sb3_sca.models.gym.dynamics import StepPrediction, is_simulable
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.utils.arrays import Array

_MIN_NOISE_STD = 0.16  # relative to ``spread``; a candidate's std is log-uniform between these two
_MAX_NOISE_STD = 1.2
_FIRST_PASS_SCALE = 1.5  # of the noise, if there are several passes
_PASS_DECAY = 0.6  # of the noise, per pass
_PLAN_NOISE_SCALE = 0.6  # of the noise that is added to the previous plan
_EXTRAPOLATION = 1.4  # later passes also try the best offsets times this
_REFERENCE_ACTION_COUNT = 6  # with more actions, the noise is scaled down to keep its norm
_DISCRETE_OFFSET = 2.5  # large enough to select a discrete action, whatever the actor's scores


class SamplingConfig(PlanSettings):
    """``PlanSettings`` as a critic stores them, with the derived values filled in."""

    spread: PositiveFloat = 1.0
    """The standard deviation of the actor's scaled actions, which is the unit of the offsets."""
    caution: NonNegativeFloat = 0.0
    """The penalty on a squared offset of one ``spread``. Without it, the search exploits the critic's errors."""

    def __str__(self) -> str:
        return f"lookahead {self.horizon}×{self.candidates * self.passes}{'' if self.reconfigure else ' on J₀'}"


@dataclass
class _Search:
    """Rollouts in progress. The batch holds ``candidates`` consecutive rows for every env in ``env_indices``."""

    env_indices: Array
    states: Array
    theta: Array
    offsets: Array  # (batch_size, horizon, n_action)
    delay: int  # control steps between the start of the search and the first use of its result
    predictions: list[StepPrediction] = field(default_factory=list)
    call_count: int = 0


class SamplingPlanner:
    """A candidate is a sequence of offsets to the actor's actions, so it keeps the actor's feedback.

    One search is distributed over ``every`` control steps. The previous plan is executed meanwhile, so all candidates
    begin with it. With several ``passes``, the search is repeated around its best candidate with less noise.

    :param reconfigure: With ``False``, β = 1: the model and the actor follow η̂, but the critic stays J₀. The config
        can ask for that too.
    """

    def __init__(self, critic: Critic, *, reconfigure: bool = True) -> None:
        assert isinstance(critic.model, EnvModel)
        self._critic = critic
        self._model = critic.model
        self._config = config = SamplingConfig.parse(critic.plan)
        self._reconfigure = reconfigure and config.reconfigure
        self._noise_decay = ((1 - 1 / (1 + config.horizon / 2.5)) ** np.arange(config.horizon))[:, None]
        self._noise_scale = config.spread * min(1.0, np.sqrt(_REFERENCE_ACTION_COUNT / self._model.n_action))
        self._reset(env_count=0)

    def _reset(self, env_count: int) -> None:
        self._rng = np.random.default_rng(0)
        self._offsets = np.zeros((env_count, self._config.horizon, self._model.n_action))  # the current plans
        self._search: _Search | None = None

    def reset_plans(self, episode_start: Array) -> None:
        """Discard the plan, and any unfinished search, of every env that was reset."""
        self._offsets[episode_start] = 0.0
        if self._search is not None:
            self._search.offsets[episode_start[self._search.env_indices].repeat(self._config.candidates)] = 0.0

    def _sample_offsets(self, previous: Array, pass_index: int) -> Array:
        """Return offsets, (env_count, candidates, length, n_action). The ``previous`` plans have one candidate.

        Candidate 0 is the actor, candidate 1 is the previous plan, and half of the others perturb that plan.
        """
        env_count, _, length, n_action = previous.shape
        count = self._config.candidates
        exponent = self._rng.random((env_count, count, 1, 1))
        std = self._noise_scale * _MIN_NOISE_STD * (_MAX_NOISE_STD / _MIN_NOISE_STD) ** exponent
        if self._config.passes > 1:
            std *= _FIRST_PASS_SCALE * _PASS_DECAY**pass_index
        offsets = std * self._rng.standard_normal((env_count, count, 1, n_action)) * self._noise_decay[:length]
        offsets[:, :2] = 0.0
        split = count // 2 + 1
        offsets[:, 1:split] = previous + _PLAN_NOISE_SCALE * offsets[:, 1:split]
        if pass_index > 0:  # all candidates are based on the best plan so far
            offsets[:, :1] = _EXTRAPOLATION * previous
            offsets[:, split:] += previous
        choices = self._model.choices
        if choices is not None and len(choices) < count:  # try every discrete action
            offsets[:, -len(choices) :, 0] = _DISCRETE_OFFSET * choices
        return offsets

    def _start_search(self, states: Array, theta: Array, delay: int, pass_index: int) -> _Search:
        env_indices = np.flatnonzero(is_simulable(states))
        batch_indices = env_indices.repeat(self._config.candidates)
        sampled = self._sample_offsets(self._offsets[env_indices, None, delay:], pass_index)
        offsets = self._offsets[batch_indices]
        offsets[:, delay:] = sampled.reshape(-1, *sampled.shape[2:])
        return _Search(env_indices, states[batch_indices], theta[batch_indices], offsets, delay)

    def _extend_rollouts(self, search: _Search, length: int) -> None:
        for k in range(len(search.predictions), length):
            actor_actions = self._critic.get_initial_action(search.states, search.theta)
            actions = self._model.project_action(actor_actions + search.offsets[:, k])
            search.predictions.append(self._model.rollout_source(search.states, actions, search.theta))
            search.states = search.predictions[-1].next_states

    def _compute_costs(self, search: _Search) -> Array:
        """Return Σₖ αᵏ·gₖ + αᴺ·β·J₀(x_N) for every rollout, plus the penalty on its first new offset."""
        objective = self._model.objective
        features = self._model.features(search.states, search.theta)
        if not self._reconfigure:
            self._model.set_nominal_parameters(features)
        costs = self._critic.network(features)
        for step in reversed(search.predictions):
            costs = np.where(np.isfinite(costs), costs, objective.terminal_cost)
            costs = objective.compute_bellman_target(objective.cost(step.rewards), costs, step.termination_probability)
        deviation = np.mean((search.offsets[:, search.delay] / self._noise_scale) ** 2, axis=1)
        return np.nan_to_num(costs + self._config.caution * deviation, nan=np.inf)

    def _select_plans(self, search: _Search) -> None:
        costs = self._compute_costs(search).reshape(-1, self._config.candidates)
        best = costs.argmin(axis=1) + self._config.candidates * np.arange(len(costs))
        self._offsets[search.env_indices, : self._config.horizon - search.delay] = search.offsets[best, search.delay :]

    def __call__(self, states: Array, theta: Array, last_actions: Array | None = None) -> Array:
        """Return the scaled actions. Without ``last_actions`` there is no previous plan, so a full search runs now."""
        horizon = self._config.horizon
        delay = min(self._config.every, horizon) - 1
        if last_actions is None or len(states) != len(self._offsets):
            self._reset(len(states))
            delay = 0
        search = self._search or self._start_search(states, theta, delay, pass_index=0)
        search.call_count += 1
        is_complete = search.call_count > search.delay
        self._search = None if is_complete else search
        if len(search.env_indices):
            self._extend_rollouts(search, horizon * search.call_count // (search.delay + 1))
            if is_complete:
                self._select_plans(search)
                for pass_index in range(1, self._config.passes):
                    search = self._start_search(states, theta, 0, pass_index)
                    self._extend_rollouts(search, horizon)
                    self._select_plans(search)
        actions = self._model.project_action(self._critic.get_initial_action(states, theta) + self._offsets[:, 0])
        self._offsets[:, :-1] = self._offsets[:, 1:]
        self._offsets[:, -1] = 0.0
        return actions
