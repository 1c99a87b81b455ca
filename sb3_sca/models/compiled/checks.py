"""Check a plant's equations for non-finite values and for a false equilibrium, over its initial states and η."""

import numpy as np

from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.utils.arrays import Array

_SAMPLE_COUNT = 128
_DRIFT_STEPS = 3  # enough for a wrong force to change a position
_DRIFT_TOLERANCE = 0.005  # relative to the typical motion over those steps; allows for rounded constants
_COST_TOLERANCE = 0.01  # relative to the typical cost


def _sample_inputs(model: PlantModel) -> tuple[Array, Array, Array]:
    """Return (initial states, actions, θ) from a fixed seed."""
    rng = np.random.default_rng(0)
    eta = model.space.sample(rng, _SAMPLE_COUNT)
    actions = model.project_action(rng.uniform(-1, 1, (_SAMPLE_COUNT, model.n_action)))
    return model.sample_starts(rng, eta), actions, model.space.encode(eta)


def _format_array(values: Array) -> str:
    return np.array2string(values, separator=", ", threshold=24, max_line_width=999, formatter={"all": "{:.4g}".format})


def _format_point(model: PlantModel, state: Array, action: Array, theta: Array) -> str:
    x, reference = np.split(state, [model.n_state - model.n_reference])
    parts = [f"x = {_format_array(x)}", f"u = {_format_array(action)}"]
    if len(reference):
        parts.append(f"r = {_format_array(reference)}")
    parts += [f"{name} = {value:.4g}" for name, value in model.space.named(model.space.decode(theta)).items()]
    return ", ".join(parts)


def check_finite(model: PlantModel) -> None:
    """Raise a ``ValueError`` if an equation gives NaN or infinity at an initial state. Simulation needs only this."""
    states, actions, theta = _sample_inputs(model)
    results = {
        "start or reference": states,
        "derivative": model.predict(states, actions, theta),
        "cost": model.cost(states, actions, theta)[:, None],
        "limits": model.limits(states, theta),
        "measure": model.predict_measurement(states, theta)[0],
        "equilibrium": np.hstack(model.equilibrium(states, theta)),
        "errors or context": model.features(states, theta, np.float64),
    }
    for name, values in results.items():
        is_finite = np.isfinite(values).all(axis=1)
        if not is_finite.all():
            i = is_finite.argmin()
            preposition = "within a step from" if name == "derivative" else "at"
            raise ValueError(
                f"The {name} of {model.plant.name!r} gives NaN or infinity {preposition} "
                f"{_format_point(model, states[i], actions[i], theta[i])}. Guard its roots, logarithms and divisions, "
                "as in np.sqrt(max(x[0], 0.0)), or narrow the ranges."
            )


def _predict_errors(model: PlantModel, states: Array, actions: Array, theta: Array) -> Array:
    """Return the critic's errors after ``_DRIFT_STEPS`` steps under constant ``actions``."""
    for _ in range(_DRIFT_STEPS):
        states = model.predict(states, actions, theta)
    return model.compute_errors(states, theta)


def _check_equilibrium(model: PlantModel) -> None:
    """Test the critic's errors instead of x, so that a state which the task leaves free, such as an angle, may move."""
    states, actions, theta = _sample_inputs(model)
    equilibria, equilibrium_actions = model.equilibrium(states, theta)
    initial_errors = model.compute_errors(states, theta)
    equilibrium_errors = model.compute_errors(equilibria, theta)
    typical_motion = np.abs(np.nan_to_num(_predict_errors(model, states, actions, theta) - initial_errors)).mean(axis=0)
    is_admissible = np.isclose(model.project_action(equilibrium_actions), equilibrium_actions).all(axis=1)

    def check_zero(values: Array, tolerance: Array | float, problem: str) -> None:
        # An inadmissible u* means that the condition's range is too wide.
        excess = np.nan_to_num(np.abs(values) / (tolerance + 1e-9), nan=np.inf).max(axis=1) * is_admissible
        i = excess.argmax()
        if excess[i] > 1:
            raise ValueError(
                f"The equilibrium of {model.plant.name!r} {problem.format(_format_array(values[i]))}, for "
                f"{_format_point(model, equilibria[i], equilibrium_actions[i], theta[i])}. It must give the state and "
                "the action at which the plant rests at no cost, under every condition."
            )

    check_zero(
        _predict_errors(model, equilibria, equilibrium_actions, theta) - equilibrium_errors,
        _DRIFT_TOLERANCE * typical_motion,
        "isn't one: held there, the plant's errors move by {} in three steps",
    )
    check_zero(
        equilibrium_errors,
        _DRIFT_TOLERANCE * (np.abs(initial_errors).mean(axis=0) + typical_motion),
        "has the errors {}, which must vanish there",
    )
    check_zero(
        model.cost(equilibria, equilibrium_actions, theta)[:, None],
        _COST_TOLERANCE * np.abs(model.cost(states, actions, theta)).mean(),
        "has the cost {}, which must vanish there (charge for u − u*, not for u)",
    )


def check_plant(model: PlantModel) -> None:
    """Raise a ``ValueError`` that names the equation and the point, if ``model`` can't be fitted."""
    check_finite(model)
    _check_equilibrium(model)
