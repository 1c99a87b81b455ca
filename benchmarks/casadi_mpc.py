"""Warm-started nonlinear MPC of quadrotors in CasADi, with the structure-exploiting solver Fatrop."""

import math

import casadi as ca
import numpy as np

DT = 0.01


def _build_stage_function(nominal, names, node_seconds):
    """Return (x, a, reference, η and bias) -> (x after ``node_seconds``, cost), for ``quadrotor-airframe``."""
    x = ca.SX.sym("x", 22)
    a = ca.SX.sym("a", 4)
    reference = ca.SX.sym("reference", 7)
    eta = ca.SX.sym("eta", len(names))
    bias = ca.SX.sym("bias", 6)
    p = nominal | dict(zip(names, ca.vertsplit(eta), strict=True))
    max_thrusts = p["max_thrust"] * ca.vertcat(*(p[f"rotor{i}_gain"] for i in range(1, 5)))
    inertia = ca.DM([p[f"inertia_{axis}"] for axis in "xyz"])
    wind = ca.vertcat(p["wind_x"], p["wind_y"], 0)
    command = (a + 1) / 2
    decay = math.exp(-node_seconds / p["rotor_lag"])
    speeds = command + (x[18:] - command) * (1 - decay) * p["rotor_lag"] / node_seconds  # the mean over the node
    thrusts = max_thrusts * speeds**2
    arm = p["arm"] / math.sqrt(2)
    moment = ca.vertcat(
        arm * (thrusts[3] - thrusts[1] - thrusts[0] + thrusts[2]),
        arm * (thrusts[0] - thrusts[2] + thrusts[3] - thrusts[1]),
        p["yaw_arm"] * (thrusts[0] + thrusts[2] - thrusts[1] - thrusts[3]),
    )

    def compute_derivative(x):
        attitude = ca.reshape(x[6:15], 3, 3).T
        omega = x[15:]
        air_velocity = attitude.T @ (wind - x[3:6])
        air_force = ca.sqrt(ca.sumsqr(air_velocity) + 1e-6) * (
            p["body_drag"] * air_velocity + ca.vertcat(0, 0, p["axial_body_drag"] * air_velocity[2])
        )
        aerodynamic_moment = ca.DM.zeros(3)
        for i, rotor_position in enumerate(arm * np.array([[1, 1, 0], [-1, 1, 0], [-1, -1, 0], [1, -1, 0]])):
            rotor_air_velocity = air_velocity - ca.cross(omega, rotor_position)
            drag_scale = speeds[i] * ca.sqrt(max_thrusts[i] / p["max_thrust"]) / 4
            lift = p["translational_lift"] / 4 * ca.sumsqr(rotor_air_velocity[:2])
            axial = drag_scale * p["axial_drag"] * rotor_air_velocity[2] - lift
            rotor_force = drag_scale * p["rotor_drag"] * rotor_air_velocity + ca.vertcat(0, 0, axial)
            air_force = air_force + rotor_force
            aerodynamic_moment = aerodynamic_moment + ca.cross(rotor_position, rotor_force)
        force = p["drag"] * (wind - x[3:6]) + attitude @ air_force - ca.sum1(thrusts) * attitude[:, 2]
        return ca.vertcat(
            x[3:6],
            ca.DM([0, 0, 9.81]) + force / p["mass"] + bias[:3],
            ca.vec((attitude @ ca.skew(omega)).T),
            (moment + aerodynamic_moment - ca.cross(omega, inertia * omega)) / inertia + bias[3:],
        )

    midpoint = x[:18] + node_seconds / 2 * compute_derivative(x[:18])
    rigid_body_state = x[:18] + node_seconds * compute_derivative(midpoint)
    hover_action = 2 * ca.sqrt(p["mass"] * 9.81 / 4 / max_thrusts) - 1
    heading_error = x[9] * ca.cos(reference[3]) - x[6] * ca.sin(reference[3])
    weights = ca.SX.sym("weights", 3)  # of position, of motion and of the action
    cost = (
        weights[0] * ca.sumsqr(x[:3] - reference[:3]) + 6 * heading_error**2 + weights[2] * ca.sumsqr(a - hover_action)
    )
    cost += weights[1] * (0.05 * ca.sumsqr(x[3:6] - reference[4:]) + 0.02 * ca.sumsqr(x[15:18]))
    next_state = ca.vertcat(rigid_body_state, command + (x[18:] - command) * decay)
    return ca.Function("stage", [x, a, reference, ca.vertcat(eta, bias, weights)], [next_state, cost], {"cse": True})


class PathMpc:
    """Follows a path for an X frame whose commands set the rotors' speeds, over 40 nodes of two steps each.

    :param weights: Of position, of motion and of the action. The defaults are those that sb3-sca uses near a path.
    """

    NODE_COUNT = 40

    def __init__(self, model, weights=(1000.0, 0.02, 0.14)):
        n = self.NODE_COUNT
        self._weights = weights
        self._dt = model.dt
        stage = _build_stage_function(model.nominal, model.space.names, 2 * model.dt)
        start = ca.SX.sym("start", 22)
        path = ca.SX.sym("path", 7, n)
        parameters = ca.SX.sym("parameters", stage.size1_in(3))
        xs = ca.SX.sym("x", 22, n + 1)
        us = ca.SX.sym("u", 4, n)
        variables = []
        constraints = []
        cost = 0
        for k in range(n):
            next_state, stage_cost = stage(xs[:, k], us[:, k], path[:, k], parameters)
            variables += [xs[:, k], us[:, k]]
            cost = cost + 0.98**k * stage_cost
            constraints.append(xs[:, k + 1] - next_state)
            if k == 0:  # Fatrop expects a stage's dynamics before its other constraints
                constraints.append(xs[:, 0] - start)
        problem_parameters = ca.vertcat(start, ca.vec(path), parameters)
        problem = {
            "x": ca.vertcat(*variables, xs[:, -1]),
            "f": cost,
            "g": ca.vertcat(*constraints),
            "p": problem_parameters,
        }
        options = {"structure_detection": "auto", "equality": [True] * problem["g"].numel(), "print_time": False}
        fatrop = {"print_level": 0, "tol": 1e-2, "mu_init": 1e-3, "max_iter": 10}
        self._solve = ca.nlpsol("mpc", "fatrop", problem, options | {"fatrop": fatrop})
        self._bound = np.r_[np.tile(np.r_[[np.inf] * 22, [1] * 4], n), [np.inf] * 22]
        self._warm_start = None

    def __call__(self, state, eta, bias, path):
        """``bias`` is the estimator's disturbance per step. ``path`` has one row of (x, y, z, heading) per step."""
        if self._warm_start is None:
            self._warm_start = np.r_[np.tile(np.r_[state, 2 * state[18:] - 1], self.NODE_COUNT), state]
        references = np.hstack([path, np.gradient(path[:, :3], self._dt, axis=0)])[: 2 * self.NODE_COUNT : 2]
        problem_parameters = np.r_[
            state, references.ravel(), eta, bias[3:6] / self._dt, bias[9:12] / self._dt, self._weights
        ]
        solution = np.ravel(
            self._solve(x0=self._warm_start, p=problem_parameters, lbx=-self._bound, ubx=self._bound, lbg=0, ubg=0)["x"]
        )
        self._warm_start = (solution + np.r_[solution[26:], solution[-26:]]) / 2  # shifted by half a node
        return solution[22:26]
