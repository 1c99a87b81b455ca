"""Write named parameters to a MuJoCo model without losing the edits that its env makes."""

from collections.abc import Callable, Iterable, Mapping
from functools import cache
from operator import attrgetter
from typing import Any

import mujoco
import numpy as np

from sb3_sca.models.adapters.mujoco_parameters import (
    Parameter,
    compute_fields,
    measure_parameter,
    resolve_masks,
    resolve_parameters,
)
from sb3_sca.models.adapters.mujoco_quantities import QUANTITIES, Fields
from sb3_sca.utils.arrays import Array

_MAX_INCREMENT = 0.1  # relative to the edited value
_INERTIAL_FIELDS = ("body_mass", "body_inertia", "actuator_gear", *QUANTITIES["armature"].fields)
_INERTIAL_OUTPUTS = (  # the outputs of mj_setConst that depend on _INERTIAL_FIELDS
    "body_subtreemass",
    "body_invweight0",
    "dof_M0",
    "dof_invweight0",
    "tendon_invweight0",
    "flexedge_invweight0",
    "actuator_acc0",
    "actuator_length0",
)
_FEATURE_FLAGS = {  # MuJoCo ignores each of these fields unless its flag is set
    "body_gravcomp": "flg_gravcomp",
    "geom_surfacevel": "flg_surfacevel",
    "geom_adhesion": "flg_adhesion",
    "pair_adhesion": "flg_adhesion",
}


def _get_body_bounds(model: mujoco.MjModel) -> Array:
    """Return the bodies' rows of ``bvh_aabb``, as ``Batch.expand`` does. The meshes' rows are constant, and many."""
    return model.bvh_aabb[: model.body_bvhnum.sum()]


@cache
def _make_getter(name: str) -> Callable[[mujoco.MjModel], Any]:
    return _get_body_bounds if name == "bvh_aabb" else attrgetter(name)


def read_fields(model: mujoco.MjModel, names: Iterable[str]) -> Fields:
    """Return copies of the named fields. Those of ``MjOption`` are named ``opt.NAME``."""
    return {name: np.array(_make_getter(name)(model)) for name in names}


def write_fields(model: mujoco.MjModel, fields: Fields) -> None:
    for name, array in fields.items():
        if array.ndim:
            _make_getter(name)(model)[...] = array
        else:
            setattr(model.opt if "." in name else model, name.removeprefix("opt."), array.item())


class _FieldViews:
    """Reads and writes a fixed set of fields without looking each array up in the model, which is the main cost."""

    def __init__(self, model: mujoco.MjModel, names: Iterable[str]) -> None:
        self._model = model
        values = {name: _make_getter(name)(model) for name in sorted(names)}
        self._arrays = {name: value for name, value in values.items() if isinstance(value, np.ndarray)}
        self._scalar_names = [name for name in values if name not in self._arrays]

    def __reduce__(self) -> tuple[Any, ...]:  # a deep copy of a view would be detached from the model
        return _FieldViews, (self._model, [*self._arrays, *self._scalar_names])

    def read(self) -> Fields:
        return {name: view.copy() for name, view in self._arrays.items()} | read_fields(self._model, self._scalar_names)

    def write(self, fields: Fields) -> None:
        for name, view in self._arrays.items():
            view[...] = fields[name]
        write_fields(self._model, {name: fields[name] for name in self._scalar_names})

    def take_snapshot(self) -> tuple[bytes, list[float]]:
        """Return a value that compares equal for as long as no field changes."""
        return b"".join(self._arrays.values()), [_make_getter(name)(self._model) for name in self._scalar_names]


def _has_differences(first: Fields, second: Fields, names: Iterable[str]) -> bool:
    return any(first[name].tobytes() != second[name].tobytes() for name in names)


