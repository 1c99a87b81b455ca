"""The `Model` of a registered plant, evaluated by its compiled equations."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.config.plant import Plant
from sb3_sca.config.registry import add_plant, get_plant, is_built_in, plant_names
from sb3_sca.config.tasks import Range, Task
from sb3_sca.config.tracking import Guide
from sb3_sca.models.compiled import compiler, kernels, overrides
from sb3_sca.models.compiled.stiffness import select_substeps
from sb3_sca.models.initial_state import estimate_initial_state
from sb3_sca.models.model import Linearization, Model, Outcomes
from sb3_sca.models.objective import Objective
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import match_name

_NOMINAL_THETA = np.empty((0, 0))  # makes ``kernels.evaluate`` use the nominal parameters
_LIMIT_WEIGHT = 200.0  # in units of the cost bound
_EXOGENOUS_STD = 10.0  # far above any sensor noise, so that the filter follows the measurement
_HIDDEN_STD = 0.1  # the initial uncertainty of a hidden state
_SIGNAL_STD = 1e-3  # of an observed cost or constraint activity, beyond what sensor noise explains


def _broadcast_noise(noise: Any, size: int, setting: str) -> Array:
    if np.ndim(noise) and len(noise) != size:
        raise ValueError(f"{setting} needs one number, or a list of {size}; it has {len(noise)}.")
    return np.broadcast_to(noise, size).astype(float)


def _is_built_in_code(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).startswith("sb3_sca.plants.")


class PlantModel(Model):
    """A plant with a task's overrides. A state is (x, r), and actions are in [−1, 1] for the env too.

    :param refine: Whether to use more RK4 substeps than the plant declares, if it is too stiff for those.
    """

    kernel_handle: Array
    time_label: str = "time [s]"
    termination_label: str = "crashed"

    def __init__(self, task: Task, refine: bool = True) -> None:
        self._refine = refine
        registered = get_plant(match_name("sb3-sca", "registered plant", task.name, plant_names()))
        self.plant = plant = overrides.override_period(registered, task.dt)
        if plant is not registered and "discount" not in task.model_fields_set:
            task = task.replace(discount=task.discount ** (plant.dt / registered.dt))  # the same horizon in seconds
        self.task = task = task.replace(fit={**plant.fit, **task.fit.model_dump(exclude_unset=True)})
        self.nominal = overrides.resolve_nominal_parameters(plant, task)
        self._nominal_record = np.array([tuple(self.nominal.values())], dtype=compiler.make_parameter_dtype(plant))
        conditions = overrides.resolve_conditions(plant, task, self.nominal)
        self.space = ConditionSpace(plant.name, conditions, self._is_feasible if plant.feasible else None)
        if task.limits:
            self.make_guide()  # validates the limits now, instead of after a fit

        self.compiled = compiler.compile_plant(plant)
        self._init_layout()
        self._init_noise()
        self._init_objective()
        self.kernel_handle = self._make_handle()
        if refine and (substeps := select_substeps(self)) != plant.substeps:
            self.plant = replace(plant, substeps=substeps)
            self.compiled = compiler.compile_plant(self.plant)
            self.kernel_handle = self._make_handle()
        start = self.sample_starts(np.random.default_rng(0), self.space.nominal[None])
        self.equilibrium_state = self.equilibrium(start, self.space.nominal_theta[None])[0][0]

    def _init_layout(self) -> None:
        """Set the sizes, indices and labels that ``Model`` declares."""
        plant = self.plant
        sizes = self.compiled.sizes
        names = self.space.names
        self.n_state = sizes.x + sizes.r
        self.n_reference = sizes.r
        self.n_action = sizes.u
        self.n_tangent = sizes.tangent
        self.n_limits = sizes.limits
        self.n_errors = sizes.errors
        self.n_context = sizes.context
        self.n_outputs = sizes.outputs
        self.n_hidden = sizes.tangent if sizes.outputs else plant.n_hidden
        has_signals = any(condition.source != "transition" for condition in self.space.conditions)
        self.n_signals = 1 + sizes.limits if has_signals else 0
        measured_count = 0 if sizes.outputs else sizes.x - plant.n_hidden
        self.measured_indices = np.r_[:measured_count, sizes.x : self.n_state]
        self.goal_indices = plant.goal_indices
        self.action_low = -np.ones(sizes.u)
        self.action_high = np.ones(sizes.u)
        self.action_set = plant.action_set
        self.dt = plant.dt
        self.episode_steps = plant.episode_steps
        self.phase_steps = 2 * plant.reference_steps if plant.reference_steps else round(0.6 * plant.episode_steps)
        self.frames = plant.symmetry.frames
        self.frame_conditions = [names.index(name) for name in plant.symmetry.parameters if name in names]
        self.tracked_coordinates = overrides.resolve_tracked_coordinates(plant, sizes.tangent)
        self.tracked_unit = plant.tracked_unit
        self.measurement_names = plant.measurement_names

    def _init_noise(self) -> None:
        """Set the noise that simulators add (``sensor_std``, ``process_std``), and the noise that filters assume."""
        sensor_count = self.n_outputs or self.n_tangent - self.n_hidden
        sensor_std = default_std = _broadcast_noise(self.plant.sensor_noise, sensor_count, "sensor_noise")
        if self.task.sensor_noise is not None:
            sensor_std = _broadcast_noise(self.task.sensor_noise, sensor_count, "sensor_noise")
        # Without sensor noise, there are still rounding and linearization errors.
        assumed_std = np.maximum(sensor_std, np.maximum(0.1 * default_std, 1e-4))
        other_std = [_HIDDEN_STD] * self.n_hidden + [_SIGNAL_STD] * self.n_signals
        if self.n_outputs:
            self.sensor_std = sensor_std
            self.measurement_std = np.append(other_std, assumed_std)
        else:
            self.sensor_std = np.append(sensor_std, np.zeros(self.n_hidden))
            self.measurement_std = np.append(assumed_std, other_std)
        self.process_std = _broadcast_noise(self.task.process_noise, self.n_tangent, "process_noise")
        self.error_std = np.append(self.process_std, np.zeros(self.n_signals))[None]
        self.error_std[0, list(self.plant.exogenous)] = _EXOGENOUS_STD

    def _init_objective(self) -> None:
        eta = np.vstack([self.space.nominal, self.space.sample(np.random.default_rng(0), 256)])
        bound = self.plant.cost_bound
        self.cost_bound = float(np.max(bound(self.parameters(eta)) if callable(bound) else bound))
        # After a crash, every step costs the bound, so that crashing never lowers the cost-to-go.
        self.objective = Objective(self.task.discount, offset=self.cost_bound, scale=self.cost_bound)
        self.limit_weight = _LIMIT_WEIGHT * self.cost_bound

    def _make_handle(self) -> Array:
        """Pack what the kernels need into one ``kernels.HANDLE`` record."""
        handle = np.zeros(1, dtype=kernels.HANDLE)
        record = handle[0]
        space = self.space
        symmetry_parameters = self.plant.symmetry.parameters
        record["entry"] = self.compiled.entry.address
        record["disc"] = self.action_set == "disc"
        record["has_symmetry_parameters"] = bool(symmetry_parameters)
        for name in ("n_state", "n_action", "n_tangent", "n_limits", "n_signals"):
            record[name] = getattr(self, name)
        record["n_features"] = self.n_errors + self.n_context
        record["n_conditions"] = len(space)
        record["n_parameters"] = len(self.nominal)
        record["nominal"][: len(self.nominal)] = list(self.nominal.values())
        for j, name in enumerate(space.names):
            record["parameter_index"][j] = list(self.nominal).index(name)
            record["symmetry_index"][j] = symmetry_parameters.index(name) if name in symmetry_parameters else -1
            record["is_log"][j] = space.is_log[j]
            record["center"][j] = space.center[j]
            record["half_width"][j] = space.half_width[j]
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        # The handle holds an address in this process, and the other process may not have registered the plant.
        custom_plant = None if is_built_in(self.plant.name) else get_plant(self.plant.name)
        return _restore, (self.task, custom_plant, self._refine)

    def make_guide(self) -> Guide:
        """Instantiate ``plant.guide``. A built-in guide assumes built-in equations; other equations get ``Guide``."""
        plant = self.plant
        guide_class = plant.guide
        equations = filter(None, (plant.derivative, plant.cost, plant.errors))
        if _is_built_in_code(guide_class) and not all(map(_is_built_in_code, equations)):
            guide_class = Guide
        return guide_class(plant, self.nominal, self.task.tracking, self.task.limits)

    def get_resolved_task(self) -> Task:
        ranges = {
            condition.name: Range(
                range=(condition.low, condition.high),
                scale=condition.scale,
                source=condition.source,
                unit=condition.unit,
            )
            for condition in self.space.conditions
        }
        return self.task.replace(plant=self.plant.name, conditions=ranges, parameters=self.nominal)

    def _is_feasible(self, eta: Array) -> Array:
        assert self.plant.feasible is not None
        return np.broadcast_to(self.plant.feasible(self.parameters(eta)), len(eta))

    @cached_property
    def is_driven(self) -> Array:
        # Compare Euler steps under two sets of parameters and actions.
        rng = np.random.default_rng(0)
        states = self.typical_states()
        perturbed = self.kernel_handle.copy()
        perturbed["nominal"] = perturbed["nominal"] * rng.uniform(1.05, 1.1, perturbed["nominal"].shape) + 1e-9
        n_x = self.n_state - self.n_reference
        deltas = []
        for handle in (self.kernel_handle, perturbed):
            actions = rng.uniform(-0.5, 0.5, (len(states), self.n_action))
            rates = kernels.evaluate(handle, compiler.DERIVATIVE, states, actions, _NOMINAL_THETA, n_x)
            deltas.append(self.difference(states + self.dt * np.pad(rates, ((0, 0), (0, self.n_reference))), states))
        return np.asarray((deltas[0] != deltas[1]).any(axis=0))

    def parameters(self, eta: Array) -> np.recarray:
        """Return the plant's ``p`` for each row of ``eta``."""
        records = self._nominal_record.repeat(len(eta))
        for name, column in zip(self.space.names, eta.T, strict=True):
            records[name] = column
        return records.view(np.recarray)

    def typical_states(self) -> Array:
        rng = np.random.default_rng(0)
        return self.sample_starts(rng, self.space.sample(rng, 64))

    def sample_starts(self, rng: np.random.Generator, eta: Array) -> Array:
        """Draw an initial state and its reference for each row of ``eta``, (n, n_state)."""
        plant = self.plant
        records = self.parameters(eta)
        if plant.starts_in_batches:
            starts = plant.start(rng, records)
        else:
            starts = [np.ravel(plant.start(rng, p)) for p in records]
        if plant.reference:
            starts = [np.append(x, plant.reference(rng, x, p)) for x, p in zip(starts, records, strict=True)]
        return np.ascontiguousarray(starts, dtype=np.float64)

    def derivative(self, states: Array, actions: Array, theta: Array) -> Array:
        """Return ẋ, (n, n_state − n_reference)."""
        n_x = self.n_state - self.n_reference
        return kernels.evaluate(self.kernel_handle, compiler.DERIVATIVE, states, actions, theta, n_x)

    def predict(self, states: Array, actions: Array, theta: Array) -> Array:
        return kernels.evaluate(self.kernel_handle, compiler.STEP, states, actions, theta, self.n_state)

    def cost(self, states: Array, actions: Array, theta: Array) -> Array:
        """Return the stage cost g, (n,)."""
        return kernels.evaluate(self.kernel_handle, compiler.COST, states, actions, theta, 1)[:, 0]

    def limits(self, states: Array, theta: Array) -> Array:
        """Return the state constraints, (n, n_limits), which are ≤ 0 when satisfied."""
        return kernels.evaluate(self.kernel_handle, compiler.LIMITS, states, states, theta, self.n_limits)

    def crashed(self, states: Array, theta: Array) -> Array:
        """Return which states are terminal, (n,)."""
        return kernels.evaluate(self.kernel_handle, compiler.CRASHED, states, states, theta, 1)[:, 0] > 0

    def equilibrium(self, states: Array, theta: Array) -> tuple[Array, Array]:
        n_x = self.n_state - self.n_reference
        outputs = kernels.evaluate(self.kernel_handle, compiler.EQUILIBRIUM, states, states, theta, n_x + self.n_action)
        return np.hstack([outputs[:, :n_x], states[:, n_x:]]), outputs[:, n_x:].copy()

    def tracking_errors(self, states: Array, theta: Array) -> Array:
        return self.difference(states, self.equilibrium(states, theta)[0])[:, list(self.tracked_coordinates.values())]

    def get_equilibrium_action(self, states: Array, theta: Array) -> Array:
        return self.equilibrium(states, theta)[1]

    def features(self, states: Array, theta: Array, dtype: type = np.float32) -> Array:
        out: Array = np.empty((len(states), self.n_errors + self.n_context + theta.shape[1]), dtype)
        return kernels.compute_features(self.kernel_handle, states, theta, out)

    def compute_errors(self, states: Array, theta: Array) -> Array:
        """Return the errors among the critic's features, (n, n_errors), in float64."""
        return self.features(states, theta, np.float64)[:, : self.n_errors]

    def predict_measurement(self, states: Array, theta: Array) -> tuple[Array, Array]:
        if not self.n_outputs:
            return super().predict_measurement(states, theta)
        return kernels.predict_measurement(self.kernel_handle, states, theta, self.n_outputs)

    def estimate_hidden_states(self, states: Array) -> Array:
        if self.n_outputs:
            return estimate_initial_state(self, states)[0]
        if not self.n_hidden:
            return states
        estimates, _ = self.equilibrium(states, self.tile_nominal_theta(len(states)))
        estimates[:, self.measured_indices] = states[:, self.measured_indices]
        return estimates

    def to_moving_frame(self, states: Array, theta: Array, goal_rate: Array) -> tuple[Array, Array]:
        states = states.copy()
        theta = theta.copy()
        if self.plant.goal_rate_indices:
            states[:, self.plant.goal_rate_indices] -= goal_rate
        for name, rate in zip(self.plant.goal_rate_parameters, goal_rate.T, strict=False):
            if name in self.space.names:
                index = self.space.names.index(name)
                theta[:, index] -= rate / self.space.half_width[index]
        return states, theta

    def scale_action(self, action: Array) -> Array:
        return action

    def unscale_action(self, scaled: Array) -> Array:
        return scaled.copy()

    def outcomes(self, states: Array, actions: Array, theta: Array) -> Outcomes:
        return Outcomes(*kernels.evaluate_actions(self.kernel_handle, states, actions, theta))

    def linearize(self, states: Array, actions: Array, theta: Array) -> Linearization:
        next_states, signals, jacobian = kernels.linearize(self.kernel_handle, states, actions, theta)
        return Linearization(next_states, signals, jacobian, self.error_std)

    def retract(self, states: Array, deltas: Array) -> Array:
        return kernels.evaluate(self.kernel_handle, compiler.RETRACT, states, deltas, _NOMINAL_THETA, self.n_state)

    def difference(self, states: Array, origins: Array) -> Array:
        return kernels.evaluate(
            self.kernel_handle, compiler.DIFFERENCE, states, origins, _NOMINAL_THETA, self.n_tangent
        )


def _restore(task: Task, plant: Plant | None, refine: bool) -> PlantModel:
    if plant is not None and plant.name not in plant_names():
        add_plant(plant)
    return PlantModel(task, refine)
