"""Lower bounds on any controller's tracking error, from the actuator limits and from the sensor noise."""

import numpy as np
from flight_simulation import DT, SETTLING_STEPS, get_compiled_model, sample_wind
from numba import njit
from scipy.linalg import solve_discrete_are

from sb3_sca.control.linearization import Problem, linearize_trajectory
from sb3_sca.control.riccati import allocate_workspace, roll_out, run_backward_pass
from sb3_sca.plants.quadrotor.rigid_body import SENSOR_NOISE


def compute_sensor_bound():
    """Return the RMS position error [cm] of a steady-state Kalman filter on the position and velocity sensors."""
    measurement_variance = SENSOR_NOISE[0] ** 2
    process_variance = (DT * SENSOR_NOISE[3]) ** 2
    prior_variance = solve_discrete_are(1.0, 1.0, process_variance, measurement_variance).item()
    return 100 * np.sqrt(3 * prior_variance * measurement_variance / (prior_variance + measurement_variance))


@njit(cache=True, error_model="numpy")
def _run_ilqr(handle, problem, states, actions, iterations):
    plant = handle[0]
    start = states[0].copy()
    damping = 100.0
    dynamics_jacobians, cost_expansions, solution = allocate_workspace(plant, len(actions))
    states, actions, values = roll_out(plant, problem, start, (states, actions), solution, 0.0)
    for _ in range(iterations):
        linearize_trajectory(plant, problem, states, actions, dynamics_jacobians, cost_expansions)
        run_backward_pass(plant, 1.0, damping, actions, dynamics_jacobians, cost_expansions, solution)
        step_size = 1.0
        while step_size > 0.01:
            candidate = roll_out(plant, problem, start, (states, actions), solution, step_size)
            if candidate[2][0] < values[0]:
                states, actions, values = candidate
                break
            step_size /= 2
        damping = max(1.0, 5 * damping) if step_size < 0.2 else damping / 3
    return states, actions


def compute_actuator_bound(name, path, seed, flight, iterations=50):
    """Optimize the actions of ``flight`` on the compiled model, with the true wind and payload and no noise.

    The other weights go to zero, so the heading, the tilt and the body rates are free. Return the RMSE [cm].
    """
    model = get_compiled_model(name)
    states = flight.states
    actions = flight.actions[:-1].clip(-1, 1)
    reference_offsets = np.zeros_like(states)
    reference_offsets[:, :3] = -path[: len(states), :3]
    for action_weight in (1e-5, 1e-6, 1e-7):
        weights = {"velocity_weight": 0.0, "rate_weight": action_weight / 30, "action_weight": action_weight}
        p = model.nominal | weights | dict(zip(("wind_x", "wind_y"), sample_wind(seed), strict=False))
        problem = Problem(np.array(list(p.values())), 1.0, 0.0, reference_offsets, np.empty(0), 100)
        states, actions = _run_ilqr(model.kernel_handle, problem, states, actions, iterations)
    return 100 * np.sqrt(((states + reference_offsets)[SETTLING_STEPS:, :3] ** 2).sum(axis=1).mean())
