"""The physical quantities of a MuJoCo model, as one table over ``mjModel``'s fields."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import mujoco
import numpy as np

from sb3_sca.utils.arrays import Array

Fields = dict[str, Array]
Entries = dict[str, Any]  # a NumPy index into each field

_TRANSMISSIONS = {
    "jnt": (int(mujoco.mjtTrn.mjTRN_JOINT), int(mujoco.mjtTrn.mjTRN_JOINTINPARENT)),
    "tendon": (int(mujoco.mjtTrn.mjTRN_TENDON),),
}


class Part(NamedTuple):
    kind: str  # the prefix of its fields: body, jnt, geom, pair, tendon or actuator
    id: int


def get_target_ids(model: mujoco.MjModel, kind: str) -> Array:
    """Return the id of the ``jnt`` or ``tendon`` that each actuator drives, or -1 if it has another transmission."""
    is_match = (model.actuator_trntype[:, None] == _TRANSMISSIONS[kind]).any(axis=1)
    return np.where(is_match, model.actuator_trnid[:, 0], -1)


class Selection(NamedTuple):
    """One ``part`` of ``model``, or with ``None`` all of it. ``fields`` replace those of ``model``."""

    model: mujoco.MjModel
    part: Part | None
    fields: Fields

    def read_field(self, field: str) -> Array:
        return self.fields[field] if field in self.fields else np.asarray(attrgetter(field)(self.model))

    def get_rows(self, field: str) -> Any:
        """Return a NumPy index of the rows of ``field`` that belong to the part."""
        if self.part is None:
            return ...
        match self.part.kind, field.partition("_")[0]:
            case "jnt", "dof":
                return self.model.dof_jntid == self.part.id
            case "body", "geom":
                return self.model.geom_bodyid == self.part.id
            case ("jnt" | "tendon") as kind, "actuator":
                return get_target_ids(self.model, kind) == self.part.id
            case kind, row_kind:
                return slice(self.part.id, self.part.id + 1) if kind == row_kind else slice(0)

    def find_max(self, field: str, values: Array | None = None) -> float:
        """Return the maximum over the part's rows of ``field``, or of ``values``, which has the same rows."""
        return float((self.read_field(field) if values is None else values)[self.get_rows(field)].max(initial=0))


def _get_actuator_types(model: mujoco.MjModel, index: int) -> tuple[str, str]:
    """Return the ``gaintype`` and ``biastype`` of an actuator, as the XML spells them."""
    gain = mujoco.mjtGain(model.actuator_gaintype[index]).name.removeprefix("mjGAIN_")
    bias = mujoco.mjtBias(model.actuator_biastype[index]).name.removeprefix("mjBIAS_")
    return gain.lower(), bias.lower()


def _select_strength(model: mujoco.MjModel, index: int) -> Entries:
    """The gear also scales an actuator's length, so it is used only where the force doesn't depend on that."""
    gain, bias = _get_actuator_types(model, index)
    inputs = model.actuator_ctrlspec[index]
    is_adhesion = model.actuator_trntype[index] == int(mujoco.mjtTrn.mjTRN_BODY)
    is_voltage_driven = gain == "dcmotor" and inputs == int(mujoco.mjtCtrlInput.mjINPUT_VOLTAGE)
    if ((gain, bias) == ("fixed", "none") and not is_adhesion) or is_voltage_driven:
        return {"actuator_gear": model.actuator_outadr[index]}
    if {gain, bias} & {"dcmotor", "user"} or (gain == "pid" and inputs & int(mujoco.mjtCtrlInput.mjINPUT_FF)):
        raise ValueError(
            f"'gear' can't scale the force of actuator {model.actuator(index).name or index!r} (gaintype={gain}, "
            f"biastype={bias}), as no model field multiplies it. Name the other actuators, or pass a setter."
        )
    return {
        "actuator_gainprm": (index, slice(2, 4) if gain == "muscle" else slice(3)),
        "actuator_biasprm": (index, slice(2, 4) if bias == "muscle" else slice(3)),
        "actuator_forcerange": index,
    }


