"""Torque references for the PMSM: the minimum current that gives the torque, within the voltage limit, at η̂.

Below base speed that is maximum torque per ampere, and above it field weakening. Currents stay among the references
that the critic was fitted on: i_d from −``max_i_d`` to 0, and i_q within ±``max_i_q``.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from sb3_sca.config.tracking import Guide
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel

# The fractions of the limits that a torque reference may use. The remainder is a margin for current control.
_VOLTAGE_FRACTION = 0.93
_CURRENT_FRACTION = 0.95
_GRID_INTERVALS = 12  # of the search along i_d
_GRID_REFINEMENTS = 6
_TORQUE_TOLERANCE = 0.01  # relative; a reference with a larger error is reported as unreachable
_MAX_REFERENCE = 1e6  # [A] or [N·m]; references are clipped to this, so that the search's loss stays accurate


class Drive(NamedTuple):
    resistance: float
    l_d: float
    l_q: float
    flux: float
    pole_pairs: float
    voltage: float
    current_limit: float
    max_i_d: float
    max_i_q: float


@kernel
def _compute_torque_constant(i_d: float, drive: Drive) -> float:
    """Return the torque per unit of i_q [N·m/A]."""
    return 1.5 * drive.pole_pairs * (drive.flux + (drive.l_d - drive.l_q) * i_d)


@kernel
def _clip_i_q(
    i_d: float, i_q: float, omega_el: float, voltage: float, max_i_q: float, drive: Drive
) -> tuple[float, float]:
    """Clip ``i_q`` to the voltage ellipse, then to ±``max_i_q``. Also return the deficit [V²] if ``i_d`` is outside."""
    u_d = drive.resistance * i_d  # at i_q = 0
    u_q = omega_el * (drive.l_d * i_d + drive.flux)
    squared_impedance = drive.resistance**2 + (omega_el * drive.l_q) ** 2 + 1e-18
    center = (u_d * omega_el * drive.l_q - u_q * drive.resistance) / squared_impedance
    margin = voltage**2 - u_d**2 - u_q**2 + squared_impedance * center**2
    half_width = np.sqrt(max(margin, 0.0) / squared_impedance)
    i_q = min(max(i_q, center - half_width), center + half_width)
    return min(max(i_q, -max_i_q), max_i_q), max(-margin, 0.0)


@kernel
def _find_currents(
    target: float, target_i_q: float, is_torque: bool, omega_el: float, drive: Drive
) -> tuple[float, float]:
    """Return the best feasible (i_d, i_q). ``target`` is a torque, or else the i_d that goes with ``target_i_q``."""
    voltage = drive.voltage * (_VOLTAGE_FRACTION if is_torque else 1.0)
    limit = drive.current_limit * (_CURRENT_FRACTION if is_torque else 1.0)
    if not is_torque and np.hypot(target, target_i_q) <= limit:
        i_q, deficit = _clip_i_q(target, target_i_q, omega_el, voltage, limit, drive)
        if i_q == target_i_q and deficit == 0:
            return target, target_i_q
    low, high = (-min(drive.max_i_d, limit), 0.0) if is_torque else (-limit, limit)
    best = (0.0, 0.0)
    min_loss = np.inf
    for _ in range(_GRID_REFINEMENTS):
        spacing = (high - low) / _GRID_INTERVALS
        for k in range(_GRID_INTERVALS + 1):
            i_d = low + k * spacing
            max_i_q = np.sqrt(max(limit**2 - i_d**2, 0.0))
            if is_torque:  # the weights rank the voltage limit first, then the torque, then the current
                constant = _compute_torque_constant(i_d, drive)
                i_q, deficit = _clip_i_q(i_d, target / constant, omega_el, voltage, min(max_i_q, drive.max_i_q), drive)
                loss = np.hypot(i_d, i_q) + 1e3 * abs(target - i_q * constant) + 1e6 * deficit
            else:
                i_q, deficit = _clip_i_q(i_d, target_i_q, omega_el, voltage, max_i_q, drive)
                loss = np.hypot(i_d - target, i_q - target_i_q) + 1e6 * deficit
            if loss < min_loss:
                best = (i_d, i_q)
                min_loss = loss
        low = max(low, best[0] - spacing)
        high = min(high, best[0] + spacing)
    return best


@kernel
def _translate_path(path: Array, speed: float, drive: Drive, currents: Array) -> float:
    """Fill ``currents`` for a ``path`` of torques, (n, 1), or of currents, (n, 2). Return the first row's torque."""
    for k in range(len(path)):
        if k == 0 or path[k, 0] != path[k - 1, 0] or path[k, -1] != path[k - 1, -1]:
            target = min(max(path[k, 0], -_MAX_REFERENCE), _MAX_REFERENCE)
            target_i_q = min(max(path[k, -1], -_MAX_REFERENCE), _MAX_REFERENCE)
            i_dq = _find_currents(target, target_i_q, path.shape[1] == 1, drive.pole_pairs * speed, drive)
        currents[k, 0], currents[k, 1] = i_dq
    return currents[0, 1] * _compute_torque_constant(currents[0, 0], drive)


class PmsmGuide(Guide):
    """Converts torque references, and infeasible current references, to feasible currents."""

    forms: Mapping[int, str] = {1: "a torque"}

    def translate(self, path: Array, state: Array, p: Mapping[str, float]) -> tuple[Array, str | None]:
        speed = state[2]
        currents = np.empty((len(path), 2))
        torque = _translate_path(path, speed, Drive(*(p[name] for name in Drive._fields)), currents)
        reason = None
        if path.shape[1] == 1:
            if abs(torque - path[0, 0]) > _TORQUE_TOLERANCE * max(abs(path[0, 0]), 1.0):
                reason = f"{path[0, 0]:.4g} N·m: the drive gives {torque:.4g} at {speed:.4g} rad/s"
            return currents, reason
        if (currents == path).all():
            return path, None
        if (currents[0] != path[0]).any():
            reason = (
                f"({path[0, 0]:.4g}, {path[0, 1]:.4g}) A: "
                f"the drive holds ({currents[0, 0]:.4g}, {currents[0, 1]:.4g}) at {speed:.4g} rad/s"
            )
        return currents if self.governs else path, reason