class ModelEditor:
    """Maintains three versions of the fields that the parameters ``names`` affect. Each is replaced, never mutated.

    - ``_base``: the values that the env itself assigned.
    - ``_scaled``: ``compute_fields(base, eta)``.
    - ``_written``: what the model held after the last write. Any difference from it is an edit by the env.
    """

    def __init__(self, model: mujoco.MjModel, names: tuple[str, ...]) -> None:
        self.model = model
        self.names = names
        self._parameters = resolve_parameters(model, names)
        self._masks = resolve_masks(model, self._parameters)
        self._parameter_fields = self._collect_fields(lambda parameter: True)
        self._scale_fields = self._collect_fields(lambda parameter: not parameter.is_absolute)
        self.ambiguous_fields = frozenset[str]()  # where an edit may have read a scaled value

        entry_fields = self._collect_fields(lambda parameter: parameter.is_entry)
        self._setconst_inputs = self._parameter_fields.intersection(_INERTIAL_FIELDS)
        self._setconst_inputs |= entry_fields.intersection(model._setconst_inputs)
        outputs = [name for name in model._setconst_outputs if np.size(getattr(model, name))]
        if self._setconst_inputs.issubset(_INERTIAL_FIELDS):
            derived_fields = [name for name in outputs if name in _INERTIAL_OUTPUTS and self._setconst_inputs]
        else:  # geometry, such as a center of mass, also affects frames and bounding volumes
            derived_fields = [name for name in outputs if name != "eq_data"]
        self._parameter_views = _FieldViews(model, self._parameter_fields)
        self._views = _FieldViews(model, self._parameter_fields.union(derived_fields))
        self._preserved_views = _FieldViews(model, {*outputs, *_FEATURE_FLAGS.values()}.difference(derived_fields))
        for field in entry_fields.intersection(_FEATURE_FLAGS):  # at every η, since a batch shares its flags
            setattr(model, _FEATURE_FLAGS[field], True)

        self._set_base(self._views.read())
        self._scaled = self._base
        self.is_scaled = False  # whether _scaled differs from _base
        self._record_write(self._base)
        self._scratch_data = mujoco.MjData(model)  # on the env's data, mj_setConst would overwrite qpos

    def _collect_fields(self, predicate: Callable[[Parameter], bool]) -> set[str]:
        return {field for name, masks in self._masks.items() if predicate(self._parameters[name]) for field in masks}

    def _record_write(self, fields: Fields) -> None:
        self._written = fields
        self._written_snapshot = self._parameter_views.take_snapshot()

    def _set_base(self, base: Fields) -> None:
        self._base = base
        self.base_values = {name: measure_parameter(self.model, base, self._parameters[name]) for name in self.names}

    def has_parameter_edits(self) -> bool:
        """Return whether the env has edited a field that a parameter scales directly. This runs in every step."""
        return self._parameter_views.take_snapshot() != self._written_snapshot

    def adopt_edits(self, *, allow_increments: bool = False) -> bool:
        """Move the entries that the env has changed since the last write into ``base``. Return whether there are any.

        The new value of a scaled entry doesn't reveal whether it was assigned (``mass = 2``) or computed from the
        scaled value (``mass *= 2``). It is taken as assigned, and its field is added to ``ambiguous_fields``.

        :param allow_increments: Take a small change as computed instead, as in ``mass *= 0.99``. Scaling such an edit
            again in every step would diverge.
        """
        current = self._views.read()
        if not _has_differences(current, self._written, current):
            return False
        base = {}
        for name, written in self._written.items():
            value = current[name]
            previous = self._base[name]
            base[name] = np.where(value == written, previous, value)
            is_ambiguous = (value != written) & (value != previous) & (previous != written)
            if name in self._scale_fields and is_ambiguous.any():
                self.ambiguous_fields |= {name}
            if allow_increments and value.dtype.kind == "f":
                limit = np.minimum(_MAX_INCREMENT * np.abs(written), np.abs(value - previous))
                is_increment = is_ambiguous & (np.abs(value - written) < limit)
                np.divide(previous * value, written, out=base[name], where=is_increment)
        self._set_base(base)
        self._record_write(current)
        return True

    def set_values(self, values: Mapping[str, float]) -> None:
        """Compute the scaled fields for the parameter ``values``, and write them."""
        model = self.model
        self._scaled = compute_fields(model, self._base, self._parameters, self._masks, self.base_values, values)
        self.is_scaled = _has_differences(self._scaled, self._base, self._parameter_fields)
        self.write_scaled()
        if _has_differences(self._scaled, self._base, self._setconst_inputs):
            preserved = self._preserved_views.read()  # such as weld poses that the env has edited
            try:
                mujoco.mj_setConst(model, self._scratch_data)
            except mujoco.FatalError as error:
                raise ValueError(f"MuJoCo can't apply {dict(values)} to the compiled model: {error}") from None
            self._preserved_views.write(preserved)
            self._scaled = self._views.read()
            self._record_write(self._scaled)

    def write_scaled(self) -> None:
        self._views.write(self._scaled)
        self._record_write(self._scaled)

    def write_base(self) -> None:
        self._views.write(self._base)
        self._record_write(self._base)
