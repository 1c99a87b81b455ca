"""Reference tracking: a task's settings, and the hooks through which a plant customizes the tracking MPC."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat

from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import Settings, make_unknown_name_error

if TYPE_CHECKING:
    from sb3_sca.config.plant import Plant

MAX_HORIZON = 500  # steps
MAX_ABS_VALUE = 1e9  # of a reference; a state relative to a larger goal would lose its precision


class Tracking(Settings):
    """A task file's ``tracking``. None of it changes the critic."""

    governor: bool = True
    horizon: Annotated[int, Field(ge=2, le=MAX_HORIZON)] | None = None
    """The MPC horizon in steps. The critic is the terminal cost."""
    stiffness: NonNegativeFloat | None = None
    """The weight of small tracking errors relative to the task's cost, if the plant's guide supports one."""


class Guide:
    """Converts references to the tracking MPC's problem. The defaults suit any plant; ``Plant.guide`` sets a subclass.

    :param nominal: The task's values of the plant's parameters.
    :param limits: The task's ``limits``.
    """

    limit_names: tuple[str, ...] = ()
    forms: Mapping[int, str] = {}
    """A description of each additional reference width that is accepted."""
    angles: tuple[int, ...] = ()
    """The columns of a reference that wrap around [rad]."""
    holds_angles = True
    """Whether the ``angles`` keep their last values when a path omits them."""
    reach: float | None = None
    """The largest goal distance that the critic handles without MPC. If set, ``views`` must limit far references."""
    restate: Callable[[Plant], Plant] | None = None
    """Returns the plant that the MPC optimizes, if it differs from the task's. Its ``errors`` must be the critic's."""
    plan_every = 1  # steps
    curvature_every = 12  # steps of a plan between Hessians of the cost
    margin = 1  # rows that ``views`` needs beyond the horizon

    def __init__(
        self, plant: Plant, nominal: Mapping[str, float], settings: Tracking, limits: Mapping[str, float]
    ) -> None:
        for name in limits:
            if name not in self.limit_names:
                raise make_unknown_name_error(plant.name, "limit", name, self.limit_names)
        self.dt = plant.dt
        self._position_indices = plant.goal_indices
        self._velocity_indices = plant.goal_rate_indices
        self.nominal = dict(nominal)
        """The parameters of the MPC's plant, starting with the task's."""
        self.horizon = settings.horizon or max(plant.horizon // 5, 2)
        self.governs = settings.governor

    def reset(self) -> None:
        """Clear any state from the previous path."""

    def adapt(self, p: Mapping[str, float]) -> None:
        """Set the ``horizon`` of the next plan, if it depends on the estimate."""

    def needs_horizon(self, width: int) -> bool:
        """Return whether even a constant reference of this ``width`` needs the MPC."""
        return False

    def translate(self, path: Array, state: Array, p: Mapping[str, float]) -> tuple[Array, str | None]:
        """Return feasible references in the form that ``views`` takes, and the reason if the first was limited."""
        return path, None

    def views(self, path: Array, state: Array, p: Mapping[str, float], in_doubt: bool) -> Array:
        """Return the offsets, (horizon + 1, n_state), that make the cost track ``path``.

        The MPC evaluates the cost of step k at (x, 0) + offsets[k].

        :param path: ``horizon + 1 + margin`` references. Goals are in the coordinates of ``state``.
        :param in_doubt: Whether the validity monitor rejects the estimate, which calls for less aggressive tracking.
        """
        row_count = self.horizon + 1
        offsets = np.zeros((row_count, len(state)))
        if not self._position_indices:
            offsets[:, -path.shape[1] :] = path[:row_count]
            return offsets
        offsets[:, self._position_indices] = -path[:row_count]
        if self._velocity_indices:
            offsets[:, self._velocity_indices] = (path[:row_count] - path[1:]) / self.dt
        return offsets

    def angles_of(self, states: Array) -> Array:
        """Return the values of the ``angles`` in ``states``, (n, len(angles))."""
        return states[:, :0]

    def shown(self, rows: Array) -> Array:
        """Return references (..., width) in the encoding of an env's observation."""
        return rows

    def at_rest(self, errors: Array, moving: Array, resting: Array) -> Array:
        """Return the δ from the ``resting`` state that needs the same correction as ``errors`` from ``moving``."""
        return errors

    def action(self, planned: Array) -> Array:
        """Convert an action of the MPC's plant to the task's action."""
        return planned

    def planned(self, action: Array) -> Array:
        """Invert ``action``."""
        return action
