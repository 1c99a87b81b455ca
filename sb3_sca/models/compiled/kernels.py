"""Batched Numba kernels that work on any compiled plant.

They call the plant's equations through a function pointer in its ``HANDLE``, so they are compiled once for all plants.
``handle`` is an array of one such record, ``plant`` is that record, and ``p`` is the plant's parameter vector.
Loops are element-wise, since Numba's slice assignments are slow to compile and to run.
"""

from typing import Any

import numpy as np

from sb3_sca.config.conditions import MAX_CONDITIONS
from sb3_sca.models.compiled.compiler import (
    COST,
    CRASHED,
    DIFFERENCE,
    FEATURES,
    INVARIANT_PARAMETERS,
    LIMITS,
    MAX_PARAMETERS,
    MEASURE,
    RETRACT,
    STEP,
)
from sb3_sca.models.compiled.native import call
from sb3_sca.models.model import ACTIVITY_BAND
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import interruptible, kernel

EPSILON = 1e-6  # the step of forward differences
_MAX_STATE = 1e18  # beyond this, a simulation has diverged; its square still fits float32
_SIZES = ("n_state", "n_action", "n_tangent", "n_limits", "n_signals", "n_features", "n_conditions", "n_parameters")
HANDLE = np.dtype(
    [
        ("entry", np.int64),  # the address of the compiled entry point
        ("disc", np.int64),  # whether the action set is the unit disc, instead of a box
        ("has_symmetry_parameters", np.int64),
        *((name, np.int64) for name in _SIZES),  # n_features counts errors and context, but not θ
        ("nominal", np.float64, MAX_PARAMETERS),
        ("parameter_index", np.int64, MAX_CONDITIONS),  # of each condition in p
        ("symmetry_index", np.int64, MAX_CONDITIONS),  # of each condition in ``Symmetry.parameters``, or −1
        ("is_log", np.int64, MAX_CONDITIONS),  # this and the next two are as in ``ConditionSpace``
        ("center", np.float64, MAX_CONDITIONS),
        ("half_width", np.float64, MAX_CONDITIONS),
    ]
)


@kernel
def copy_nominal_parameters(plant: Any) -> Array:
    """Return a new ``p`` at η₀."""
    return plant.nominal[: plant.n_parameters].copy()


@kernel
def set_condition(plant: Any, j: int, theta: float, p: Array) -> None:
    """Decode ``theta`` as condition ``j``, and write it to ``p``."""
    scaled = plant.center[j] + plant.half_width[j] * theta
    p[plant.parameter_index[j]] = np.exp(scaled) if plant.is_log[j] else scaled


@kernel
def set_conditions(plant: Any, theta: Array, p: Array) -> None:
    for j in range(plant.n_conditions):
        set_condition(plant, j, theta[j], p)


@kernel
def project_action(plant: Any, u: Array) -> None:
    """Project ``u`` onto the action set, in place."""
    squared_norm = 0.0
    for j in range(len(u)):
        squared_norm += u[j] ** 2
    for j in range(len(u)):
        u[j] = u[j] / max(np.sqrt(squared_norm), 1.0) if plant.disc else min(max(u[j], -1.0), 1.0)


@interruptible
@kernel
def evaluate(handle: Array, equation: int, states: Array, operands: Array, theta: Array, output_size: int) -> Array:
    """Run one ``equation`` on each row of ``states`` and ``operands``. An empty ``theta`` means η₀."""
    plant = handle[0]
    p = copy_nominal_parameters(plant)
    out = np.empty((len(states), output_size))
    for i in range(len(states)):
        if len(theta):
            set_conditions(plant, theta[i], p)
        call(plant.entry, equation, states[i], operands[i], p, out[i])
    return out


@kernel
def write_features(plant: Any, state: Array, theta: Array, p: Array, scratch: Array, features: Array) -> None:
    """Write the critic's input: errors, context, and θ in the symmetry's invariant frame. The export traces this."""
    call(plant.entry, FEATURES, state, state, p, scratch)
    for j in range(plant.n_features):
        features[j] = scratch[j]
    if plant.has_symmetry_parameters:
        call(plant.entry, INVARIANT_PARAMETERS, state, state, p, scratch)
    for j in range(plant.n_conditions):
        k = plant.symmetry_index[j]
        if k < 0:
            features[plant.n_features + j] = theta[j]
        else:
            scaled = np.log(scratch[k]) if plant.is_log[j] else scratch[k]
            features[plant.n_features + j] = (scaled - plant.center[j]) / plant.half_width[j]


