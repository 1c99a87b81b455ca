"""Conditions: the named parameters η that change, with their units and ranges."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.utils.arrays import Array, as_rows
from sb3_sca.utils.settings import as_number, count_booleans, match_name

Scale = Literal["linear", "log"]
Source = Literal["transition", "cost", "constraint"]
MAX_CONDITIONS = 16
_MAX_THETA = 1.5  # an estimate may leave its range by a quarter of the width
_INPUT_MARGIN = 1.5  # in θ
_MAX_SAMPLING_ROUNDS = 2000


def require_ordered(name: str, low: float, high: float) -> None:
    if not low < high:
        problem = "empty" if low == high else "reversed"
        raise ValueError(f"{name}, [{low:g}, {high:g}], is {problem}. Give [low, high].")


@dataclass(frozen=True)
class Condition:
    """One parameter of η, in the plant's unit. ``source`` is the kind of data that identifies it."""

    name: str
    nominal: float
    low: float
    high: float
    unit: str = ""
    scale: Scale = "linear"
    source: Source = "transition"

    def __post_init__(self) -> None:
        require_ordered(f"The range of {self.name!r}", self.low, self.high)
        if self.scale == "log" and min(self.low, self.nominal) <= 0:
            raise ValueError(f"{self.name!r} reaches zero or below, so it needs a linear scale, not a log scale.")


