"""Schedule the conditions and the episode lengths of training."""

import numpy as np

from sb3_sca.offline.actor_critic.model_env import VectorEnv
from sb3_sca.utils.arrays import Array

_RANGE_SCALE = 1.03  # sampling slightly beyond the ranges keeps their ends accurate
_MIN_HOLD_FRACTION = 0.3  # of the maximum episode length, for which η is held
_MAX_HOLD_FRACTION = 0.5
_LOW_ADVANTAGE_QUANTILE = 0.4
_TRUNCATION_PROBABILITY = 0.2  # per round, for each env below that quantile


class Curriculum:
    """Holds each env's condition, as ``eta`` and ``theta``.

    η is kept across early terminations, so that hard conditions aren't undersampled, and it jumps within long episodes.
    Episodes whose advantages are near zero, such as a lander's after it has landed, are truncated.

    :param is_nominal: Whether η is always η₀.
    """

    def __init__(self, envs: VectorEnv, rng: np.random.Generator, *, is_nominal: bool = False) -> None:
        self._envs = envs
        self._rng = rng
        self._is_nominal = is_nominal
        self.eta = self._sample_conditions(len(envs))
        self.theta = envs.space.encode(self.eta)
        self._held_steps = np.zeros(len(envs))
        self._squared_advantages = np.ones(len(envs))  # a moving average

    def _sample_conditions(self, count: int) -> Array:
        space = self._envs.space
        if self._is_nominal:
            return np.tile(space.nominal, (count, 1))
        return space.sample(self._rng, count, range_scale=_RANGE_SCALE)

    def update_conditions(self, applied_theta: Array) -> Array:
        """Call after each step, and get the mask of the envs whose η has jumped.

        :param applied_theta: It lags behind ``eta`` in an env that reads η only at a reset.
        """
        envs = self._envs
        self.theta = applied_theta.copy()
        self._held_steps += 1
        hold_fractions = np.where(envs.episode_start, _MIN_HOLD_FRACTION, _MAX_HOLD_FRACTION)
        is_expired = self._held_steps >= hold_fractions * envs.episode_steps
        if is_expired.any():
            self._held_steps[is_expired] = 0
            self.eta[is_expired] = self._sample_conditions(int(is_expired.sum()))
            self.theta[is_expired] = envs.space.encode(self.eta[is_expired])
        return is_expired

    def truncate_uninformative(self, squared_advantages: Array) -> None:
        """Call after each round, with each env's mean squared advantage, which is 1 on average."""
        self._squared_advantages = (self._squared_advantages + squared_advantages) / 2
        is_truncated = self._squared_advantages < np.quantile(self._squared_advantages, _LOW_ADVANTAGE_QUANTILE)
        is_truncated &= self._rng.random(len(is_truncated)) < _TRUNCATION_PROBABILITY
        self._envs.truncate_episodes(is_truncated)
        self._held_steps[is_truncated] = np.inf
        self._squared_advantages[is_truncated] = 1.0
