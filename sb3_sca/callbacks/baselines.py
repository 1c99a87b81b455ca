"""Evaluate the policy in training and its baselines on the same episodes of the real env."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecEnv, VecNormalize, sync_envs_normalization

from sb3_sca.control.action_selectors import get_nominal_critic, make_action_selector
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.spaces import cast_actions
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.lookup import call_env_method, get_env_attr, list_wrappers
from sb3_sca.wrappers.shaping import ShapedReward

Infos = list[dict[str, Any]]
Act = Callable[[Any, Infos], Array]  # (observations, the last step's infos or [] after a reset) -> actions
_SEED = 0x5CA
_DEFAULT_TIME_LIMIT = 1000
_SHARED_ATTRIBUTES = "sca_model", "sca_identified_model", "sca_critic"


def copy_env(env: VecEnv) -> VecEnv | None:
    """Return an env that can be stepped without affecting ``env`` or its monitor files, if one can be made."""
    if isinstance(env.unwrapped, SubprocVecEnv):
        return None
    vector_wrappers = list_wrappers(env)
    single_envs = env.unwrapped.envs if isinstance(env.unwrapped, DummyVecEnv) else []
    memo: dict[int, Any] = {}
    for wrapper in [*vector_wrappers, *(wrapper for single in single_envs for wrapper in list_wrappers(single))]:
        memo |= {id(value): value for name, value in vars(wrapper).items() if name in _SHARED_ATTRIBUTES}
        memo[id(vars(wrapper).get("results_writer"))] = None
    try:
        for wrapper in vector_wrappers:
            if isinstance(wrapper, VecNormalize):  # its __getstate__ drops the inner env
                deepcopy(wrapper, memo).set_venv(deepcopy(wrapper.venv, memo))
        return deepcopy(env, memo)
    except TypeError:  # it holds a connection, a file or a lock
        return None


def get_time_limit(env: VecEnv) -> int:
    """Return the most steps of one evaluation episode."""
    model = get_env_attr(env, "sca_identified_model") or get_env_attr(env, "sca_model")
    return get_env_attr(env, "_max_episode_steps") or (model.episode_steps if model else _DEFAULT_TIME_LIMIT)


class BaselineEvaluator:
    """Computes mean returns on ``episode_count`` fixed episodes, before ``VecNormalize`` and ``ShapedReward``.

    Episode k has the seed ``_SEED + k`` with any number of single envs, so that different runs share their episodes.
    ``baseline_returns`` is empty unless the policy is structured.
    """

    def __init__(self, algorithm: BaseAlgorithm, env: VecEnv, episode_count: int) -> None:
        self.episode_count = episode_count
        self.baseline_returns: dict[str, float] = {}
        self._algorithm = algorithm
        self._env = env
        self._time_limit = get_time_limit(env)
        for wrapper in list_wrappers(env):
            if isinstance(wrapper, VecNormalize | ShapedReward):
                wrapper.training = False
            if isinstance(wrapper, VecNormalize):
                wrapper.norm_reward = False
        if isinstance(algorithm.policy, StructuredPolicy):
            self._evaluate_baselines(algorithm.policy)

    def _evaluate_baselines(self, policy: StructuredPolicy) -> None:
        critic = policy.structured
        space = critic.model.space
        nominal_theta = np.tile(space.nominal_theta, (self._env.num_envs, 1))

        def get_true_theta(theta_hat: Array, infos: Infos) -> Array:
            eta = [[info["eta"][name] for name in space.names] for info in infos]
            return space.encode(np.array(eta)) if infos else theta_hat

        call_env_method(self._env, "set_correction", None)
        evaluate = partial(self._evaluate_critic, policy)
        returns = self.baseline_returns
        returns["fixed_base"] = evaluate(get_nominal_critic(critic), lambda *_: nominal_theta)
        returns["untrained_fit"] = evaluate(critic, lambda theta, _: policy.reader.get_control_theta(theta))
        if set(space.names) <= set(self._last_info.get("eta", ())):
            returns["oracle"] = evaluate(critic, get_true_theta)

    def _evaluate_critic(
        self, policy: StructuredPolicy, critic: Critic, choose_theta: Callable[[Array, Infos], Array]
    ) -> float:
        select_actions = make_action_selector(critic)
        unscale = policy.unscale_action if isinstance(policy.action_space, spaces.Box) else critic.model.unscale_action
        actions = None

        def act(observations: Array, infos: Infos) -> Array:
            nonlocal actions
            states, theta_hat = policy.reader.decode_estimates(observations.astype(np.float64))
            actions = select_actions(states, choose_theta(theta_hat, infos), actions if infos else None)
            return cast_actions(policy.action_space, unscale(actions))

        return self._compute_mean_return(act)

    def _compute_mean_return(self, act: Act) -> float:
        env = self._env
        total_reward = 0.0
        for first_episode in range(0, self.episode_count, env.num_envs):
            env.seed(_SEED + first_episode)
            observations = env.reset()
            infos: Infos = []
            is_active = first_episode + np.arange(env.num_envs) < self.episode_count
            for _ in range(self._time_limit):
                observations, rewards, dones, infos = env.step(act(observations, infos))
                total_reward += float(rewards @ is_active)
                is_active &= ~dones
                self._last_info = infos[0]
                if not is_active.any():
                    break
        return total_reward / self.episode_count

    def evaluate_policy(self) -> float:
        algorithm = self._algorithm
        if isinstance(algorithm.policy, StructuredPolicy):
            algorithm.policy.serve(self._env)
        elif algorithm.env is not None and algorithm.get_vec_normalize_env():
            sync_envs_normalization(algorithm.env, self._env)
        state = None  # of a recurrent policy

        def act(observations: Any, infos: Infos) -> Array:
            nonlocal state
            actions, state = algorithm.predict(observations, state if infos else None, deterministic=True)
            return actions

        return self._compute_mean_return(act)
