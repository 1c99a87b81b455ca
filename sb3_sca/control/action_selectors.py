"""Choose the action selector, which is the method's policy improvement operator Improve, that suits a critic."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from sb3_sca.control.grid_search import GridNewtonSearch
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.control.sampling_planner import SamplingPlanner
from sb3_sca.critic.critic import Critic
from sb3_sca.utils.arrays import Array

ActionSelector = Callable[[Array, Array, Array | None], Array]  # (states, θ, previous actions) -> scaled actions


def _select_actor_actions(critic: Critic, states: Array, theta: Array, previous_actions: Array | None) -> Array:
    return critic.model.project_action(critic.get_initial_action(states, theta))


def get_nominal_critic(critic: Critic) -> Critic:
    """Return the critic that acts as the non-adaptive baseline at η₀. For an agent's critic, that is its actor."""
    return replace(critic, improve="actor") if critic.is_from_agent else critic


def make_lookahead(critic: Critic, *, reconfigure: bool = True) -> ActionSelector:
    """Return a selector that minimizes the Bellman target on the model. ``reconfigure=False`` sets β = 1."""
    if critic.plan:
        return SamplingPlanner(critic, reconfigure=reconfigure)
    if critic.actor is None:
        return NewtonLookahead(critic, reconfigure=reconfigure)
    return GridNewtonSearch(critic, reconfigure=reconfigure)


def make_action_selector(critic: Critic, *, reconfigure: bool = True) -> ActionSelector:
    """Return the selector that the fit chose. ``reconfigure=False`` sets β = 1, which requires lookahead."""
    if critic.improve == "actor" and reconfigure:
        return partial(_select_actor_actions, critic)
    return make_lookahead(critic, reconfigure=reconfigure)
