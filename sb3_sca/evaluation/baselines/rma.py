"""A peer in the style of Rapid Motor Adaptation (Kumar et al., 2021), which needs neither a model nor an estimator.

The teacher is SAC, trained on a learned encoding z of the true η. A history encoder then learns to predict z from
recent observations and actions, and the student is the teacher's actor on that prediction.
"""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecEnvWrapper
from stable_baselines3.common.vec_env.base_vec_env import VecEnvStepReturn
from torch import Tensor, nn

from sb3_sca.evaluation.baselines.peers import PEERS, build_algorithm, make_training_env, train_algorithm
from sb3_sca.evaluation.baselines.vanilla_settings import Hyperparameters
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import make_mlp

_LATENT_SIZE = 8
_HISTORY_STEPS = 16
_ENCODER_DATA_FRACTION = 0.25  # the encoder's transitions, relative to the teacher's and in addition to them
_ENCODER_ROUNDS = 4
_TRANSITIONS_PER_UPDATE = 10


class _VecAppendTrueTheta(VecEnvWrapper):
    def __init__(self, venv: VecEnv, model: Model) -> None:
        self._space = model.space
        size = (venv.observation_space.shape or (0,))[0] + len(model.space)
        super().__init__(venv, spaces.Box(-np.inf, np.inf, (size,), np.float32))

    def _append_theta(self, observations: Any, infos: list[dict[str, Any]]) -> Array:
        eta = np.array([[info["eta"][name] for name in self._space.names] for info in infos])
        return np.hstack([observations, self._space.encode(eta)], dtype=np.float32)

    def reset(self) -> Array:
        return self._append_theta(self.venv.reset(), self.unwrapped.reset_infos)

    def step_wait(self) -> VecEnvStepReturn:
        observations, rewards, dones, infos = self.venv.step_wait()
        observation_infos = list(infos)
        for index in np.flatnonzero(dones):
            info = infos[index]
            info["terminal_observation"] = self._append_theta([info["terminal_observation"]], [info])[0]
            observation_infos[index] = self.unwrapped.reset_infos[index]
        return self._append_theta(observations, observation_infos), rewards, dones, infos


class ExtrinsicsExtractor(BaseFeaturesExtractor):
    """Maps (observation, θ) to (observation, z). The paper calls z the extrinsics."""

    def __init__(self, observation_space: spaces.Box, n_conditions: int) -> None:
        self.n_observed = observation_space.shape[0] - n_conditions
        super().__init__(observation_space, self.n_observed + _LATENT_SIZE)
        self.encode = make_mlp(n_conditions, 32, _LATENT_SIZE, depth=1, activation=nn.ELU)

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.cat([inputs[:, : self.n_observed], self.encode(inputs[:, self.n_observed :])], dim=1)


def _build_history_encoder(n_inputs: int) -> nn.Sequential:
    """Return a network from (n, n_inputs, _HISTORY_STEPS) to z: a per-step embedding, then convolutions over time."""
    return nn.Sequential(
        nn.BatchNorm1d(n_inputs, affine=False),
        nn.Conv1d(n_inputs, 48, kernel_size=1),
        nn.ELU(),
        nn.Conv1d(48, 32, kernel_size=4, stride=2),
        nn.ELU(),
        nn.Conv1d(32, 32, kernel_size=3, stride=2),
        nn.ELU(),
        nn.Flatten(),
        nn.Linear(3 * 32, _LATENT_SIZE),
    )


class StudentPolicy:
    """The teacher's actor on the history encoder's z, for ``n`` runs."""

    def __init__(self, algorithm: Any, n: int) -> None:
        self._actor = algorithm.actor
        self._encoder = algorithm.sca_encoder
        self._observations = np.zeros((n, self._actor.features_extractor.n_observed), np.float32)
        self._actions = np.zeros((n, *algorithm.action_space.shape), np.float32)
        n_inputs = 2 * self._observations.shape[1] + self._actions.shape[1]
        self.history = np.zeros((n, n_inputs, _HISTORY_STEPS), np.float32)
        self._is_first_step = True

    @torch.no_grad()
    def act(self, observations: Array, episode_start: Array, latent: Tensor | None = None) -> Array:
        """Return actions in the env's units. ``latent`` overrides the encoder's z."""
        differences = observations - self._observations  # more informative about η than the observations alone
        self.history = np.roll(self.history, -1, axis=2)
        self.history[:, :, -1] = np.hstack([observations, differences, self._actions])
        self.history[episode_start | self._is_first_step] = 0.0
        if latent is None:
            latent = self._encoder(torch.from_numpy(self.history))
        hidden = self._actor.latent_pi(torch.cat([torch.from_numpy(observations), latent], dim=1))
        self._actions = self._actor.mu(hidden).tanh().numpy()
        self._observations = observations
        self._is_first_step = False
        return self._actor.unscale_action(self._actions)


def _train_history_encoder(algorithm: Any, env: VecEnv, transition_count: int) -> None:
    """Regress z on the history, as in DAgger: the first round acts on the true z, and later ones on the prediction."""
    extractor = algorithm.actor.features_extractor
    encoder = _build_history_encoder(2 * extractor.n_observed + algorithm.action_space.shape[0]).eval()
    algorithm.sca_encoder = encoder
    student = StudentPolicy(algorithm, env.num_envs)
    steps_per_round = math.ceil(transition_count / (_ENCODER_ROUNDS * env.num_envs))
    updates_per_round = math.ceil(transition_count / (_ENCODER_ROUNDS * _TRANSITIONS_PER_UPDATE))
    optimizer = torch.optim.Adam(encoder.parameters(), lr=3e-3)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.02, _ENCODER_ROUNDS * updates_per_round)

    teacher_inputs: Any = env.reset()
    dones = np.ones(env.num_envs, dtype=bool)
    histories = []
    latents = []
    for round_index in range(_ENCODER_ROUNDS):
        for _ in range(steps_per_round):
            observations, theta = np.split(teacher_inputs, [extractor.n_observed], axis=1)
            latents.append(extractor.encode(torch.from_numpy(theta)).detach())
            actions = student.act(observations, dones, latents[-1] if round_index == 0 else None)
            histories.append(torch.from_numpy(student.history))
            teacher_inputs, _, dones, _ = env.step(actions)

        inputs = torch.cat(histories)
        targets = torch.cat(latents)
        encoder.train()
        for batch in torch.randint(len(inputs), (updates_per_round, 256)):
            optimizer.zero_grad()
            nn.functional.mse_loss(encoder(inputs[batch]), targets[batch]).backward()
            optimizer.step()
            scheduler.step()
        encoder.eval()


def train_rma(model: Model, settings: Hyperparameters, seed: int, log_directory: Path) -> BaseAlgorithm:
    """Return the teacher. Its attribute ``sca_encoder`` is the history encoder, and is saved with it."""
    steps = settings["n_timesteps"]
    env = _VecAppendTrueTheta(make_training_env(model, PEERS["rma"], settings["n_envs"]), model)
    policy_kwargs = {
        "features_extractor_class": ExtrinsicsExtractor,
        "features_extractor_kwargs": {"n_conditions": len(model.space)},
    }
    algorithm: Any = build_algorithm("SAC", model, env, settings, seed, {"policy_kwargs": policy_kwargs})
    train_algorithm(algorithm, steps, log_directory)
    start_time = time.thread_time()
    _train_history_encoder(algorithm, env, int(_ENCODER_DATA_FRACTION * steps))
    algorithm.sca_seconds += time.thread_time() - start_time
    return algorithm
