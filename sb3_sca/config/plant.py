"""The public description of a plant."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from sb3_sca.config.conditions import Scale, Source
from sb3_sca.config.tracking import Guide
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import as_count, as_number, count_booleans

Equation = Callable[..., Any]
MAX_SUBSTEPS = 1024


@dataclass(frozen=True)
class Parameter:
    """A number in a plant's equations. With a ``range``, or ``times`` its nominal value, it is a default condition."""

    nominal: float
    unit: str = ""
    range: tuple[float, float] | None = None
    times: tuple[float, float] | None = None
    scale: Scale = "linear"
    source: Source = "transition"

    def __post_init__(self) -> None:
        if count_booleans([self.nominal, self.range, self.times]):
            raise ValueError(f"A parameter's nominal, range and times must be numbers, not booleans: {self}.")


class Frame(NamedTuple):
    """An observation that is invariant under a symmetry.

    Both functions take rows that start with a state, and leave the remaining columns unchanged.
    """

    encode: Callable[[Array], Array]
    decode: Callable[[Array], Array]  # returns one of the states that encode to each row


class Symmetry(NamedTuple):
    """A transformation of the state under which the control problem is invariant."""

    frames: Mapping[str, Frame]  # by name, the smoothest last
    parameters: tuple[str, ...] = ()  # those that transform with the state
    seen: Equation | None = None  # (x, p) -> those parameters in the invariant frame


@dataclass(frozen=True, kw_only=True, eq=False)
class ReferenceSpec:
    """What the plant is asked to follow. By default that is one fixed equilibrium."""

    reference: Equation | None = None
    """(rng, x, p) -> r, drawn at each reset and then every ``reference_steps``"""
    reference_steps: int | None = None
    goal_indices: tuple[int, ...] = ()
    """Instead of ``r``: positions that are measured from a goal, and on which the dynamics don't depend."""
    goal_rate_indices: tuple[int, ...] = ()
    """Those positions' velocities, which are measured relative to a goal that moves smoothly."""
    goal_rate_parameters: tuple[str, ...] = ()
    """Parameters that are velocities along the same axes, and so are measured relative to it too."""
    guide: type[Guide] = Guide
    """How a controller follows references. A subclass can add forms of reference, limits, and feed-forward."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Sensors:
    """What is measured. By default that is the whole state, without noise."""

    measure: Equation | None = None
    """(x, p) -> y: what the sensors give, if that isn't x. The filter estimates x from it."""
    sensor_noise: Sequence[float] | float = 0.0
    """The standard deviation of each number of y, or else of each measured coordinate of δ."""
    n_hidden: int = 0
    """Instead of ``measure``: how many of the last states are not measured."""
    exogenous: tuple[int, ...] = ()
    """Coordinates of δ that are constant in the equations, but set externally, so they may change at any step."""
    measurement_names: tuple[str, ...] = ()
    """In lower case. A log's columns may come in any order if they have these names."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Constraints:
    """State, action and parameter constraints. By default, only actions are limited, to [−1, 1]."""

    limits: Equation | None = None
    """(x, p) -> state constraints, each ≤ 0 and scaled so that 0.01 is 1% over"""
    crashed: Equation | None = None
    """(x, r, p) -> whether the episode ends"""
    feasible: Equation | None = None
    """p -> whether that condition belongs to the family; the fields of p are arrays here"""
    action_set: Literal["box", "disc"] = "box"


@dataclass(frozen=True, kw_only=True, eq=False)
class Geometry:
    """The coordinates that the filter and the critic work in. The defaults suit a state that is a plain vector."""

    errors: Equation | None = None
    """(x, r, p) -> smooth coordinates for the critic that vanish at the equilibrium; x − x* by default"""
    context: Equation | None = None
    """(x, r, p) -> what else the cost-to-go depends on; (x*, r) by default, nothing if ``errors`` is given"""
    retract: Equation | None = None
    """(x, δ) -> x moved by δ, for states on a manifold; x + δ by default"""
    difference: Equation | None = None
    """(y, x) -> the δ that moves x to y; y − x by default"""
    symmetry: Symmetry = field(default_factory=lambda: Symmetry({}))


@dataclass(frozen=True, kw_only=True, eq=False)
class Budgets:
    """How the plant is simulated and fitted."""

    substeps: int = 1
    """RK4 steps in each ``dt``, at least. They are doubled, up to 1024, if the plant is too stiff for them."""
    episode_steps: int = 500
    horizon: int = 250
    """Steps that an optimal trajectory needs to settle."""
    fit: Mapping[str, Any] = field(default_factory=dict)
    """Fit settings that suit this plant better than the general defaults."""
    schedule: Mapping[str, Any] = field(default_factory=lambda: {"kind": "jumps"})
    starts_in_batches: bool = False
    """Whether ``start`` takes an array of n records as ``p``, and returns (n, n_x). That speeds up vector envs."""
    verdict_start: Equation | None = None
    """Like ``start``, for the episodes that validate a fit. Give it if some of ``start``'s states are unrecoverable."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Display:
    """What plots and videos show."""

    tracked: Mapping[str, int] = field(default_factory=dict)
    """The coordinates of δ that make up the tracking error, by label; all by default."""
    tracked_unit: str = ""
    draw: Equation | None = None
    """(figure, x, r, p) draws one frame on a Matplotlib figure; bars of the tracking error by default"""


@dataclass(frozen=True, kw_only=True, eq=False)
class Plant(Display, Budgets, Geometry, Constraints, Sensors, ReferenceSpec):
    """A control problem: minimize Σ αᵏ·cost along ẋ = derivative(x, u, p).

    The eight fields below are required. Each base class adds a group of optional ones, as further keyword arguments.

    Equations take the state ``x``, the action ``u`` in [−1, 1], the reference ``r`` and the parameters ``p`` (by
    attribute, as ``p.mass``). They return tuples of numbers, and Numba compiles them and the helpers that they call.
    ``start``, ``reference``, ``feasible`` and ``draw`` run as ordinary Python.
    """

    name: str
    dt: float
    """[s] The action is held this long."""
    parameters: Mapping[str, Parameter]
    derivative: Equation
    """(x, u, p) -> ẋ"""
    cost: Equation
    """(x, u, r, p) -> g ≥ 0, smooth, and zero at the equilibrium"""
    cost_bound: float | Equation
    """The largest cost short of a crash, or p -> that. The reward is 1 − g / cost_bound."""
    equilibrium: Equation
    """(x, r, p) -> (x*, u*): the state nearest to x that meets the reference, and the action that holds it"""
    start: Equation
    """(rng, p) -> x"""

    def __post_init__(self) -> None:
        if not 0 < as_number(self.dt, f"dt of {self.name!r}") < math.inf:
            raise ValueError(f"dt of {self.name!r} must be a positive number of seconds, not {self.dt}.")
        for name in ("cost_bound", "sensor_noise", "reference_steps", "n_hidden"):
            if count_booleans(getattr(self, name)):
                raise ValueError(f"{name} of {self.name!r} must be a number, not {getattr(self, name)}.")
        for name in ("substeps", "episode_steps", "horizon"):
            object.__setattr__(self, name, as_count(getattr(self, name), f"{name} of {self.name!r}"))
        if self.substeps > MAX_SUBSTEPS:
            raise ValueError(
                f"{self.name!r} has {self.substeps} substeps in each dt of {self.dt:g} s, and the limit is "
                f"{MAX_SUBSTEPS}. Reduce substeps or dt."
            )
