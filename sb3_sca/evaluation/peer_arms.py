"""Trained SB3 policies as controllers of a comparison."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.utils import ConstantSchedule

from sb3_sca.evaluation.arms import EstimatingController, EvaluatedController
from sb3_sca.evaluation.baselines.peers import PeerObservationEncoder
from sb3_sca.evaluation.baselines.rma import StudentPolicy
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import TimeStep
from sb3_sca.utils.arrays import Array
from sb3_sca.wrappers.shaping import shape_rewards


class ConditionedPolicyController(EstimatingController):
    """A policy that observes the filtered state and θ̂, through ``encoder`` if it was trained with one."""

    def __init__(self, algorithm: Any, model: Model, encoder: PeerObservationEncoder | None, n: int) -> None:
        def select_actions(states: Array, theta: Array, last_actions: Array | None) -> Array:
            observations = np.hstack([states, theta])
            if encoder:
                observations = encoder.encode(observations)
            return model.read_actions(algorithm.predict(observations, deterministic=True)[0])

        super().__init__(model, select_actions, n)


class FrozenPolicyController(EvaluatedController):
    """A policy that observes the raw measurements, and doesn't adapt."""

    def __init__(self, algorithm: Any, model: Model, n: int) -> None:
        self._algorithm = algorithm
        self._model = model
        self._encoder = PeerObservationEncoder(model)

    def act(self, time_step: TimeStep) -> Array:
        observations = self._encoder.encode(np.nan_to_num(time_step.measured))
        return self._model.read_actions(self._predict_actions(observations, time_step))

    def _predict_actions(self, observations: Array, time_step: TimeStep) -> Array:
        """Return actions in the env's units."""
        return self._algorithm.predict(observations, deterministic=True)[0]


class RMAController(FrozenPolicyController):
    """The ``rma`` arm: a policy that infers an encoding of η from its recent observations and actions."""

    def __init__(self, algorithm: Any, model: Model, n: int) -> None:
        super().__init__(algorithm, model, n)
        self._student = StudentPolicy(algorithm, n)

    def _predict_actions(self, observations: Array, time_step: TimeStep) -> Array:
        return self._student.act(observations, time_step.episode_start)


class OnlineRLController(FrozenPolicyController):
    """The ``*_online`` arms: each run keeps training a copy of the algorithm, at its offline update-to-data ratio."""

    _LEARNING_RATE = 3e-4
    _BUFFER_SIZE = 4000

    def __init__(self, algorithm: Any, model: Model, n: int) -> None:
        super().__init__(algorithm, model, n)
        algorithm.replay_buffer = ReplayBuffer(
            self._BUFFER_SIZE, algorithm.observation_space, algorithm.action_space, "cpu"
        )
        algorithm.lr_schedule = ConstantSchedule(self._LEARNING_RATE)
        algorithm.set_logger(Logger(None, []))
        algorithm.set_random_seed(0)
        if algorithm.use_sde:
            with torch.no_grad():  # deepcopy refuses exploration matrices that have a gradient function
                algorithm.actor.reset_noise()
        self._learners = [deepcopy(algorithm) for _ in range(n)]
        self._update_interval = max(algorithm.num_timesteps // max(algorithm._n_updates, 1), 2)
        self._actions = np.zeros((n, model.n_action))
        self._previous_observations = np.empty(0)
        self._step_count = 0

    def _predict_actions(self, observations: Array, time_step: TimeStep) -> Array:
        rewards = shape_rewards(self._model, time_step.reward, time_step.violation)
        truncated = time_step.episode_start & ~time_step.ended  # the reset has replaced the next observation
        for run, learner in enumerate(self._learners):
            if self._step_count and not truncated[run]:
                action = self._model.scale_action(self._actions[run])
                learner.replay_buffer.add(
                    self._previous_observations[run],
                    observations[run],
                    action,
                    rewards[run],
                    time_step.ended[run],
                    [{}],
                )
            if self._step_count % self._update_interval == 0 and learner.replay_buffer.size() >= 32:
                learner.train(gradient_steps=1, batch_size=64)
            self._actions[run] = learner.predict(observations[run], deterministic=True)[0]
        self._previous_observations = observations
        self._step_count += 1
        return self._actions