def _is_servo(model: mujoco.MjModel, index: int) -> bool:
    """Return whether the actuator's ``biasprm`` is (·, −kp, −kv)."""
    is_cylinder = model.actuator_ctrlspec[index] == int(mujoco.mjtCtrlInput.mjINPUT_PRESSURE)
    types = _get_actuator_types(model, index)
    return types in {("fixed", "affine"), ("so3", "so3"), ("pid", "affine")} and not is_cylinder


def _select_kp(model: mujoco.MjModel, index: int) -> Entries:
    if _get_actuator_types(model, index)[0] == "pid":  # its gainprm is ki
        return {"actuator_biasprm": (index, 1)}
    if _is_servo(model, index) and model.actuator_biasprm[index, 1]:
        return {"actuator_biasprm": (index, 1), "actuator_gainprm": (index, 0)}
    return {}


def _select_kv(model: mujoco.MjModel, index: int) -> Entries:
    if _select_kp(model, index):
        return {"actuator_biasprm": (index, 2)}
    if _is_servo(model, index) and model.actuator_biasprm[index, 2]:  # a velocity servo
        return {"actuator_biasprm": (index, 2), "actuator_gainprm": (index, 0)}
    return {"actuator_gainprm": (index, 2)} if _get_actuator_types(model, index) == ("affine", "none") else {}


def _select_force_limits(model: mujoco.MjModel, index: int) -> Entries:
    entries = {"actuator_forcerange": index} if model.actuator_forcelimited[index] else {}
    target_id = model.actuator_trnid[index, 0]
    for kind, transmissions in _TRANSMISSIONS.items():
        if model.actuator_trntype[index] in transmissions and getattr(model, f"{kind}_actfrclimited")[target_id]:
            entries[f"{kind}_actfrcrange"] = target_id
    return entries


def _measure_actuators(selection: Selection, quantity: Quantity) -> float:
    """Return the largest magnitude of the first entry that ``quantity`` selects in each actuator."""
    magnitudes = [0.0]
    for entries in list_actuator_entries(selection, quantity):
        field, index = next(iter(entries.items()))
        magnitudes.append(float(np.abs(selection.read_field(field)[index]).max()))
    return max(magnitudes)


def _read_gears(selection: Selection) -> Array:
    return np.abs(selection.read_field("actuator_gear")[selection.model.actuator_outadr]).max(axis=1)


def _measure_gear(selection: Selection, quantity: Quantity) -> float:
    return selection.find_max("actuator_gear", _read_gears(selection))


def _measure_norm(selection: Selection, quantity: Quantity) -> float:
    return float(np.linalg.norm(selection.read_field(quantity.fields[0])))


def measure_total(selection: Selection, quantity: Quantity) -> float:
    field = quantity.fields[0]
    return float(selection.read_field(field)[selection.get_rows(field)].sum())


def _measure_largest(selection: Selection, quantity: Quantity) -> float:
    """Return the largest linear coefficient of a joint or a tendon, which are the first two fields."""
    return max(map(selection.find_max, quantity.fields[:2]))


def _measure_reflected(selection: Selection, quantity: Quantity) -> float:
    """Like ``_measure_largest``, but a joint also has the third field of its actuators, times their gear squared."""
    model = selection.model
    dof_field, tendon_field, actuator_field = quantity.fields[:3]
    drives_dof = get_target_ids(model, "jnt")[:, None] == model.dof_jntid  # (nactuator, nv)
    reflected = (selection.read_field(actuator_field) * _read_gears(selection) ** 2) @ drives_dof
    joint_value = selection.find_max(dof_field, selection.read_field(dof_field) + reflected)
    return max(joint_value, selection.find_max(tendon_field))


def _measure_friction(selection: Selection, quantity: Quantity) -> float:
    """Return the largest sliding coefficient, without the geoms that can't collide."""
    sliding = {field: selection.read_field(field)[:, 0] for field in quantity.fields[:3]}
    can_collide = (selection.model.geom_contype | selection.model.geom_conaffinity) != 0
    sliding["geom_friction"] = sliding["geom_friction"] * can_collide
    return max(selection.find_max(field, values) for field, values in sliding.items())


