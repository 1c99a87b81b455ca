"""`Model`, the interface between a task's dynamics and the estimators, critics and controllers that use them.

`PlantModel` implements it with compiled equations, and `EnvModel` with a Gymnasium env or a network learned from one.
Methods work on batches of n rows, in float64 unless stated:

- ``states`` (n, n_state): x, followed by the reference r if there is one.
- ``actions`` (n, n_action): u, scaled to [−1, 1].
- ``theta`` (n, n_conditions): θ, the condition η normalized by ``ConditionSpace.encode``.
- ``deltas`` (n, n_tangent): δ, a displacement in the tangent space of x. A rotation has 9 entries in x, and 3 in δ.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple

import numpy as np

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.config.plant import Frame
from sb3_sca.config.tasks import Task
from sb3_sca.models.objective import Objective
from sb3_sca.utils.arrays import Array, as_rows, as_vector

LIMIT_MARGIN = 0.02  # a constraint is penalized from this fraction below its limit
ACTIVITY_BAND = 0.05  # and reports activity from this fraction, so that a limit can be identified without violating it
_EXCITATION_STEPS = 6  # under a constant action, so that it affects the states that it doesn't drive directly
_ACTION_STEP = 1e-4  # of forward differences
_DOMAIN_TOLERANCE = 0.5  # in each entry of a rotation matrix or a unit vector
_MIN_CORRELATION = 0.5  # among a few dozen typical states, a smaller one may be sampling noise


class Outcomes(NamedTuple):
    """The result of one step for each of m candidate actions from each of n states."""

    features: Array  # (n, m, n_features) float32: the critic's input at the next state
    cost: Array  # (n, m): the stage cost g
    limits: Array  # (n, m, n_limits): state constraints at the next state, ≤ 0 when satisfied
    terminal: Array  # (n, m): whether the episode terminates, or the probability that it does


class Linearization(NamedTuple):
    """One predicted step, and its derivatives with respect to (δ, θ)."""

    state: Array  # (n, n_state): the next state
    signals: Array  # (n, n_signals): the cost, then the next state's unclipped constraint activity
    jacobian: Array  # (n, n_tangent + n_signals, n_tangent + n_conditions)
    error_std: Array  # (n or 1, n_tangent + n_signals): the standard deviation of the prediction's error


class Dynamics(ABC):
    """What a filter needs: the transition x' = f(x, u; η), the measurement y = h(x; η), and their priors."""

    space: ConditionSpace
    equilibrium_state: Array  # (n_state,): the prior mean before the first measurement
    n_tangent: int  # the size of δ
    n_hidden: int = 0  # how many of the last coordinates of δ aren't measured
    n_reference: int = 0  # the size of r
    n_signals: int = 0  # observed costs and constraint activities; 0 unless they are needed to identify η
    n_outputs: int = 0  # the size of y if there is a measurement map, in which case all of δ is hidden
    measured_indices: Array  # the entries of a state that are observed directly
    goal_indices: tuple[int, ...] = ()  # the entries of a state that are positions relative to a goal
    measurement_std: Array  # (n_tangent + n_signals + n_outputs,): the noise that filters assume initially; > 0
    kernel_handle: Array | None = (
        None  # the ``kernels.HANDLE`` record for Numba kernels; None without compiled equations
    )

    @property
    def action_delay(self) -> int:
        """The steps until an action takes effect."""
        return 0

    @property
    @abstractmethod
    def start_covariance(self) -> Array:
        """The second moments of initial states about ``equilibrium_state``, (n_tangent, n_tangent)."""

    @property
    def is_driven(self) -> Array:
        """Whether each coordinate's rate depends on a parameter or an action, (n_tangent,). A position's doesn't."""
        return np.ones(self.n_tangent, dtype=bool)

    @property
    @abstractmethod
    def parameter_sensitivities(self) -> Array:
        """The mean of ‖∂δ'/∂θⱼ‖² over typical steps, (n_conditions,), with δ' in units of the initial states' std."""

    @abstractmethod
    def compute_control_authority(self, states: Array, theta: Array) -> Array:
        """Return the control authority maxⱼ |∂δ'/∂uⱼ| at the nearest equilibrium, (n, n_tangent)."""

    @abstractmethod
    def linearize(self, states: Array, actions: Array, theta: Array) -> Linearization:
        """Predict one step, with its Jacobian."""

    def retract(self, states: Array, deltas: Array) -> Array:
        """Return x ⊕ δ, (n, n_state). The reference is unchanged."""
        return states + deltas

    def difference(self, states: Array, origins: Array) -> Array:
        """Return the δ for which origin ⊕ δ = x, (n, n_tangent)."""
        return states - origins

    def tile_nominal_theta(self, n: int) -> Array:
        """Return θ₀ for a batch, (n, n_conditions)."""
        return np.tile(self.space.nominal_theta, (n, 1))

    def predict_measurement(self, states: Array, theta: Array) -> tuple[Array, Array]:
        """Return y, (n, n_outputs), and its Jacobian, (n, n_outputs, n_tangent + n_conditions)."""
        return np.empty((len(states), 0)), np.empty((len(states), 0, self.n_tangent + theta.shape[1]))

    def split_measurement(self, measured: Array) -> tuple[Array, Array]:
        """Split the result of ``from_observations`` into states, with NaN where unmeasured, and y, (n, n_outputs)."""
        if not self.n_outputs:
            return measured, measured[:, :0]
        n_state = len(self.equilibrium_state)
        reference_start = measured.shape[1] - self.n_reference
        states = np.full((len(measured), n_state), np.nan)
        states[:, n_state - self.n_reference :] = measured[:, reference_start:]
        return states, measured[:, reference_start - self.n_outputs : reference_start]

    def is_full_state(self, measured: Array) -> bool:
        """Return whether ``measured`` holds full states, with no hidden or missing entries."""
        return measured.shape[1] == len(self.equilibrium_state) and math.isfinite(measured.sum())

    def estimate_hidden_states(self, states: Array) -> Array:
        """Convert the result of ``from_observations`` to full states, without a filter's history."""
        return states


