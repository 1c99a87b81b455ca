"""Step many MuJoCo simulations in one call, for envs that observe only joint positions and velocities."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable

import numpy as np
from mujoco.batch import MODEL_FIELDS, Batch

from sb3_sca.models.adapters.mujoco_editor import read_fields
from sb3_sca.models.adapters.mujoco_quantities import Fields
from sb3_sca.models.gym.dynamics import SimulatorDynamics, StepPrediction, is_simulable
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.workers import get_worker_count

_MIN_ROWS_PER_THREAD = 24
_INSTANCES: weakref.WeakSet[MujocoBatch] = weakref.WeakSet()


def _stop_all_threads() -> None:
    for instance in list(_INSTANCES):
        instance.stop_threads()


if hasattr(os, "register_at_fork"):  # a forked child has no worker threads, and would wait for them forever
    os.register_at_fork(before=_stop_all_threads)


def get_state_indices(simulator: SimulatorDynamics) -> Array | None:
    """Return the index of each observation column in MuJoCo's state (time, qpos, qvel), if all of them are there."""
    adapter = simulator.env.adapter
    mappings = simulator.state_map.mappings
    if not hasattr(adapter, "simulation") or set(mappings) != {"qpos", "qvel"}:
        return None
    model = adapter.simulation.model
    indices = np.full(len(simulator.state_map.limits), -1)
    indices[mappings["qpos"].columns] = 1 + mappings["qpos"].indices
    indices[mappings["qvel"].columns] = 1 + model.nq + mappings["qvel"].indices
    has_direct_controls = model.na == 0 and simulator.env.action_space.shape == (model.nu,)
    return indices if indices.min() > 0 and has_direct_controls else None


class MujocoBatch:
    """Skips the env's Python code, and may integrate in fewer, longer ``substeps`` than the env does.

    Each row gets the model fields that the env has at its θ. If some condition changes no field, it acts through the
    env's Python code: then ``covers_conditions`` is false, and ``simulator`` computes the steps.

    :param head: Maps rows of (state, action, next state) to (reward, termination probability).
    """

    def __init__(self, simulator: SimulatorDynamics, substeps: int, head: Callable[[Array], Array] | None) -> None:
        adapter = simulator.env.adapter
        indices = get_state_indices(simulator)
        assert hasattr(adapter, "simulation") and indices is not None
        self._simulator = simulator
        self._simulation = adapter.simulation
        self._state_indices = indices
        self._substeps = substeps
        self._head = head
        changed_fields = self._find_changed_fields()
        self.covers_conditions = all(changed_fields)
        self._field_names = {"opt.timestep"}.union(*changed_fields)
        self._batch: Batch | None = None
        self._lock = threading.Lock()
        _INSTANCES.add(self)

    def _read_fields(self, theta: Array, names: Iterable[str]) -> Fields:
        env = self._simulator.env
        env.apply_eta(env.space.decode(theta).tolist())
        return read_fields(self._simulation.model, names) | {"opt.timestep": self._simulation.dt / self._substeps}

    def _find_changed_fields(self) -> list[set[str]]:
        """Return, for each condition, the model fields that differ between the ends of its range."""
        changed_fields = []
        for theta in np.eye(len(self._simulator.env.space.names)):
            low = self._read_fields(-theta, MODEL_FIELDS)
            high = self._read_fields(theta, MODEL_FIELDS)
            changed_fields.append({name for name in low if not np.array_equal(low[name], high[name])})
        return changed_fields

    def stop_threads(self) -> None:
        """Release the batch and its thread pool. The next call creates another."""
        with self._lock:
            self._batch = None

    def _prepare_batch(self, theta: Array) -> Batch:
        """Return a batch in which simulation ``i`` has the model of ``theta[i]``."""
        if self._batch is None or self._batch.nsim != len(theta):
            thread_count = max(min(get_worker_count(), len(theta) // _MIN_ROWS_PER_THREAD), 1)
            self._batch = Batch(self._simulation.model, len(theta), thread_count)
            self._theta = np.full(theta.shape, np.nan)
            self._initial_state = self._batch.state[0].copy()
            default_qpos = self._simulator.state_map.mappings["qpos"].default
            self._initial_state[1 : 1 + len(default_qpos)] = default_qpos
        is_stale = (theta != self._theta).any(axis=1)
        while is_stale.any():
            row_theta = theta[is_stale.argmax()]
            is_same = (theta == row_theta).all(axis=1)
            for name, value in self._read_fields(row_theta, self._field_names).items():
                self._batch.expand(name)[is_same] = value
            self._theta[is_same] = row_theta
            is_stale &= ~is_same
        return self._batch

    def __call__(self, states: Array, actions: Array, theta: Array) -> StepPrediction:
        if not self.covers_conditions or not len(states):
            return self._simulator(states, actions, theta)
        is_valid = is_simulable(np.concatenate([states, actions, theta], axis=1))[:, None]
        controls = self._simulator.to_env_actions(actions)
        with self._lock:
            batch = self._prepare_batch(np.where(is_valid, theta, 0.0))
            batch.state[:] = self._initial_state
            batch.state[:, self._state_indices] = states
            batch.ctrl = controls
            batch.step(is_valid[:, 0], self._substeps)
            next_states = np.where(is_valid, batch.state[:, self._state_indices], np.nan)
            del batch  # so that stop_threads holds the last reference
        rewards = termination_probability = np.zeros(len(states))
        if self._head is not None:
            limits = self._simulator.state_map.limits
            inputs = states.clip(-limits, limits), actions, next_states.clip(-limits, limits)
            rewards, termination_probability = self._head(np.concatenate(inputs, axis=1, dtype=np.float32)).T
        return StepPrediction(next_states, np.zeros_like(next_states), rewards, termination_probability)
