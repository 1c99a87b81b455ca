"""Adapt ``ControlPipeline`` to the observations, actions and ``info`` dicts of a batch of envs."""

import time
from typing import Any, cast

import numpy as np
from gymnasium import spaces
from gymnasium.core import Env
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.control.pipeline import ControlPipeline
from sb3_sca.control.tracking.references import ReferenceManager, compute_output_shift
from sb3_sca.estimation.estimate import decode_estimates
from sb3_sca.estimation.estimator import ALL_ENVS
from sb3_sca.estimation.window import Transition
from sb3_sca.models.adapters.spaces import cast_actions
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.correction import Residual
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.discovery import OBSERVATION_KEY
from sb3_sca.wrappers.lookup import get_env_attr
from sb3_sca.wrappers.steps import STEP_KEY, Steps
from sb3_sca.wrappers.validation import check_env_matches_model, measure_action_units

Infos = list[dict[str, Any]]


class EstimatorAdapter:
    """The implementation of ``IdentifyCondition`` and ``VecIdentifyCondition``.

    An env observes (measurement, path preview, extras), where inner wrappers appended the extras. A policy observes
    (state, θ̂, extras).
    """

    def __init__(self, model: Model, env: Env | VecEnv, n_envs: int, is_filtering: bool, allow_mismatch: bool) -> None:
        self.model = model
        self._is_filtering = is_filtering
        self._first_extra_index = model.n_observed + (get_env_attr(env, "sca_n_preview") or 0)
        self.observation_space = self._make_observation_space(env.observation_space)
        self._action_space = env.action_space
        self._action_units = measure_action_units(env, model, allow_mismatch)
        if not allow_mismatch:
            check_env_matches_model(env, model)
        self._references = ReferenceManager(model, n_envs)
        self.pipeline = ControlPipeline(model, n_envs, self._references)
        self.seconds_per_update = 0.0
        self._measured = np.full((n_envs, model.n_state + model.n_outputs), np.nan)
        self._extras = np.zeros((n_envs, self.observation_space.shape[0] - model.n_state - len(model.space)))
        self._policy_actions = np.zeros((n_envs, model.n_action))
        self._transition_starts = self._measured.copy()
        self._transition_origins = self._references.goals.copy()  # the goals at the start of the episodes

    def flatten_observations(self, observations: Any) -> Array:
        """Return one env's observation, or a vector env's, as rows."""
        if self._extras.size or self._first_extra_index > self.model.n_observed:
            return np.array(observations, dtype=np.float64, ndmin=2)
        return self.model.flatten_batch(observations)[0]

    def start_episodes(
        self, observations: Array, infos: Infos, env_indices: Array | slice = ALL_ENVS, write_infos: bool = False
    ) -> Array:
        """Return those envs' first policy observations. ``infos`` are from the latest reset of every env."""
        measured = self._read_observations(observations, env_indices)
        self._measured[env_indices] = measured
        self._transition_starts[env_indices] = measured
        self.pipeline.start(measured, env_indices)
        self._references.reset(env_indices)
        self._references.set_paths([info.get("path") for info in infos], env_indices)
        self._transition_origins[env_indices] = self._references.goals[env_indices]
        return self._make_policy_observations(infos if write_infos else [], env_indices)

    def compensate_action(self, actions: Any) -> Any:
        """Return the envs' actions for the policy's. They differ only along a path or under a model error."""
        gain, offset = self._action_units or (1.0, 0.0)
        self._policy_actions = self.model.read_actions(gain * actions + offset if self._action_units else actions)
        commands = self.pipeline.compensate_action(self._policy_actions)
        compensated_mask = self.pipeline.get_compensated_mask()
        if compensated_mask is None:
            return actions
        env_actions = np.where(compensated_mask, (self.model.unscale_action(commands) - offset) / gain, actions)
        return cast_actions(self._action_space, env_actions.reshape(np.shape(actions)))

    def observe_step(self, observations: Array, infos: Infos) -> Array:
        """Update the estimate, write it to ``infos``, and return the policy observations.

        Only what a real plant would report is read from ``infos``: the cost, constraint activity, goals and paths.
        """
        start_time = time.perf_counter()
        model = self.model
        estimator = self.pipeline.estimator
        measured = self._read_observations(observations)
        path_cost = np.array([[info.get("path_cost", 0.0)] for info in infos])
        signals = np.empty((len(infos), model.n_signals))
        if model.n_signals:
            signals[:] = [np.append(info["cost"], info["activity"]) for info in infos]
            signals[:, :1] -= path_cost
        shift = None
        if any("goal_shift" in info for info in infos):
            shift = np.array([info.get("goal_shift", np.zeros(len(model.goal_indices))) for info in infos])
            self._references.move_goals(shift)
        self._references.set_paths([info.get("path") for info in infos], moves_goals=False)
        states = estimator.filter.states.copy()
        known_theta = None if self._is_filtering else estimator.filter.theta
        self.pipeline.observe(measured, signals, shift, known_theta=known_theta)
        self.seconds_per_update = time.perf_counter() - start_time

        next_states = estimator.filter.states.copy()
        if shift is not None:  # relative to the same goal as ``states``
            next_states[:, model.goal_indices] += shift
        path_reward = -path_cost / model.objective.scale
        steps = Steps(states, self._policy_actions, estimator.applied, next_states, estimator.filter.theta, path_reward)
        for info, step in zip(infos, np.concatenate(steps, axis=1), strict=True):
            info[STEP_KEY] = step
        self._write_transitions(infos, measured, signals, shift)
        self._measured = measured.copy()
        return self._make_policy_observations(infos)

    def set_model(self, model: Model) -> None:
        """Restart the estimate on another model of the same problem."""
        self.model = model
        self._references.set_model(model)
        self._restart_pipeline(model)

    def set_correction(self, dynamics: Residual | None) -> None:
        """Identify on the model with the residual ``dynamics`` added, and keep θ̂."""
        estimator = self.pipeline.estimator
        if isinstance(estimator.model, CorrectedModel):
            estimator.model.added_dynamics = dynamics
        elif dynamics is not None:
            self._restart_pipeline(cast(Model, CorrectedModel(self.model, dynamics)))
            for env_index, estimate in enumerate(zip(estimator.filter.theta, estimator.filter.theta_std, strict=True)):
                self.pipeline.estimator.filter.set_estimate(env_index, *estimate)

    def _restart_pipeline(self, model: Model) -> None:
        self.pipeline = ControlPipeline(model, len(self._measured), self._references)
        self.pipeline.start(self._measured)

    def _make_observation_space(self, env_space: spaces.Space) -> spaces.Box:
        model = self.model
        n_observed = model.n_observed
        first_extra = self._first_extra_index
        max_float = float(np.finfo(np.float32).max)
        if not (isinstance(env_space, spaces.Box) and len(env_space.shape) == 1):
            model.flatten_batch(env_space.sample())  # raises an error if the model doesn't support this space
            env_space = spaces.Box(-max_float, max_float, (n_observed,))
        extra_count = env_space.shape[0] - first_extra
        if not 0 <= extra_count < max(n_observed, 2):  # more extras than that suggest stacked frames
            raise ValueError(
                f"IdentifyCondition expects the {first_extra} numbers that {model.task.name} observes, but "
                f"the env gives shape {env_space.shape}. Put it inside any wrapper that changes the observation."
            )
        env_bounds = np.array([env_space.low, env_space.high])
        state_bounds = model.from_observations(env_bounds[:, :n_observed])[:, : model.n_state]
        state_bounds = np.where(np.isnan(state_bounds), [[-max_float], [max_float]], state_bounds)  # hidden states
        low, high = np.hstack([state_bounds, model.space.theta_bounds, env_bounds[:, first_extra:]], dtype=np.float32)
        return spaces.Box(low, high, dtype=np.float32)

    def _read_observations(self, observations: Array, env_indices: Array | slice = ALL_ENVS) -> Array:
        """Store the extras, and return the measurements as the estimator takes them."""
        self._extras[env_indices] = observations[:, self._first_extra_index :]
        return self.model.from_observations(np.ascontiguousarray(observations[:, : self.model.n_observed]))

    def _make_policy_observations(self, infos: Infos, env_indices: Array | slice = ALL_ENVS) -> Array:
        """Return those envs' policy observations, and write the estimates to ``infos`` unless that is empty."""
        states, theta = self.pipeline.compute_control_state(env_indices)
        observations = np.concatenate([states, theta, self._extras], axis=1, dtype=np.float32)
        if infos:
            estimator = self.pipeline.estimator
            monitor = estimator.monitor
            etas, stds = decode_estimates(self.model.space, estimator.filter.theta, estimator.filter.theta_std)
            for info, eta, std, observation in zip(infos, etas, stds, observations.copy(), strict=True):
                info["eta_hat"] = eta
                info["eta_std"] = std
                info["fallback"] = None
                info[OBSERVATION_KEY] = observation
            if monitor.combined_reasons:
                for env_index in np.flatnonzero(monitor.reasons).tolist():
                    infos[env_index]["fallback"] = monitor.get_reason(env_index)
        return observations[env_indices]

    def _write_transitions(self, infos: Infos, measured: Array, signals: Array, shift: Array | None) -> None:
        """Write each env's measured transition, for windowed identification.

        Successive transitions join up if they are all relative to the episode's first goal. A cost that identifies η
        depends on the goal, so with signals each transition is relative to the goal at its start.
        """
        has_signals = self.model.n_signals > 0
        offsets = shift if has_signals else self._references.goals - self._transition_origins
        ends = measured
        if offsets is not None and offsets.any():
            ends = self._translate_measurements(measured, offsets)
        applied = self.pipeline.estimator.applied
        for info, *fields in zip(infos, self._transition_starts, applied, ends, signals, strict=True):
            info["transition"] = Transition._make(fields)
        self._transition_starts = (measured if has_signals else ends).copy()

    def _translate_measurements(self, measured: Array, offsets: Array) -> Array:
        """Return what would be measured with ``offsets`` added to the positions."""
        model = self.model
        translated = measured.copy()
        translated[:, model.goal_indices] += offsets
        if model.n_outputs:
            parameter_filter = self.pipeline.estimator.filter
            _, outputs = model.split_measurement(translated)
            outputs += compute_output_shift(model, parameter_filter.states, parameter_filter.theta, offsets)
        return translated
