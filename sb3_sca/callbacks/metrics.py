"""The ``sca/`` curves."""

import re
import time
from collections import defaultdict
from typing import Any

import numpy as np
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat

from sb3_sca.algorithms.correction_callback import find_eval_envs
from sb3_sca.callbacks.baselines import BaselineEvaluator, copy_env, get_time_limit
from sb3_sca.control.action_selectors import make_action_selector
from sb3_sca.critic.diagnostics import DelayTimer, compute_bellman_residual, compute_typical_change
from sb3_sca.models.corrected import CorrectedModel
from sb3_sca.models.correction import Correction
from sb3_sca.policies.base import StructuredPolicy
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import as_count
from sb3_sca.wrappers.lookup import get_env_attr
from sb3_sca.wrappers.steps import STEP_KEY, Steps

_CRITIC_SAMPLE_SIZE = 256
_MODEL_SAMPLE_SIZE = 64
_EVALUATION_COUNT = 4  # at least, of the policy in one ``learn``, after the first
_TRAINING_STEPS_PER_EVALUATION_STEP = 5  # a long training has more evaluations, at this ratio
_DEFAULT_EPISODES = 16
_TOTAL_STEPS_TAG = "sca/return_counting_fit_steps"
_MAX_EVALUATION_FRACTION = 0.05  # of the training's steps, for one evaluation


