"""The adapter for MuJoCo envs, from Gymnasium or from other packages."""

import warnings
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import Any, Literal

import gymnasium
import mujoco
import numpy as np
from mujoco.batch import MODEL_FIELDS

from sb3_sca.models.adapters.attributes import Adapter, Variable, require_element, run_with_hook, split_index
from sb3_sca.models.adapters.checkpoint import Restore
from sb3_sca.models.adapters.mujoco_editor import ModelEditor, read_fields, write_fields
from sb3_sca.models.adapters.mujoco_parameters import list_parameters, measure_parameter, parse_element
from sb3_sca.utils.settings import match_name

Phase = Literal["reset", "step"]
_MAX_RANDOM_VELOCITY = 40.0  # [m/s] or [rad/s]
_STEPPING_METHODS = ("do_simulation", "_mujoco_step")
_PHYSICS_METHODS = (*_STEPPING_METHODS, "set_state", "_get_obs")
# These names always mean the model. Any other, such as the ``kp`` of a PD loop in Python, may be the env's attribute.
_RESERVED_NAMES = ("gravity", "mass", "inertia", "damping", "friction", "gear")


def find_simulation(env: Any) -> Any:
    """Return the object that holds MuJoCo's ``model`` and ``data``: the env, one of its attributes, or ``None``."""
    for candidate in (env, *vars(env).values()):
        if isinstance(getattr(candidate, "model", None), mujoco.MjModel):
            return candidate
    return None


