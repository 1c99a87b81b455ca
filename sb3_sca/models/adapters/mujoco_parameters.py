"""The named parameters of a MuJoCo model, and the fields that result from their values."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import mujoco
import numpy as np

from sb3_sca.models.adapters.attributes import split_index
from sb3_sca.models.adapters.mujoco_quantities import (
    QUANTITIES,
    Fields,
    Part,
    Quantity,
    Selection,
    get_target_ids,
    list_actuator_entries,
    measure_total,
)
from sb3_sca.utils.arrays import Array

_UNIT_ROWS: dict[str, tuple[int, ...] | int] = {  # a row where the quantity is 1, unless that is all ones
    "opt.gravity": (0, 0, -1),
    "geom_friction": (1, 0, 0),
    "pair_friction": (1, 1, 0, 0, 0),
    "actuator_gear": (1, 0, 0, 0, 0, 0),
    "actuator_gainprm": -1,
    "actuator_biasprm": -1,
}


class Parameter(NamedTuple):
    quantity: Quantity
    is_absolute: bool  # False for a ``_scale``
    part: Part | None = None  # None for the whole model

    @property
    def is_entry(self) -> bool:
        """Whether the value is assigned to a single entry of one field."""
        return self.is_absolute and self.quantity.measure is None


def _iter_parts(model: mujoco.MjModel, quantity: Quantity) -> Iterator[tuple[str, Part | None]]:
    """Yield each name prefix of ``quantity`` with its part. An unnamed part of the first kind is named by its id."""
    if not quantity.is_per_part:
        yield "", None
    for kind in quantity.part_kinds:
        object_type = mujoco.mju_str2Type("joint" if kind == "jnt" else kind)
        for part_id in range(1 if kind == "body" else 0, getattr(model, f"n{kind}")):  # body 0 is the world
            name = mujoco.mj_id2name(model, object_type, part_id)
            if name or kind == quantity.part_kinds[0]:
                yield f"{name or part_id}.", Part(kind, part_id)


def list_parameters(model: mujoco.MjModel) -> dict[str, Parameter]:
    """Return every parameter of ``model`` by name, such as ``mass_scale`` or ``torso.mass``, except array elements."""
    parameters: dict[str, Parameter] = {}
    for name, quantity in QUANTITIES.items():
        for prefix, part in _iter_parts(model, quantity):
            for suffix in quantity.suffixes:
                parameters.setdefault(prefix + name + suffix, Parameter(quantity, not suffix, part))
    return parameters


def parse_element(name: str) -> Parameter:
    """Return the parameter for an array element, such as ``model.body_mass[1]``."""
    path, index = split_index(name)
    return Parameter(Quantity((path.rpartition("model.")[2],), entry=index), is_absolute=True)


def resolve_parameters(model: mujoco.MjModel, names: Collection[str]) -> dict[str, Parameter]:
    parameters = list_parameters(model) if names else {}
    return {name: parse_element(name) if name.endswith("]") else parameters[name] for name in names}


def _select_entries(model: mujoco.MjModel, parameter: Parameter) -> Fields:
    """Return a Boolean mask for each field that ``parameter`` changes."""
    quantity = parameter.quantity
    selection = Selection(model, parameter.part, {})
    masks = {field: np.zeros(selection.read_field(field).shape, dtype=bool) for field in quantity.fields}
    if quantity.select_in_actuator:
        for entries in list_actuator_entries(selection, quantity):
            for field, index in entries.items():
                masks[field][index] = True
    else:
        for field, mask in masks.items():
            is_in_part = np.zeros_like(mask)
            is_in_part[selection.get_rows(field)] = True
            mask[quantity.entry] = is_in_part[quantity.entry]
    return {field: mask for field, mask in masks.items() if mask.any()}


def measure_parameter(model: mujoco.MjModel, fields: Fields, parameter: Parameter) -> float:
    """Return the value that ``parameter`` has where ``fields`` replace those of ``model``."""
    quantity = parameter.quantity
    if not parameter.is_absolute:
        return 1.0
    selection = Selection(model, parameter.part, fields)
    if quantity.measure:
        return quantity.measure(selection, quantity)
    (field,) = quantity.fields
    return float(selection.read_field(field)[selection.get_rows(field)][quantity.entry].item())


def resolve_masks(model: mujoco.MjModel, parameters: Mapping[str, Parameter]) -> dict[str, Fields]:
    """Return the masks of ``parameters``, most specific first. A mask omits the entries that an earlier one fixes."""
    selected = {name: _select_entries(model, parameter) for name, parameter in parameters.items()}

    def get_sort_key(name: str) -> tuple[bool, bool, int]:
        entry_count = sum(map(np.count_nonzero, selected[name].values()))
        return not parameters[name].is_entry, parameters[name].part is None, int(entry_count)

    masks: dict[str, Fields] = {}
    for name in sorted(parameters, key=get_sort_key):
        parameter = parameters[name]
        if not selected[name] and parameter.quantity.requirement:
            raise ValueError(f"Changing {name!r} changes nothing. It needs {parameter.quantity.requirement}.")
        for other_name, other_masks in masks.items():
            other = parameters[other_name]
            is_same_quantity = other.quantity == parameter.quantity
            if not (other.is_entry or (is_same_quantity and (other.is_absolute or parameter.is_absolute))):
                continue
            is_duplicate = is_same_quantity and other.part == parameter.part
            for field in selected[name].keys() & other_masks.keys():
                selected[name][field] &= ~other_masks[field]
                is_duplicate |= other.is_entry and not selected[name][field].any()
            if is_duplicate:
                raise ValueError(f"Two parameters set the same value. Keep either {other_name!r} or {name!r}.")
        masks[name] = selected[name]
    return masks


def _assign_from_zero(model: mujoco.MjModel, fields: Fields, parameter: Parameter, masks: Fields, value: float) -> None:
    """Set a quantity that is zero in ``fields``, where no factor can produce ``value``."""
    field, mask = next(iter(masks.items()))
    if parameter.part is None and field.startswith(("dof_", "jnt_")):  # a floating root stays free
        is_included = model.body_parentid[model.jnt_bodyid] > 0
        driven_joints = get_target_ids(model, "jnt")
        is_included[driven_joints[driven_joints >= 0]] = True
        mask = mask & (is_included[model.dof_jntid] if field.startswith("dof_") else is_included)
    np.copyto(fields[field], np.multiply(_UNIT_ROWS.get(field, 1), value), where=mask)


def _compute_total_factor(masses: Array, is_free: Array, value: float) -> float:
    """Return the factor on the masses that no other parameter fixes, with which the total becomes ``value``."""
    total_mass = masses.sum()
    free_mass = masses[is_free].sum()
    fixed_mass = total_mass - free_mass
    if value <= fixed_mass or not free_mass:
        raise ValueError(f"The total mass={value:g} must exceed the {fixed_mass:g} kg of the named parts.")
    return float(1 + (value - total_mass) / free_mass)


def compute_fields(
    model: mujoco.MjModel,
    base: Fields,
    parameters: Mapping[str, Parameter],
    masks: Mapping[str, Fields],
    base_values: Mapping[str, float],
    values: Mapping[str, float],
) -> Fields:
    """Return a copy of ``base`` in which the parameters have ``values``. With ``base_values`` it is bit-identical."""
    fields = {field: array.copy() for field, array in base.items()}
    for name, parameter_masks in masks.items():
        parameter = parameters[name]
        value = values[name]
        if parameter.is_entry:
            ((field, mask),) = parameter_masks.items()
            fields[field][mask] = value
            continue
        if parameter.quantity.measure is measure_total and parameter.is_absolute and parameter.part is None:
            factor = _compute_total_factor(fields["body_mass"], parameter_masks["body_mass"], value)
        elif base_values[name]:
            factor = value / base_values[name]
        else:
            if value and parameter_masks:
                _assign_from_zero(model, fields, parameter, parameter_masks, value)
            continue
        for field, mask in parameter_masks.items():
            np.multiply(fields[field], factor, out=fields[field], where=mask)
    return fields
