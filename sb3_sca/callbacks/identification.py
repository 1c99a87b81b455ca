"""Windowed identification at each learner update: η̂ₜ = argmin L_id(η; Sₜ)."""

import time
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback

from sb3_sca.estimation.window import Transition, identify_window
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import as_count
from sb3_sca.wrappers.discovery import OBSERVATION_KEY
from sb3_sca.wrappers.lookup import get_env_attr, get_identified_model
from sb3_sca.wrappers.view import get_default_view


class _WindowEntry(NamedTuple):
    transition: Transition
    replay_index: int
    eta_hat: dict[str, float]  # the wrapper's estimate after the transition


class IdentificationCallback(BaseCallback):
    """Solves argmin L_id(η; S_t) on each env's latest transitions, and writes the result into their replay rows.

    Those rows hold the estimate of their own step, which lags after a change. If ``IdentifyCondition`` has its
    filter off, the result also becomes the estimate that the policy acts on.

    :param window: The most transitions in S_t. A window never spans a reset.
    :param every: The fewest env steps between solves. By default 5 with the filter off, and else half the window.
    """

    def __init__(self, window: int = 60, every: int | None = None, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.window = as_count(window, "window", minimum=2)
        self.every = None if every is None else as_count(every, "every")

    def _on_training_start(self) -> None:
        env = self.training_env
        self._model = get_identified_model(env, "IdentificationCallback")
        # In a reduced frame, some conditions rotate with each row's state, so their columns aren't overwritten.
        rotated = self._model.frame_conditions if get_env_attr(env, "sca_frame") else []
        self._condition_indices = np.setdiff1d(np.arange(len(self._model.space)), rotated)
        self._theta_columns: Array | None = None
        self._sets_estimate = not get_env_attr(env, "sca_filtering")
        self._interval = self.every or (5 if self._sets_estimate else self.window // 2)
        self._buffer: ReplayBuffer | None = getattr(self.model, "replay_buffer", None)
        length = min(self.window, getattr(self._buffer, "buffer_size", self.window))
        self._windows = [deque[_WindowEntry](maxlen=length) for _ in range(env.num_envs)]
        self._pending_counts = np.zeros(env.num_envs, dtype=int)
        self._dones = np.zeros(env.num_envs, dtype=bool)

    def _locate_estimate(self) -> None:
        """Find θ̂ in the observations as replay stores them, which is before any ``VecNormalize``."""
        normalizer = self.model.get_vec_normalize_env()
        stored: Any = normalizer.get_original_obs() if normalizer else self.locals["new_obs"]
        if self._buffer is not None and not self.locals["dones"][0]:
            view = get_default_view(self.training_env).locate(stored[0], self.locals["infos"][0][OBSERVATION_KEY])
            self._theta_columns = view.get_theta_columns(self._model)[self._condition_indices]

    def _on_step(self) -> bool:
        if self._theta_columns is None:
            self._locate_estimate()
        # SB3 stores a step after this call, so an episode's last window is solved in the next call.
        for env_index in np.flatnonzero(self._dones).tolist():
            self._identify(env_index)
            self._windows[env_index].clear()
        replay_index = self._buffer.pos if self._buffer else 0
        for window, info in zip(self._windows, self.locals["infos"], strict=True):
            window.append(_WindowEntry(info["transition"], replay_index, info["eta_hat"]))
        self._pending_counts += 1
        self._dones = self.locals["dones"].copy()
        return True

    def _on_rollout_end(self) -> None:
        for env_index in np.flatnonzero((self._pending_counts >= self._interval) | self._dones).tolist():
            self._identify(env_index)

    def _get_corrected_model(self) -> Any:
        policy = self.model.policy
        dynamics = policy.correction.dynamics if isinstance(policy, StructuredPolicy) else None
        return CorrectedModel(self._model, dynamics) if dynamics else self._model

    def _identify(self, env_index: int) -> None:
        if not self._pending_counts[env_index]:
            return
        start_time = time.perf_counter()
        space = self._model.space
        window = list(self._windows[env_index])
        initial_theta = space.encode(space.vector(window[-1].eta_hat))
        estimate = identify_window(self._get_corrected_model(), [entry.transition for entry in window], initial_theta)
        self._pending_counts[env_index] = 0
        if not np.isfinite(estimate.theta).all():
            return
        self._relabel_replay(env_index, [entry.replay_index for entry in window[-estimate.length :]], estimate.theta)
        if self._sets_estimate and not self._dones[env_index]:
            self.training_env.env_method("set_estimate", estimate.theta, estimate.theta_std, indices=[env_index])
        if env_index == 0:
            for name, value in space.named(space.decode(estimate.theta)).items():
                self.logger.record(f"sca/window_eta/{name}", value, exclude="stdout")
        # An exact simulator's residual is far below its resolution, where the value carries no information.
        self.logger.record_mean("sca/window_misfit", max(estimate.misfit, 1.0), exclude="stdout")
        self.logger.record_mean("sca/window_latency_ms", 1e3 * (time.perf_counter() - start_time), exclude="stdout")

    def _relabel_replay(self, env_index: int, replay_indices: list[int], theta: Array) -> None:
        buffer = self._buffer
        if buffer is None or self._theta_columns is None:
            return
        index = np.array(replay_indices)[:, None], env_index, self._theta_columns
        for stored in [buffer.observations] + ([] if buffer.optimize_memory_usage else [buffer.next_observations]):
            stored.reshape(*stored.shape[:2], -1)[index] = theta[self._condition_indices]
