"""Find the variables in which an env stores its observed state, so that a copy can be set from an observation."""

from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import flatten_space

from sb3_sca.models.adapters.attributes import Variable
from sb3_sca.models.adapters.mujoco_log import suppress_mujoco_log
from sb3_sca.models.adapters.spaces import describe_space, flatten
from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.utils.arrays import Array

_EPISODE_COUNT = 12
_STEPS_PER_EPISODE = 10
_TOLERANCE = 1e-5  # observations are often float32


class VariableMapping(NamedTuple):
    """``variable.flat[indices] = observation[columns]``. Entries that aren't observed keep their ``default``."""

    variable: Variable
    default: Array
    indices: Array
    columns: Array
    angles: list[tuple[int, int, int]]  # (index in the variable, column of its sine, column of its cosine)


def _collect_samples(env: VaryCondition) -> tuple[Array, dict[str, list[Array]]]:
    """Return observations under random actions, and the value of each variable at the same steps."""
    rng = np.random.default_rng(0)
    layout = describe_space(env.observation_space, env.space.owner)
    unwrapped = env.unwrapped
    unwrapped.action_space.seed(0)
    observations = []
    samples = defaultdict(list)
    for episode in range(_EPISODE_COUNT):
        env.reset(seed=episode, options={"eta": {}})
        if episode % 3 == 2:
            env.adapter.randomize_state(rng)
        for _ in range(_STEPS_PER_EPISODE):
            observation, _, terminated, _, _ = unwrapped.step(unwrapped.action_space.sample())
            observations.append(flatten(layout, observation))
            for name, variable in env.adapter.find_variables().items():
                samples[name].append(np.array(variable.get_value(), dtype=float))
            if terminated:
                break
    return np.array(observations), samples


def _find_column(values: Array, observations: Array, clip_limits: Array | float = np.inf) -> int | None:
    """Return the first column of ``observations`` that equals ``values`` clipped to that column's limit."""
    clipped = np.clip(values[:, None], -clip_limits, clip_limits)
    is_match = np.isclose(clipped, observations, _TOLERANCE, _TOLERANCE).all(axis=0)
    return int(is_match.argmax()) if is_match.any() else None


class StateMap:
    """Matches each entry of the env's variables with an observation column, or with a sine and a cosine column.

    Only replaying real transitions can confirm that these entries are the whole state.

    :ivar limits: The magnitude at which each observation column is clipped while the state exceeds it, or infinity.
    :ivar state_bounds: (2, n_state): the bounds at which the state itself saturates, or infinity.
    """

    def __init__(self, env: VaryCondition) -> None:
        with suppress_mujoco_log():  # extreme velocities may make the simulation unstable
            observations, samples = _collect_samples(env)
        self._adapter = env.adapter
        self.mappings: dict[str, VariableMapping] = {}
        self.limits = np.full(observations.shape[1], np.inf)
        is_mapped = np.zeros(observations.shape[1], dtype=bool)
        for name, variable in env.adapter.find_variables().items():
            values = samples[name]
            if len(values) == len(observations) and len({value.shape for value in values}) == 1:
                mapping = self._match_variable(variable, np.array(values), observations)
                is_mapped[mapping.columns] = True
                if len(mapping.indices) or mapping.angles:
                    self.mappings[name] = mapping
        box: Any = flatten_space(env.observation_space)
        is_mostly_interior = ((observations > box.low) & (observations < box.high)).mean(axis=0) > 0.5
        self.state_bounds = np.where(is_mapped & is_mostly_interior, [box.low, box.high], [[-np.inf], [np.inf]])

    def _match_variable(self, variable: Variable, samples: Array, observations: Array) -> VariableMapping:
        """Return the mapping of ``variable``, and record in ``limits`` which of its columns are clipped."""
        max_abs = np.abs(observations).max(axis=0)
        is_varying = (np.abs(observations) < max_abs).mean(axis=0) > 0.1
        clip_limits = np.where(is_varying, max_abs, np.inf)  # a column that is always clipped would match anything
        indices = []
        columns = []
        angles = []
        for index, values in enumerate(samples.reshape(len(samples), -1).T):
            if not np.isfinite(values).all() or np.ptp(values) == 0:
                continue
            if (column := _find_column(values, observations, clip_limits)) is not None:
                indices.append(index)
                columns.append(column)
                if np.abs(values).max() > max_abs[column] * (1 + 10 * _TOLERANCE) + 10 * _TOLERANCE:
                    self.limits[column] = max_abs[column]
                continue
            sine_column = _find_column(np.sin(values), observations)
            cosine_column = _find_column(np.cos(values), observations)
            if sine_column is not None and cosine_column is not None:
                angles.append((index, sine_column, cosine_column))
        return VariableMapping(variable, samples[1], np.array(indices, int), np.array(columns, int), angles)

    def set_state(self, state: Array) -> None:
        for variable, default, indices, columns, angles in self.mappings.values():
            values: Any = default.flatten()
            values[indices] = state[columns]
            for index, sine_column, cosine_column in angles:
                values[index] = np.arctan2(state[sine_column], state[cosine_column])
            variable.set_value(values.reshape(default.shape)[()])
        self._adapter.recompute_derived_state()

    def unclip_observation(self, observation: Array) -> None:
        """Overwrite the clipped columns of the env's latest ``observation`` with the values of its variables."""
        for variable, _, indices, columns, _ in self.mappings.values():
            is_clipped = np.abs(observation[columns]) >= self.limits[columns]
            observation[columns[is_clipped]] = np.ravel(variable.get_value())[indices[is_clipped]]