class Model(Dynamics):
    """A control problem: the dynamics, the stage cost g(x, u; η), the constraints, and the critic's features.

    A state is the env's observation, with any hidden states inserted before the reference.
    """

    task: Task
    n_state: int
    n_action: int
    n_errors: int  # the critic's features are (errors, context, θ); errors vanish at an equilibrium
    n_context: int
    n_limits: int = 0  # the number of state constraints
    dt: float = 1.0  # the control period; in seconds for a plant
    episode_steps: int
    objective: Objective
    limit_weight: float = 0.0  # of the constraint penalty
    action_low: Array  # (n_action,), in the env's units
    action_high: Array
    action_set: Literal["box", "disc"] = "box"  # of scaled actions: [−1, 1]ⁿ, or ‖u‖ ≤ 1
    frames: Mapping[str, Frame] = {}  # observations that are invariant under the symmetry, the smoothest last
    frame_conditions: Sequence[int] = ()  # the indices of the conditions that the symmetry transforms

    # For estimators:
    error_std: Array  # (1, n_tangent + n_signals): the default for ``Linearization.error_std``
    identification_horizon: int = 10  # the prediction horizon of windowed identification
    state_is_exact: bool = False  # whether a measurement is the full state, without noise
    state_is_learned: bool = False  # whether a network infers the state from recent measurements and actions

    # For evaluation, plots and logs:
    phase_steps: int  # long enough to settle under one condition, and a whole number of references or episodes
    time_label: str = "step"  # of an axis of steps times ``dt``
    termination_label: str = "terminated"  # the label for episodes that terminate early
    tracked_coordinates: Mapping[str, int] = {}  # the coordinates of δ in the tracking error, by label
    tracked_unit: str = ""
    measurement_names: Sequence[str] = ()

    @abstractmethod
    def get_resolved_task(self) -> Task:
        """Return the task with every range and nominal value explicit."""

    def get_stored_data(self) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        """Return the metadata and the networks that a critic file needs, besides the task, to rebuild this model."""
        return None, {}

    @property
    def batched(self) -> Model:
        """An equivalent model that is the fastest on large batches."""
        return self

    @property
    def discount(self) -> float:
        return self.task.discount

    @property
    def action_delay(self) -> int:
        return self.task.action_delay

    # Dynamics

    @abstractmethod
    def typical_states(self) -> Array:
        """Return a fixed sample of a few dozen states."""

    def predict(self, states: Array, actions: Array, theta: Array) -> Array:
        """Return the next states, f(x, u; η)."""
        return self.linearize(states, actions, theta).state

    def compute_action_jacobian(self, states: Array, actions: Array, theta: Array) -> Array:
        """Return B = ∂δ'/∂u, (n, n_tangent, n_action)."""
        next_states = self.predict(states, actions, theta)
        columns = [
            self.difference(self.predict(states, actions + perturbation, theta), next_states)
            for perturbation in _ACTION_STEP * np.eye(self.n_action)
        ]
        return np.stack(columns, axis=2) / _ACTION_STEP

    def compute_control_authority(self, states: Array, theta: Array) -> Array:
        return np.abs(self.compute_action_jacobian(*self.equilibrium(states, theta), theta)).max(axis=2)

    def get_equilibrium_action(self, states: Array, theta: Array) -> Array:
        """Return u*, which holds the nearest equilibrium, or zero if none is known."""
        return np.zeros((len(states), self.n_action))

    def equilibrium(self, states: Array, theta: Array) -> tuple[Array, Array]:
        """Return (x*, u*): the nearest equilibrium with the same reference, or the state itself if none is known."""
        return states, self.get_equilibrium_action(states, theta)

    def tracking_errors(self, states: Array, theta: Array) -> Array:
        """Return the ``tracked`` coordinates of x ⊖ x*. There are none without a known equilibrium."""
        return np.empty((len(states), 0))

    def to_moving_frame(self, states: Array, theta: Array, goal_rate: Array) -> tuple[Array, Array]:
        """Return (states, θ) in the frame of a goal with constant velocity ``goal_rate``, (n, len(goal_indices))."""
        return states, theta

    @cached_property
    def start_covariance(self) -> Array:
        states = self.typical_states()
        deltas = self.difference(states, np.tile(self.equilibrium_state, (len(states), 1)))
        deltas = deltas.clip(*np.quantile(deltas, [0.05, 0.95], axis=0))  # δ is unbounded near a rotation by π
        moments = deltas.T @ deltas / len(states)
        std = np.sqrt(moments.diagonal() + self.measurement_std[: self.n_tangent] ** 2)
        correlation = moments / np.outer(std, std)
        correlation[np.abs(correlation) < _MIN_CORRELATION] = 0.0
        np.fill_diagonal(correlation, 1.0)
        eigenvalues, eigenvectors = np.linalg.eigh(correlation)  # thresholding may have made it indefinite
        return eigenvectors * np.maximum(eigenvalues, 1e-6) @ eigenvectors.T * np.outer(std, std)

    @cached_property
    def parameter_sensitivities(self) -> Array:
        states = self.typical_states()
        actions = self.project_action(np.random.default_rng(0).uniform(-1, 1, (len(states), self.n_action)))
        theta = self.tile_nominal_theta(len(states))
        for _ in range(_EXCITATION_STEPS):
            states = self.predict(states, actions, theta)
        jacobian = np.nan_to_num(self.linearize(states, actions, theta).jacobian, posinf=0.0, neginf=0.0)
        theta_jacobian = jacobian[:, : self.n_tangent, self.n_tangent :]
        return (theta_jacobian**2).mean(axis=0).T @ (1 / self.start_covariance.diagonal())

    # The critic's input and the Bellman target

    @abstractmethod
    def features(self, states: Array, theta: Array) -> Array:
        """Return the critic's input, (n, n_errors + n_context + n_conditions) float32."""

    @abstractmethod
    def outcomes(self, states: Array, actions: Array, theta: Array) -> Outcomes:
        """Predict one step for each candidate in ``actions``, (n, m, n_action)."""

    def set_nominal_parameters(self, features: Array) -> None:
        """Overwrite θ in ``features`` with θ₀, which makes β = 1."""
        features[..., self.n_errors + self.n_context :] = self.space.nominal_theta

    def compute_limit_penalty(self, limits: Any) -> Any:
        """Return limit_weight · Σ max(limits + LIMIT_MARGIN, 0)², for an array or a tensor (..., n_limits)."""
        return self.limit_weight * ((limits + LIMIT_MARGIN).clip(min=0) ** 2).sum(-1)

    def compute_bellman_target(self, outcomes: Outcomes, values: Array | float) -> Array:
        """Return g + α·(penalty + J(x')), (n, m), given the next states' ``values`` J(x')."""
        cost = (
            outcomes.cost + self.discount * self.compute_limit_penalty(outcomes.limits)
            if self.n_limits
            else outcomes.cost
        )
        return self.objective.compute_bellman_target(cost, values, outcomes.terminal)

    # Observations

    @property
    def n_observed(self) -> int:
        """The size of a flat observation, including the reference."""
        return self.n_outputs + self.n_reference if self.n_outputs else self.n_state - self.n_hidden

    def from_observations(self, observations: Array) -> Array:
        """Convert ``observations`` (n, n_observed) to the estimators' input, (n, n_state + n_outputs).

        A row is a state with NaN in its hidden entries. With a measurement map it is (x, y, r), where x is all NaN.
        """
        if not self.n_hidden:
            return observations.astype(np.float64)
        measured = np.full((len(observations), self.n_state + self.n_outputs), np.nan)
        columns = slice(-self.n_observed, None) if self.n_outputs else self.measured_indices
        measured[:, columns] = observations
        return measured

    def observe(self, states: Array, theta: Array) -> Array:
        """Return the noise-free observations of ``states``, (n, n_observed)."""
        return np.hstack([self.predict_measurement(states, theta)[0], states[:, self.measured_indices]])

    def flatten(self, measurement: Any) -> Array:
        """Validate a user's measurement, which has no reference, and return it as (n_observed − n_reference,)."""
        return as_vector(measurement, self.n_observed - self.n_reference, "measurement")

    def flatten_batch(self, observations: Any) -> tuple[Array, bool]:
        """Return an env's or a vector env's observation as (n, n_observed), and whether it was unbatched."""
        batch = np.array(observations, dtype=np.float64, ndmin=2)
        if batch.shape[1:] != (self.n_observed,):
            raise ValueError(
                f"The observation must have {self.n_observed} numbers, not shape {np.shape(observations)}."
            )
        return batch, np.ndim(observations) == 1

    def is_outside_domain(self, observations: Array) -> Array:
        """Return which rows are far from the state manifold, such as a matrix that isn't a rotation, (n,)."""
        if self.n_hidden:
            return np.zeros(len(observations), dtype=bool)
        origins = np.tile(self.equilibrium_state, (len(observations), 1))
        projected = self.retract(origins, self.difference(observations, origins))
        return np.abs(projected - observations)[:, : self.n_state - self.n_reference].max(axis=1) > _DOMAIN_TOLERANCE

    # Actions

    def project_action(self, actions: Array) -> Array:
        """Project scaled ``actions`` (..., n_action) onto the action set."""
        if self.action_set == "disc":
            return actions / np.maximum(np.linalg.norm(actions, axis=-1, keepdims=True), 1.0)
        return np.clip(actions, -1.0, 1.0)

    def scale_action(self, action: Array) -> Array:
        """Convert from the env's units to [−1, 1]."""
        return 2 * (action - self.action_low) / (self.action_high - self.action_low) - 1

    def unscale_action(self, scaled: Array) -> Array:
        """Convert from [−1, 1] to the env's units."""
        return self.action_low + (scaled + 1) / 2 * (self.action_high - self.action_low)

    def read_actions(self, actions: Any, name: str = "action") -> Array:
        """Validate an env's or a vector env's ``actions``, and return them scaled and projected, (n, n_action)."""
        return self.project_action(self.scale_action(as_rows(actions, self.n_action, name)))

    @cached_property
    def _float32_bounds(self) -> Array:
        """(action_low, action_high), rounded inward so that a float64 Box contains them too."""
        bounds = np.array([self.action_low, self.action_high])
        rounded = bounds.astype(np.float32)
        is_outside = (rounded - bounds) * [[-1], [1]] > 0
        return np.where(is_outside, np.nextafter(rounded, rounded[::-1]), rounded)

    def to_env_action(self, scaled: Array) -> Array:
        """Return an action that the env's space contains: float32 for a Box, like SB3's, or else integers."""
        action = self.unscale_action(scaled)
        if action.dtype.kind != "f":
            return action
        low, high = self._float32_bounds
        batch = action.reshape(-1, self.n_action).astype(np.float32)
        return np.minimum(np.maximum(batch, low), high).reshape(action.shape)
