"""The whole online loop behind one call, for programs that have a plant but no env."""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.plant import Plant
from sb3_sca.config.registry import add_plant
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.control.tracking.references import compute_output_shift
from sb3_sca.critic.critic import Critic
from sb3_sca.deploy.loading import CriticLike, resolve_critic
from sb3_sca.deploy.predictor import Predictor
from sb3_sca.deploy.state import ControllerState
from sb3_sca.deploy.user_fallback import Fallback, UserFallback, get_absolute_states, read_single_action
from sb3_sca.estimation.estimate import Estimate, decode_estimates
from sb3_sca.estimation.validity_monitor import MISSING
from sb3_sca.utils.arrays import Array, as_vector
from sb3_sca.utils.settings import match_name


def _unbatch(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _replace_task_settings(critic: Critic, changes: Mapping[str, Any]) -> Critic:
    if critic.fitted is not None:
        return replace(critic, fitted=_replace_task_settings(critic.fitted, changes))
    model = copy.copy(critic.model)
    model.task = model.task.replace(**changes)
    return replace(critic, model=model)


def _replace_operator(critic: Critic, improve: str) -> Critic:
    improve = match_name("Controller", "Improve operator", improve, ("actor", "lookahead"))
    if improve == "actor" and critic.actor is None and critic.policy is None:
        raise ValueError(
            f"improve='actor' needs an actor, and this critic of {critic.model.task.name} has none. "
            "Train a structured policy on it, and load the saved model."
        )
    return replace(critic, improve=improve)


class Controller:
    """Identifies η, checks the estimate, and selects an action from β·J₀, once per call of ``act`` or ``predict``.

    ``estimate``, ``fallback`` and ``unreachable`` describe the latest call. After a batch of several envs, each of
    their values is a list with one entry per env.

    :param fallback: Your own ``fallback(measurement, reference) -> action``, used while the estimate is rejected.
        It gets the filtered measurement, which never holds NaN.
    """

    def __init__(self, critic: Critic, fallback: Fallback | None = None) -> None:
        self.critic = critic
        self._model = critic.model
        self._user_fallback = fallback
        self._loop = AdaptiveLoop.from_critic(critic, 1, protect=fallback is None, follow=True)
        model = self._model
        self._goal_indices = np.array(model.goal_indices, dtype=np.intp)
        self._measures_full_state = not (model.n_hidden or model.n_reference)
        self._missing_measurement = model.from_observations(np.full((1, model.n_observed), np.nan))
        self._loop.warm_up_kernels()
        if fallback:
            self._loop.fallback = UserFallback(fallback, self._loop)
        self.reset()

    def __copy__(self) -> Self:
        """A copy continues independently from the same estimate. It shares the critic, which is immutable."""
        return copy.deepcopy(self, {id(part): part for part in (self._user_fallback, *self.critic.list_parts())})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        AdaptiveLoop.from_critic(self.critic, 1, follow=True).warm_up_kernels()  # this may be a new process

    @classmethod
    def load(
        cls,
        critic: CriticLike,
        *,
        improve: str | None = None,
        plant: Plant | None = None,
        fallback: Fallback | None = None,
        limits: Mapping[str, float] | None = None,
        tracking: Mapping[str, Any] | None = None,
    ) -> Self:
        """Load a critic file. A task's name or file is fitted on first use, and cached.

        :param improve: ``"actor"`` to act without lookahead, or ``"lookahead"``. By default, what the fit selected.
        :param plant: The plant that the critic was fitted for, if it isn't registered.
        :param limits: Replaces the task's ``limits``, as ``tracking`` replaces its ``tracking``. Neither needs a fit.
        """
        if plant is not None:
            add_plant(plant)
        loaded = resolve_critic(critic)
        if improve is not None:
            loaded = _replace_operator(loaded, improve)
        settings = {"limits": limits, "tracking": tracking}
        changes = {name: dict(value) for name, value in settings.items() if value is not None}
        return cls(_replace_task_settings(loaded, changes) if changes else loaded, fallback)

    def reset(self) -> None:
        """Forget the estimate, the reference and the last action."""
        self._loop.reset()
        self._known_eta: Mapping[str, float] | None = None
        self._known_theta = np.empty(0)
        self._goal_state = np.zeros((1, self._model.n_state))  # caches references.goals, padded to a state for speed
        self._predictor = Predictor(self.critic, self._user_fallback)
        self._latest_loop = self._loop

    @property
    def estimate(self) -> Estimate:
        space = self._model.space
        parameter_filter = self._latest_loop.estimator.filter
        states = get_absolute_states(self._latest_loop)[:, : self._model.n_state - self._model.n_reference]
        if self._known_eta is not None:
            return Estimate(space.named(space.vector(self._known_eta)), dict.fromkeys(space.names, 0.0), states[0])
        eta, std = (
            {name: _unbatch([row[name] for row in rows]) for name in space.names}
            for rows in decode_estimates(space, parameter_filter.theta, parameter_filter.theta_std)
        )
        return Estimate(eta, std, states[0] if len(states) == 1 else states)

    @property
    def fallback(self) -> Any:
        """``None``, or why reconfiguration is rejected now, or that this step's measurement was missing."""
        monitor = self._latest_loop.estimator.monitor
        if not self.critic.adapts and self._known_eta is None:
            return _unbatch(["fit: adapting did worse than the fixed base"] * len(monitor.reasons))
        return _unbatch([monitor.get_reason(env_index) for env_index in range(len(monitor.reasons))])

    @property
    def unreachable(self) -> Any:
        """``None``, or which reference the plant can't hold at the estimated condition, and what replaces it."""
        loop = self._latest_loop
        messages = [tracker.unreachable for tracker in loop.references.trackers]
        return _unbatch(messages or [None] * len(loop.estimator.applied))

    def act(
        self,
        measurement: Any,
        reference: ArrayLike | None = None,
        eta: Mapping[str, float] | None = None,
        *,
        cost: float | None = None,
        activity: ArrayLike | None = None,
        applied: ArrayLike | None = None,
    ) -> Array:
        """Return the action for this step, in the env's units. The next call assumes that it was applied.

        :param measurement: What the plant measures, with absolute positions, or a wrapped env's observation.
            ``None``, NaN and infinity mean missing, so any channel can come at any rate, or never.
        :param reference: One row, or n rows for now and the next n − 1 steps. They are followed until others are
            given, and then the last one is held. It starts at zero.
        :param eta: The condition, if it is known. This bypasses identification, which later resumes from it.
        :param cost: The last step's observed cost, for conditions whose source is the cost.
        :param activity: Each constraint's activity now, for conditions whose source is a constraint.
        :param applied: The action that was sent after the last call, if it wasn't the one that this returned. With
            an ``action_delay``, it takes effect that many steps later, like a returned one.
        """
        model = self._model
        loop = self._loop
        if eta is not None and eta != self._known_eta:
            self._known_theta = model.space.normalize_conditions(eta, 1)
        self._known_eta = None if eta is None else dict(eta)
        applied_action = None if applied is None else read_single_action(model, applied, "applied action")
        signals = self._read_signals(cost, activity) if model.n_signals else None
        shift, is_reference_valid = self._set_reference(reference)
        measured = self._read_measurement(measurement, shift)
        if eta is None:
            actions = loop.act(measured, signals, shift, applied_action)
        else:
            actions = loop.act_with_parameters(measured, self._known_theta, shift, applied_action)
        if not is_reference_valid:
            loop.estimator.monitor.reasons[0] |= MISSING
        self._latest_loop = loop
        return model.to_env_action(actions[0])

    def predict(
        self, observation: Any, state: Any = None, episode_start: ArrayLike | None = None, deterministic: bool = True
    ) -> tuple[Array, ControllerState]:
        """Act on an env's observation, or on a vector env's, as a recurrent SB3 model does.

        :param state: What the previous call for the same env returned. Without it, the controller continues from the
            recent call whose prediction ``observation`` matches.
        :param episode_start: Which envs were just reset. Without it, an observation that can't follow from the previous
            one starts an episode.
        """
        actions, next_state, self._latest_loop = self._predictor.predict(observation, state, episode_start)
        self._known_eta = None
        return self._model.to_env_action(actions), next_state

    def _set_reference(self, reference: ArrayLike | None) -> tuple[Array | None, bool]:
        """Return the goal's displacement if it may have moved, and whether ``reference`` was finite."""
        references = self._loop.references
        if not references.trackers:
            if reference is not None and np.size(reference):
                raise ValueError(f"{self._model.task.name} takes no reference, but got {reference!r}.")
            return None, True
        is_valid = references.set_reference(0, reference)
        if references.trackers[0].idle_steps or not self._goal_indices.size:
            return None, is_valid
        shift = references.goals - self._goal_state[:, self._goal_indices]
        self._goal_state[:, self._goal_indices] = references.goals
        return shift, is_valid

    def _read_measurement(self, measurement: Any, shift: Array | None) -> Array:
        """Return the row that the estimator takes: relative to the goal, with the reference, and NaN where unknown."""
        model = self._model
        references = self._loop.references
        if measurement is not None and self._measures_full_state:
            return model.flatten(measurement) - self._goal_state
        row = self._missing_measurement.copy()
        if model.n_reference:
            row[0, -model.n_reference :] = references.trackers[0].state_reference
        if measurement is None:
            return row
        if not model.n_outputs:
            size = model.n_observed - model.n_reference
            row[0, :size] = model.flatten(measurement) - self._goal_state[0, :size]
            return row
        _, outputs = model.split_measurement(row)
        outputs[0] = model.flatten(measurement)
        if references.goals.any():
            parameter_filter = self._loop.estimator.filter
            states = parameter_filter.states.copy()
            if shift is not None:
                states[:, self._goal_indices] -= shift
            outputs -= compute_output_shift(model, states, parameter_filter.theta, references.goals)
        return row

    def _read_signals(self, cost: float | None, activity: ArrayLike | None) -> Array:
        n_limits = self._model.n_limits
        activities = np.full(n_limits, np.nan) if activity is None else as_vector(activity, n_limits, "activity")
        return np.append(np.nan if cost is None else cost, activities)[None]
