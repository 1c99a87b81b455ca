"""The quadrotors' ``Guide``: selects the horizon and the flight envelope from the task's limits and from η̂."""

import math
from bisect import bisect
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from sb3_sca.config.plant import Plant
from sb3_sca.config.tracking import MAX_HORIZON, Guide, Tracking
from sb3_sca.plants.quadrotor.governor import DragModel, FlightEnvelope, compute_reference_offsets
from sb3_sca.plants.quadrotor.rigid_body import GRAVITY, invert_thrust_curve
from sb3_sca.plants.quadrotor.tracking_problem import TRACKING_PARAMETERS, make_tracking_plant
from sb3_sca.utils.arrays import Array

DEFAULT_LIMITS = {"tilt": 75.0, "speed": 8.0, "body_rate": 15.0, "min_thrust": 0.0}  # [°], [m/s], [rad/s], [N]


class _GuideConfig(NamedTuple):
    limit_fraction: float = 0.92  # of every limit, for planning; the remainder is a margin for model error
    barrier_weight: float = 10.0
    min_idle_thrust: float = 0.03  # relative to hover; at zero speed, a rotor's thrust has zero derivative
    max_approach_speed: float = 5.0  # [m/s]
    max_braking: float = 4.0  # [m/s²]
    stiffness: float = 50_000.0  # the default of ``Tracking.stiffness``
    uncertain_stiffness: float = 100.0  # the maximum while the estimate is unreliable
    smoothing_cutoff: float = 14.0  # [rad/s]; faster motion of a path isn't fed forward
    replan_interval: float = 0.04  # [s]
    preview_margin: float = 0.12  # [s] beyond the horizon, for the path's derivatives
    horizon: float = 0.3  # [s]
    rotor_lag_count: float = 3.5  # rotor time constants that are added to the horizon
    # A vehicle with less angular acceleration [rad/s²] oscillates about its path unless the horizon is scaled up.
    reference_tilt_acceleration: float = 70.0
    horizon_scales: tuple[float, ...] = (1.0, 1.5, 2.0, 3.0)


_CONFIG = _GuideConfig()


@lru_cache(16)
def _make_derivative_operators(size: int, dt: float) -> Array:
    """Return (3, size, size): maps points to the velocity, acceleration and jerk of their smoothing spline."""
    roughness = np.diff(np.eye(size), 4, axis=0) / (_CONFIG.smoothing_cutoff * dt) ** 4
    operators = [np.linalg.pinv(np.vstack([np.eye(size), roughness]))[:, :size]]
    for _ in range(3):
        operators.append(np.gradient(operators[-1], dt, axis=0, edge_order=2))
    return np.array(operators[1:])


def _make_drag_model(p: Mapping[str, float]) -> DragModel:
    """Approximate all drag at hover as linear."""
    wind = p.get("wind_x", 0.0), p.get("wind_y", 0.0), p.get("wind_z", 0.0)
    rotor_drag = math.sqrt(p["mass"] * GRAVITY / (4 * p["max_thrust"])) * p.get("rotor_drag", 0.0)
    body_drag = p.get("body_drag", 0.0) * math.hypot(*wind)
    return DragModel(wind, (p.get("drag", 0.0) + rotor_drag + body_drag) / p["mass"])


