"""A wrapped Gymnasium env as a model. Its state is its observation, or a learned latent state."""

from functools import cached_property
from typing import Any, Literal

import numpy as np
from gymnasium.spaces import flatten_space

from sb3_sca.config.tasks import Task
from sb3_sca.models.adapters.factory import EnvFactory, make_env
from sb3_sca.models.adapters.pool import EnvPool
from sb3_sca.models.adapters.spaces import Actions, flatten
from sb3_sca.models.adapters.vary import make_condition_space
from sb3_sca.models.gym.dynamics import (
    OnnxDynamics,
    OnnxObserver,
    SimulatorDynamics,
    StepFunction,
    compute_theta_jacobian,
    make_theta_stencil,
)
from sb3_sca.models.gym.history import ObserverConfig
from sb3_sca.models.gym.history_pool import HistoryPool
from sb3_sca.models.model import Linearization, Model, Outcomes
from sb3_sca.models.objective import Objective
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_model import OnnxModel
from sb3_sca.utils.settings import Settings

_MAX_PHASE_STEPS = 300


class EnvMetadata(Settings):
    """The measured properties of an env, which are stored with its critic."""

    source: Literal["simulator", "learned"]
    reason: str
    """Why that source was chosen."""
    action_low: list[float]
    action_high: list[float]
    episode_steps: int
    typical_states: list[list[float]]
    resolution: list[float]
    """The lower bound of each state component's prediction error in identification."""
    layout: dict[str, Any] | None = None
    """The result of ``describe_space`` for the observation; a flat Box by default."""
    actions: Actions | None = None
    period: float | None = None
    """The duration of one step [s], if the env declares it."""
    substeps: int = 0
    """MuJoCo steps per env step in ``MujocoBatch``, or 0 if rollouts don't use it."""
    ceiling: float = 0.0
    """An upper bound on the discounted return. The cost-to-go is this minus the return, so it is positive."""
    sensing: ObserverConfig | None = None
    """Set if the observation is noisy or partial."""


