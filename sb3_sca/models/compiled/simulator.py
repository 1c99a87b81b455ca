"""A batch of simulated plants, each with its own condition, reference and noise. Single and vector envs wrap it."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_sca.config.schedules import BatchScheduler, ScheduleLike, as_schedule
from sb3_sca.config.tasks import TaskLike, load_task
from sb3_sca.models.compiled import kernels
from sb3_sca.models.compiled.checks import check_finite
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.compiled.reference_path import PathGenerator, PathLike
from sb3_sca.models.delay import DelayLine
from sb3_sca.models.model import ACTIVITY_BAND
from sb3_sca.utils.arrays import Array

_DEFAULT_PREVIEW_POINTS = 6
_EMPTY = np.empty((0, 0))
_ALL_ENVS = slice(None)
_MIN_TORCH_BATCH_SIZE = 256  # torch draws normal samples three times faster than NumPy, but has more overhead
_FLOAT32_MAX = np.finfo(np.float32).max


class Step(NamedTuple):
    """The result of one step of n envs."""

    observations: Array  # (n, n_observed + n_preview) float32
    cost: Array  # (n,)
    limits: Array  # (n, n_limits), ≤ 0 when satisfied
    crashed: Array  # (n,)
    eta: list[dict[str, float]]  # the conditions during the step
    path_cost: Array | None = None  # (n,): the part of ``cost`` that following a path added
    reference_shift: Array | None = None  # the change of the goal or the reference along the path

    @property
    def activity(self) -> Array:
        """How far each constraint is inside its activity band, (n, n_limits)."""
        return np.maximum(self.limits + ACTIVITY_BAND, 0.0)


class Simulator:
    """Simulates ``n`` envs of a task's plant. It doesn't reset them automatically.

    :param path: Replaces the plant's references. It and ``preview`` are as in ``PathGenerator``.
    :param overrides: Task settings, such as ``sensor_noise=0`` or ``parameters={"arm": 0.2}``.
    """

    def __init__(
        self,
        task: TaskLike,
        n: int,
        schedule: ScheduleLike | None = None,
        path: PathLike | None = None,
        preview: int = _DEFAULT_PREVIEW_POINTS,
        **overrides: Any,
    ) -> None:
        self.model = model = PlantModel(load_task(task).replace(**overrides))
        check_finite(model)
        self.schedule = as_schedule(schedule or model.task.schedule or model.plant.schedule)
        self.path_kwargs = {"path": path, "preview": preview}
        self.path_generator = None if path is None else PathGenerator(model, n, path, preview)
        self.n_preview = self.path_generator.get_preview().shape[1] if self.path_generator else 0
        self.observation_space = spaces.Box(-_FLOAT32_MAX, _FLOAT32_MAX, (model.n_observed + self.n_preview,))
        self.action_space = spaces.Box(-1.0, 1.0, (model.n_action,), np.float32)
        self.states = np.zeros((n, model.n_state))
        self._has_sensor_noise = model.sensor_std.any()
        self._has_process_noise = model.process_std.any()
        self._episode_start_steps = np.zeros(n, dtype=np.int64)
        self._delay = DelayLine(model, n)
        self._info_buffers: list[list[dict[str, Any]]] = [[{}] * n, [{}] * n]
        self.seed(None)

    def use_validation_starts(self) -> None:
        """Draw initial states from ``Plant.verdict_start``. This changes only the simulator's private model."""
        plant = self.model.plant
        self.model.plant = replace(plant, start=plant.verdict_start or plant.start)

    def seed(self, seed: int | None) -> None:
        """Restart the random streams. They are independent, so that one seed gives every controller the same draws."""
        schedule_rng, self._start_rng, self.reference_rng, self._noise_rng = np.random.default_rng(seed).spawn(4)
        self.scheduler = BatchScheduler(self.schedule, self.model.space, len(self.states), schedule_rng)
        self._step_count = 0

    @property
    def episode_steps(self) -> Array:
        """The steps since each env's last reset, (n,)."""
        return self._step_count - self._episode_start_steps

    def _compute_outputs(self, env_indices: Array | slice = _ALL_ENVS) -> Array:
        """Return the noise-free observations of a plant with a measurement map."""
        return self.model.observe(self.states[env_indices], self.model.space.encode(self.scheduler.eta[env_indices]))

    def _make_observations(self, noisy_states: Array, noise: Array, env_indices: Array | slice = _ALL_ENVS) -> Array:
        """Select the measured part of ``noisy_states``, or else add ``noise`` to the measurement map's outputs."""
        model = self.model
        if not model.n_outputs:
            return noisy_states.take(model.measured_indices, axis=1) if model.n_hidden else noisy_states
        observations = self._compute_outputs(env_indices)
        observations[: len(noise), : noise.shape[1]] += noise
        return observations.astype(np.float32)

    def _sample_noise(self, std: Array, n: int) -> Array:
        if n < _MIN_TORCH_BATCH_SIZE:
            return self._noise_rng.standard_normal((n, len(std))) * std
        import torch  # slow to import

        generator = torch.Generator().manual_seed(int(self._noise_rng.integers(2**32)))
        return torch.randn(n, len(std), generator=generator, dtype=torch.float32, device="cpu").numpy() * std

    def require_path_generator(self) -> PathGenerator:
        if self.path_generator is None:
            raise ValueError("This env was made without a path. Make it with path='random', or with rows of your own.")
        return self.path_generator

    def reset(
        self, env_indices: Array, state: Array | None = None, eta: list[float] | None = None, path: Array | None = None
    ) -> Array:
        """Start new episodes, and return their observations. ``state``, ``eta`` and ``path`` replace the samples."""
        model = self.model
        self.scheduler.start_episode(env_indices.tolist())
        if eta is not None:
            self.scheduler.hold(env_indices.tolist(), eta)
        self._episode_start_steps[env_indices] = self._step_count
        if state is None:
            state = model.sample_starts(self._start_rng, self.scheduler.eta[env_indices])
        self.states[env_indices] = state
        if self.path_generator:
            for index in env_indices.tolist():
                self.path_generator.start_episode(
                    index, self.reference_rng, self.states[index], self.scheduler.eta[index], path
                )

        states = self.states[env_indices]
        self._delay.clear(env_indices, states)
        noise = self._sample_noise(model.sensor_std, len(env_indices))
        noisy_states = states if model.n_outputs else model.retract(states, noise)
        observations = self._make_observations(noisy_states.astype(np.float32), noise, env_indices)
        return (
            np.hstack([observations, self.path_generator.get_preview(env_indices)])
            if self.path_generator
            else observations
        )

    def reset_info(self, env_index: int) -> dict[str, Any]:
        """Return the ``info`` of an env that was just reset."""
        info: dict[str, Any] = {"eta": self.scheduler.named[env_index].copy()}
        if self.path_generator:
            info["path"] = self.path_generator.paths[env_index].copy()
        return info

    def step(self, actions: Array) -> Step:
        """Apply ``actions`` (n, n_action) after the task's delay, then advance the schedule and the references."""
        model = self.model
        eta = self.scheduler.eta
        actions = self._delay.push(actions)
        disturbance = self._sample_noise(model.process_std, len(eta)) if self._has_process_noise else _EMPTY
        noise = self._sample_noise(model.sensor_std, len(eta)) if self._has_sensor_noise else _EMPTY
        state_noise = _EMPTY if model.n_outputs else noise
        if self.path_generator:
            tracking_cost = self.path_generator.compute_cost(self.states, actions, model.space.encode(eta))
        noisy_states, cost, limits, crashed = kernels.simulate(
            model.kernel_handle, self.states, actions, eta, disturbance, state_noise, model.cost_bound
        )
        step = Step(self._make_observations(noisy_states, noise), cost, limits, crashed, self.scheduler.named)
        self._step_count += 1
        self.scheduler.tick()
        if self.path_generator:
            return self._advance_paths(
                self.path_generator, step._replace(cost=tracking_cost, path_cost=tracking_cost - cost)
            )
        if model.plant.reference_steps:
            self._resample_references(np.flatnonzero(self.episode_steps % model.plant.reference_steps == 0), step)
        return step

    def _advance_paths(self, generator: PathGenerator, step: Step) -> Step:
        shift = generator.advance(self.states)
        if n_reference := self.model.n_reference:
            self.states[:, -n_reference:] = generator.reference
            step.observations[:, -n_reference:] = generator.reference
        else:
            self.move_goal(shift, step.observations)
        return step._replace(
            observations=np.hstack([step.observations, generator.get_preview()]), reference_shift=shift
        )

    def _resample_references(self, env_indices: Array, step: Step) -> None:
        if not len(env_indices):
            return
        model = self.model
        assert model.plant.reference is not None
        n_x = model.n_state - model.n_reference
        for index, p in zip(env_indices, model.parameters(self.scheduler.eta[env_indices]), strict=True):
            self.states[index, n_x:] = model.plant.reference(self.reference_rng, self.states[index, :n_x], p)
        step.observations[env_indices, -model.n_reference :] = self.states[env_indices, n_x:]

    def move_goal(self, shift: Array, observations: Array) -> None:
        """Move every goal by ``shift``, in the states and in the latest ``observations``."""
        previous_outputs = self._compute_outputs() if self.model.n_outputs else None
        self.states[:, self.model.goal_indices] -= shift
        if previous_outputs is None:
            observations[:, self.model.goal_indices] -= shift
        else:
            observations += self._compute_outputs() - previous_outputs

    def infos(self, step: Step) -> list[dict[str, Any]]:
        """Return each env's ``info`` for ``step``."""
        violations = step.crashed | (step.limits > 0).any(axis=1) if self.model.n_limits else step.crashed
        # Each new dict frees one from two steps ago, which keeps the allocation count flat. Allocating n dicts at once
        # would trigger the garbage collector, whose scans of torch's objects cost more than the simulation.
        infos = self._info_buffers[self._step_count % 2]
        for index, (eta, cost, violation) in enumerate(
            zip(step.eta, step.cost.tolist(), violations.tolist(), strict=True)
        ):
            infos[index] = {"eta": eta, "cost": cost, "violation": violation}
        if self.model.n_signals:
            for info, activity in zip(infos, step.activity, strict=True):
                info["activity"] = activity
        if self.path_generator:
            self._add_path_infos(self.path_generator, step, infos)
        return infos.copy()

    def _add_path_infos(self, generator: PathGenerator, step: Step, infos: list[dict[str, Any]]) -> None:
        assert step.path_cost is not None and step.reference_shift is not None
        for info, path_cost, shift in zip(infos, step.path_cost.tolist(), step.reference_shift, strict=True):
            info["path_cost"] = path_cost
            if not self.model.n_reference:
                info["goal_shift"] = shift
        for index in generator.replaced_indices:
            infos[index]["path"] = generator.paths[index].copy()