class Quantity(NamedTuple):
    """The entries of ``fields`` that change in proportion to one number."""

    fields: tuple[str, ...]
    part_kinds: tuple[str, ...] = ()  # of two parts with the same name, the earlier kind has precedence
    measure: Callable[[Selection, Quantity], float] | None = None  # None if the quantity is a single entry
    entry: Any = ...  # a NumPy index that restricts each field
    select_in_actuator: Callable[[mujoco.MjModel, int], Entries] | None = None  # replaces ``entry``
    requirement: str = ""  # what ``select_in_actuator`` needs in order to select anything
    suffixes: tuple[str, ...] = ("_scale", "")
    is_per_part: bool = False  # whether it has no value for the whole model


def list_actuator_entries(selection: Selection, quantity: Quantity) -> list[Entries]:
    """Return the entries of each of the selected actuators that has ``quantity``."""
    assert quantity.select_in_actuator
    indices = np.arange(selection.model.nactuator)[selection.get_rows("actuator_trnid")]
    return [entries for index in indices.tolist() if (entries := quantity.select_in_actuator(selection.model, index))]


_SERVO_FIELDS = ("actuator_biasprm", "actuator_gainprm")
_JOINT_KINDS = ("jnt", "tendon")

QUANTITIES = {
    "gravity": Quantity(("opt.gravity",), (), _measure_norm, suffixes=("",)),
    "mass": Quantity(("body_mass", "body_inertia"), ("body",), measure_total),
    "inertia": Quantity(("body_inertia",), ("body",), suffixes=("_scale",)),
    "damping": Quantity(
        (
            *("dof_damping", "tendon_damping", "actuator_damping"),
            *("dof_dampingpoly", "tendon_dampingpoly", "actuator_dampingpoly"),
            *("flex_damping", "flex_edgedamping"),
        ),
        _JOINT_KINDS,
        _measure_reflected,
    ),
    "armature": Quantity(("dof_armature", "tendon_armature", "actuator_armature"), _JOINT_KINDS, _measure_reflected),
    "frictionloss": Quantity(("dof_frictionloss", "tendon_frictionloss"), _JOINT_KINDS, _measure_largest),
    "stiffness": Quantity(
        ("jnt_stiffness", "tendon_stiffness", "jnt_stiffnesspoly", "tendon_stiffnesspoly"),
        _JOINT_KINDS,
        _measure_largest,
    ),
    "friction": Quantity(
        ("geom_friction", "pair_friction", "flex_friction", "wrap_capstan", "opt.o_friction"),
        ("geom", "pair", "body"),
        _measure_friction,
    ),
    "gear": Quantity(
        ("actuator_gear", *_SERVO_FIELDS, "actuator_forcerange"),
        ("actuator",),
        _measure_gear,
        select_in_actuator=_select_strength,
        requirement="an actuator",
    ),
    "kp": Quantity(
        _SERVO_FIELDS, ("actuator",), _measure_actuators, select_in_actuator=_select_kp, requirement="a position servo"
    ),
    "kv": Quantity(
        _SERVO_FIELDS,
        ("actuator",),
        _measure_actuators,
        select_in_actuator=_select_kv,
        requirement="a servo or a damper",
    ),
    "force_limit": Quantity(
        ("actuator_forcerange", "jnt_actfrcrange", "tendon_actfrcrange"),
        ("actuator", "jnt"),
        _measure_actuators,
        select_in_actuator=_select_force_limits,
        requirement="an actuator with a forcerange, or with an actuatorfrcrange on its joint or tendon",
    ),
    "viscosity": Quantity(("opt.viscosity",)),
    "density": Quantity(("opt.density",)),
    **{f"wind_{axis}": Quantity(("opt.wind",), entry=index, suffixes=("",)) for index, axis in enumerate("xyz")},
    **{
        f"com_{axis}": Quantity(("body_ipos",), ("body",), entry=(..., index), suffixes=("",), is_per_part=True)
        for index, axis in enumerate("xyz")
    },
}
