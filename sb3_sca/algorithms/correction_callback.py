"""The callback that every ``learn`` of a structured algorithm runs."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.callbacks import BaseCallback, CallbackList
from stable_baselines3.common.vec_env import VecEnv

from sb3_sca.algorithms.policy_rollback import PolicyRollback
from sb3_sca.algorithms.residual_dynamics import fit_residual_dynamics
from sb3_sca.algorithms.residual_reward import fit_action_map, fit_reward_correction
from sb3_sca.algorithms.residual_value import ResidualValueTrainer
from sb3_sca.algorithms.transition_buffer import TransitionBuffer
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.policies.structured import StructuredQPolicy
from sb3_sca.wrappers.discovery import OBSERVATION_KEY
from sb3_sca.wrappers.lookup import disable_normalization
from sb3_sca.wrappers.view import get_default_view

_VIEW_CHECK_INTERVAL = 16  # steps, after as many that are all checked
_FIRST_CORRECTION = 200  # transitions; the interval then doubles
_MAX_CORRECTION_INTERVAL = 32_000  # transitions
_VALUE_UPDATE_INTERVAL = 64  # transitions, and at least 8 steps of all envs
_ROLLBACK_CHECK_COUNT = 6  # at most, in one ``learn``
_ROLLBACK_STEP_BUDGET = 50_000  # model steps that evaluate one actor
_MIN_ROLLBACK_TRANSITIONS = 500


def find_eval_envs(callback: Any) -> list[VecEnv]:
    """Return the ``eval_env`` of ``callback`` and of the callbacks that it contains."""
    if isinstance(callback, CallbackList):
        return [env for child in callback.callbacks for env in find_eval_envs(child)]
    envs = [callback.eval_env] if isinstance(getattr(callback, "eval_env", None), VecEnv) else []
    return envs + (find_eval_envs(callback.callback) if getattr(callback, "callback", None) else [])


class ModelCorrectionCallback(BaseCallback):
    """Checks that the policy reads its envs correctly, corrects the model from real steps, and guards the actor."""

    def __init__(self, policy: StructuredPolicy, n_envs: int, seed: int | None) -> None:
        super().__init__()
        self.eval_envs: list[VecEnv] = []
        self.buffer = TransitionBuffer(policy.structured.model, n_envs)
        self._policy = policy
        self._rng = np.random.default_rng(seed)
        self._value_trainer: ResidualValueTrainer | None = None
        self._next_correction = _FIRST_CORRECTION
        self._next_value_update = 0

    def set_eval_envs(self, callbacks: list[BaseCallback]) -> None:
        self.eval_envs = find_eval_envs(CallbackList(callbacks))

    def _attach_envs(self) -> None:
        for env in (self.training_env, *self.eval_envs):
            self._policy.serve(env)

    def _check_eval_envs(self) -> None:
        view = self._policy.reader.view
        for env in self.eval_envs:
            disable_normalization(env)
            eval_view = get_default_view(env)._replace(start=view.start)
            if eval_view != view or env.observation_space != self.model.observation_space:
                raise ValueError(
                    f"The evaluation env isn't wrapped as the training env is: it gives {env.observation_space}, read "
                    f"as {eval_view}, in place of {self.model.observation_space}, read as {view}."
                )

    def _check_view(self) -> None:
        view = self._policy.reader.view
        info = self.locals["infos"][0]
        observation = info["terminal_observation"] if self.locals["dones"][0] else self.locals["new_obs"][0]
        if not view.matches(observation, info[OBSERVATION_KEY]):
            new_view = view.locate(observation, info[OBSERVATION_KEY])
            raise ValueError(f"The env's observation has moved, from {view} to {new_view}.")

    def _on_training_start(self) -> None:
        self._attach_envs()
        self._check_eval_envs()
        self.buffer.end_episodes()
        policy = self._policy
        step_count = self.locals["total_timesteps"] - self.num_timesteps
        step_budget = min(_ROLLBACK_STEP_BUDGET, 8 * step_count)
        self._rollback = None
        if policy.structured.actor is not None:
            self._rollback = PolicyRollback(policy, step_budget)
        elif not isinstance(policy, StructuredQPolicy):  # a plant's off-policy actor starts untrained, so has no guard
            self._rollback = PolicyRollback(policy, step_budget // 6)  # PPO's prior is lookahead, which is slow
        self._rollback_interval = max(step_count / _ROLLBACK_CHECK_COUNT, 3 * _MIN_ROLLBACK_TRANSITIONS)
        self._last_rollback_check = self.num_timesteps

    def _on_step(self) -> bool:
        if self.n_calls < _VIEW_CHECK_INTERVAL or self.n_calls % _VIEW_CHECK_INTERVAL == 0:
            self._check_view()
        actions = self.locals.get("clipped_actions", self.locals["actions"])
        if isinstance(self.model.action_space, spaces.Box):
            actions = self._policy.scale_action(actions)
        self.buffer.add(self.locals["infos"], actions, self.locals["rewards"], self.locals["dones"])
        return True

    def _fit_correction(self) -> None:
        policy = self._policy
        model = policy.structured.model
        transitions = self.buffer.get_all()
        correction = replace(
            fit_reward_correction(model, transitions, policy.correction, self._rng),
            dynamics=fit_residual_dynamics(model, self.buffer, policy.correction.dynamics, self._rng),
            actions=fit_action_map(model, transitions),
        )
        # A plant's values are exact around its equilibrium, where the corrected model already cancels a disturbance.
        changes_values = correction.cost or (correction.dynamics and policy.structured.actor)
        if not (changes_values and isinstance(policy, StructuredQPolicy)):
            correction = replace(correction, value=None)
            self._value_trainer = None
        elif self._value_trainer is None:
            self._value_trainer = ResidualValueTrainer(policy, self.buffer, self._rng)
        policy.set_correction(correction)
        self._attach_envs()

    def _check_actor(self) -> None:
        if self._rollback and self._policy.improve == "actor":
            is_accepted = self._rollback.accept_or_revert(self.buffer, self._rng)
            self.logger.record("sca/update_kept", float(is_accepted), "stdout")
        self._last_rollback_check = self.num_timesteps

    def _on_rollout_start(self) -> None:
        """An on-policy update needs the policy that collected its rollout, so the policy changes only here."""
        count = self.buffer.total_count
        if count >= self._next_correction:
            self._next_correction = count + min(count, _MAX_CORRECTION_INTERVAL)
            with torch.random.fork_rng(devices=[]):  # a run that needs no correction keeps its random numbers
                self._fit_correction()
        if self._value_trainer and count >= self._next_value_update:
            self._next_value_update = count + max(_VALUE_UPDATE_INTERVAL, 8 * self.training_env.num_envs)
            self._policy.set_correction(replace(self._policy.correction, value=self._value_trainer.update()))
        last_check = self.locals["total_timesteps"] - self._rollback_interval / 2  # the end is checked anyway
        if self._last_rollback_check + self._rollback_interval <= self.num_timesteps <= last_check:
            self._check_actor()

    def _on_training_end(self) -> None:
        if self.buffer.total_count >= _MIN_ROLLBACK_TRANSITIONS:
            self._check_actor()
