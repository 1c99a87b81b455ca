"""A registered plant as a Gymnasium env."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from sb3_sca.config.schedules import ScheduleLike
from sb3_sca.config.tasks import TaskLike
from sb3_sca.envs.rendering import Window, render_frame
from sb3_sca.models.compiled.simulator import Simulator, Step
from sb3_sca.utils.arrays import Array, as_vector
from sb3_sca.utils.settings import match_name

_ENV_INDICES = np.zeros(1, dtype=np.int64)  # the simulator is a batch of one
_RESET_OPTIONS = "state", "eta", "path"


class PlantEnv(gymnasium.Env[Array, Array]):
    """Observes the measured state, with positions relative to the goal and any other reference appended.

    The reward is 1 − g / cost_bound. ``info`` holds the true ``eta`` (for oracles and metrics only), the ``cost`` g,
    and ``violation``: whether the step crashed or exceeded a limit.

    ``reset`` takes the options ``state`` and ``eta``, a ``{name: value}`` that holds until the schedule restarts.
    An env with a path also takes another ``path`` for that episode.

    :param schedule: How η changes over time; the task's by default.
    :param overrides: A ``path`` to follow and its ``preview``, which docs/tracking.md describes, and task
        settings, such as ``sensor_noise=0``.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array", "human"], "render_fps": 25}  # noqa: RUF012

    def __init__(
        self, task: TaskLike, schedule: ScheduleLike | None = None, render_mode: str | None = None, **overrides: Any
    ) -> None:
        self.simulator = Simulator(task, 1, schedule, **overrides)
        self.sca_model = self.simulator.model
        self.sca_n_preview = self.simulator.n_preview
        self.observation_space = self.simulator.observation_space
        self.action_space = self.simulator.action_space
        if render_mode:
            self.render_mode = match_name("The env", "render mode", render_mode, self.metadata["render_modes"])
        self._goal = np.zeros(len(self.sca_model.goal_indices))
        self._next_goal: Array | None = None
        self._window = Window()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        options = {match_name("reset", "option", key, _RESET_OPTIONS): value for key, value in (options or {}).items()}
        path = self.simulator.require_path_generator().validate_path(options["path"]) if "path" in options else None
        state = as_vector(options["state"], self.sca_model.n_state, "state") if "state" in options else None
        eta = self.sca_model.space.values(options["eta"]) if "eta" in options else None
        if seed is not None:
            self.simulator.seed(seed)
        self._goal = np.zeros_like(self._goal)
        self._next_goal = None
        observations = self.simulator.reset(_ENV_INDICES, state, eta, path)
        return observations[0], self.simulator.reset_info(0)

    def set_condition(self, eta: Mapping[str, float]) -> None:
        """Hold ``eta`` until the schedule restarts. In a VecEnv, call it through ``env_method``."""
        self.simulator.scheduler.hold([0], self.sca_model.space.values(eta))

    def set_goal(self, goal: ArrayLike) -> None:
        """Move the goal at the end of the next step, whose ``info`` reports the ``goal_shift``. Resets zero it."""
        if self.simulator.path_generator:
            self.set_path(goal)
        else:
            self._next_goal = as_vector(goal, len(self._goal), "goal")

    def set_path(self, path: ArrayLike) -> None:
        """Follow ``path`` from the end of the next step until the episode ends."""
        self.simulator.require_path_generator().replace([0], path)

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        actions = as_vector(action, self.sca_model.n_action, "action")[None]
        step = self.simulator.step(actions)
        (info,) = self.simulator.infos(step)
        reward = self.compute_rewards(step, actions).item()
        info["eta"] = info["eta"].copy()  # Gymnasium requires that infos share no objects
        if self._next_goal is not None:
            info["goal_shift"] = self._next_goal - self._goal
            self.simulator.move_goal(info["goal_shift"], step.observations)
            self._goal = self._next_goal
            self._next_goal = None
        if self.render_mode == "human":
            self._window.show_frame(self.simulator)
        return step.observations[0], reward, step.crashed.item(), False, info

    def compute_rewards(self, step: Step, actions: Array) -> Array:
        return self.sca_model.objective.reward(step.cost)

    def render(self) -> Any:
        return render_frame(self.simulator, 0) if self.render_mode == "rgb_array" else None

    def close(self) -> None:
        self._window.close()