class ConditionSpace:
    """The family of conditions η, and its normalization θ, which maps each range onto [−1, 1] along its scale.

    Users and plants work with η; filters and networks work with θ. Arrays are (..., n_conditions).

    :param owner: The name of the plant or env, for error messages.
    :param feasible: Returns which rows of an (n, n_conditions) array of η belong to the family.
    """

    def __init__(
        self, owner: str, conditions: Sequence[Condition], feasible: Callable[[Array], Array] | None = None
    ) -> None:
        if len(conditions) > MAX_CONDITIONS:
            raise ValueError(
                f"{owner} has {len(conditions)} conditions, and the limit is {MAX_CONDITIONS}. Take the range off the "
                "parameters that matter least, or choose some under `conditions` in the task."
            )
        self.owner = owner
        self.conditions = tuple(conditions)
        self._feasible = feasible
        self.names = tuple(condition.name for condition in conditions)
        if len(set(self.names)) < len(self.names):
            raise ValueError(f"{owner} is given a condition twice, in different letter case: {', '.join(self.names)}.")
        self.nominal = np.array([condition.nominal for condition in conditions], dtype=float)
        self.is_log = np.array([condition.scale == "log" for condition in conditions], dtype=bool)
        low = np.array([condition.low for condition in conditions], dtype=float)
        high = np.array([condition.high for condition in conditions], dtype=float)
        self.center = (self._apply_scale(high) + self._apply_scale(low)) / 2
        self.half_width = (self._apply_scale(high) - self._apply_scale(low)) / 2
        self.nominal_theta = self.encode(self.nominal)

        # Estimates are clipped to theta_bounds, (2, n_conditions), which include θ₀ and keep a positive η positive.
        min_eta = np.where(low > 0, low / 2, -np.inf)
        lower = np.minimum(np.maximum(self.encode(min_eta), -_MAX_THETA), self.nominal_theta)
        upper = np.maximum(_MAX_THETA, self.nominal_theta)
        self.theta_bounds = np.array([lower, upper])
        # A user's η is accepted within wider bounds.
        self._min_input_theta = np.minimum(np.maximum(lower - _INPUT_MARGIN, self.encode(min_eta / 10)), lower)
        self._max_input_theta = upper + _INPUT_MARGIN

    def __len__(self) -> int:
        return len(self.conditions)

    def _apply_scale(self, eta: Array) -> Array:
        """Take the logarithm of the conditions that have a log scale."""
        eta = np.asarray(eta)  # the dtype is object while the ONNX export traces this
        return np.log(eta, out=eta.astype(np.result_type(eta, float)), where=self.is_log)

    def encode(self, eta: Array) -> Array:
        """Convert η to θ."""
        return (self._apply_scale(eta) - self.center) / self.half_width

    def decode(self, theta: Array) -> Array:
        """Convert θ to η."""
        scaled = self.center + self.half_width * theta
        return np.exp(scaled, out=scaled, where=self.is_log)

    def decode_std(self, theta: Array, theta_std: Array) -> Array:
        """Convert a standard deviation of θ to the plant's units, to first order."""
        return theta_std * self.half_width * np.where(self.is_log, self.decode(theta), 1.0)

    def values(self, named: Mapping[str, float]) -> list[float]:
        """Return η for ``{name: value}``. Omitted conditions are nominal; values may lie outside their range."""
        eta = self.nominal.tolist()
        for name, value in named.items():
            index = self.names.index(match_name(self.owner, "condition", name, self.names))
            eta[index] = as_number(value, f"The condition {name!r}")
            is_positive = self.conditions[index].low > 0
            if not math.isfinite(eta[index]) or (is_positive and eta[index] <= 0):
                requirement = "positive" if is_positive else "finite"
                raise ValueError(f"The condition {name!r} must be a {requirement} number, not {value}.")
        return eta

    def vector(self, named: Mapping[str, float]) -> Array:
        """Return ``values(named)`` as an array."""
        return np.array(self.values(named))

    def named(self, eta: Array) -> dict[str, float]:
        """Return ``{name: value}`` for one η."""
        return dict(zip(self.names, eta.tolist(), strict=True))

    def normalize_conditions(self, eta: Mapping[str, Any] | ArrayLike, n: int) -> Array:
        """Validate a user's η and return θ, (n, n_conditions). A value far outside its range suggests a wrong unit."""
        if count_booleans(eta):
            raise ValueError(f"eta must hold numbers, not booleans: {eta!r:.200}.")
        if isinstance(eta, Mapping):
            columns = dict(zip(self.names, self.nominal, strict=True))
            columns |= {match_name(self.owner, "condition", name, self.names): value for name, value in eta.items()}
            eta = np.transpose(np.broadcast_arrays(*columns.values()))
        batch = as_rows(eta, len(self), "conditions")
        if len(batch) not in (1, n):
            raise ValueError(f"Give one condition for all {n} states, or one for each, not {len(batch)}.")
        with np.errstate(invalid="ignore", divide="ignore"):
            theta = self.encode(batch)
        is_valid = (theta >= self._min_input_theta) & (theta <= self._max_input_theta)
        if not is_valid.all():
            row, column = np.argwhere(~is_valid)[0]
            condition = self.conditions[column]
            valid_range = f"[{condition.low:g}, {condition.high:g}] {condition.unit}".strip()
            raise ValueError(
                f"{condition.name} = {batch[row, column]:g} is far outside the range that the critic was fitted for, "
                f"{valid_range}. Check its unit."
            )
        return theta if len(theta) == n else theta.repeat(n, axis=0)

    def is_feasible(self, eta: Array) -> Array:
        return np.ones(len(eta), dtype=bool) if self._feasible is None else self._feasible(eta)

    def sample(self, rng: np.random.Generator, n: int, range_scale: float = 1.0) -> Array:
        """Draw ``n`` feasible η by rejection sampling, with θ uniform within ±``range_scale``."""
        eta = np.empty((n, len(self)))
        pending = np.arange(n)
        for _ in range(_MAX_SAMPLING_ROUNDS):
            eta[pending] = self.decode(rng.uniform(-range_scale, range_scale, (len(pending), len(self))))
            pending = pending[~self.is_feasible(eta[pending])]
            if not len(pending):
                return eta
        ranges = [f"{condition.name} in [{condition.low:g}, {condition.high:g}]" for condition in self.conditions]
        raise ValueError(f"{self.owner} is infeasible almost everywhere with {', '.join(ranges)}. Change the ranges.")
