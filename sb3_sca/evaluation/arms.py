"""The model-based controllers of a comparison. Each controls a batch of ``n`` runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import numpy as np

from sb3_sca.control.action_selectors import ActionSelector, get_nominal_critic, make_action_selector
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.critic.critic import Critic
from sb3_sca.estimation.latent_state_estimator import LatentStateEstimator
from sb3_sca.evaluation.baselines.mpc import RealTimeIteration
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import TimeStep
from sb3_sca.offline.plants.ilqr import Trajectory, optimize_trajectory
from sb3_sca.offline.plants.terminal import compute_riccati_weights
from sb3_sca.utils.arrays import Array

PATH_HORIZON = 100  # MPC's horizon on a path. Its terminal cost ignores the path, so short horizons cost much more.


class EvaluatedController(ABC):
    """The controller of one trial."""

    loop: AdaptiveLoop | None = None  # set by controllers that estimate η

    @abstractmethod
    def act(self, time_step: TimeStep) -> Array:
        """Return scaled actions, (n, n_action)."""

    def compute_value(self, states: Array) -> Array:
        """Return the controller's cost-to-go Ĵ at ``states``, or NaN if it has no critic."""
        return np.full(len(states), np.nan)


ControllerFactory = Callable[[int], EvaluatedController]  # takes the number of runs


class NominalController(EvaluatedController):
    """The ``fixed`` arm: policy improvement on J₀ and the nominal model."""

    def __init__(self, critic: Critic, n: int) -> None:
        self._critic = critic
        self._select_actions = make_action_selector(get_nominal_critic(critic))
        self._theta = np.tile(critic.model.space.nominal_theta, (n, 1))
        self._actions: Array | None = None
        self._observer = LatentStateEstimator(critic.model, n) if critic.model.state_is_learned else None

    def _estimate_states(self, time_step: TimeStep) -> Array:
        """Return the state estimate at η₀. Call it once per step, because it advances a latent-state observer."""
        if self._observer is None:
            return self._critic.model.estimate_hidden_states(np.nan_to_num(time_step.measured))
        self._observer.update_states(self._actions, time_step.measured, time_step.episode_start)
        return self._observer.states

    def act(self, time_step: TimeStep) -> Array:
        self._actions = self._select_actions(self._estimate_states(time_step), self._theta, self._actions)
        return self._actions

    def compute_value(self, states: Array) -> Array:
        return self._critic.compute_value(states, self._theta)


class PrivilegedController(EvaluatedController):
    """A controller that is given the noise-free state and the true θ before every step."""

    def set_ground_truth(self, states: Array, theta: Array) -> None:
        self._states = states
        self._theta = theta


class OracleController(PrivilegedController):
    """The ``oracle`` arm: policy improvement on β(x, η)·J₀ at the true η."""

    def __init__(self, critic: Critic, n: int) -> None:
        self._critic = critic
        self._control_loop = AdaptiveLoop.from_critic(critic, n)

    def act(self, time_step: TimeStep) -> Array:
        shift = None if time_step.preview is None else time_step.goal_shift
        return self._control_loop.act_with_parameters(self._states, self._theta, shift, references=time_step.preview)

    def compute_value(self, states: Array) -> Array:
        return self._critic.compute_value(states, self._theta)


