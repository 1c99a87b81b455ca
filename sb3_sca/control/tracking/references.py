"""The owner of a batch's references, and of everything that is derived from them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.tracking import MAX_ABS_VALUE
from sb3_sca.control.tracking.feedforward import NominalTrajectory
from sb3_sca.control.tracking.reference_tracker import ReferenceTracker
from sb3_sca.critic.critic import Critic
from sb3_sca.estimation.estimator import ALL_ENVS
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_MAX_SHIFT_CHANGE = 0.5  # a goal has a velocity if |shift − previous shift|² is below this fraction of |shift|²


def compute_output_shift(model: Model, states: Array, theta: Array, offsets: Array) -> Array:
    """Return the change of the measurement map's outputs when ``offsets`` are added to the states' positions."""
    translated = states.copy()
    translated[:, model.goal_indices] += offsets
    return model.predict_measurement(translated, theta)[0] - model.predict_measurement(states, theta)[0]


class ReferenceManager:
    """Holds each env's goal and reference path. A reference is followed in one of three ways:

    - Without a path, a goal that moves at a constant ``goal_velocity`` is regulated to in its moving frame.
    - With a fitted ``critic``, each of the ``trackers`` governs the reference, and runs MPC while it moves.
    - Any other policy regulates to a nominal ``trajectory``, which those trackers plan on the model.
    """

    def __init__(
        self, model: Model, n_envs: int, critic: Critic | None = None, trackers: Sequence[ReferenceTracker] = ()
    ) -> None:
        self._model = model
        self._critic = critic
        self.trackers = trackers
        self.trajectory: NominalTrajectory | None = None
        self.goals = np.zeros((n_envs, len(model.goal_indices)))
        """The absolute positions to which measurements and estimated states are relative."""
        self.moving_frame = not trackers
        """Whether to estimate the ``goal_velocity``."""
        self.goal_velocity: Array | None = None
        self._previous_shift: Array | None = None

    def enable_tracking(self) -> None:
        """Create the trackers, if the model takes a reference."""
        critic = self._critic
        model = (critic.fitted or critic).model if critic else self._model  # plans ignore a learned correction
        if not (isinstance(model, PlantModel) and (model.n_reference or model.goal_indices)):
            return
        self.moving_frame = False
        if critic and not critic.fitted:
            self.trackers = [ReferenceTracker(model, model.make_guide(), critic) for _ in self.goals]
        else:
            self.trajectory = NominalTrajectory(model, len(self.goals))
            self.trackers = self.trajectory.trackers

    def set_model(self, model: Model) -> None:
        """Continue the current paths on another model of the same problem."""
        self._model = model
        if previous_trackers := self.trackers:
            self.enable_tracking()
            for tracker, previous_tracker in zip(self.trackers, previous_trackers, strict=True):
                if previous_tracker.preview.has_reference:
                    tracker.set_reference(previous_tracker.preview.future)

    def reset(self, env_indices: Array | slice = ALL_ENVS) -> None:
        self.goals[env_indices] = 0.0
        if self.trajectory:
            self.trajectory.reset(env_indices)
        if self.trackers:
            for env_index in np.arange(len(self.goals))[env_indices]:
                self.trackers[env_index].reset()

    def set_reference(self, env_index: int, reference: ArrayLike | None, moves_goal: bool = True) -> bool:
        """Advance one env's reference by a step. Return whether ``reference`` was finite.

        :param reference: One row, or rows for this step and later ones. ``None`` continues with the previous rows.
        :param moves_goal: Whether the goal moves to the reference.
        """
        tracker = self.trackers[env_index]
        is_valid = tracker.set_reference(reference)
        if moves_goal and not tracker.idle_steps:
            self.goals[env_index] = tracker.state_reference[: self.goals.shape[1]]
        return is_valid

    def set_paths(
        self, paths: Sequence[Array | None] | Array, env_indices: Array | slice = ALL_ENVS, moves_goals: bool = True
    ) -> None:
        """Call ``set_reference`` with those envs' entries of ``paths``. The first path enables tracking."""
        if not self.trackers and any(path is not None for path in paths):
            self.enable_tracking()
        if not self.trackers:
            return
        for env_index in np.arange(len(paths))[env_indices].tolist():
            path = paths[env_index]
            if not self.set_reference(env_index, path, moves_goals):
                raise ValueError(f"A path's numbers must be finite and under {MAX_ABS_VALUE:g}, but it is {path}.")

    def move_goals(self, shift: Array) -> None:
        """Apply the displacement that envs report when they move their goals themselves."""
        self.goals += shift

    def update_goal_velocity(self, shift: Array | None) -> None:
        """A goal that moves by a similar ``shift`` in two successive steps has a velocity. A jump has none."""
        if shift is None or not self.moving_frame:
            self.goal_velocity = None
            self._previous_shift = None
            return
        change = shift if self._previous_shift is None else shift - self._previous_shift
        is_smooth = (change * change).sum(axis=1) < _MAX_SHIFT_CHANGE * (shift * shift).sum(axis=1)
        self.goal_velocity = is_smooth[:, None] * shift / self._model.dt if is_smooth.any() else None
        self._previous_shift = shift.copy()

    def reset_goal_velocity(self, env_indices: Array | slice) -> None:
        for values in (self._previous_shift, self.goal_velocity):
            if values is not None:
                values[env_indices] = 0.0
