"""Pendulum-v1's optimal episode cost, by dynamic programming on a grid. It shares no code with sb3-sca."""

import numpy as np
from numba import njit

ANGLE_COUNT = 200
SPEED_COUNT = 161
TORQUE_COUNT = 17
STEPS = 200


@njit(cache=True)
def step_pendulum(angle, speed, torque, g, m, length):
    cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 0.001 * torque**2
    speed = min(max(speed + 0.05 * (1.5 * g / length * np.sin(angle) + 3 * torque / (m * length**2)), -8.0), 8.0)
    return angle + 0.05 * speed, speed, cost


@njit(cache=True)
def interpolate(values, angle, speed):
    row = angle / (2 * np.pi) % 1 * ANGLE_COUNT
    column = min((speed + 8) / 16 * (SPEED_COUNT - 1), SPEED_COUNT - 1.000001)
    i = int(row) % ANGLE_COUNT
    j = int(column)
    a = row % 1
    b = column % 1
    k = (i + 1) % ANGLE_COUNT
    return (1 - a) * ((1 - b) * values[i, j] + b * values[i, j + 1]) + a * (
        (1 - b) * values[k, j] + b * values[k, j + 1]
    )


@njit(cache=True)
def compute_optimal_costs(starts, g, m, length):
    """Return the cost of following the finite-horizon optimal policy from each (angle, speed)."""
    value_tables = np.zeros((STEPS + 1, ANGLE_COUNT, SPEED_COUNT))
    torques = np.linspace(-2, 2, TORQUE_COUNT)
    transitions = np.empty((ANGLE_COUNT, SPEED_COUNT, TORQUE_COUNT, 3))
    for i, j, k in np.ndindex(ANGLE_COUNT, SPEED_COUNT, TORQUE_COUNT):
        transitions[i, j, k] = step_pendulum(
            2 * np.pi * i / ANGLE_COUNT, 16 * j / (SPEED_COUNT - 1) - 8, torques[k], g, m, length
        )
    for steps_left in range(1, STEPS + 1):
        next_values = value_tables[steps_left - 1]
        for i, j in np.ndindex(ANGLE_COUNT, SPEED_COUNT):
            best = np.inf
            for k in range(TORQUE_COUNT):
                best = min(
                    best,
                    transitions[i, j, k, 2]
                    + interpolate(next_values, transitions[i, j, k, 0], transitions[i, j, k, 1]),
                )
            value_tables[steps_left, i, j] = best
    totals = np.zeros(len(starts))
    for case in range(len(starts)):
        angle, speed = starts[case]
        for steps_left in range(STEPS - 1, -1, -1):
            candidates = [step_pendulum(angle, speed, torque, g, m, length) for torque in np.linspace(-2, 2, 81)]
            q_values = np.array([cost + interpolate(value_tables[steps_left], a, s) for a, s, cost in candidates])
            angle, speed, cost = candidates[q_values.argmin()]
            totals[case] += cost
    return totals
