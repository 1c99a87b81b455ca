"""A model's prediction errors on segments of episodes, where each segment has its own unknown θ."""

from typing import Any

import numpy as np

from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.steps import Steps

_THETA_DAMPING = 0.3  # Levenberg damping, for directions of θ that a segment doesn't excite


def make_accumulation_matrix(length: int) -> Array:
    """Return the matrix that takes the cumulative sum of a segment's errors over time, and subtracts its mean.

    Over one step, a filtered state mostly repeats the filter's own model. Over many steps it follows the plant.
    """
    cumulative_sum = np.tri(length)
    return (cumulative_sum - cumulative_sum.mean(axis=0)) / np.sqrt(length)


class PredictionError:
    """The one-step ``errors``, (segment, step, coordinate), linearized in each segment's ``theta``.

    :param valid_mask: (segment, step): the steps that count.
    :param scale: The typical error in each coordinate. By default it is measured.
    """

    def __init__(self, model: Any, steps: Steps, valid_mask: Array, theta: Array, scale: Array | None = None) -> None:
        shape = (*valid_mask.shape, model.n_tangent)
        step_count = valid_mask.size
        self.theta = theta
        self._theta_bounds = model.space.theta_bounds
        self.inputs = (
            steps.states.reshape(step_count, -1),
            steps.applied.reshape(step_count, -1),
            theta.repeat(shape[1], axis=0),
        )
        """(x, u, θ), with one row per step."""
        predicted = model.linearize(*self.inputs)
        errors = model.difference(steps.next_states.reshape(step_count, -1), predicted.state).reshape(shape)
        self.model_std = np.broadcast_to(predicted.error_std[:, : shape[2]], (step_count, shape[2])).reshape(shape)
        is_usable = valid_mask[:, :, None] & np.isfinite(errors)
        self.errors = np.where(is_usable, errors, 0.0)
        self.scale = np.abs(self.errors[valid_mask]).mean(axis=0) + 1e-9 if scale is None else scale
        self.weights = is_usable / np.hypot(self.scale, self.model_std)

        jacobian = np.nan_to_num(predicted.jacobian[:, : shape[2], shape[2] :]).reshape(*shape, theta.shape[1])
        self.jacobian = self._accumulate(jacobian)
        self.pseudoinverse = self._compute_pseudoinverse()
        # A θ at the end of its range can't explain an error by moving further out.
        is_blocked = (np.abs(theta) >= 1) & (self._solve_theta_step(self.errors) * theta > 0)
        self.jacobian *= ~is_blocked[:, None]
        self.pseudoinverse = self._compute_pseudoinverse()

    def _compute_pseudoinverse(self) -> Array:
        damping = _THETA_DAMPING * np.eye(self.theta.shape[1])
        return np.linalg.solve(self.jacobian.mT @ self.jacobian + damping, self.jacobian.mT)

    def _accumulate(self, columns: Array) -> Array:
        """Convert (segment, step, coordinate, k) to weighted least-squares rows, (segment, step·coordinate, k)."""
        segment_count, length, n_tangent, column_count = columns.shape
        weighted = (columns * self.weights[..., None]).reshape(segment_count, length, n_tangent * column_count)
        accumulated = make_accumulation_matrix(length) @ weighted
        return accumulated.reshape(segment_count, length * n_tangent, column_count)

    def _solve_theta_step(self, errors: Array) -> Array:
        return (self.pseudoinverse @ self._accumulate(errors[..., None]))[:, :, 0]

    def project_out_theta(self, columns: Array) -> Array:
        """Return the part of the least-squares rows that no change of θ explains."""
        rows = self._accumulate(columns)
        return rows - self.jacobian @ (self.pseudoinverse @ rows)

    def update_theta(self, errors: Array) -> Array:
        """Return each segment's θ after one bounded Gauss-Newton step on ``errors``."""
        return (self.theta + self._solve_theta_step(errors).clip(-1, 1)).clip(*self._theta_bounds)

    def compute_unexplained_rms(self, errors: Array) -> Array:
        """Return each segment's weighted RMS error in each coordinate, at the best θ within bounds."""
        theta_step = self.update_theta(errors) - self.theta
        remainder = self._accumulate(errors[..., None]) - self.jacobian @ theta_step[:, :, None]
        return np.sqrt(np.square(remainder.reshape(errors.shape)).mean(axis=1))
