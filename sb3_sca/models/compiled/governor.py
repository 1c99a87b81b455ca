"""The reference governor, which keeps tracking errors within the range that the critic was fitted on."""

import numpy as np

from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array

# The normalized distance at which a governed reference leads the plant. It is below 1 because a plant that chases a
# reference gains speed, which the fit's distant initial states don't have.
GOVERNED_DISTANCE = 0.5
_INITIAL_ERROR_SCALE = 1.5  # the fit scales some of its initial errors by up to 1.6
_FINITE_DIFFERENCE_STEP = 1e-4


class Governor:
    """Replaces a distant reference by a nearer one in the same direction, which advances as the plant approaches.

    :param max_distance: The largest Euclidean distance to a reference. By default, each coordinate has a limit that
        is derived from the plant's initial states and references.
    """

    def __init__(self, model: PlantModel, max_distance: float | None) -> None:
        self._model = model
        self._goal_indices = list(model.goal_indices)
        if model.n_reference:
            self._reference_per_error = self._invert_error_jacobian()
        self._norm_order = np.inf if max_distance is None else 2
        self._max_distance = self._compute_default_limits() if max_distance is None else np.asarray(max_distance)

    def _compute_nominal_errors(self, states: Array) -> Array:
        return self._model.compute_errors(states, self._model.tile_nominal_theta(len(states)))

    def _invert_error_jacobian(self) -> Array:
        """Return the pseudoinverse of ∂errors/∂r, (n_errors, n_reference), with errors weighted by their range."""
        model = self._model
        directions = np.eye(model.n_reference + 1, model.n_state, model.n_state - model.n_reference)  # last row is 0
        errors = self._compute_nominal_errors(model.equilibrium_state + _FINITE_DIFFERENCE_STEP * directions)
        error_scale = np.abs(self._compute_nominal_errors(model.typical_states())).max(axis=0) + 1e-12
        scaled_jacobian = (errors[:-1] - errors[-1]) / (_FINITE_DIFFERENCE_STEP * error_scale)
        return np.linalg.pinv(scaled_jacobian, rtol=1e-6) / error_scale[:, None]

    def _compute_default_limits(self) -> Array:
        model = self._model
        states = model.typical_states()
        references = states[:, -model.n_reference :] if model.n_reference else 0.0
        max_offset = np.abs(references - self.get_achieved_reference(states)).max(axis=0)
        return np.where(max_offset > 0, _INITIAL_ERROR_SCALE * max_offset, np.inf)

    def get_achieved_reference(self, states: Array) -> Array:
        """Return the reference that minimizes each state's tracking error."""
        if self._goal_indices:
            return states[:, self._goal_indices]
        return states[:, -self._model.n_reference :] - self._compute_nominal_errors(states) @ self._reference_per_error

    def distance(self, offsets: Array) -> Array:
        """Return the norm of differences of references (..., n_reference), normalized so that the limit is 1."""
        return np.linalg.norm(offsets / self._max_distance, self._norm_order, axis=-1)

    def clip_distance(self, targets: Array, achieved: Array) -> Array:
        """Move each of ``targets`` toward its ``achieved`` reference until their normalized distance is at most 1."""
        distance = self.distance(targets - achieved)[:, None]
        return np.where(distance > 1, achieved + (targets - achieved) / np.maximum(distance, 1.0), targets)

    def limit_reference(self, path: Array, achieved: Array, *, limit_start: bool) -> Array:
        """Limit the rows of ``path`` to a normalized distance of 1 from its first row.

        With ``limit_start``, also move the first row to within ``GOVERNED_DISTANCE`` of ``achieved``.
        """
        start = path[0]
        if limit_start:
            initial_offset = path[0] - achieved
            start = achieved + initial_offset / max(self.distance(initial_offset) / GOVERNED_DISTANCE, 1.0)
        offsets = path - path[0]
        return start + offsets / np.maximum(self.distance(offsets), 1.0)[:, None]