class QuadrotorGuide(Guide):
    """Adds heading references, limits and feed-forward. See ``tracking_problem`` and ``governor``."""

    limit_names = tuple(DEFAULT_LIMITS)
    forms: Mapping[int, str] = {4: "(x, y, z, heading)"}
    angles = (3,)
    restate = staticmethod(make_tracking_plant)
    reach = 1.6  # [m], slightly beyond the plant's initial states

    def __init__(
        self, plant: Plant, nominal: Mapping[str, float], settings: Tracking, limits: Mapping[str, float]
    ) -> None:
        super().__init__(plant, nominal, settings, limits)
        self._set_limits(limits)
        self._stiffness = _CONFIG.stiffness if settings.stiffness is None else settings.stiffness
        min_duration = _CONFIG.horizon + _CONFIG.rotor_lag_count * nominal.get("rotor_lag", 0.0)
        durations = [max(scale * _CONFIG.horizon, min_duration) for scale in _CONFIG.horizon_scales]
        self._horizons = [
            settings.horizon or min(max(round(duration / plant.dt), 4), MAX_HORIZON) for duration in durations
        ]
        self.horizon = self._horizons[0]
        self.margin = max(round(_CONFIG.preview_margin / plant.dt), 3)
        self.plan_every = max(round(_CONFIG.replan_interval / plant.dt), 1)
        if limits:
            self.curvature_every = 1  # the barrier's Hessian changes quickly
        self._operators = {n: _make_derivative_operators(n + 1 + self.margin, plant.dt) for n in self._horizons}
        self.reset()

    def _set_limits(self, limits: Mapping[str, float]) -> None:
        """Check the task's limits, and add the parameters of the tracking problem to ``nominal``."""
        max_thrust = self.nominal["max_thrust"]
        hover_thrust = self.nominal["mass"] * GRAVITY / 4
        maxima = DEFAULT_LIMITS | {"min_thrust": 0.9 * min(hover_thrust, max_thrust)}
        for name, value in limits.items():
            if not (0 < value <= maxima[name] or value == DEFAULT_LIMITS[name]):
                raise ValueError(f"The limit {name!r} must be above 0 and at most {maxima[name]:.4g}, not {value:g}.")
        self._has_limits = bool(limits)
        limits = DEFAULT_LIMITS | dict(limits)
        self._idle_thrust = max(limits["min_thrust"], _CONFIG.min_idle_thrust * hover_thrust)
        self._idle = float(invert_thrust_curve(self._idle_thrust / max_thrust, self.nominal.get("thrust_curve", 0.0)))
        self._max_tilt = _CONFIG.limit_fraction * math.radians(limits["tilt"])
        self._max_speed = _CONFIG.limit_fraction * limits["speed"]
        self._max_rate = _CONFIG.limit_fraction * limits["body_rate"]
        barrier_weight = _CONFIG.barrier_weight if self._has_limits else 0.0
        values = self._idle, math.cos(self._max_tilt), self._max_speed, self._max_rate, barrier_weight
        self.nominal |= zip(TRACKING_PARAMETERS, values, strict=True)

    def reset(self) -> None:
        self._default_heading: float | None = None
        self._horizon_index = 0

    def _compute_vertical_authority(self, p: Mapping[str, float]) -> tuple[float, float]:
        """Return the largest upward and downward accelerations [m/s²] with equal thrust on all rotors."""
        max_thrust = p["max_thrust"] * min(p["rotor1_gain"], p["rotor2_gain"], p["rotor3_gain"], p["rotor4_gain"])
        return 4 * max_thrust / p["mass"] - GRAVITY, GRAVITY - 4 * self._idle_thrust / p["mass"]

    def adapt(self, p: Mapping[str, float]) -> None:
        inertia = p["inertia_scale"] * max(p["inertia_x"], p["inertia_y"])
        max_moment = p["arm"] * p["mass"] * min(self._compute_vertical_authority(p)) / 2
        scale = math.sqrt(_CONFIG.reference_tilt_acceleration * inertia / max(max_moment, 1e-12))
        min_index = bisect(_CONFIG.horizon_scales[:-1], 0.9 * scale)  # a hysteresis of 10%
        max_index = bisect(_CONFIG.horizon_scales[:-1], 1.1 * scale)
        self._horizon_index = min(max(self._horizon_index, min_index), max_index)
        self.horizon = self._horizons[self._horizon_index]

    def needs_horizon(self, width: int) -> bool:
        return width == 4 or self._has_limits

    def _make_envelope(self, p: Mapping[str, float], drag: DragModel, is_uncertain: bool) -> FlightEnvelope:
        upward, downward = self._compute_vertical_authority(p)
        tilt_limited = GRAVITY * math.tan(self._max_tilt)  # these three are horizontal accelerations
        thrust_limited = math.sqrt(max(upward, 0.0) * (upward + 2 * GRAVITY))
        wind_load = drag.coefficient * math.hypot(*drag.wind)
        braking = min(_CONFIG.max_braking, 0.5 * min(max(upward, thrust_limited - wind_load), tilt_limited - wind_load))
        yaw_moment = 0.3 * p["yaw_arm"] * p["mass"] * min(upward, downward)
        return FlightEnvelope(
            dt=self.dt,
            agility=min(self._max_speed / 3, tilt_limited / 20, self._max_rate / 13, 1.0),
            max_speed=self._max_speed,
            max_acceleration=tilt_limited,
            approach_speed=min(_CONFIG.max_approach_speed, 0.85 * self._max_speed) if self.governs else 0.0,
            horizontal_braking=max(braking, 0.1),
            vertical_braking=max(min(braking, 0.5 * upward, 0.5 * downward), 0.1),
            max_turn_rate=self._max_rate / 2,
            yaw_acceleration=max(yaw_moment / (p["inertia_scale"] * p["inertia_z"]), 0.2),
            stiffness=min(self._stiffness, _CONFIG.uncertain_stiffness) if is_uncertain else self._stiffness,
            throttle_exponent=1 / (1 + p.get("thrust_curve", 0.0)),
        )

    def views(self, path: Array, state: Array, p: Mapping[str, float], in_doubt: bool) -> Array:
        if self._default_heading is None or path.shape[1] == 4 or not self.holds_angles:
            self._default_heading = math.atan2(state[9], state[6])
        drag = _make_drag_model(p)
        envelope = self._make_envelope(p, drag, in_doubt)
        operators = self._operators[self.horizon]
        offsets = np.zeros((self.horizon + 1, len(state)))
        compute_reference_offsets(path, state, self._default_heading, drag, operators, envelope, offsets)
        return offsets

    def angles_of(self, states: Array) -> Array:
        return np.arctan2(states[:, 9:10], states[:, 6:7])

    def shown(self, rows: Array) -> Array:
        """Encode the heading as a horizontal unit vector, so that the yaw symmetry rotates it like a position."""
        heading = rows[..., 3:]
        return np.concatenate([rows[..., :3], np.cos(heading), np.sin(heading), 0 * heading], axis=-1)

    def at_rest(self, errors: Array, moving: Array, resting: Array) -> Array:
        rotation = moving[0, 6:15].reshape(3, 3) @ resting[0, 6:15].reshape(3, 3).T
        return np.hstack([errors[:, :3] @ rotation, errors[:, 3:6] @ rotation, errors[:, 6:]])

    def action(self, planned: Array) -> Array:
        return planned + self._idle * (1 - planned)

    def planned(self, action: Array) -> Array:
        return (action - self._idle) / (1 - self._idle)