@interruptible
@kernel
def compute_features(handle: Array, states: Array, theta: Array, out: Array) -> Array:
    plant = handle[0]
    p = copy_nominal_parameters(plant)
    scratch = np.empty(plant.n_features + plant.n_parameters)
    for i in range(len(states)):
        set_conditions(plant, theta[i], p)
        write_features(plant, states[i], theta[i], p, scratch, out[i])
    return out


@interruptible
@kernel
def evaluate_actions(handle: Array, states: Array, actions: Array, theta: Array) -> tuple[Array, Array, Array, Array]:
    """Return the fields of ``Outcomes`` for ``actions`` (n, m, n_action)."""
    plant = handle[0]
    n, m, _ = actions.shape
    features = np.empty((n, m, plant.n_features + plant.n_conditions), dtype=np.float32)
    cost = np.empty((n, m))
    limits = np.empty((n, m, plant.n_limits))
    terminal = np.empty((n, m), dtype=np.bool_)
    p = copy_nominal_parameters(plant)
    next_state = np.empty(plant.n_state)
    scratch = np.empty(plant.n_features + plant.n_parameters)
    for i in range(n):
        set_conditions(plant, theta[i], p)
        state = states[i]
        for k in range(m):
            u = actions[i, k]
            call(plant.entry, STEP, state, u, p, next_state)
            call(plant.entry, COST, state, u, p, scratch)
            cost[i, k] = scratch[0]
            call(plant.entry, CRASHED, next_state, u, p, scratch)
            terminal[i, k] = scratch[0] > 0
            if plant.n_limits:
                call(plant.entry, LIMITS, next_state, u, p, limits[i, k])
            write_features(plant, next_state, theta[i], p, scratch, features[i, k])
    return features, cost, limits, terminal


@kernel
def _step_with_signals(plant: Any, state: Array, u: Array, p: Array, next_state: Array, signals: Array) -> None:
    call(plant.entry, STEP, state, u, p, next_state)
    if plant.n_signals:
        call(plant.entry, COST, state, u, p, signals)
        call(plant.entry, LIMITS, next_state, u, p, signals[1:])
        for k in range(1, plant.n_signals):
            signals[k] += ACTIVITY_BAND


@kernel
def linearize_within_kernel(handle: Array, states: Array, actions: Array, theta: Array) -> tuple[Array, Array, Array]:
    """Return the next states, the signals, and their forward-difference Jacobian, as in ``Linearization``."""
    plant = handle[0]
    n = len(states)
    n_tangent = plant.n_tangent
    n_signals = plant.n_signals
    next_states = np.empty((n, plant.n_state))
    signals = np.empty((n, n_signals))
    jacobian = np.empty((n, n_tangent + n_signals, n_tangent + plant.n_conditions))
    p = copy_nominal_parameters(plant)
    delta = np.zeros(n_tangent)
    next_delta = np.empty(n_tangent)
    perturbed_state = np.empty(plant.n_state)
    perturbed_next_state = np.empty(plant.n_state)
    perturbed_signals = np.empty(n_signals)
    for i in range(n):
        set_conditions(plant, theta[i], p)
        state = states[i]
        u = actions[i]
        next_state = next_states[i]
        _step_with_signals(plant, state, u, p, next_state, signals[i])
        for j in range(jacobian.shape[2]):
            if j < n_tangent:
                delta[j] = EPSILON
                call(plant.entry, RETRACT, state, delta, p, perturbed_state)
                delta[j] = 0.0
                _step_with_signals(plant, perturbed_state, u, p, perturbed_next_state, perturbed_signals)
            else:
                set_condition(plant, j - n_tangent, theta[i, j - n_tangent] + EPSILON, p)
                _step_with_signals(plant, state, u, p, perturbed_next_state, perturbed_signals)
                set_condition(plant, j - n_tangent, theta[i, j - n_tangent], p)
            call(plant.entry, DIFFERENCE, perturbed_next_state, next_state, p, next_delta)
            for k in range(n_tangent):
                jacobian[i, k, j] = next_delta[k] * (1 / EPSILON)
            for k in range(n_signals):
                jacobian[i, n_tangent + k, j] = (perturbed_signals[k] - signals[i, k]) * (1 / EPSILON)
    return next_states, signals, jacobian


