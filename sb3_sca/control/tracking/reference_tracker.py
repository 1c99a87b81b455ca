"""Choose in each step how one plant follows its reference: by one-step lookahead on the critic, or by MPC."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.tracking import Guide
from sb3_sca.control.tracking.mpc import TrackingMPC
from sb3_sca.control.tracking.preview import Preview
from sb3_sca.critic.critic import Critic
from sb3_sca.models.compiled.governor import GOVERNED_DISTANCE, Governor
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array


class TrackerConfig(NamedTuple):
    """Distances are the governor's: 1 is the largest distance to a reference that the critic was fitted for."""

    recheck_interval: int = 50  # steps between decisions under a constant reference
    governor_threshold: float = 1.5  # beyond this, the governor also limits a reference that hasn't changed
    arrival_distance: float = 0.05  # within this distance of a constant goal, MPC hands over to lookahead
    reorigin_distance: float = 100.0  # beyond this, MPC's origin moves to the plant, to keep differences accurate
    cautious_steps: int = 50  # after a reset or a rejected estimate, the guide may follow less aggressively


CONFIG = TrackerConfig()


class ReferenceTracker:
    """Serves one plant. In each step, call ``set_reference``, then ``compute_action`` unless ``idle_steps`` > 0.

    A constant reference nearby is left to the critic's one-step lookahead. Any other passes through the governor, and
    through MPC if it moves or if the plant's guide requires that.

    :param critic: MPC's terminal cost. Without one, that cost is zero.
    """

    idle_steps: int
    """For how many steps, starting with this one, lookahead acts on the unchanged reference."""
    feasible_reference: Array
    """The reference as the guide translated it in the latest decision, so that the plant can hold it."""
    unreachable: str | None
    """Why that differs from the user's reference, if it does."""

    def __init__(self, model: PlantModel, guide: Guide, critic: Critic | None = None) -> None:
        self._model = model
        self._guide = guide
        self._goal_indices = list(model.goal_indices)
        self._width = model.n_reference or len(model.goal_indices)
        self.preview = Preview(
            {self._width: "", **guide.forms}, guide.angles, extrapolates_rows=bool(model.goal_indices)
        )
        self.mpc = TrackingMPC(model, guide, critic)
        self._governor = Governor(model, guide.reach)
        self._nominal_parameters = np.array(list(guide.nominal.values()))
        self._condition_indices = [list(guide.nominal).index(name) for name in model.space.names]
        self.reset()

    def reset(self) -> None:
        self.preview.reset()
        self.reset_plan()
        self.feasible_reference = np.zeros(self._width)
        self.unreachable = None
        self._origin = np.zeros(self._width)  # of positions in MPC
        self._cautious_steps = CONFIG.cautious_steps

    def reset_plan(self) -> None:
        """Keep the reference, and discard the plan and the governor's state."""
        self.mpc.reset()
        self._guide.reset()
        self.idle_steps = 0
        self._has_reference_changed = True
        self._is_governed = False

    def warm_up_kernels(self) -> None:
        """Run every kernel once, and reset."""
        model = self._model
        states = model.equilibrium_state[None]
        reference = self._governor.get_achieved_reference(states)
        self.set_reference(np.vstack([reference, reference + 1e-3]))
        self.compute_action(states, model.space.nominal_theta[None], np.zeros(model.n_tangent), 0, is_rejected=False)
        self.reset()

    @property
    def reference(self) -> Array:
        """The user's reference for this step."""
        return self.preview.future[0]

    @property
    def state_reference(self) -> Array:
        """The goal to which this step's state is relative, or the reference entries at the end of that state."""
        reference = self.reference
        return reference[: self._width] if len(reference) >= self._width else self.feasible_reference

    def set_reference(self, reference: ArrayLike | None) -> bool:
        """Begin a step, with a new reference or the remainder of the last. Return whether ``reference`` was finite."""
        has_changed, is_valid = self.preview.set_reference(reference)
        if has_changed:
            self._has_reference_changed = True
            self.idle_steps = 0
        elif self.idle_steps:
            self.idle_steps -= 1
        return is_valid

    def compute_action(
        self, states: Array, theta: Array, disturbance: Array, delay: int, *, is_rejected: bool
    ) -> tuple[Array, Array | None]:
        """Return the states with the governed reference, for lookahead, and MPC's action if that replaces it.

        :param states: One row, relative to the goal ``state_reference``, and predicted ``delay`` steps ahead.
        :param disturbance: The additive model error per step, in δ.
        :param is_rejected: Whether the validity monitor rejects θ.
        """
        self._cautious_steps = CONFIG.cautious_steps if is_rejected else max(self._cautious_steps - 1, 0)
        states = self._to_mpc_frame(states)
        if not self.mpc.needs_plan:
            return states, self.mpc.act(states)

        guide = self._guide
        state = self.mpc.to_tracking_state(states[0])
        parameters = self._nominal_parameters.copy()
        parameters[self._condition_indices] = self._model.space.decode(theta[0])
        named_parameters = dict(zip(guide.nominal, parameters.tolist(), strict=True))
        guide.adapt(named_parameters)
        requested_path = self.preview.get_window(delay + guide.horizon + 1 + guide.margin)[delay:]
        path, self.unreachable = guide.translate(requested_path, state, named_parameters)
        is_translated = path is not requested_path  # a translation changes with the state and η̂, so it can't idle
        self.feasible_reference = path[0, : self._width].copy()
        if self._goal_indices:
            path[:, : self._width] -= self._origin

        achieved_reference = self._governor.get_achieved_reference(states)[0]
        distance = float(self._governor.distance(path[0, : self._width] - achieved_reference))
        self._is_governed = guide.governs and distance > self._get_governor_threshold()
        self._has_reference_changed = False
        if self._needs_mpc(path, distance):
            if guide.governs and guide.reach is None:
                path = self._governor.limit_reference(path, achieved_reference, limit_start=self._is_governed)
            offsets = guide.views(path, state, named_parameters, self._cautious_steps > 0)
            if self.mpc.plan(states, theta, parameters, offsets, disturbance):
                return states, self.mpc.act(states)
        elif not is_translated and not self._is_governed:
            self.idle_steps = CONFIG.recheck_interval

        self.mpc.reset()
        guide.reset()
        target = path[:1, : self._width]
        if self._is_governed:
            target = self._governor.limit_reference(target, achieved_reference, limit_start=True)
        if self._goal_indices:
            states[:, self._goal_indices] -= target
        else:
            states[:, -self._width :] = target
        return states, None

    def _get_governor_threshold(self) -> float:
        """Return the distance beyond which the reference is limited, with hysteresis."""
        if self._is_governed:
            return GOVERNED_DISTANCE
        return 1.0 if self._has_reference_changed else CONFIG.governor_threshold

    def _needs_mpc(self, path: Array, distance: float) -> bool:
        if self._guide.needs_horizon(path.shape[1]) or (self._is_governed and self._guide.reach is not None):
            return True
        if (path != path[0]).any():
            return True
        if not (self.mpc.has_plan and self._goal_indices):
            return False
        return not (distance < CONFIG.arrival_distance and self.preview.is_constant)

    def _to_mpc_frame(self, states: Array) -> Array:
        """Return a copy of ``states`` with positions relative to a nearby origin, which stays fixed during a plan."""
        states = states.copy()
        if not self._goal_indices:
            return states
        goal = self.reference[: self._width]
        if not self.mpc.has_plan:
            self._origin = goal + states[0, self._goal_indices]
        position = states[0, self._goal_indices] + (goal - self._origin)
        if self.mpc.has_plan and self.mpc.needs_plan and self._governor.distance(position) > CONFIG.reorigin_distance:
            self.mpc.move_origin(position)
            self._origin = self._origin + position
            position = np.zeros_like(position)
        states[0, self._goal_indices] = position
        return states