class OptimalController(PrivilegedController):
    """The ``optimal`` arm: an iLQR plan for the true state and η, solved again when it becomes outdated.

    On a path it is MPC over almost the whole preview, which is all that any controller knows of the path.
    """

    _THETA_TOLERANCE = 0.02  # a larger change of θ triggers replanning
    _STATE_TOLERANCE = 2e-3  # and so does a larger deviation from the planned state, relative or absolute

    def __init__(self, model: PlantModel, n: int) -> None:
        self._model = model
        self._horizon = model.plant.horizon
        self._planned_theta = np.full((n, len(model.space)), np.inf)
        self._planned_states = np.zeros((n, self._horizon + 1, model.n_state))
        self._planned_actions = np.zeros((n, self._horizon, model.n_action))
        self._plan_age = np.zeros(n, dtype=int)
        self._path_mpc = RealTimeIteration(model, PATH_HORIZON)

    def _solve_plan(self, run: int, terminal: Array) -> Trajectory:
        """A cold start can end in a poor local minimum, so it is compared with a warm start from the previous plan."""
        problem = self._model, self._states[run], self._theta[run], self._horizon
        solve = partial(optimize_trajectory, *problem, 1e-5, terminal=terminal)
        cold_plan = solve()
        if not self._plan_age[run]:
            return cold_plan
        steps = np.minimum(self._plan_age[run] + np.arange(self._horizon + 1), self._horizon - 1)
        warm_plan = solve((self._planned_states[run, steps], self._planned_actions[run, steps[:-1]]))
        return warm_plan if warm_plan.values[0] < 0.99 * cold_plan.values[0] else cold_plan

    def _find_outdated_plans(self) -> Array:
        expected_states = self._planned_states[np.arange(len(self._states)), self._plan_age]
        on_plan = np.isclose(self._states, expected_states, self._STATE_TOLERANCE, self._STATE_TOLERANCE).all(axis=1)
        theta_changed = (np.abs(self._theta - self._planned_theta) > self._THETA_TOLERANCE).any(axis=1)
        return ~on_plan | theta_changed | (self._plan_age > self._horizon // 2)

    def act(self, time_step: TimeStep) -> Array:
        if time_step.preview is not None:
            return self._path_mpc.follow(self._states, self._theta, time_step.preview)
        runs = np.flatnonzero(self._find_outdated_plans() & ~time_step.ended)
        terminals = compute_riccati_weights(self._model, self._states[runs], self._theta[runs]) if len(runs) else ()
        for run, terminal in zip(runs.tolist(), terminals, strict=True):
            plan = self._solve_plan(run, terminal)
            self._planned_states[run] = plan.states
            self._planned_actions[run] = plan.actions
            self._planned_theta[run] = self._theta[run]
            self._plan_age[run] = 0
        actions = self._planned_actions[np.arange(len(self._states)), self._plan_age]
        self._plan_age += ~time_step.ended
        return actions


class EstimatingController(EvaluatedController):
    """Any action selector, applied to the filtered state and η̂."""

    loop: AdaptiveLoop

    def __init__(self, model: Model, selector: ActionSelector, n: int) -> None:
        self.loop = AdaptiveLoop(model, selector, n)

    def act(self, time_step: TimeStep) -> Array:
        return self.loop.act(
            time_step.measured,
            time_step.signals,
            time_step.goal_shift,
            episode_start=time_step.episode_start,
            references=time_step.preview,
        )


class MPCController(EstimatingController):
    """The ``mpc`` arm: real-time-iteration MPC on the filtered state and η̂, without a critic."""

    def __init__(self, model: PlantModel, horizon: int, n: int) -> None:
        self._setpoint_mpc = RealTimeIteration(model, horizon)
        self._path_mpc = RealTimeIteration(model, PATH_HORIZON)
        self._action_delay = model.task.action_delay
        self._preview: Array | None = None
        super().__init__(model, self._select_actions, n)

    def act(self, time_step: TimeStep) -> Array:
        self._preview = time_step.preview
        self.loop.references.moving_frame = time_step.preview is None
        return self.loop.act(time_step.measured, time_step.signals, time_step.goal_shift)

    def _select_actions(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        if self._preview is None:
            return self._setpoint_mpc(states, theta, last_actions)
        return self._path_mpc.follow(states, theta, self._preview, self._action_delay)


class StructuredCriticController(EstimatingController):
    """The ``estimated`` arm: the loop of ``Controller``. ``reconfigure=False`` sets β = 1, for ``identified_model``."""

    def __init__(self, critic: Critic, n: int, *, reconfigure: bool = True) -> None:
        self._critic = critic
        self._reconfigure = reconfigure
        if reconfigure:
            self.loop = AdaptiveLoop.from_critic(critic, n)
        else:
            super().__init__(critic.model, make_action_selector(critic, reconfigure=False), n)

    def compute_value(self, states: Array) -> Array:
        if self._reconfigure:
            return self._critic.compute_value(states, self.loop.estimator.filter.theta)
        return self._critic.base(states)
