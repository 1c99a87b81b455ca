"""Peers: unmodified SB3 algorithms, with the best observation encoding and reward shaping that we measured."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3 import SAC, TD3
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper, VecMonitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn

from sb3_sca.callbacks import AdaptationMetricsCallback
from sb3_sca.envs.batch import make_vec_env
from sb3_sca.evaluation.baselines.vanilla_settings import Hyperparameters, to_algorithm_kwargs
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers import VecIdentifyCondition
from sb3_sca.wrappers.shaping import ShapedReward


@dataclass(frozen=True)
class Peer:
    algorithm: str
    randomized: bool  # trains on the task's schedule of conditions, instead of at η₀
    observes_estimate: bool = False
    encodes_history: bool = False


PEERS = {
    "td3": Peer("TD3", randomized=False),
    "sac": Peer("SAC", randomized=False),
    "sac_randomised": Peer("SAC", randomized=True),
    "sac_estimate": Peer("SAC", randomized=True, observes_estimate=True),
    "tqc_estimate": Peer("TQC", randomized=True, observes_estimate=True),
    "rma": Peer("SAC", randomized=True, encodes_history=True),
}


def get_algorithm_class(name: str) -> Any:
    if name in ("TD3", "SAC"):
        return {"TD3": TD3, "SAC": SAC}[name]
    try:
        import sb3_contrib
    except ModuleNotFoundError:
        raise ValueError(f"{name} needs sb3-contrib, which the `zoo` extra installs.") from None
    return getattr(sb3_contrib, name)


class PeerObservationEncoder:
    """Maps observations to a peer's inputs.

    The state of a plant with a symmetry is expressed in its last, and smoothest, frame. The state of any other plant is
    extended by its tracking errors and standardized. Columns after the state, such as θ̂, are passed through.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        sample = self._append_errors(model.typical_states())
        self._mean = sample.mean(axis=0)
        self._std = np.where(sample.std(axis=0) > 0, sample.std(axis=0), 1.0)

    def _append_errors(self, states: Array) -> Array:
        if not self._model.tracked_coordinates:
            return states
        nominal_theta = np.tile(self._model.space.nominal_theta, (len(states), 1))
        return np.hstack([states, self._model.features(states, nominal_theta)[:, : self._model.n_errors]])

    def encode(self, observations: Array) -> Array:
        model = self._model
        if observations.shape[1] < model.n_state:  # without an estimator, hidden states are set to zero
            observations = np.nan_to_num(model.from_observations(observations))
        states = observations[:, : model.n_state].astype(float)
        if model.frames:
            states = [*model.frames.values()][-1].encode(states)
        elif model.tracked_coordinates:
            states = (self._append_errors(states) - self._mean) / self._std
        return np.hstack([states, observations[:, model.n_state :]], dtype=np.float32)


class _VecEncodeObservation(VecEnvWrapper):
    def __init__(self, venv: VecEnv, encoder: PeerObservationEncoder) -> None:
        self._encode = encoder.encode
        size = self._encode(np.asarray(venv.reset())).shape[1]
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (size,), np.float32))

    def reset(self) -> Array:
        return self._encode(np.asarray(self.venv.reset()))

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        for index in np.flatnonzero(dones):
            infos[index]["terminal_observation"] = self._encode(infos[index]["terminal_observation"][None])[0]
        return self._encode(np.asarray(observations)), rewards, dones, infos


def build_algorithm(
    name: str, model: Model, env: VecEnv, settings: Hyperparameters, seed: int, overrides: dict[str, Any] | None = None
) -> BaseAlgorithm:
    """Return an untrained algorithm with the ``settings`` from ``load_vanilla_settings``.

    :param overrides: Further arguments of the algorithm. Its ``policy_kwargs`` are merged with those of ``settings``.
    """
    kwargs = to_algorithm_kwargs(settings, model.n_action)
    overrides = overrides or {}
    policy_kwargs = kwargs.get("policy_kwargs", {}) | overrides.get("policy_kwargs", {})
    if "optimizer_class" not in policy_kwargs:
        policy_kwargs.setdefault("optimizer_kwargs", {"fused": True})
    kwargs |= overrides | {"policy_kwargs": policy_kwargs}
    return get_algorithm_class(name)("MlpPolicy", env, seed=seed, device="cpu", **kwargs)


def train_algorithm(algorithm: BaseAlgorithm, steps: int, log_directory: Path, *callbacks: BaseCallback) -> None:
    """Train with TensorBoard logs. The CPU time goes to ``algorithm.sca_seconds``, which is saved with the model."""
    algorithm.set_logger(configure(str(log_directory), ["tensorboard"]))
    start_time = time.thread_time()
    algorithm.learn(steps, [AdaptationMetricsCallback(1000, reference_episodes=0), *callbacks], log_interval=100)
    algorithm.sca_seconds = time.thread_time() - start_time  # type: ignore[attr-defined]
    algorithm.logger.close()


def make_training_env(model: Model, peer: Peer, n_envs: int) -> VecEnv:
    env: VecEnv = VecMonitor(make_vec_env(model.task, n_envs, None if peer.randomized else "constant"))
    env = ShapedReward(env, model)
    if peer.observes_estimate:
        env = VecIdentifyCondition(env, model)
    return _VecEncodeObservation(env, PeerObservationEncoder(model))


def train_peer(model: Model, peer: Peer, settings: Hyperparameters, seed: int, log_directory: Path) -> BaseAlgorithm:
    env = make_training_env(model, peer, settings["n_envs"])
    algorithm = build_algorithm(peer.algorithm, model, env, settings, seed)
    train_algorithm(algorithm, settings["n_timesteps"], log_directory)
    return algorithm
