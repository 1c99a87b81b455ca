"""The weights P of the terminal cost ½·δᵀ·P·δ, which is the cost-to-go of the problem linearized at its equilibrium."""

import numpy as np

from sb3_sca.control.linearization import Problem, linearize_trajectory
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array

_DOUBLING_COUNT = 10  # P covers 2¹⁰ steps


def _solve_riccati_equation(jacobians: Array, hessians: Array, discount: float) -> Array:
    """Solve a batch of discounted discrete algebraic Riccati equations by the structured doubling algorithm.

    SciPy's solver takes one system at a time, is several times slower, and rejects uncontrollable marginal modes.

    :param jacobians: (batch_size, n_z, n_x): [A B]ᵀ.
    :param hessians: (batch_size, n_z, n_z): [[Q, Sᵀ], [S, R]].
    """
    n_x = jacobians.shape[2]
    a, b = np.split(np.sqrt(discount) * jacobians.mT, [n_x], axis=2)
    s = hessians[:, n_x:, :n_x]
    r_inverse = np.linalg.inv(hessians[:, n_x:, n_x:] + 1e-9 * np.eye(b.shape[2]))  # R may be singular
    g = b @ r_inverse @ b.mT
    p = hessians[:, :n_x, :n_x] - s.mT @ r_inverse @ s
    a = a - b @ r_inverse @ s
    identity = np.eye(n_x)
    for _ in range(_DOUBLING_COUNT):
        w = np.linalg.inv(identity + g @ p)
        a_w = a @ w
        g = g + a_w @ g @ a.mT
        p = p + a.mT @ p @ w @ a
        a = a_w @ a
    return p


def compute_riccati_weights(model: PlantModel, states: Array, theta: Array) -> Array:
    """Return P, (batch_size, n_tangent, n_tangent), at the nearest equilibria. P is zero where there is no solution."""
    equilibria, actions = model.equilibrium(states, theta)
    actions = model.project_action(actions)
    plant = model.kernel_handle[0]
    batch_size = len(states)
    parameters = np.asarray(model.parameters(model.space.decode(theta))).view(float).reshape(batch_size, -1)
    n_z = model.n_tangent + model.n_action
    jacobians = np.empty((batch_size, 1, n_z, model.n_tangent))
    expansions = np.empty((batch_size, 1, n_z + 1, n_z))
    for i in range(batch_size):
        problem = Problem(parameters[i], model.discount, 0.0, np.empty((0, 0)), np.empty(0), hessian_interval=1)
        linearize_trajectory(plant, problem, equilibria[i : i + 1], actions[i : i + 1], jacobians[i], expansions[i])
    with np.errstate(all="ignore"):
        try:
            weights = _solve_riccati_equation(jacobians[:, 0], expansions[:, 0, :-1], model.discount)
        except np.linalg.LinAlgError:  # one singular system fails the whole batch, so solve them separately
            if batch_size == 1:
                return np.zeros((1, model.n_tangent, model.n_tangent))
            return np.vstack([compute_riccati_weights(model, states[[i]], theta[[i]]) for i in range(batch_size)])
    weights[~np.isfinite(weights).all(axis=(1, 2))] = 0.0
    return weights
