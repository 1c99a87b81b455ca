"""Compile a plant's plain Python equations into one native entry point, cached on disk."""

from dataclasses import astuple, dataclass
from typing import Any

import numpy as np
from numba import carray
from numba.core.errors import NumbaError, UnsupportedBytecodeError

from sb3_sca.config.plant import Equation, Plant
from sb3_sca.models.compiled.native import ENTRY_SIGNATURE, as_void, stack, store
from sb3_sca.models.compiled.numba_compat import NumbaClosureCopier
from sb3_sca.utils.closure_capture import hash_code
from sb3_sca.utils.compiling import compile_c_function

# The equations that an entry point runs, as (state, operand) -> output. A state is (x, r).
STEP = 0  # (state, u) -> next state
COST = 1  # (state, u) -> g
LIMITS = 2  # state -> constraints
CRASHED = 3  # state -> 1 or 0
EQUILIBRIUM = 4  # state -> (x*, u*)
FEATURES = 5  # state -> (errors, context)
RETRACT = 6  # (state, δ) -> state
DIFFERENCE = 7  # (state, origin) -> δ
INVARIANT_PARAMETERS = 8  # state -> the symmetry's parameters in its invariant frame
DERIVATIVE = 9  # (state, u) -> ẋ
MEASURE = 10  # state -> y

MAX_STATES = 100
MAX_ACTIONS = 32
MAX_PARAMETERS = 128


@dataclass(frozen=True)
class Sizes:
    """The lengths of a plant's vectors. ``tangent`` is that of δ, and ``outputs`` that of y."""

    x: int
    u: int
    r: int
    tangent: int
    limits: int
    errors: int
    context: int
    outputs: int


@dataclass(frozen=True)
class CompiledPlant:
    entry: Any
    """A C callback with ``ENTRY_SIGNATURE``."""
    sizes: Sizes
    source: Equation
    """The entry point in Python, with the helpers and constants as they were when it was compiled."""


_compiled_plants: dict[str, CompiledPlant] = {}  # by digest; also keeps alive the code that handles point to


def make_parameter_dtype(plant: Plant) -> np.dtype:
    """Return the record type of the equations' ``p``."""
    return np.dtype([(name, np.float64) for name in plant.parameters])


def _count_numbers(values: Any) -> int:
    return sum(map(_count_numbers, values)) if isinstance(values, tuple | list) else int(np.size(values))


