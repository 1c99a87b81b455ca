"""A registered plant as a batched SB3 VecEnv."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvStepReturn

from sb3_sca.config.schedules import ScheduleLike
from sb3_sca.config.tasks import TaskLike
from sb3_sca.envs.rendering import Window, render_frame
from sb3_sca.models.compiled.simulator import Simulator, Step
from sb3_sca.utils.arrays import Array


def list_env_indices(indices: VecEnvIndices, n_envs: int) -> list[int]:
    """Convert SB3's ``indices`` argument to a list."""
    if indices is None:
        return list(range(n_envs))
    return [indices] if isinstance(indices, int) else list(indices)


class PlantVecEnv(VecEnv):
    """``n_envs`` copies of ``PlantEnv``, with its time limit, stepped by one compiled loop.

    Wrap it in ``VecMonitor`` for SB3's episode statistics. The other arguments are ``PlantEnv``'s.
    """

    def __init__(
        self,
        task: TaskLike,
        n_envs: int,
        schedule: ScheduleLike | None = None,
        render_mode: str | None = None,
        max_episode_steps: int | None = None,
        **overrides: Any,
    ) -> None:
        if n_envs < 1:
            raise ValueError(f"n_envs must be at least 1, not {n_envs}.")
        self.simulator = Simulator(task, n_envs, schedule, **overrides)
        self.render_mode = render_mode
        self.sca_model = self.simulator.model
        self.sca_n_preview = self.simulator.n_preview
        self.max_episode_steps = max_episode_steps or self.sca_model.plant.episode_steps
        self._next_seed: int | None = None
        self._window = Window()
        super().__init__(n_envs, self.simulator.observation_space, self.simulator.action_space)

    def seed(self, seed: int | None = None) -> Sequence[int | None]:
        seeds = super().seed(seed)
        self._next_seed = seeds[0]
        return seeds

    def set_options(self, options: list[dict] | dict | None = None) -> None:
        if any(options or ()):
            raise ValueError("PlantVecEnv takes no reset options. Give it a schedule, or use single envs.")

    def set_condition(self, eta: Mapping[str, float], indices: VecEnvIndices = None) -> None:
        """Hold ``eta`` until the schedule restarts."""
        self.simulator.scheduler.hold(list_env_indices(indices, self.num_envs), self.sca_model.space.values(eta))

    def set_path(self, path: ArrayLike, indices: VecEnvIndices = None) -> None:
        """Follow ``path`` from the end of the next step until the episode ends."""
        self.simulator.require_path_generator().replace(list_env_indices(indices, self.num_envs), path)

    def compute_rewards(self, step: Step, actions: Array) -> Array:
        return self.sca_model.objective.reward(step.cost)

    def reset(self) -> Array:
        if self._next_seed is not None:
            self.simulator.seed(self._next_seed)
        self._next_seed = None
        observations = self.simulator.reset(np.arange(self.num_envs))
        self.reset_infos = [self.simulator.reset_info(index) for index in range(self.num_envs)]
        return observations

    def step_async(self, actions: Array) -> None:
        self._actions = np.ascontiguousarray(actions, dtype=np.float64)
        if self._actions.shape != (shape := (self.num_envs, self.sca_model.n_action)):
            raise ValueError(f"The actions must have shape {shape}, not {self._actions.shape}.")

    def step_wait(self) -> VecEnvStepReturn:
        simulator = self.simulator
        step = simulator.step(self._actions)
        infos = simulator.infos(step)
        rewards = self.compute_rewards(step, self._actions).astype(np.float32)
        dones = step.crashed | (simulator.episode_steps >= self.max_episode_steps)
        done_indices = np.flatnonzero(dones)
        if len(done_indices):
            terminal_observations = step.observations[done_indices]
            step.observations[done_indices] = simulator.reset(done_indices)
            for index, observation in zip(done_indices.tolist(), terminal_observations, strict=True):
                infos[index] |= {"terminal_observation": observation, "TimeLimit.truncated": not step.crashed[index]}
                self.reset_infos[index] = simulator.reset_info(index)
        return step.observations, rewards, dones, infos

    def get_images(self) -> Sequence[Array]:
        return [render_frame(self.simulator, index) for index in range(self.num_envs)]

    def render(self, mode: str | None = None) -> Array | None:
        if (mode or self.render_mode) != "human":
            return super().render(mode)
        self._window.show_frame(self.simulator)  # SB3's window needs OpenCV
        return None

    def close(self) -> None:
        self._window.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self, attr_name) for _ in list_env_indices(indices, self.num_envs)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise AttributeError(f"PlantVecEnv has no single envs on which to set {attr_name!r}.")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        if method_name not in ("set_condition", "set_path"):
            raise AttributeError(f"PlantVecEnv has no single envs on which to call {method_name!r}.")
        getattr(self, method_name)(*args, **kwargs, indices=indices)
        return [None for _ in list_env_indices(indices, self.num_envs)]

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in list_env_indices(indices, self.num_envs)]
