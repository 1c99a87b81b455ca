"""Current control of a permanent-magnet synchronous motor: ``pmsm``, ``sca/PMSM-v0``.

| State | Meaning                                   | Unit  |
|-------|-------------------------------------------|-------|
| 0:2   | i_d, i_q                                  | A     |
| 2     | mechanical speed ω, imposed from outside  | rad/s |

The reference is (i_d*, i_q*), and ``Controller`` also takes a torque. The action is (u_d, u_q) / ``voltage``, in the
unit disc. The nominal values are those of gym-electric-motor's default PMSM.
"""

from typing import Any

import numpy as np

from sb3_sca.config.plant import Parameter, Plant
from sb3_sca.plants.pmsm_torque import PmsmGuide
from sb3_sca.utils.arrays import Array, Vector

_MAX_STEADY_ACTION = 0.9  # the fraction of the voltage that a sampled reference may need


def compute_steady_action(i_dq: Array, omega: float, p: Any) -> tuple[Any, Any]:
    """Return the action that keeps the currents ``i_dq`` constant at the speed ``omega``."""
    omega_el = p.pole_pairs * omega
    u_d = p.resistance * i_dq[0] - omega_el * p.l_q * i_dq[1]
    u_q = p.resistance * i_dq[1] + omega_el * (p.l_d * i_dq[0] + p.flux)
    return u_d / p.voltage, u_q / p.voltage


def compute_derivative(x: Array, u: Array, p: Any) -> Vector:
    u_eq = compute_steady_action(x, x[2], p)
    return p.voltage * (u[0] - u_eq[0]) / p.l_d, p.voltage * (u[1] - u_eq[1]) / p.l_q, 0.0


def compute_cost(x: Array, u: Array, r: Array, p: Any) -> float:
    u_eq = compute_steady_action(r, x[2], p)
    error = ((x[0] - r[0]) ** 2 + (x[1] - r[1]) ** 2) / p.current_scale**2
    return error + p.action_weight * ((u[0] - u_eq[0]) ** 2 + (u[1] - u_eq[1]) ** 2)


def compute_cost_bound(p: Any) -> float:
    return ((p.current_limit + np.hypot(p.max_i_d, p.max_i_q)) / p.current_scale) ** 2 + 4 * p.action_weight


def sample_reference(rng: np.random.Generator, x: Array, p: Any) -> Array:
    candidates = rng.uniform((-p.max_i_d, -p.max_i_q), (0.0, p.max_i_q), (256, 2))
    action_norms = np.hypot(*compute_steady_action(candidates.T, x[2], p))
    return candidates[np.maximum(action_norms, _MAX_STEADY_ACTION).argmin()]  # the first feasible candidate


def sample_start(rng: np.random.Generator, p: Any) -> Array:
    """Sample a speed, and the steady state of a random reference at that speed."""
    x = np.array([0.0, 0.0, rng.uniform(-p.max_speed, p.max_speed)])
    x[:2] = sample_reference(rng, x, p)
    return x


def is_feasible(p: Any) -> Array:
    """Return whether field weakening leaves some feasible reference at ``max_speed``."""
    i_d = -np.minimum(p.flux / p.l_d, p.max_i_d)
    return np.hypot(*compute_steady_action(np.array([i_d, 0 * i_d]), p.max_speed, p)) <= _MAX_STEADY_ACTION


PLANT = Plant(
    name="pmsm",
    dt=1e-4,
    parameters={
        "resistance": Parameter(18e-3, "Ω", times=(0.7, 2.0)),
        "l_d": Parameter(0.37e-3, "H", times=(0.6, 1.2)),
        "l_q": Parameter(1.2e-3, "H", times=(0.5, 1.2)),
        "flux": Parameter(0.066, "Wb", times=(0.75, 1.1)),
        "pole_pairs": Parameter(3),
        "voltage": Parameter(150.0, "V"),
        "current_limit": Parameter(400.0, "A", source="constraint"),
        "max_speed": Parameter(300.0, "rad/s"),
        "max_i_d": Parameter(150.0, "A"),
        "max_i_q": Parameter(200.0, "A"),
        "current_scale": Parameter(100.0, "A", source="cost"),
        "action_weight": Parameter(0.01, source="cost"),
    },
    derivative=compute_derivative,
    cost=compute_cost,
    cost_bound=compute_cost_bound,
    equilibrium=lambda x, r, p: ((r[0], r[1], x[2]), compute_steady_action(r, x[2], p)),
    start=sample_start,
    reference=sample_reference,
    reference_steps=80,
    guide=PmsmGuide,
    limits=lambda x, p: (np.hypot(x[0], x[1]) / p.current_limit - 1,),
    feasible=is_feasible,
    errors=lambda x, r, p: (x[0] - r[0], x[1] - r[1]),
    context=lambda x, r, p: (x[2], r[0], r[1], compute_steady_action(r, x[2], p)),
    sensor_noise=(0.5, 0.5, 0.0),
    exogenous=(2,),
    action_set="disc",
    episode_steps=400,
    horizon=100,
    measurement_names=("i_d", "i_q", "omega"),
    tracked={"i_d": 0, "i_q": 1},
    tracked_unit="A",
)
