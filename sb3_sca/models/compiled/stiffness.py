"""Choose the number of RK4 substeps per control period from the plant's fastest modes."""

from typing import TYPE_CHECKING

import numpy as np

from sb3_sca.config.plant import MAX_SUBSTEPS
from sb3_sca.utils.arrays import Array

if TYPE_CHECKING:
    from sb3_sca.models.compiled.plant_model import PlantModel

_MAX_ERROR = 0.05  # of a mode over one period; up to this, the plant's declared substeps are kept
_TARGET_ERROR = 0.002  # otherwise they are doubled until the error is below this
_EIGENVALUE_MARGIN = 2.0  # an estimate of η may leave its range, where the plant is faster
_CORNER_COUNT = 32


def _sample_jacobians(model: PlantModel) -> Array:
    """Return ∂ẋ/∂x, (n, n_x, n_x), at initial states. Most η are corners of the ranges, where a plant is fastest."""
    rng = np.random.default_rng(0)
    space = model.space
    n_x = model.n_state - model.n_reference
    corners = space.decode(rng.choice([-1.0, 1.0], (_CORNER_COUNT, len(space))))
    eta = np.vstack([corners[space.is_feasible(corners)], space.sample(rng, 8), space.nominal])
    states = model.sample_starts(rng, eta)
    state_scale = np.abs(states).max(axis=0) + 1e-3
    states += 1e-4 * state_scale * rng.uniform(1, 2, states.shape)  # avoid discontinuities at 0, such as dry friction
    actions = model.project_action(rng.uniform(-1, 1, (len(eta), model.n_action)))

    step_sizes = 1e-7 * state_scale
    perturbed = states[:, None] + step_sizes * np.eye(n_x + 1, model.n_state, k=-1)  # row 0 is unperturbed
    rates = model.derivative(
        perturbed.reshape(-1, model.n_state), actions.repeat(n_x + 1, axis=0), space.encode(eta).repeat(n_x + 1, axis=0)
    ).reshape(len(eta), n_x + 1, n_x)
    with np.errstate(invalid="ignore"):
        return ((rates[:, 1:] - rates[:, :1]) / step_sizes[:n_x, None]).transpose(0, 2, 1)


@np.errstate(all="ignore")
def _compute_rk4_error(modes: Array, substeps: int) -> float:
    """Return RK4's largest error over one period on ẋ = λx, for ``modes`` λ·dt."""
    z = modes / substeps
    approximate = (1 + z + z**2 / 2 + z**3 / 6 + z**4 / 24) ** substeps
    exact = np.exp(modes)
    return float(np.nan_to_num(np.abs(approximate - exact) / np.maximum(np.abs(exact), 1), nan=np.inf).max())


def select_substeps(model: PlantModel) -> int:
    """Return the plant's ``substeps``, doubled as often as its fastest modes need."""
    plant = model.plant
    substeps = plant.substeps
    jacobians = _sample_jacobians(model)
    scaled = plant.dt * jacobians[np.isfinite(jacobians).all(axis=(1, 2))]
    # ‖A⁸‖ ≥ |λ|⁸ shows that most plants aren't stiff, and is cheaper than the eigenvalues.
    if not len(scaled) or np.abs(np.linalg.matrix_power(scaled, 8)).sum(axis=2).max() < 1:
        return substeps
    modes = np.linalg.eigvals(scaled).ravel()
    if _compute_rk4_error(modes, substeps) <= _MAX_ERROR:
        return substeps
    while (
        _compute_rk4_error(modes, substeps) > _TARGET_ERROR
        or _compute_rk4_error(_EIGENVALUE_MARGIN * modes, substeps) > _MAX_ERROR
    ):
        if substeps == MAX_SUBSTEPS:
            raise ValueError(
                f"{plant.name!r} is too stiff: its fastest time constant, {plant.dt / np.abs(modes).max():.2g} s, "
                f"would take more than {MAX_SUBSTEPS} substeps in each dt of {plant.dt:g} s. Check the "
                "parameters' units, shorten dt, or replace the fast state by its steady value."
            )
        substeps = min(2 * substeps, MAX_SUBSTEPS)
    return substeps