def _check_count(plant: Plant, name: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{plant.name!r} has {count} {name}, and the limit is {limit}. Reduce the model.")


def _check_result_size(plant: Plant, equation_name: str, values: Any, size: int) -> None:
    if _count_numbers(values) != size:
        raise ValueError(f"The {equation_name} of {plant.name!r} must give {size} number(s), but gave {values}.")


@np.errstate(all="ignore")  # ``check_finite`` reports NaN later, with the point where it arises
def _infer_sizes(plant: Plant) -> Sizes:
    """Run each equation once in Python, where mistakes give readable errors."""
    rng = np.random.default_rng(0)
    nominal = tuple(parameter.nominal for parameter in plant.parameters.values())
    records = np.rec.array([nominal], dtype=make_parameter_dtype(plant))
    p = records[0]
    x = np.array(plant.start(rng, records)[0] if plant.starts_in_batches else plant.start(rng, p), dtype=float, ndmin=1)
    r = np.array(plant.reference(rng, x, p) if plant.reference else (), dtype=float, ndmin=1)
    equilibrium_state, equilibrium_action = plant.equilibrium(x, r, p)
    u = np.array(equilibrium_action, dtype=float, ndmin=1)
    _check_count(plant, "states", len(x), MAX_STATES)
    _check_count(plant, "references", len(r), MAX_STATES)
    _check_count(plant, "actions", len(u), MAX_ACTIONS)
    _check_count(plant, "parameters", len(plant.parameters), MAX_PARAMETERS)

    n_tangent = _count_numbers(plant.difference(x, x)) if plant.difference else len(x)
    _check_result_size(plant, "derivative", plant.derivative(x, u, p), len(x))
    _check_result_size(plant, "cost", plant.cost(x, u, r, p), 1)
    _check_result_size(plant, "equilibrium", equilibrium_state, len(x))
    if plant.retract:
        _check_result_size(plant, "retract", plant.retract(x, np.zeros(n_tangent)), len(x))
    if plant.crashed:
        _check_result_size(plant, "crashed", plant.crashed(x, r, p), 1)

    default_context_size = 0 if plant.errors else len(x) + len(r)
    n_context = _count_numbers(plant.context(x, r, p)) if plant.context else default_context_size
    n_errors = _count_numbers(plant.errors(x, r, p)) if plant.errors else n_tangent
    n_limits = _count_numbers(plant.limits(x, p)) if plant.limits else 0
    n_outputs = _count_numbers(plant.measure(x, p)) if plant.measure else 0
    if plant.measure and (plant.n_hidden or not n_outputs):
        raise ValueError(f"The measure of {plant.name!r} must give at least one number, and replaces n_hidden.")
    _check_count(plant, "outputs", n_outputs, MAX_STATES)
    return Sizes(len(x), len(u), len(r), n_tangent, n_limits, n_errors, n_context, n_outputs)


def hash_plant(plant: Plant) -> str:
    """Hash everything that determines the plant's behavior."""
    fields = {name: value for name, value in vars(plant).items() if name not in ("draw", "guide")}
    return hash_code([fields, repr(plant.parameters)])


def _return_empty(*args: Any) -> tuple[()]:
    return ()


def _return_false(x: Any, r: Any, p: Any) -> bool:
    return False


def _make_entry_point(plant: Plant, sizes: Sizes) -> Equation:
    """Return the function that runs any one of the plant's equations on raw pointers.

    It is the only definition of the RK4 step and of the critic's errors and context: Numba compiles it, and the ONNX
    export traces it. It can't read ``plant``, so the locals below become its constants, and its loops unroll.
    """
    n_x = sizes.x
    n_u = sizes.u
    n_r = sizes.r
    n_tangent = sizes.tangent
    n_errors = sizes.errors
    n_context = sizes.context
    n_equilibrium = n_x + n_u
    dtype = make_parameter_dtype(plant)
    substeps = plant.substeps
    h = plant.dt / substeps
    derivative = plant.derivative
    cost = plant.cost
    equilibrium = plant.equilibrium
    crashed = plant.crashed or _return_false
    limits = plant.limits or _return_empty
    errors = plant.errors or _return_empty
    context = plant.context or _return_empty
    retract = plant.retract or _return_empty
    difference = plant.difference or _return_empty
    measure = plant.measure or _return_empty
    invariant_parameters = plant.symmetry.seen or _return_empty
    is_euclidean = plant.retract is None
    has_custom_errors = plant.errors is not None
    has_custom_context = plant.context is not None

    def entry(equation: int, state: Any, operand: Any, parameters: Any, out: Any) -> None:
        x = carray(state, n_x)
        r = carray(state, n_x + n_r)[n_x:]
        u = carray(operand, n_u)
        p = carray(as_void(parameters), 1, dtype)[0]
        if equation in (STEP, RETRACT):
            for i in range(n_r):
                out[n_x + i] = r[i]
        if equation == STEP:  # classical Runge-Kutta (RK4)
            x_start = stack(n_x)
            x_stage = stack(n_x)
            x_end = stack(n_x)
            rate = stack(n_x)
            for i in range(n_x):
                x_start[i] = x_stage[i] = x[i]
            for _ in range(substeps):
                for stage in range(4):
                    store(rate, derivative(carray(x_stage, n_x), u, p))
                    weight = h / 3 if stage in (1, 2) else h / 6
                    for i in range(n_x):
                        x_end[i] = (x_end[i] if stage else x_start[i]) + weight * rate[i]
                        x_stage[i] = x_start[i] + (h if stage == 2 else h / 2) * rate[i]
                for i in range(n_x):
                    x_start[i] = x_stage[i] = x_end[i]
            for i in range(n_x):
                out[i] = x_start[i]
        elif equation == DERIVATIVE:
            store(out, derivative(x, u, p))
        elif equation == COST:
            store(out, cost(x, u, r, p))
        elif equation == LIMITS:
            store(out, limits(x, p))
        elif equation == MEASURE:
            store(out, measure(x, p))
        elif equation == INVARIANT_PARAMETERS:
            store(out, invariant_parameters(x, p))
        elif equation == CRASHED:
            store(out, crashed(x, r, p))
        elif equation == EQUILIBRIUM:
            store(out, equilibrium(x, r, p))
        elif equation == FEATURES and has_custom_errors:
            store(out, (errors(x, r, p), context(x, r, p)))
        elif equation == FEATURES:  # by default, the errors are x − x* and the context is (x*, r)
            x_star = stack(n_equilibrium)  # followed by u*
            store(x_star, equilibrium(x, r, p))
            if is_euclidean:
                for i in range(n_x):
                    out[i] = x[i] - x_star[i]
            else:
                store(out, difference(x, carray(x_star, n_x)))
            if has_custom_context:
                store(out, (carray(out, n_errors), context(x, r, p)))
            else:
                for i in range(n_context):
                    out[n_errors + i] = x_star[i] if i < n_x else r[i - n_x]
        elif is_euclidean:
            for i in range(n_x):
                out[i] = state[i] + operand[i] if equation == RETRACT else state[i] - operand[i]
        elif equation == RETRACT:
            store(out, retract(x, carray(operand, n_tangent)))
        else:
            store(out, difference(x, carray(operand, n_x)))

    return entry


def compile_plant(plant: Plant) -> CompiledPlant:
    """Compile the equations with the current values of their helpers and constants."""
    if (plant.retract is None) != (plant.difference is None):
        raise ValueError(f"{plant.name!r} must define both retract and difference, or neither.")
    sizes = _infer_sizes(plant)
    copier = NumbaClosureCopier()
    source, _ = copier.freeze((_make_entry_point(plant, sizes), astuple(sizes)))  # the digest covers every size
    digest = copier.digest
    if digest not in _compiled_plants:
        copier.register_functions()
        try:
            entry = compile_c_function(source, ENTRY_SIGNATURE, digest)
        except (NumbaError, UnsupportedBytecodeError, NotImplementedError) as error:
            details = copier.summarize_error(error)
            raise ValueError(f"Numba can't compile the equations of {plant.name!r}{details}") from None
        _compiled_plants[digest] = CompiledPlant(entry, sizes, source)
    return _compiled_plants[digest]