class MujocoAdapter(Adapter):
    """Parameters are the ``QUANTITIES``, as ``NAME``, ``PART.NAME`` or with ``_scale``, and the elements of the model's
    arrays, as ``model.body_mass[1]``. docs/own-env.md defines them all. Other names are the env's attributes.

    The model normally holds the *scaled* fields, which include η. An env that edits those fields, as in
    ``body_mass *= 0.9``, must read the *base* fields instead, or η would be applied twice. So once a phase (``reset``
    or ``step``) has edited them, it runs on the base fields, and η is written only around ``_PHYSICS_METHODS``.
    """

    display_arguments = (
        *Adapter.display_arguments,
        *("width", "height", "camera_id", "camera_name", "default_camera_config", "max_geom", "visual_options"),
    )

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.simulation = find_simulation(env)
        model = self.simulation.model
        attributes = {name for name in super().list_names() if name.removesuffix("_scale") not in _RESERVED_NAMES}
        self._model_defaults = {
            name: measure_parameter(model, {}, parameter)
            for name, parameter in list_parameters(model).items()
            if name not in attributes
        }
        self._editor = ModelEditor(model, ())
        self._model_eta: dict[str, float] = {}  # the base class's _eta holds the attributes
        self._model_deviations: dict[str, float] = {}
        self._editing_phases: set[Phase] = set()
        self._checkpointed_phases: set[Phase] = set()
        self._calls_stepping_method = False  # rather than mujoco.mj_step, which can't be hooked
        self._is_unscaled = False  # whether the model holds the base fields

    def list_names(self) -> list[str]:
        return list(dict.fromkeys([*self._model_defaults, *super().list_names()]))

    def resolve_name(self, env_name: str, name: str) -> str:
        path, index = split_index(name)
        if index and "model" in path.split(".")[:-1]:
            _, _, field = path.rpartition("model.")
            require_element(self.simulation.model, field, index, name, is_float=True)
            self._model_defaults.setdefault(name, measure_parameter(self.simulation.model, {}, parse_element(name)))
            return name
        return super().resolve_name(env_name, name)

    def _match_name(self, env_name: str, name: str) -> str:
        """A robot has hundreds of names, so an error lists only those of the same quantity, or else the same part."""
        part, _, quantity = name.strip().casefold().rpartition(".")
        pairs = {choice: choice.casefold().rpartition(".") for choice in self.list_names()}
        same_part = [choice for choice, pair in pairs.items() if pair[0] == part]
        same_quantity = [choice for choice, pair in pairs.items() if pair[2] == quantity]
        choices = same_quantity or same_part or [choice for choice in pairs if "." not in choice]
        return match_name(env_name, "parameter", name, choices)

    def get_value(self, name: str) -> float:
        return self._model_defaults[name] if name in self._model_defaults else super().get_value(name)

    def get_nominal(self, name: str, low: float, high: float) -> float:
        if name == "gravity" and high <= 0:  # as model.opt.gravity[2] would be; it would point upward
            raise ValueError(
                f"'gravity' is a magnitude in MuJoCo. Give [{abs(high):g}, {-low:g}], not [{low:g}, {high:g}]."
            )
        return super().get_nominal(name, low, high)

    def apply_eta(self, eta: Mapping[str, float]) -> None:
        super().apply_eta({name: value for name, value in eta.items() if name not in self._model_defaults})
        self._model_eta = {name: value for name, value in eta.items() if name in self._model_defaults}
        self._editor.adopt_edits()
        self._write_model()

    def _reapply_eta(self) -> None:
        if self._eta:  # the attributes; _scale_model maintains the model
            super().apply_eta(self._eta)

    def get_deviations(self) -> dict[str, float]:
        return super().get_deviations() | self._model_deviations

    def _write_model(self) -> None:
        """Compute the scaled fields from the base fields and η, and write them."""
        names = tuple(self._model_eta)
        if self._editor.model is not self.simulation.model or self._editor.names != names:
            self._editor.write_base()
            self._editor = ModelEditor(self.simulation.model, names)
        values = {
            name: self._editor.base_values[name] if value == self._model_defaults[name] else value
            for name, value in self._model_eta.items()
        }
        self._model_deviations = {name: value for name, value in values.items() if value != self._model_eta[name]}
        self._editor.set_values(values)

    def _scale_model(self, phase: Phase | None) -> None:
        """Apply η on top of any edits that the env has made in ``phase``, or with ``None`` between phases."""
        if phase != "reset" and not self._editing_phases and not self._editor.has_parameter_edits():
            return  # the fast path, which doesn't compare the derived fields
        is_edited = self._editor.adopt_edits(allow_increments=phase == "step" and not self._is_unscaled)
        if is_edited and phase:
            self._editing_phases.add(phase)
        if is_edited or self._editor.model is not self.simulation.model:
            self._write_model()
        elif self._is_unscaled:
            self._editor.write_scaled()
        self._is_unscaled = False

    def _unscale_model(self) -> None:
        self._editor.write_base()
        self._is_unscaled = True

    def _call_physics_method(self, phase: Phase, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call one of ``_PHYSICS_METHODS`` on the scaled model."""
        name = getattr(method, "__name__", "")
        was_unscaled = self._is_unscaled
        self._calls_stepping_method |= phase == "step" and name in _STEPPING_METHODS
        self._reapply_eta()
        self._scale_model(phase)
        if phase == "reset" and phase in self._editing_phases and name == "_get_obs" and self._editor.is_scaled:
            mujoco.mj_forward(self.simulation.model, self.simulation.data)  # the env may have run it unscaled
        result = method(*args, **kwargs)
        if was_unscaled:
            self._scale_model(phase)
            self._unscale_model()
        return result

    def _runs_unscaled(self, phase: Phase) -> bool:
        return phase in self._editing_phases and (phase == "reset" or self._calls_stepping_method)

    def _run_hooked(self, phase: Phase, run: Callable[[], Any]) -> Any:
        if self._runs_unscaled(phase):
            self._unscale_model()
        methods = _PHYSICS_METHODS if phase == "reset" or self._editing_phases else _STEPPING_METHODS
        try:
            return run_with_hook(run, self.simulation, methods, partial(self._call_physics_method, phase))
        finally:
            self._scale_model(phase)

    def _run_phase(self, phase: Phase, env: gymnasium.Env, run: Callable[[], Any]) -> Any:
        """Return ``run()``. A phase's first call on a scaled model is repeated unscaled if it edits the model."""
        self._scale_model(None)
        if phase in self._checkpointed_phases or not self._editor.is_scaled or self._runs_unscaled(phase):
            return self._run_hooked(phase, run)
        self._checkpointed_phases.add(phase)  # only once, since a checkpoint costs as much as many steps
        restore = self.save_state(env)
        result = self._run_hooked(phase, run)
        if not self._runs_unscaled(phase):
            return result
        restore()
        return self._run_hooked(phase, run)

    def reset(self, env: gymnasium.Env, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        result = self._run_phase("reset", env, partial(env.reset, **kwargs))
        self._reapply_eta()
        return result

    def step(self, env: gymnasium.Env, action: Any) -> tuple[Any, dict[str, float]]:
        result = self._run_phase("step", env, partial(super().step, env, action))
        if fields := self._editor.ambiguous_fields:
            self._editor.ambiguous_fields = frozenset()
            warnings.warn(
                f"The model's {', '.join(sorted(fields))} was edited while VaryCondition had scaled it, so the scale "
                "may now apply twice, or not at all. Make such edits inside VaryCondition, starting in the first "
                "reset or step, and step through do_simulation. Or pass a setter.",
                stacklevel=3,
            )
        return result

    def save_state(self, env: gymnasium.Env) -> Restore:
        restore_attributes = super().save_state(env)
        editor = copy(self._editor)
        model = self.simulation.model
        data = self.simulation.data
        saved_fields = read_fields(model, MODEL_FIELDS)
        saved_data = copy(data)

        def restore() -> None:
            restore_attributes()
            self._editor = copy(editor)
            write_fields(model, saved_fields)
            mujoco.mj_copyData(data, model, saved_data)

        return restore

    def find_variables(self) -> dict[str, Variable]:
        return super().find_variables() | {name: Variable(self.simulation.data, name) for name in ("qpos", "qvel")}

    def recompute_derived_state(self) -> None:
        self.simulation.data.qacc_warmstart[:] = 0
        mujoco.mj_kinematics(self.simulation.model, self.simulation.data)  # some rewards read the bodies' positions
        mujoco.mj_comPos(self.simulation.model, self.simulation.data)

    def randomize_state(self, rng: np.random.Generator) -> None:
        self.simulation.data.qvel[:] = rng.uniform(
            -_MAX_RANDOM_VELOCITY, _MAX_RANDOM_VELOCITY, self.simulation.model.nv
        )
