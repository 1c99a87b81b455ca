"""Load a log for a model: on its steps, with scaled actions, and without ground contact and estimator resets."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sb3_sca.config.log_layout import LogLayout
from sb3_sca.config.registry import is_built_in
from sb3_sca.config.tasks import Task
from sb3_sca.logs import flights
from sb3_sca.logs.channels import is_flight
from sb3_sca.logs.columns import split_unit
from sb3_sca.logs.reading import Log, read_log
from sb3_sca.logs.resampling import iter_chunks
from sb3_sca.logs.units import AS_LOGGED
from sb3_sca.models.adapters.factory import get_control_period, make_env
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import match_name

_MAX_ABS_ACTION = 1.5  # a controller's output may exceed its limit of 1 before it is clipped
_MAX_OUT_OF_RANGE_FRACTION = 0.1  # with a `range`, some values may lie outside it, as a disarmed motor's do
_NORMALIZED_UNITS = (*AS_LOGGED, "pu", "p.u.")
_FLIGHT_UNITS = ("m",) * 3 + ("m/s",) * 3 + ("dimensionless",) * 9 + ("rad/s",) * 3
_BUILT_IN_UNITS = {
    "dc-motor": ("rad", "rad/s", "A"),
    "pmsm": ("A", "A", "rad/s"),
    "vehicle": ("m", "rad", "rad", "rad/s", "rad", "1/m"),
}


class DraftModel(PlantModel):
    """A plant model without the feasibility check, which parameters that aren't calibrated yet may fail."""

    def _is_feasible(self, eta: Array) -> Array:
        return np.ones(len(eta), dtype=bool)


def build_log_model(task: Task) -> Model:
    if task.plant:
        return DraftModel(task)
    from sb3_sca.offline.cache import build_model  # imports torch, which takes as much memory as a long log

    return build_model(task)


def get_time_step(model: Model) -> float | None:
    """Return the model's step [s], or ``None`` for an env that doesn't state it."""
    if model.task.plant:
        return model.dt
    with make_env(model.task) as env:
        env.metadata = {}  # `render_fps` is often arbitrary, and must not resample a log
        period = get_control_period(env)
    return period


def _get_measurement_units(model: Model) -> Sequence[str | None]:
    """A user's plant declares its units in ``measurement_names``, as in ``"angle [deg]"``."""
    if is_built_in(model.task.name):
        return _FLIGHT_UNITS if is_flight(model) else _BUILT_IN_UNITS[model.task.name]
    return [split_unit(name)[1] for name in model.measurement_names]


def _check_action_range(model: Model, log: Log, path: Path, layout: LogLayout) -> None:
    """Reject scaled actions that are far outside [−1, 1], or whose headers have an unconverted physical unit."""
    is_outside = ((log.actions > _MAX_ABS_ACTION) | (log.actions < -_MAX_ABS_ACTION)).any(axis=1)
    if layout.actions and layout.actions.range:
        is_invalid = bool(is_outside[log.usable].mean() > _MAX_OUT_OF_RANGE_FRACTION)
        problem = "outside the `range` of the task file"
    else:
        is_converted = layout.actions and (layout.actions.unit or layout.actions.scale != 1)
        has_units = any((split_unit(name)[1] or "1").lower() not in _NORMALIZED_UNITS for name in log.action_columns)
        is_invalid = bool(is_outside.any() or (model.task.plant and has_units and not is_converted))
        problem = "in other units than the model's"
    if is_invalid:
        raise ValueError(
            f"The actions of {path} ({', '.join(log.action_columns)}) are {problem}. Those of {model.task.name} lie "
            f"between {model.action_low} and {model.action_high}. Say which logged values stand for those, as "
            "`log: {actions: {columns: [...], range: [LOW, HIGH]}}`, or choose other columns."
        )


def _match_parameter(model: Model, name: str) -> str:
    candidates = [candidate for candidate in getattr(model, "nominal", ()) if candidate not in model.space.names]
    return match_name(model.task.name, "parameter that a log can give", name, candidates)


def load_log(model: Model, path: Path, measurements: list[str] | None = None, actions: list[str] | None = None) -> Log:
    """Read ``path`` with the layout of the model's task. ``measurements`` and ``actions`` replace its columns."""
    layout = (model.task.log or LogLayout()).with_columns(measurements, actions)
    parameter_names = {key: _match_parameter(model, key) for key in layout.parameters}
    declared = model.plant.parameters if isinstance(model, PlantModel) else {}
    log = read_log(
        path,
        sizes=(model.n_observed - model.n_reference, model.n_action),
        dt=get_time_step(model),
        layout=layout,
        measurement_names=model.measurement_names,
        in_si_units=is_built_in(model.task.name),
        measurement_units=_get_measurement_units(model),
        parameter_units={key: declared[name].unit for key, name in parameter_names.items() if name in declared},
    )
    if not (layout.actions and layout.actions.range):
        for chunk in iter_chunks(len(log.actions)):
            log.actions[chunk] = model.scale_action(log.actions[chunk])
    if is_flight(model):
        log.usable[flights.detect_ground_contact(log.measurements, log.actions, log.dt, layout.clearance)] = False
        log.resets[flights.detect_resets(log.measurements)] = True
    log.resets[~log.usable] = False
    log.usable[log.resets] = False
    if log.usable.sum() < 2:
        reason = "on the ground, or outside `only`" if is_flight(model) else "outside `only`"
        raise ValueError(f"{path} has no steps to use: they are all {reason}. Check the task file's `log` section.")
    _check_action_range(model, log, path, layout)
    for chunk in iter_chunks(len(log.actions)):
        log.actions[chunk] = model.project_action(log.actions[chunk])
    if not np.isfinite(log.measurements).any():
        raise ValueError(f"The columns {', '.join(log.measurement_columns)} of {path} hold no measurement.")
    return replace(log, parameters={parameter_names[key]: values for key, values in log.parameters.items()})
