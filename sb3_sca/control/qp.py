"""Small quadratic programs over the action set: min ½·dᵀ·H·d + gᵀ·d, with u + d in the unit box or the unit disc."""

import numpy as np

from sb3_sca.utils.arrays import Array
from sb3_sca.utils.compiling import kernel


@kernel
def _invert_free_block(hessian: Array, shift: float, active_set: Array, inverse: Array) -> bool:
    """Invert H + shift·I where ``active_set`` is zero, by Gauss-Jordan. Return whether it is positive definite."""
    n = len(active_set)
    for i in range(n):
        for j in range(n):
            inverse[i, j] = 0.0 if active_set[i] or active_set[j] else hessian[i, j] + (shift if i == j else 0.0)
    for k in range(n):
        if active_set[k]:
            continue
        if not inverse[k, k] > 0:
            return False
        inverse_pivot = 1 / inverse[k, k]
        inverse[k, k] = 1.0
        for j in range(n):
            inverse[k, j] *= inverse_pivot
        for i in range(n):
            if i != k:
                factor = inverse[i, k]
                inverse[i, k] = 0.0
                for j in range(n):
                    inverse[i, j] -= factor * inverse[k, j]
    return True


@kernel
def _apply_matrix(matrix: Array, vector: Array, out: Array) -> None:
    for i in range(len(out)):
        out[i] = 0.0
        for j in range(len(vector)):
            out[i] += matrix[i, j] * vector[j]


@kernel
def _compute_dot_product(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total


@kernel
def _solve_in_box(hessian: Array, gradient: Array, u: Array, step: Array, inverse: Array, scratch: Array) -> None:
    """A primal active-set method."""
    n = len(u)
    active_set = scratch[0]  # the bound, ±1, at which a coordinate is fixed, or 0
    residual = scratch[1]  # g + H·d
    direction = scratch[2]  # minus the Newton step
    for i in range(n):
        step[i] = 0.0
        residual[i] = gradient[i]
    for _ in range(8 * n):
        _apply_matrix(inverse, residual, direction)
        step_size = 1.0
        blocking_index = -1
        for i in range(n):
            if abs(u[i] + step[i] - step_size * direction[i]) > 1 and direction[i] != 0:
                step_size = max((u[i] + step[i] + np.sign(direction[i])) / direction[i], 0.0)
                blocking_index = i
        for i in range(n):
            step[i] -= step_size * direction[i]
        _apply_matrix(hessian, step, residual)
        release_index = -1  # the bound with the most negative multiplier
        max_violation = 1e-12
        for i in range(n):
            residual[i] += gradient[i]
            if active_set[i] * residual[i] > max_violation:
                release_index = i
                max_violation = active_set[i] * residual[i]
        if blocking_index >= 0:
            active_set[blocking_index] = -np.sign(direction[blocking_index])
        elif release_index >= 0:
            active_set[release_index] = 0.0
        else:
            return
        _invert_free_block(hessian, 0.0, active_set, inverse)


@kernel
def _solve_in_disc(hessian: Array, gradient: Array, u: Array, step: Array, inverse: Array, scratch: Array) -> None:
    """Newton's method on the multiplier λ in (H + λ·I)·z = H·u − g, ‖z‖ = 1, where z = u + d."""
    n = len(u)
    z = step
    right_side = scratch[1]
    inverse_z = scratch[2]  # (H + λ·I)⁻¹·z
    _apply_matrix(hessian, u, right_side)
    for i in range(n):
        right_side[i] -= gradient[i]
    multiplier = 0.0
    for _ in range(50):
        _apply_matrix(inverse, right_side, z)
        _apply_matrix(inverse, z, inverse_z)
        norm = np.sqrt(_compute_dot_product(z, z))
        if norm <= 1 + 1e-10:
            break
        multiplier += (norm - 1) * norm**2 / _compute_dot_product(z, inverse_z)
        _invert_free_block(hessian, multiplier, scratch[0], inverse)
    if multiplier > 0:  # restrict the inverse to the circle's tangent
        curvature = _compute_dot_product(z, inverse_z)
        for i in range(n):
            for j in range(n):
                inverse[i, j] -= inverse_z[i] * inverse_z[j] / curvature
    for i in range(n):
        step[i] = z[i] / max(norm, 1.0) - u[i]


@kernel
def solve_qp(hessian: Array, gradient: Array, u: Array, is_disc: bool, step: Array, inverse: Array) -> None:
    """Write the minimizer d to ``step``, and −∂d/∂g to ``inverse``. An indefinite H is regularized in place."""
    n = len(u)
    scratch = np.zeros((3, n))
    shift = 1e-12
    for i in range(n):
        shift = max(shift, 1e-2 * abs(hessian[i, i]))
    for _ in range(60):
        if _invert_free_block(hessian, 0.0, scratch[0], inverse):
            break
        for i in range(n):
            hessian[i, i] += shift
        shift *= 3
    if is_disc:
        _solve_in_disc(hessian, gradient, u, step, inverse, scratch)
    else:
        _solve_in_box(hessian, gradient, u, step, inverse, scratch)
