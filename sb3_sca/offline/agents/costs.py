"""Estimate the cost of an env step and of a control step from the sizes of the simulator and the networks.

Costs are in nominal seconds. The coefficients were measured once, on Gymnasium's envs and one core, so the budgets
that follow from them are the same on every machine.
"""

import gymnasium

from sb3_sca.control.sampling_planner import SamplingConfig
from sb3_sca.critic.critic import Critic
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.utils.onnx_model import OnnxModel

_MICROSECOND = 1e-6
_RK4 = 1  # mjINT_RK4, which evaluates the dynamics four times per substep
_PLANNER_CALL_COST = 300 * _MICROSECOND  # the NumPy work around each batched call
_DEFAULT_EPISODES = 6000
_MIN_DEFAULT_STEPS = 300_000
_MAX_DEFAULT_STEPS = 6_000_000
_MAX_ENV_COST = 200  # of all of the trainer's transitions
_MAX_BATCHED_COST = 400  # larger, since several cores share it
_ENV_OVERHEAD = 50 * _MICROSECOND  # per step, for a real env's wrappers


def get_default_steps(episode_steps: int, transition_cost: float, *, is_batched: bool) -> int:
    """Return the trainer's default budget: the steps of 6,000 whole episodes, or as many as the cost limit allows."""
    step_count = min(max(_DEFAULT_EPISODES * episode_steps, _MIN_DEFAULT_STEPS), _MAX_DEFAULT_STEPS)
    max_steps = _MAX_BATCHED_COST / transition_cost if is_batched else _MAX_ENV_COST / (transition_cost + _ENV_OVERHEAD)
    return min(step_count, int(max_steps))


def estimate_simulation_costs(model: EnvModel, env: gymnasium.Env) -> tuple[float, float]:
    """Return the cost of one step of ``env``, and of one transition in MuJoCo's batched rollouts (else the same)."""
    simulation = getattr(env.get_wrapper_attr("adapter"), "simulation", None)
    if simulation is None:  # the observation's size is the only known measure of the env's
        env_cost = min(10 * model.n_observed, 400) * _MICROSECOND
        return env_cost, env_cost
    options = simulation.model.opt
    substep_size = simulation.model.nv * (4 if options.integrator == _RK4 else 1)
    env_substeps = (model.metadata.period or options.timestep) / options.timestep
    env_cost = (60 + 1.4 * substep_size * env_substeps) * _MICROSECOND
    batched_cost = (20 + substep_size * model.metadata.substeps) * _MICROSECOND
    return env_cost, batched_cost if model.metadata.substeps else env_cost


def _estimate_network_cost(network: OnnxModel | None, batch_size: int) -> float:
    """Reading the weights costs about as much as 30 rows."""
    return len(network.graph) * (30 + batch_size) / 100_000 * _MICROSECOND if network else 0.0


def estimate_control_cost(critic: Critic, env_cost: float, rollout_cost: float, plan: SamplingConfig | None) -> float:
    """Return the cost of a control step that identifies η and then follows ``plan``, or the actor if that is None."""
    model = critic.model
    assert isinstance(model, EnvModel)
    transition_count = len(model.space) + 2  # a prediction, and finite differences in each condition
    if model.is_simulator:
        cost = transition_count * env_cost
    else:
        cost = _estimate_network_cost(model.dynamics, transition_count)
    if plan is None:
        return cost + _estimate_network_cost(critic.actor, 1)
    if model.is_simulator:
        model_cost = plan.candidates * rollout_cost
    else:
        model_cost = _estimate_network_cost(model.dynamics, plan.candidates)
    depth_cost = _PLANNER_CALL_COST + _estimate_network_cost(critic.actor, plan.candidates) + model_cost
    terminal_cost = _PLANNER_CALL_COST + _estimate_network_cost(critic.network, plan.candidates)
    return cost + (plan.horizon * depth_cost + terminal_cost) * plan.passes / plan.every
