"""The online loop for a batch of envs: identify η, check the estimate, and select actions from β·J₀."""

from collections.abc import Sequence

import numpy as np

from sb3_sca.control.action_selectors import ActionSelector, make_action_selector
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.control.pipeline import ControlPipeline
from sb3_sca.control.sampling_planner import SamplingPlanner
from sb3_sca.control.tracking.reference_tracker import ReferenceTracker
from sb3_sca.control.tracking.references import ReferenceManager
from sb3_sca.critic.critic import Critic
from sb3_sca.estimation import validity_monitor
from sb3_sca.estimation.validity_monitor import REJECTED
from sb3_sca.models.model import Model
from sb3_sca.utils.arrays import Array

_CONSTRAINT_TIGHTENING = 0.12  # while θ is estimated: the fraction of the distance to a limit that a step must keep


class AdaptiveLoop:
    """A ``ControlPipeline`` around an action selector. ``Controller`` is the interface to it for users.

    :param critic: What the validity monitor checks, and the terminal cost of MPC along a path.
    :param trackers: One for each env, or none. With trackers, each env's reference must be set before every step.
    :param protect: Whether to compensate for model errors. A user's ``fallback`` replaces that.
    """

    def __init__(
        self,
        model: Model,
        improve: ActionSelector,
        n_envs: int,
        critic: Critic | None = None,
        trackers: Sequence[ReferenceTracker] = (),
        protect: bool = True,
    ) -> None:
        self.references = ReferenceManager(model, n_envs, critic, trackers)
        self.pipeline = ControlPipeline(model, n_envs, self.references, protect=protect)
        self.estimator = self.pipeline.estimator
        self.fallback: ActionSelector | None = None
        """Selects the actions of the envs whose estimate is rejected."""
        self._select_actions = improve
        self._critic = critic
        self._checked_critic = critic if critic and critic.supports_critic_checks else None
        nominal_theta = np.tile(model.space.nominal_theta, (n_envs, 1))
        self._fixed_theta = None if critic is None or critic.adapts else nominal_theta
        equilibrium_observation = model.observe(model.equilibrium_state[None], nominal_theta[:1])
        self._equilibrium_measurements = np.tile(model.from_observations(equilibrium_observation), (n_envs, 1))
        self.reset()

    @classmethod
    def from_critic(cls, critic: Critic, n_envs: int, *, protect: bool = True, follow: bool = False) -> AdaptiveLoop:
        """Return the loop with the critic's action selector. ``follow`` says that references will be set."""
        loop = cls(critic.model, make_action_selector(critic), n_envs, critic, protect=protect)
        if follow:
            loop.references.enable_tracking()
        return loop

    def reset(self) -> None:
        self.pipeline.start(self._equilibrium_measurements)
        self.references.reset()
        self._previous_actions: Array | None = None  # before compensation; None in the first step

    def act(
        self,
        measured: Array,
        signals: Array | None = None,
        shift: Array | None = None,
        applied: Array | None = None,
        episode_start: Array | None = None,
        references: Array | None = None,
    ) -> Array:
        """Return the scaled commands for one step. See ``ControlPipeline.observe`` for the first four arguments.

        :param episode_start: Which envs have just been reset.
        :param references: (n_envs, n_steps, width), for this step and later ones. Positions in ``measured`` are
            relative to the first.
        """
        pipeline = self.pipeline
        monitor = self.estimator.monitor
        if references is not None:
            self.references.set_paths(references)

        # 1. Update the estimate of the state and θ. The monitor's residual and coverage tests run with it.
        if self._previous_actions is None:
            pipeline.start(measured)
            monitor.check_residuals()
        else:
            pipeline.observe(measured, signals, shift, applied)
            if episode_start is not None and episode_start.any():
                self._start_episodes(measured, episode_start)

        # 2. Select the actions from the critic β·J₀ at that estimate.
        states, theta = pipeline.compute_control_state(fixed_theta=self._fixed_theta)
        self._set_constraint_tightening(_CONSTRAINT_TIGHTENING)
        states, actions, bypass_mask = self._compute_actions(states, theta, self._fixed_theta)

        # 3. Check the critic at those actions, and replace the actions of rejected estimates by the fallback's.
        trajectory = self.references.trajectory
        if bypass_mask is not None:
            monitor.skip_critic_check()
        elif self._checked_critic and not (trajectory and trajectory.is_active):
            monitor.check_critic(self._checked_critic, self._select_actions, states, theta, actions)
        if self.fallback and monitor.combined_reasons & REJECTED:
            is_rejected = monitor.reasons[:, None] & REJECTED > 0
            actions = np.where(is_rejected, self.fallback(states, theta, self._previous_actions), actions)
            bypass_mask = is_rejected if bypass_mask is None else bypass_mask | is_rejected
        elif self._critic and (is_unexplained := pipeline.get_unexplained_mask()) is not None:
            # Lookahead would search a model that is known to be wrong. Here, ``theta`` is θ₀.
            actor_actions = pipeline.model.project_action(self._critic.get_initial_action(states, theta))
            actions = np.where(is_unexplained, actor_actions, actions)

        # 4. Add the feed-forward, and compensate for model errors.
        return self._compute_commands(actions, bypass_mask)

    def act_with_parameters(
        self,
        measured: Array,
        theta: Array,
        shift: Array | None = None,
        applied: Array | None = None,
        references: Array | None = None,
    ) -> Array:
        """Like ``act``, with θ known: there is no identification, critic check or fallback."""
        if references is not None:
            self.references.set_paths(references)
        if self._previous_actions is None:
            self.pipeline.start(measured)
            self.estimator.set_parameters(theta)
        else:
            self.pipeline.observe(measured, shift=shift, applied=applied, known_theta=theta)
        self._set_constraint_tightening(0.0)
        _, actions, bypass_mask = self._compute_actions(*self.pipeline.compute_control_state())
        return self._compute_commands(actions, bypass_mask)

    def warm_up_kernels(self) -> None:
        """Run every branch once and reset, so that no kernel is compiled or loaded during control."""
        signals = np.full((len(self._equilibrium_measurements), self.estimator.model.n_signals), np.nan)
        trackers = self.references.trackers
        self.references.trackers = ()  # MPC would bypass the critic's checks
        for _ in range(validity_monitor.CONFIG.critic_check_interval if self._checked_critic else 3):
            self.act(self._equilibrium_measurements, signals)
        self.references.trackers = trackers
        self.pipeline.warm_up_kernels()
        if trackers:
            trackers[0].warm_up_kernels()
        self.reset()

    def _start_episodes(self, measured: Array, episode_start: Array) -> None:
        self.pipeline.start(measured[episode_start], np.flatnonzero(episode_start))
        if isinstance(self._select_actions, SamplingPlanner):
            self._select_actions.reset_plans(episode_start)
        if self.references.trajectory:
            self.references.trajectory.reset(episode_start)

    def _set_constraint_tightening(self, fraction: float) -> None:
        if isinstance(self._select_actions, NewtonLookahead):
            self._select_actions.constraint_tightening = fraction

    def _compute_actions(
        self, states: Array, theta: Array, fixed_theta: Array | None = None
    ) -> tuple[Array, Array, Array | None]:
        """Return the states that the selector got, the actions, and the mask of those from MPC if there are any."""
        theta = theta if fixed_theta is None else fixed_theta
        trackers = self.references.trackers
        if self.references.trajectory or all(tracker.idle_steps for tracker in trackers):
            return states, self._select_actions(states, theta, self._previous_actions), None

        states = states.copy()
        planning_states, planning_theta, disturbance = self.pipeline.compute_planning_state()
        planning_theta = planning_theta if fixed_theta is None else fixed_theta
        reasons = self.estimator.monitor.reasons.tolist()
        delays = self.estimator.action_latency.tolist()
        mpc_actions = {}
        for index, tracker in enumerate(trackers):
            if tracker.idle_steps:
                continue
            row = slice(index, index + 1)
            governed_states, action = tracker.compute_action(
                planning_states[row],
                planning_theta[row],
                disturbance[index].copy(),
                delays[index],
                is_rejected=reasons[index] & REJECTED > 0,
            )
            if action is None:
                states[row] += governed_states - planning_states[row]  # only the goal or the reference differs
            else:
                mpc_actions[index] = action[0]

        if len(mpc_actions) < len(states):
            actions = self._select_actions(states, theta, self._previous_actions)
        else:
            actions = np.empty_like(self.estimator.applied)
        mpc_mask = np.zeros((len(states), 1), dtype=bool)
        for index, action in mpc_actions.items():
            actions[index] = action
            mpc_mask[index] = True
        return states, actions, mpc_mask if mpc_actions else None

    def _compute_commands(self, actions: Array, bypass_mask: Array | None) -> Array:
        commands = self.pipeline.compensate_action(actions, bypass_mask)
        # The selector's next initial guess is its uncompensated action.
        self._previous_actions = actions if commands is actions else np.where(np.isfinite(actions), actions, commands)
        return commands
