"""Training labels for the critic: the optimal cost-to-go J* and its derivatives, along optimal trajectories.

The state distribution ν consists of states on those trajectories, spaced geometrically in time over the first part of
the horizon. Most trajectories begin at the plant's initial states. For a fraction ``fit.near_share``, the deviation
from the equilibrium is scaled by a factor that is log-uniform in [0.02, 1], and for a fifth by a factor of up to 1.6.
About a third of all initial states are then perturbed by a random action.

The terminal cost is the Riccati cost-to-go. Without it, a mode that is slower than the horizon, such as a quadrotor's
yaw rate, would be undervalued and underdamped. It also allows a shorter horizon if x_N is near the equilibrium.
"""

from functools import partial
from typing import NamedTuple

import numpy as np

from sb3_sca.models.compiled.kernels import EPSILON
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.plants.ilqr import Trajectory, optimize_trajectory
from sb3_sca.offline.plants.terminal import compute_riccati_weights
from sb3_sca.utils.arrays import Array

_SHORT_HORIZON_FRACTION = 0.6  # of the plant's horizon, which is tried first
_MAX_TERMINAL_COST_FRACTION = 0.01  # of the total cost; above it, the full horizon is solved
_LABELS_PER_TRAJECTORY = 24
_LABELED_HORIZON_FRACTION = 0.45  # later states are all near the equilibrium
_PERTURBATION_PROBABILITY = 0.35
_MAX_PERTURBATION_STEPS = 10
_MAX_PERTURBED_COST_RATIO = 4.0  # to the highest initial stage cost; an unstable plant may not recover from more


class Labels(NamedTuple):
    """J* at n states, and its directional derivatives in feature space."""

    features: Array  # (n, n_features)
    values: Array  # (n,)
    directions: Array  # (n, n_action + n_tangent, n_features)
    directional_derivatives: Array  # (n, n_action + n_tangent)
    deviations: Array  # (n, n_tangent): x − x*


def _sample_initial_states(model: PlantModel, rng: np.random.Generator, eta: Array) -> Array:
    count = len(eta)
    states = model.sample_starts(rng, eta)
    equilibria, _ = model.equilibrium(states, model.space.encode(eta))
    selector = rng.random(count)
    scale = np.where(selector > 0.8, rng.uniform(1.0, 1.6, count), 1.0)
    scale = np.where(selector < model.task.fit.near_share, 0.02 ** rng.random(count), scale)
    return model.retract(equilibria, scale[:, None] * model.difference(states, equilibria))


def _perturb_states(model: PlantModel, rng: np.random.Generator, states: Array, theta: Array) -> Array:
    """Apply a random action for a few steps, because a suboptimal controller leaves the optimal trajectories."""
    count = len(states)
    is_perturbed = rng.random(count) < _PERTURBATION_PROBABILITY
    step_counts = is_perturbed * rng.integers(1, _MAX_PERTURBATION_STEPS + 1, count)
    actions = model.project_action(rng.uniform(-1, 1, (count, model.n_action)))
    equilibrium_actions = model.project_action(model.get_equilibrium_action(states, theta))
    max_cost = _MAX_PERTURBED_COST_RATIO * model.cost(states, equilibrium_actions, theta).max()
    for k in range(_MAX_PERTURBATION_STEPS):
        next_states = model.predict(states, actions, theta)
        accepted = (k < step_counts) & ~model.crashed(next_states, theta)
        accepted &= (model.limits(next_states, theta) <= 0).all(axis=1)
        accepted &= model.cost(next_states, equilibrium_actions, theta) <= max_cost
        states = np.where(accepted[:, None], next_states, states)
    return states


def _solve_trajectory(model: PlantModel, start: Array, theta: Array, terminal: Array) -> Trajectory:
    solve = partial(
        optimize_trajectory, model, start, theta, tolerance=1e-5, terminal=terminal, max_tolerance_scale=30.0
    )
    if terminal.any():
        horizon = int(_SHORT_HORIZON_FRACTION * model.plant.horizon) + 1
        trajectory = solve(horizon)
        if model.discount**horizon * trajectory.values[-1] <= _MAX_TERMINAL_COST_FRACTION * trajectory.values[0]:
            return trajectory
    return solve(model.plant.horizon)


def _compute_feature_jacobians(model: PlantModel, states: Array, theta: Array, features: Array) -> Array:
    """Return (∂features/∂δ)ᵀ, (n, n_tangent, n_features), by forward differences."""
    size = model.n_tangent
    perturbed = model.retract(states.repeat(size, axis=0), np.tile(EPSILON * np.eye(size), (len(states), 1)))
    perturbed_features = model.features(perturbed, theta.repeat(size, axis=0), np.float64)
    return (perturbed_features.reshape(len(states), size, -1) - features[:, None]) / EPSILON


def _extract_labels(model: PlantModel, rng: np.random.Generator, trajectory: Trajectory, theta: Array) -> Labels:
    quantiles = (np.arange(_LABELS_PER_TRAJECTORY) + rng.random()) / _LABELS_PER_TRAJECTORY
    last_step = _LABELED_HORIZON_FRACTION * model.plant.horizon
    steps = np.unique(((last_step / 4 + 1) ** quantiles * 4 - 4).astype(int))
    states = trajectory.states[steps]
    theta = np.tile(theta, (len(steps), 1))
    features = model.features(states, theta, np.float64)
    # Along the rows of L⁻¹·Bᵀ, where Q_uu = L·Lᵀ, half the squared derivative error is one-step lookahead's regret.
    previous = np.maximum(steps - 1, 0)
    cholesky_factors = np.linalg.cholesky(trajectory.action_hessians[previous])
    action_directions = np.linalg.solve(cholesky_factors, trajectory.action_jacobians[previous])
    state_directions = np.tile(np.eye(model.n_tangent), (len(steps), 1, 1))
    directions = np.concatenate([action_directions, state_directions], axis=1)
    return Labels(
        features,
        trajectory.values[steps],
        directions @ _compute_feature_jacobians(model, states, theta, features),
        (directions @ trajectory.costates[steps, :, None])[:, :, 0],
        model.difference(states, model.equilibrium(states, theta)[0]),
    )


def concatenate_labels(batches: list[Labels]) -> Labels:
    return Labels(*(np.concatenate(arrays, dtype=np.float32) for arrays in zip(*batches, strict=True)))


def generate_labels(
    model: PlantModel, seed: np.random.SeedSequence, count: int, fixed_theta: Array | None
) -> tuple[Labels, int]:
    """Solve ``count`` trajectories, at ``fixed_theta`` or at sampled conditions. Return (labels, number converged)."""
    rng = np.random.default_rng(seed)
    if fixed_theta is None:
        eta = model.space.sample(
            rng, count, range_scale=1.04
        )  # slightly beyond the ranges, for accuracy at their bounds
    else:
        eta = np.tile(model.space.decode(fixed_theta), (count, 1))
    thetas = model.space.encode(eta)
    starts = _perturb_states(model, rng, _sample_initial_states(model, rng, eta), thetas)
    batches = []
    for start, theta, terminal in zip(starts, thetas, compute_riccati_weights(model, starts, thetas), strict=True):
        trajectory = _solve_trajectory(model, start, theta, terminal)
        if trajectory.converged:
            batches.append(_extract_labels(model, rng, trajectory, theta))
    if len(batches) < count / 2:
        raise ValueError(
            f"The trajectory optimiser solved only {len(batches)} of {count} cases of {model.task.name}. "
            "Check that the plant can be controlled over the whole of each range, and that its cost is smooth."
        )
    return concatenate_labels(batches), len(batches)