def _subsample(values: Any, max_count: int) -> Any:
    return values[:: -(-len(values) // max_count)]


class AdaptationMetricsCallback(BaseCallback):
    """Logs how the task, the identifier and the critic are doing, with any SB3 algorithm.

    Each group appears when its source is there, so a vanilla run overlays a structured one on the task's curves.
    Per-condition curves follow the first env; the rest are means over all envs since the last write.

    :param log_every: The most timesteps between writes, unless one step of all envs is more.
    :param reference_episodes: How many episodes evaluate the policy and its baselines, on a copy of the env. By default
        16, or fewer in a short training. With 0, no env but the training's own is ever stepped.
    """

    def __init__(self, log_every: int = 250, verbose: int = 0, reference_episodes: int | None = None) -> None:
        super().__init__(verbose)
        self.log_every = as_count(log_every, "log_every")
        if reference_episodes is not None:
            reference_episodes = as_count(reference_episodes, "reference_episodes", minimum=0)
        self.reference_episodes = reference_episodes
        self._evaluator: BaselineEvaluator | None = None
        self._evaluator_key: tuple[Any, ...] = ()  # the policy and the env that it was built for

    def _on_training_start(self) -> None:
        self._fitted_model = get_env_attr(self.training_env, "sca_identified_model")
        self._space = self._fitted_model and self._fitted_model.space
        self._typical_change = self._fitted_model and compute_typical_change(self._fitted_model)
        self._delay_timer = DelayTimer()
        self._samples: defaultdict[str, list[float]] = defaultdict(list)
        self._observations: list[Array] = []
        self._infos: list[dict[str, Any]] = []
        self._last_write = self.model.num_timesteps
        self._update_start_time: float | None = None
        self._prepare_evaluator()
        self._write_layout()

    def _prepare_evaluator(self) -> None:
        """A later ``learn`` reuses the evaluator, so that its curve continues on the same episodes."""
        self._next_evaluation: float | None = None
        if self.reference_episodes == 0:
            return
        step_count = self.locals["total_timesteps"] - self.num_timesteps
        time_limit = get_time_limit(self.training_env)
        affordable_episodes = int(_MAX_EVALUATION_FRACTION * step_count / time_limit) + 1
        episode_count = self.reference_episodes or min(_DEFAULT_EPISODES, affordable_episodes)
        key = self.model.policy, self.training_env
        previous = self._evaluator if self._evaluator_key == key else None
        if previous is None or previous.episode_count < episode_count:
            env = copy_env(self.training_env) or next(iter(find_eval_envs(self.locals["callback"])), None)
            self._evaluator = BaselineEvaluator(self.model, env, episode_count) if env else None
            self._evaluator_key = key
        if self._evaluator:
            affordable_interval = _TRAINING_STEPS_PER_EVALUATION_STEP * episode_count * time_limit
            self._evaluation_interval = max(min(step_count / _EVALUATION_COUNT, affordable_interval), 2000)
            is_continuation = self._evaluator is previous and self.num_timesteps > 0
            self._next_evaluation = self.num_timesteps + is_continuation * self._evaluation_interval

    def _list_tensorboard_writers(self) -> list[Any]:
        return [output.writer for output in self.logger.output_formats if isinstance(output, TensorBoardOutputFormat)]

    def _count_fit_steps(self) -> int:
        """Return the real and simulated env steps of the critic's fit, or 0 for a vanilla policy or a plant."""
        policy = self.model.policy
        report = policy.structured.report if isinstance(policy, StructuredPolicy) else {}
        return report.get("transitions", 0) + report.get("simulated", 0)

    def _write_layout(self) -> None:
        """Group the curves that belong on one chart, for TensorBoard's Custom Scalars tab."""
        names = self._space.names if self._space else ()
        layout = {
            "Is it better?": {
                "return on the same episodes": ["Multiline", ["sca/return/"]],
                "the same, with the fit's steps counted": ["Multiline", [_TOTAL_STEPS_TAG]],
            },
            "Why?": {
                f"error in the {part}": ["Multiline", [f"sca/model_error/{part}"]] for part in ("dynamics", "reward")
            },
            "Estimate and truth": {name: ["Multiline", [f"sca/eta(_hat)?/{re.escape(name)}$"]] for name in names},
        }
        for writer in self._list_tensorboard_writers():
            writer.add_custom_scalars(layout)

    def _on_rollout_end(self) -> None:
        self._update_start_time = time.perf_counter()

    def _on_rollout_start(self) -> None:
        if self._update_start_time is not None and self.num_timesteps > getattr(self.model, "learning_starts", 0):
            self._samples["update_latency_ms"].append(1e3 * (time.perf_counter() - self._update_start_time))

    def _on_step(self) -> bool:
        infos = self.locals["infos"]
        for info, reward, done in zip(infos, self.locals["rewards"].tolist(), self.locals["dones"], strict=True):
            self._samples["reward"].append(reward)
            self._samples["cost"].append(info.get("cost", -reward))
            self._samples["violations"].append(info.get("violation", done and not info.get("TimeLimit.truncated")))
            if "fallback" in info:
                self._samples["fallback"].append(info["fallback"] is not None)
        self._infos.extend(infos)
        if isinstance(self.model.policy, StructuredPolicy):
            self._observations.append(self.locals["new_obs"])
        if self.num_timesteps + len(infos) > self._last_write + self.log_every:
            self._write_metrics(self._compute_return_metrics())
        return True

    def _on_training_end(self) -> None:
        metrics = self._compute_return_metrics(is_final=True)
        self._next_evaluation = None  # rl-zoo ends the first callback twice
        if self._infos or metrics:
            self._write_metrics(metrics)

    def _compute_return_metrics(self, is_final: bool = False) -> dict[str, float]:
        if not self._evaluator or self._next_evaluation is None:
            return {}
        if self.num_timesteps < self._next_evaluation and not is_final:
            return {}
        self._next_evaluation += self._evaluation_interval
        returns = self._evaluator.baseline_returns | {"policy": self._evaluator.evaluate_policy()}
        for writer in self._list_tensorboard_writers():  # SB3's logger has one step for all tags
            writer.add_scalar(_TOTAL_STEPS_TAG, returns["policy"], self.num_timesteps + self._count_fit_steps())
        return {f"return/{name}": value for name, value in returns.items()}

    def _compute_model_metrics(self) -> dict[str, float]:
        """Compare recent transitions with the fitted model, and with the corrected one."""
        model = self._fitted_model
        if model is None:
            return {}
        steps = Steps.split(np.array([info[STEP_KEY] for info in _subsample(self._infos, _MODEL_SAMPLE_SIZE)]), model)
        rewards = np.array(_subsample(self._samples["reward"], _MODEL_SAMPLE_SIZE))
        corrections = {"": Correction()}
        if isinstance(self.model.policy, StructuredPolicy):
            corrections["_corrected"] = self.model.policy.correction
        metrics = {}
        for suffix, correction in corrections.items():
            errors = steps.compute_state_errors(CorrectedModel(model, correction.dynamics)) / self._typical_change
            expected = steps.rewards(CorrectedModel(model, cost=correction.cost) if correction.cost else model)
            metrics[f"model_error/dynamics{suffix}"] = np.linalg.norm(errors, axis=1).mean()
            metrics[f"model_error/reward{suffix}"] = np.abs(rewards - correction.real_reward(expected)).mean()
        return metrics

    def _get_theta(self, key: str) -> Array:
        """Return ``info[key]`` since the last write as θ, (step, env, condition)."""
        eta = [[info[key][name] for name in self._space.names] for info in self._infos]
        return self._space.encode(np.reshape(eta, (-1, self.training_env.num_envs, len(self._space))))

    def _compute_identification_metrics(self) -> dict[str, float]:
        info = self._infos[-self.training_env.num_envs]  # the first env's latest
        groups = ("eta", "eta_hat", "eta_std")
        metrics = {f"{group}/{name}": value for group in groups for name, value in info.get(group, {}).items()}
        if not self._space:
            return metrics
        (seconds,) = self.training_env.env_method("identification_seconds", indices=[0])
        metrics["identification_latency_ms"] = 1e3 * seconds
        if not set(self._space.names) <= set(info.get("eta", ())):
            return metrics
        theta = self._get_theta("eta")
        theta_hat = self._get_theta("eta_hat")
        errors = np.abs(theta_hat - theta) / 2  # as fractions of each range
        metrics["identification_error"] = errors.mean()
        for name, error in zip(self._space.names, errors.mean(axis=(0, 1)), strict=True):
            metrics[f"identification_error/{name}"] = error
        if delays := self._delay_timer.measure(theta, theta_hat):
            metrics["identification_delay"] = float(np.mean(delays))
        return metrics

    def _compute_critic_metrics(self) -> dict[str, float]:
        policy = self.model.policy
        if not isinstance(policy, StructuredPolicy):
            return {}
        critic = policy.structured
        observations = _subsample(np.concatenate(self._observations), _CRITIC_SAMPLE_SIZE)
        states, theta = policy.reader.decode(observations.astype(np.float64))
        actions = make_action_selector(policy.to_deployable_critic())(states, theta, None)
        nominal_theta = np.tile(critic.model.space.nominal_theta, (len(states), 1))
        beta = critic.compute_value(states, theta) / critic.compute_value(states, nominal_theta)
        return {
            "beta_min": beta.min(),
            "beta_median": np.median(beta),
            "beta_max": beta.max(),
            "bellman_residual": compute_bellman_residual(policy.corrected.batched, states, actions, theta),
            "fit/transitions": self._count_fit_steps(),
            "fit/seconds": critic.report.get("seconds", 0),
        }

    def _write_metrics(self, metrics: dict[str, float]) -> None:
        metrics |= {name: float(np.mean(values)) for name, values in self._samples.items() if values}
        if self._infos:
            metrics |= self._compute_identification_metrics()
            metrics |= self._compute_critic_metrics()
            metrics |= self._compute_model_metrics()
        for name, value in metrics.items():
            self.logger.record(f"sca/{name}", float(value), exclude="stdout")
        self.logger.dump(self.num_timesteps)
        self._last_write = self.num_timesteps
        self._infos.clear()
        self._observations.clear()
        self._samples.clear()
