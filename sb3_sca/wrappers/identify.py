"""Online identification as a wrapper, which unlike a callback also runs in evaluation and in rl-zoo's ``enjoy``."""

from typing import Any, SupportsFloat

import gymnasium
import numpy as np
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices, VecEnvStepReturn

from sb3_sca.config.tasks import TaskLike
from sb3_sca.deploy.loading import CriticLike, load_fitted_critic
from sb3_sca.envs.vec_env import list_env_indices
from sb3_sca.models.correction import Residual
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.discovery import ObservationSource
from sb3_sca.wrappers.estimator_adapter import EstimatorAdapter
from sb3_sca.wrappers.identified_model import select_model


class _IdentificationMixin(ObservationSource):
    """The attributes and methods of both wrappers that policies and callbacks access through the vector env."""

    def _setup_adapter(
        self,
        env: gymnasium.Env | VecEnv,
        n_envs: int,
        task: TaskLike | Model | None,
        critic: CriticLike | None,
        is_filtering: bool,
        allow_mismatch: bool,
    ) -> None:
        self.sca_critic = None if critic is None else load_fitted_critic(critic)
        self.sca_identified_model = select_model(env, task, self.sca_critic)
        self.sca_identified_task = self.sca_identified_model.get_resolved_task()
        self.sca_filtering = is_filtering
        self.sca_n_preview = 0
        self._n_envs = n_envs
        self._adapter = EstimatorAdapter(self.sca_identified_model, env, n_envs, is_filtering, allow_mismatch)
        self.sca_observation_space = self._adapter.observation_space

    def set_estimate(self, theta: Array, theta_std: Array, env_index: int = 0) -> None:
        self._adapter.pipeline.estimator.filter.set_estimate(env_index, theta, theta_std)

    def set_model(self, model: Model) -> None:
        self.sca_identified_model = model
        self.sca_identified_task = model.get_resolved_task()
        self._adapter.set_model(model)

    def set_correction(self, dynamics: Residual | None) -> None:
        self._adapter.set_correction(dynamics)

    def identification_seconds(self) -> float:
        """Return the duration of the latest update, per env."""
        return self._adapter.seconds_per_update / self._n_envs


class IdentifyCondition(
    gymnasium.Wrapper[Array, Any, Any, Any], gymnasium.utils.RecordConstructorArgs, _IdentificationMixin
):
    """Appends the estimated condition to the observation, with each range scaled to [−1, 1].

    ``info`` gains ``eta_hat`` and ``eta_std`` by name, the validity monitor's ``fallback`` reason or ``None``, and the
    ``transition`` for ``IdentificationCallback``. Each reset returns the estimate to η₀. The observed state is the
    filter's, with hidden and missing entries filled in, and predicted through any ``action_delay``. While a plant's
    estimate is rejected, the wrapper identifies actuator faults and inverts them in the action, as ``Controller`` does.

    If ``info`` has a ``path``, the wrapper plans a nominal trajectory along it. The policy observes the tracking error
    as an error from the equilibrium, without the path's preview, and the feed-forward is added to its action.

    :param task: What to identify; by default the env's task.
    :param critic: Instead of ``task``, use the model that this critic was fitted on.
    :param filter: With ``False``, only ``IdentificationCallback`` updates the estimate.
    :param allow_mismatch: Accept an env whose settings are known to differ from the model's.
    """

    def __init__(
        self,
        env: gymnasium.Env,
        task: TaskLike | Model | None = None,
        critic: CriticLike | None = None,
        filter: bool = True,
        allow_mismatch: bool = False,
    ) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(
            self, task=task, critic=critic, filter=filter, allow_mismatch=allow_mismatch, _disable_deepcopy=True
        )
        super().__init__(env)
        self._setup_adapter(env, 1, task, critic, filter, allow_mismatch)
        self.observation_space = self.sca_observation_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        observation, info = self.env.reset(seed=seed, options=options)
        rows = self._adapter.flatten_observations(observation)
        observations = self._adapter.start_episodes(rows, [info], write_infos=True)
        return self.record_observations(observations)[0], info

    def step(self, action: Any) -> tuple[Array, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(self._adapter.compensate_action(action))
        observations = self._adapter.observe_step(self._adapter.flatten_observations(observation), [info])
        return self.record_observations(observations)[0], reward, terminated, truncated, info


class VecIdentifyCondition(VecEnvWrapper, _IdentificationMixin):
    """``IdentifyCondition`` for a whole vector env, in one batch."""

    def __init__(
        self,
        venv: VecEnv,
        task: TaskLike | Model | None = None,
        critic: CriticLike | None = None,
        filter: bool = True,
        allow_mismatch: bool = False,
    ) -> None:
        self._setup_adapter(venv, venv.num_envs, task, critic, filter, allow_mismatch)
        super().__init__(venv, self.sca_observation_space)

    def reset(self) -> Array:
        rows = self._adapter.flatten_observations(self.venv.reset())
        return self.record_observations(self._adapter.start_episodes(rows, self.unwrapped.reset_infos))

    def step_async(self, actions: Array) -> None:
        self.venv.step_async(self._adapter.compensate_action(actions))

    def step_wait(self) -> VecEnvStepReturn:
        adapter = self._adapter
        env_observations, rewards, dones, infos = self.venv.step_wait()
        rows = adapter.flatten_observations(env_observations)
        done_indices = np.flatnonzero(dones)
        # The envs that are done have been reset already, and their step ends at the terminal observation.
        next_rows = rows.copy()
        for index in done_indices:
            next_rows[index] = adapter.flatten_observations(infos[index]["terminal_observation"])[0]
        observations = adapter.observe_step(next_rows, list(infos))
        if len(done_indices):
            for index in done_indices:
                infos[index]["terminal_observation"] = observations[index].copy()
            reset_infos = self.unwrapped.reset_infos
            observations[done_indices] = adapter.start_episodes(rows[done_indices], reset_infos, done_indices)
        return self.record_observations(observations), rewards, dones, infos

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        """Answer the methods of ``IdentifyCondition`` as if it wrapped each env."""
        if method_name not in vars(_IdentificationMixin):
            return super().env_method(method_name, *args, indices=indices, **kwargs)
        env_indices = list_env_indices(indices, self.num_envs)
        method = getattr(self, method_name)
        if method_name == "set_estimate":
            return [method(*args, env_index=env_index, **kwargs) for env_index in env_indices]
        return [method(*args, **kwargs)] * len(env_indices)
