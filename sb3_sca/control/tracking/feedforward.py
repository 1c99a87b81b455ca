"""Feed-forward from the identified model, so that a policy which only regulates to an equilibrium follows a path.

MPC drives a noise-free copy of the model along the path: the nominal trajectory (x̄, ū). The policy gets the tracking
error x − x̄ as an error from the equilibrium x*, and the feed-forward ū − u* is added to its action.
"""

import numpy as np

from sb3_sca.control.tracking import reference_tracker
from sb3_sca.control.tracking.reference_tracker import ReferenceTracker
from sb3_sca.models.compiled.governor import Governor
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array


def _make_tracker(model: PlantModel) -> ReferenceTracker:
    guide = model.make_guide()
    guide.holds_angles = False  # a policy near saturation gives these up, and the nominal trajectory would wind up
    return ReferenceTracker(model, guide)


def _find_unregulated_coordinates(model: PlantModel) -> Array:
    """Return a mask of the coordinates of δ that no policy corrects: exogenous ones, and those that its input omits."""
    n_tangent = model.n_tangent
    deltas = 1e-4 * np.eye(n_tangent + 1, n_tangent)  # the last row is zero
    states = model.retract(np.tile(model.equilibrium_state, (len(deltas), 1)), deltas)
    theta = np.tile(model.space.nominal_theta, (len(deltas), 1))
    errors = model.features(states, theta, np.float64)[:, : model.n_errors]
    is_unregulated = np.abs(errors[:-1] - errors[-1]).max(axis=1) < 1e-11
    is_unregulated[list(model.plant.exogenous)] = True
    return is_unregulated


class NominalTrajectory:
    """In each step, give each of the ``trackers`` its env's reference, then call ``compute_tracking_error``."""

    def __init__(self, model: PlantModel, n_envs: int) -> None:
        self.trackers = [_make_tracker(model) for _ in range(n_envs)]
        self.feed_forward = np.zeros((n_envs, model.n_action))
        self._model = model
        self._goal_indices = list(model.goal_indices)
        self._width = model.n_reference or len(model.goal_indices)
        self._guide = model.make_guide()
        self._governor = Governor(model, self._guide.reach)
        self._is_unregulated = _find_unregulated_coordinates(model)
        self._has_limits = bool(model.task.limits)
        self._nominal_states = np.full((n_envs, model.n_state), np.nan)  # with absolute positions
        self._planned_theta = np.zeros((n_envs, len(model.space)))

    def reset(self, env_indices: Array | slice) -> None:
        """Discard those envs' trajectories. Their references remain."""
        self._nominal_states[env_indices] = np.nan
        self.feed_forward[env_indices] = 0.0

    @property
    def is_active(self) -> bool:
        return any(map(self._needs_trajectory, self.trackers))

    def compute_tracking_error(
        self, states: Array, theta: Array, goals: Array, delays: Array, env_indices: Array | slice
    ) -> Array:
        """Advance those envs' trajectories by a step. Return the states for the policy, and set ``feed_forward``.

        :param states: Relative to ``goals``, and predicted ``delays`` steps ahead.
        """
        policy_states = states.copy()
        absolute_states = states.copy()
        absolute_states[:, self._goal_indices] += goals
        for index in np.arange(len(states))[env_indices]:
            if self._needs_trajectory(self.trackers[index]):
                row = slice(index, index + 1)
                policy_states[row] = self._advance_trajectory(index, absolute_states[row], theta[row], delays[index])
        return policy_states

    def _needs_trajectory(self, tracker: ReferenceTracker) -> bool:
        """The task's limits are enforced by MPC, so with limits even the default goal needs a trajectory."""
        return self._has_limits or tracker.preview.has_reference

    def _advance_trajectory(self, env_index: int, state: Array, theta: Array, delay: int) -> Array:
        """Return the policy's state for one env. The array arguments have one row."""
        model = self._model
        governor = self._governor
        tracker = self.trackers[env_index]
        nominal = self._nominal_states[env_index : env_index + 1]
        planned_theta = self._planned_theta[env_index : env_index + 1]

        distance = governor.distance(governor.get_achieved_reference(state) - governor.get_achieved_reference(nominal))
        if not distance[0] < reference_tracker.CONFIG.governor_threshold:  # or NaN, after a reset
            tracker.reset_plan()
            nominal = self._find_governed_equilibrium(tracker.state_reference, state, theta)
            planned_theta[:] = theta
        nominal = model.retract(nominal, model.difference(state, nominal) * self._is_unregulated)

        action = None
        if not tracker.idle_steps:
            if tracker.mpc.needs_plan:  # a new θ moves the equilibrium; the policy, not the plan, makes that transition
                new_equilibrium, _ = model.equilibrium(nominal, theta)
                old_equilibrium, _ = model.equilibrium(nominal, planned_theta)
                nominal = model.retract(nominal, model.difference(new_equilibrium, old_equilibrium))
                planned_theta[:] = theta
            relative = nominal.copy()
            relative[:, self._goal_indices] -= tracker.reference[: len(self._goal_indices)]
            _, action = tracker.compute_action(
                relative, planned_theta, np.zeros(model.n_tangent), delay, is_rejected=False
            )
        if action is None:
            nominal = self._find_governed_equilibrium(tracker.feasible_reference, state, theta)
            planned_theta[:] = theta

        reference = np.zeros(self._width) if self._goal_indices else governor.get_achieved_reference(nominal)
        equilibrium = self._find_nearest_equilibrium(reference, nominal, theta)
        error = self._guide.at_rest(model.difference(state, nominal), nominal, equilibrium)
        if action is None:
            self.feed_forward[env_index] = 0.0
            self._nominal_states[env_index] = nominal
        else:
            self.feed_forward[env_index] = action - model.get_equilibrium_action(equilibrium, planned_theta)
            self._nominal_states[env_index] = model.predict(nominal, action, planned_theta)
        return model.retract(equilibrium, error)

    def _find_nearest_equilibrium(self, reference: Array, state: Array, theta: Array) -> Array:
        """Return the equilibrium nearest to ``state`` that achieves ``reference``."""
        if not self._goal_indices:
            return self._model.equilibrium(np.hstack([state[:, : -self._width], reference]), theta)[0]
        equilibrium, _ = self._model.equilibrium(state, theta)
        equilibrium[:, self._goal_indices] += reference
        return equilibrium

    def _find_governed_equilibrium(self, reference: Array, state: Array, theta: Array) -> Array:
        """Like ``_find_nearest_equilibrium``, with ``reference`` clipped to the distance that the policy handles."""
        target = reference[None]
        if self._guide.governs:
            target = self._governor.clip_distance(target, self._governor.get_achieved_reference(state))
        return self._find_nearest_equilibrium(target, state, theta)