class EnvModel(Model):
    """The model of a wrapped env.

    :param dynamics: An exported ``LearnedDynamics``. It is required if ``metadata.source`` is ``"learned"``, and
        otherwise predicts large batches. If ``metadata.substeps`` is set, it is a ``RewardTerminationHead`` instead.
    :param observer: An exported ``Observer``, if ``metadata.sensing`` is set.
    """

    n_errors = 1  # no equilibrium is known, so the critic's only error feature is the constant 1
    run_steps = 1

    def __init__(
        self, task: Task, metadata: EnvMetadata, dynamics: OnnxModel | None = None, observer: OnnxModel | None = None
    ) -> None:
        self.task = task
        self.metadata = metadata
        self.dynamics = dynamics
        self._observer = observer
        self.is_simulator = metadata.source == "simulator"
        self.space = make_condition_space(task)
        self.objective = Objective(task.discount, (1 - task.discount) * metadata.ceiling)
        self.episode_steps = metadata.episode_steps
        self.phase_steps = min(self.episode_steps, _MAX_PHASE_STEPS)

        self.state_is_exact = metadata.sensing is None
        self.state_is_learned = not self.state_is_exact
        self.n_state = self.n_tangent = self.n_context = len(metadata.resolution)
        self.n_hidden = metadata.sensing.n_hidden if metadata.sensing else 0
        self._layout = metadata.layout or {"box": [self.n_state]}
        self.equilibrium_state = np.array(metadata.typical_states[0])
        self.measured_indices = np.arange(self.n_observed)
        self.measurement_std = np.array(metadata.resolution) / 10

        self.actions = metadata.actions or Actions(low=metadata.action_low, high=metadata.action_high)
        self.action_low = np.array(metadata.action_low)
        self.action_high = np.array(metadata.action_high)
        self.n_action = len(self.action_low)
        self.choices = self.actions.get_idle_actions() if len(self.actions.sizes) == 1 else None
        """For a ``Discrete`` action, the scaled form of each choice."""

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvModel, (self.task, self.metadata, self.dynamics, self._observer)

    def replace(self, **changes: Any) -> EnvModel:
        """Return a new model with ``changes`` to the metadata. It shares no private env with this one."""
        return EnvModel(self.task, self.metadata.model_copy(update=changes), self.dynamics, self._observer)

    def with_dynamics(self, dynamics: OnnxModel) -> EnvModel:
        return EnvModel(self.task, self.metadata, dynamics, self._observer)

    @cached_property
    def observer(self) -> OnnxObserver:
        assert self._observer and self.dynamics and self.metadata.sensing
        return OnnxObserver(self._observer, self.dynamics, self.metadata.sensing, self.n_action)

    def pool(self, factory: EnvFactory, env_count: int) -> EnvPool:
        """Return ``env_count`` envs whose states are this model's, given the true η."""
        if self.state_is_exact:
            return EnvPool(factory, env_count)
        return HistoryPool(factory, env_count, self.observer.sensing.lags, self.observer.states)

    @cached_property
    def source(self) -> StepFunction:
        """The most accurate step function, for identification."""
        if self.is_simulator:
            return SimulatorDynamics(make_env(self.task), np.array(self.metadata.resolution))
        assert self.dynamics is not None
        return OnnxDynamics(self.dynamics)

    @cached_property
    def rollout_source(self) -> StepFunction:
        """The fastest step function that stays accurate over many steps, for lookahead."""
        if not self.metadata.substeps:
            return self.source
        from sb3_sca.models.gym.mujoco_batch import MujocoBatch  # MuJoCo is optional

        simulator = SimulatorDynamics(make_env(self.task), self.measurement_std)
        return MujocoBatch(simulator, self.metadata.substeps, self.dynamics)

    @cached_property
    def limits(self) -> Array:
        """The magnitude at which the env clips each observation component. The state itself may exceed it."""
        source = self.source if self.is_simulator else None
        return source.state_map.limits if isinstance(source, SimulatorDynamics) else np.full(self.n_state, np.inf)

    def is_outside_domain(self, observations: Array) -> Array:
        """Return which rows lie outside the env's observation space by more than a quarter of its width."""
        if not isinstance(self.source, SimulatorDynamics):
            return np.zeros(len(observations), dtype=bool)
        box: Any = flatten_space(self.source.env.observation_space)
        margin = (box.high.astype(float) - box.low) / 4
        return np.asarray(((observations < box.low - margin) | (observations > box.high + margin)).any(axis=1))

    def is_at_bound(self, states: Array) -> Array:
        """Return which ``states`` are saturated, such as at a top speed. Such a step gives only an inequality in η."""
        if not isinstance(self.source, SimulatorDynamics):
            return np.zeros(len(states), dtype=bool)
        low, high = self.source.state_map.state_bounds
        return np.asarray(((states <= low) | (states >= high)).any(axis=1))

    @cached_property
    def batched(self) -> Model:
        has_network = self.dynamics is not None and not self.metadata.substeps
        return self.replace(source="learned") if has_network and self.is_simulator else self

    def flatten(self, measurement: Any) -> Array:
        return super().flatten(flatten(self._layout, measurement))

    def flatten_batch(self, observations: Any) -> tuple[Array, bool]:
        return super().flatten_batch(flatten(self._layout, observations))

    def project_action(self, actions: Array) -> Array:
        return self.actions.project(actions)

    def read_actions(self, actions: Any, what: str = "action") -> Array:
        return self.actions.read(actions, what)

    def unscale_action(self, scaled: Array) -> Array:
        return self.actions.unscale(scaled)

    def predict(self, states: Array, actions: Array, theta: Array) -> Array:
        return self.source(states, actions, theta).next_states

    def get_resolved_task(self) -> Task:
        return self.task

    def get_stored_data(self) -> tuple[dict[str, Any], dict[str, Any]]:
        return self.metadata.model_dump(), {"dynamics": self.dynamics, "observer": self._observer}

    def typical_states(self) -> Array:
        return np.array(self.metadata.typical_states)

    def features(self, states: Array, theta: Array) -> Array:
        return np.hstack([np.ones((len(states), 1)), states, theta], dtype=np.float32)

    def outcomes(self, states: Array, actions: Array, theta: Array) -> Outcomes:
        batch_size, candidate_count, _ = actions.shape
        shape = (batch_size, candidate_count)
        states = states.repeat(candidate_count, axis=0)
        theta = theta.repeat(candidate_count, axis=0)
        step = self.rollout_source(states, actions.reshape(len(states), -1), theta)
        features = self.features(step.next_states.clip(-self.limits, self.limits), theta).reshape(*shape, -1)
        cost = self.objective.cost(step.rewards).reshape(shape)
        return Outcomes(features, cost, np.empty((*shape, 0)), step.termination_probability.reshape(shape))

    def linearize(self, states: Array, actions: Array, theta: Array) -> Linearization:
        """Differentiate in θ only. The state is measured exactly, so the estimator needs no ∂x'/∂x."""
        batch_size, n_conditions = theta.shape
        stencil_size = n_conditions + 1
        states = states.repeat(stencil_size, axis=0)
        step = self.source(states, actions.repeat(stencil_size, axis=0), make_theta_stencil(theta))
        next_states = step.next_states.reshape(batch_size, stencil_size, -1)
        jacobian = np.zeros((batch_size, self.n_state, self.n_state + n_conditions))
        jacobian[:, :, self.n_state :] = compute_theta_jacobian(next_states)
        error_std = np.maximum(step.error_std[::stencil_size], self.metadata.resolution)
        return Linearization(next_states[:, 0].copy(), np.empty((batch_size, 0)), jacobian, error_std)