linearize = interruptible(linearize_within_kernel)  # for calls from Python


@interruptible
@kernel
def predict_measurement(handle: Array, states: Array, theta: Array, n_outputs: int) -> tuple[Array, Array]:
    """Return the measurement map's y, and its forward-difference Jacobian with respect to (δ, θ)."""
    plant = handle[0]
    outputs = np.empty((len(states), n_outputs))
    jacobian = np.empty((len(states), n_outputs, plant.n_tangent + plant.n_conditions))
    p = copy_nominal_parameters(plant)
    perturbation = np.zeros(jacobian.shape[2])
    perturbed_state = np.empty(plant.n_state)
    perturbed_output = np.empty(n_outputs)
    for i in range(len(states)):
        set_conditions(plant, theta[i], p)
        call(plant.entry, MEASURE, states[i], perturbed_state, p, outputs[i])
        for j in range(len(perturbation)):
            perturbation[j] = EPSILON
            call(plant.entry, RETRACT, states[i], perturbation, p, perturbed_state)
            for k in range(plant.n_conditions):
                set_condition(plant, k, theta[i, k] + perturbation[plant.n_tangent + k], p)
            call(plant.entry, MEASURE, perturbed_state, perturbed_state, p, perturbed_output)
            perturbation[j] = 0.0
            for k in range(n_outputs):
                jacobian[i, k, j] = (perturbed_output[k] - outputs[i, k]) / EPSILON
    return outputs, jacobian


@interruptible
@kernel
def simulate(
    handle: Array, states: Array, actions: Array, eta: Array, disturbance: Array, noise: Array, cost_bound: float
) -> tuple[Array, Array, Array, Array]:
    """Advance ``states`` in place under the true ``eta``. Return (noisy states, cost, limits, crashed).

    ``disturbance`` and ``noise`` are (n, n_tangent), or empty. A step that diverges is a crash, and keeps its state.
    """
    plant = handle[0]
    n = len(states)
    noisy_states = np.empty((n, plant.n_state), dtype=np.float32)
    cost = np.empty(n)
    limits = np.empty((n, plant.n_limits))
    crashed = np.empty(n, dtype=np.bool_)
    p = copy_nominal_parameters(plant)
    u = np.empty(plant.n_action)
    out = np.empty(plant.n_state)
    for i in range(n):
        state = states[i]
        for j in range(plant.n_conditions):
            p[plant.parameter_index[j]] = eta[i, j]
        for j in range(len(u)):
            u[j] = actions[i, j]
            if not np.isfinite(u[j]):
                raise ValueError("The action must be finite, but holds NaN or infinity.")
        project_action(plant, u)

        call(plant.entry, COST, state, u, p, out)
        has_diverged = not abs(out[0]) < _MAX_STATE**2  # also true for NaN
        cost[i] = cost_bound if has_diverged else out[0]
        call(plant.entry, STEP, state, u, p, out)
        for j in range(len(out)):
            has_diverged |= not abs(out[j]) < _MAX_STATE
        if not has_diverged:
            if len(disturbance):
                call(plant.entry, RETRACT, out, disturbance[i], p, state)
            else:
                for j in range(len(out)):
                    state[j] = out[j]

        call(plant.entry, CRASHED, state, u, p, out)
        crashed[i] = has_diverged or out[0] > 0
        if plant.n_limits:
            call(plant.entry, LIMITS, state, u, p, limits[i])
        if len(noise):
            call(plant.entry, RETRACT, state, noise[i], p, out)
        for j in range(len(out)):
            noisy_states[i, j] = out[j] if len(noise) else state[j]
    return noisy_states, cost, limits, crashed
