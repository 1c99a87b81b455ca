"""``Controller.predict``: the online loop on the observations of Gymnasium and SB3 envs."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.critic.critic import Critic
from sb3_sca.deploy.continuity import ContinuityMatcher
from sb3_sca.deploy.normalization import NormalizerLookup
from sb3_sca.deploy.state import ControllerState, LoopRunner, StepInput
from sb3_sca.deploy.user_fallback import Fallback, UserFallback
from sb3_sca.estimation.validity_monitor import RESIDUALS
from sb3_sca.utils.arrays import Array

_MAX_INVALID_STEPS = 5  # consecutive; fewer may be outliers


class Predictor:
    """Creates and advances ``ControllerState``s. An env observes relative to its goal, so there is no reference."""

    def __init__(self, critic: Critic, fallback: Fallback | None) -> None:
        self._critic = critic
        self._model = critic.model
        self._fallback = fallback
        self._matcher = ContinuityMatcher(critic.model)
        self._normalizers = NormalizerLookup(search=False)
        self._invalid_step_count = 0

    def _make_loop(self, n_envs: int) -> AdaptiveLoop:
        # An env draws its references within the fitted region, so only the task's limits need a planner.
        has_limits = bool((self._critic.fitted or self._critic).model.task.limits)
        loop = AdaptiveLoop.from_critic(self._critic, n_envs, protect=self._fallback is None, follow=has_limits)
        if self._fallback:
            loop.fallback = UserFallback(self._fallback, loop)
        return loop

    def _step_loop(self, loop: AdaptiveLoop, step_input: StepInput) -> Array:
        model = self._model
        observations, episode_start, previous_actions = step_input
        if episode_start.all():
            loop.reset()
        elif episode_start.any():
            loop.references.reset(episode_start)
        for env_index in range(len(loop.references.trackers)):
            reference = observations[env_index, -model.n_reference :] if model.n_reference else None
            loop.references.set_reference(env_index, reference)
        return loop.act(model.from_observations(observations), applied=previous_actions, episode_start=episode_start)

    def _read_observations(self, observation: Any) -> tuple[Array, bool]:
        original = self._normalizers.find_original(observation)
        return self._model.flatten_batch(observation if original is None else original)

    def _check_state(self, state: Any, n_envs: int) -> None:
        if not isinstance(state, ControllerState) or state.critic_fingerprint != self._critic.fingerprint:
            raise ValueError("state must be None, or what predict returned for this critic.")
        if len(state.actions) != n_envs:
            raise ValueError(f"state is for {len(state.actions)} envs, but the observation has {n_envs}.")

    def _check_domain(self, loop: AdaptiveLoop, observations: Array) -> None:
        """Refuse observations that no condition explains and that the env can't produce."""
        monitor = loop.estimator.monitor
        if not monitor.combined_reasons & RESIDUALS:
            self._invalid_step_count = 0
            return
        invalid = self._model.is_outside_domain(observations) & (monitor.reasons & RESIDUALS > 0)
        self._invalid_step_count = self._invalid_step_count + 1 if invalid.any() else 0
        if self._invalid_step_count >= _MAX_INVALID_STEPS:
            raise ValueError(
                f"{self._model.task.name} can't produce the observation {observations[invalid][0]}. The controller "
                "needs the env's own units, so remove any wrapper that normalizes or rescales observations."
            )

    def predict(
        self, observation: Any, state: ControllerState | None, episode_start: ArrayLike | None
    ) -> tuple[Array, ControllerState, AdaptiveLoop]:
        """Return the scaled actions, the next state, and the loop that chose the actions."""
        runner = LoopRunner(self._make_loop, self._step_loop, [self, self._fallback, *self._critic.list_parts()])
        observations, is_single = self._read_observations(observation)
        all_envs = np.ones(len(observations), dtype=bool)
        if episode_start is not None and np.size(episode_start) not in (1, len(observations)):
            raise ValueError(f"episode_start has {np.size(episode_start)} flags for {len(observations)} envs.")
        starts = ~all_envs if episode_start is None else all_envs & np.ravel(episode_start).astype(bool)

        previous = state
        if state is not None:
            self._check_state(state, len(observations))
            state.get_loop(runner)
        elif not starts.all():
            previous = self._matcher.find_state(observations)
        if previous is not None and episode_start is None:
            starts = self._matcher.detect_resets(previous, observations)

        if previous is None or (state is None and starts.all()):
            if not is_single:
                self._normalizers = NormalizerLookup()
                observations, _ = self._read_observations(observation)
            previous = ControllerState(self._critic.fingerprint, np.zeros((len(observations), 0)), ())
            starts = all_envs
        next_state = previous.advance(runner, observations, starts)
        loop = next_state.get_loop(runner)
        self._check_domain(loop, observations)

        if state is None:
            self._matcher.add_state(next_state)
            if not starts.all():  # a caller that passes the result back meant `state=None` as the initial state
                first_input = StepInput(observations, all_envs, None)
                next_state = ControllerState(self._critic.fingerprint, next_state.actions, (first_input,))
        return next_state.actions[0] if is_single else next_state.actions, next_state, loop
