"""Gain-scheduled LQR, for any plant."""

import numpy as np

from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.plants.ilqr import compute_lqr_gain
from sb3_sca.utils.arrays import Array

_RESCHEDULE_THRESHOLD = 0.03  # the change of θ, or of the equilibrium state, after which the gain is recomputed


class ScheduledLQR:
    """u = clip(u* + K·δ), linearized at the equilibrium for η̂.

    :param gains: One tuned number: the weight on the action is multiplied by 1 + ``gains[0]``.
    """

    INITIAL_GAINS = (1.0,)

    def __init__(self, model: PlantModel, gains: Array) -> None:
        self._model = model
        self._regularization = float(gains[0])
        self._gains = np.empty(0)  # allocated at the first step
        self._operating_points = np.empty(0)

    def __call__(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        model = self._model
        equilibria, equilibrium_actions = model.equilibrium(states, theta)
        operating_points = np.hstack([theta, equilibria])
        if last_actions is None or not len(self._gains):
            self._gains = np.zeros((len(states), model.n_action, model.n_tangent))
            self._operating_points = np.full_like(operating_points, np.inf)
        for i in np.flatnonzero(np.abs(operating_points - self._operating_points).max(axis=1) > _RESCHEDULE_THRESHOLD):
            self._gains[i] = compute_lqr_gain(model, states[i], theta[i], self._regularization)
            self._operating_points[i] = operating_points[i]
        feedback = self._gains @ model.difference(states, equilibria)[:, :, None]
        return model.project_action(equilibrium_actions + feedback[:, :, 0])
