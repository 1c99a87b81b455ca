"""Predict one step of a wrapped env, with a private copy of the env or with a network."""

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from sb3_sca.models.adapters.spaces import Actions, cast_actions, describe_space, flatten
from sb3_sca.models.adapters.vary import VaryCondition
from sb3_sca.models.gym.history import FORECAST_STEPS, History, ObserverConfig
from sb3_sca.models.gym.state_map import StateMap
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_model import OnnxModel

_THETA_STEP = 0.02  # for finite differences; a smaller step would be lost in the rounding of float32 observations
_STD_INFLATION = 2.0  # a network's errors are correlated between steps, so they average out less than white noise
FORECAST_INFLATION = _STD_INFLATION * FORECAST_STEPS**0.5  # successive forecasts overlap, so their errors correlate
MAX_ABS_VALUE = 1e8


class StepPrediction(NamedTuple):
    next_states: Array  # (n, n_state)
    error_std: Array  # (n, n_state)
    rewards: Array  # (n,)
    termination_probability: Array  # (n,)


StepFunction = Callable[[Array, Array, Array], StepPrediction]  # of (states, scaled actions, θ)


def is_simulable(rows: Array) -> Array:
    """Return a mask of the rows that are finite and small enough to pass to a simulator."""
    return np.abs(rows).max(axis=1, initial=0.0) < MAX_ABS_VALUE


def make_theta_stencil(theta: Array) -> Array:
    """Return each row of ``theta``, then its forward-difference points: (n * (n_conditions + 1), n_conditions)."""
    batch_size, n_conditions = theta.shape
    stencil = theta[:, None] + _THETA_STEP * np.eye(n_conditions + 1, n_conditions, k=-1)
    return stencil.reshape(batch_size * (n_conditions + 1), n_conditions)


def compute_theta_jacobian(outputs: Array) -> Array:
    """Return ∂y/∂θ, (n, n_outputs, n_conditions), from y on the stencil, (n, n_conditions + 1, n_outputs)."""
    return (outputs[:, 1:] - outputs[:, :1]).transpose(0, 2, 1) / _THETA_STEP


class SimulatorDynamics:
    """Sets a private env to each state in turn, and steps it. Next states are unclipped, unlike the env's observation.

    :param error_std: How closely the copy reproduces real steps, (n_state,).
    """

    def __init__(self, env: VaryCondition, error_std: Array) -> None:
        self.env = env
        self.state_map = StateMap(env)
        self._error_std = error_std
        self._layout = describe_space(env.observation_space, env.space.owner)
        self._actions = Actions.from_space(env.action_space, env.space.owner)
        self._clips_observations = bool(np.isfinite(self.state_map.limits).any())
        self._lock = threading.Lock()  # controllers on several threads may share a critic
        env.reset(seed=0)

    def to_env_actions(self, actions: Array) -> Array:
        return cast_actions(self.env.action_space, self._actions.unscale(actions))

    def __call__(self, states: Array, actions: Array, theta: Array) -> StepPrediction:
        env = self.env
        env_actions = self.to_env_actions(actions)
        etas = env.space.decode(theta).tolist()
        next_states = np.full_like(states, np.nan)  # rows that can't be simulated stay NaN and terminated
        rewards = np.zeros(len(states))
        terminated = np.ones(len(states))
        with self._lock:
            for i in is_simulable(np.concatenate([states, actions, theta], axis=1)).nonzero()[0].tolist():
                if etas[i] != env.get_eta():
                    env.apply_eta(etas[i])
                self.state_map.set_state(states[i])
                observation, rewards[i], terminated[i], _, _ = env.unwrapped.step(env_actions[i])
                next_states[i] = flatten(self._layout, observation)
                if self._clips_observations:
                    self.state_map.unclip_observation(next_states[i])
                if terminated[i]:  # some envs keep a flag that only reset clears
                    env.adapter.reset(env.unwrapped, seed=0)
        return StepPrediction(next_states, self._error_std[None].repeat(len(states), axis=0), rewards, terminated)


class OnnxDynamics:
    """Runs an exported ``LearnedDynamics``."""

    def __init__(self, network: OnnxModel) -> None:
        self._network = network

    def __call__(self, states: Array, actions: Array, theta: Array) -> StepPrediction:
        outputs = self._network(np.hstack([states, actions, theta], dtype=np.float32)).astype(float)
        n_state = states.shape[1]
        return StepPrediction(
            next_states=outputs[:, :n_state].copy(),
            error_std=_STD_INFLATION * outputs[:, n_state:-2],
            rewards=outputs[:, -2],
            termination_probability=outputs[:, -1],
        )


class Forecast(NamedTuple):
    observations: Array  # (n, n_observed)
    error_std: Array  # (n, n_observed)
    jacobian: Array  # (n, n_observed, n_conditions): the total derivative in θ, through the observer and the dynamics


class OnnxObserver:
    """Runs an exported ``Observer``, and the exported dynamics of its latent state."""

    def __init__(self, observer: OnnxModel, dynamics: OnnxModel, sensing: ObserverConfig, n_action: int) -> None:
        self.sensing = sensing
        self._observer = observer
        self._dynamics = dynamics
        self._n_action = n_action
        self._n_observed = len(sensing.noise)
        self._n_state = self._n_observed + sensing.n_hidden

    def make_history(self, env_count: int) -> History:
        return History(self.sensing.lags, env_count, self._n_observed, self._n_action)

    def states(self, histories: Array, theta: Array) -> Array:
        """Return the latent states for ``histories``, which are the features of a ``History``."""
        outputs = self._observer(np.concatenate([histories, theta], axis=1, dtype=np.float32))
        return outputs[:, : self._n_state].astype(float)

    def forecast(self, inputs: Array, theta: Array) -> Forecast:
        """Predict the next observations from ``inputs``, the result of ``History.get_forecast_inputs``.

        The state is estimated ``FORECAST_STEPS`` steps back, and then propagated through the actions since.
        """
        batch_size = len(theta)
        stencil = make_theta_stencil(theta)
        stencil_size = theta.shape[1] + 1
        inputs = inputs.repeat(stencil_size, axis=0)
        history_size = inputs.shape[1] - FORECAST_STEPS * (self._n_action + 1)
        outputs = self._observer(np.concatenate([inputs[:, :history_size], stencil], axis=1, dtype=np.float32))
        states = outputs[:, : self._n_state]
        steps = inputs[:, history_size:].reshape(len(inputs), FORECAST_STEPS, -1)  # the action, then its validity flag
        for step in steps.transpose(1, 0, 2):
            predicted = self._dynamics(np.concatenate([states, step[:, :-1], stencil], axis=1, dtype=np.float32))
            states = np.where(step[:, -1:], predicted[:, : self._n_state], states)
        observations = states[:, : self._n_observed].astype(float).reshape(batch_size, stencil_size, -1)
        horizons = steps[::stencil_size, :, -1].sum(axis=1).astype(int)  # shorter at the start of an episode
        std_by_horizon = outputs[::stencil_size, self._n_state :].reshape(batch_size, FORECAST_STEPS, -1)
        error_std = FORECAST_INFLATION * std_by_horizon[np.arange(batch_size), horizons - 1].astype(float)
        return Forecast(observations[:, 0], error_std, compute_theta_jacobian(observations))
