"""Select how an agent's critic acts: by its actor alone, or by a lookahead plan that fits into a control step."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from sb3_sca.config.fit_settings import PlanSettings
from sb3_sca.control.sampling_planner import SamplingConfig, SamplingPlanner
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.offline.envs.selection import select_operator

# Returns the duration [s] of a control step, including identification, for a plan or for the actor alone (None).
StepCost = Callable[[SamplingConfig | None], float]

_ONE_PASS = [(candidates, 1) for candidates in range(16, 5, -2)]
# Each row: horizon, every, and the sizes as (candidates, passes) in descending order.
_PLAN_GRID = (
    (2, 1, [(16, 3), (12, 3), (12, 2), (8, 2), *_ONE_PASS[2:]]),
    (10, 2, _ONE_PASS),
    (36, 6, _ONE_PASS[1:]),
)
_MAX_SEARCH_COST = 0.006  # [s] per step by default, which keeps the fit's own episodes short
_DEVIATION_PENALTY = 0.3  # a plan's `caution`, as a fraction of the critic's RMS error
_STEP_TIME_FRACTION = 0.9  # the rest is for the filter's algebra, and for steps with more contacts
_DEFAULT_PERIOD = 0.01  # [s], for an env that states none
_SELECTION_COST = 27  # nominal seconds for each candidate
_MIN_SELECTION_EPISODES = 8


def list_plans(get_cost: StepCost, budget: float) -> list[SamplingConfig]:
    """Return for each horizon the largest plan that costs at most ``budget`` [s]."""
    plans = []
    for horizon, every, sizes in _PLAN_GRID:
        for candidates, passes in sizes:
            plan = SamplingConfig(horizon=horizon, candidates=candidates, every=every, passes=passes)
            if get_cost(plan) <= budget:
                plans.append(plan)
                break
    return plans


def _apply_plan(critic: Critic, action_std: float, plan: SamplingConfig | PlanSettings) -> Critic:
    """Return ``critic`` acting by ``plan``, with ``spread`` and ``caution`` derived unless the plan states them."""
    derived = {
        "spread": action_std,
        "caution": _DEVIATION_PENALTY * critic.report["value_error"] if plan.reconfigure else 0.0,
    }
    settings = SamplingConfig.parse(derived | plan.model_dump(exclude_defaults=True))
    return replace(critic, improve="lookahead", plan=settings.model_dump())


def _measure_step_time(critic: Critic, action_std: float, data: Transitions, plan: SamplingConfig | None) -> float:
    """Return the median processor time [s] of a control step on this machine."""
    act = SamplingPlanner(_apply_plan(critic, action_std, plan)) if plan else critic.get_initial_action
    durations = []
    for index in np.linspace(0, len(data.states) - 1, 5).astype(int)[:, None]:
        start_time = time.thread_time()
        critic.model.predict(data.states[index], data.actions[index], data.theta[index])
        critic.model.linearize(data.states[index], data.actions[index], data.theta[index])
        identified_time = time.thread_time()
        act(data.states[index], data.theta[index])  # a whole search, which a controller spreads over `every` steps
        search_duration = (time.thread_time() - identified_time) / (plan.every if plan else 1)
        durations.append(identified_time - start_time + search_duration)
    return float(np.median(durations))


def select_plan(
    critic: Critic,
    data: Transitions,
    action_std: float,
    estimate_cost: StepCost,
    factory: EnvFactory,
    seed: int,
    progress: bool,
) -> Critic:
    """Apply ``fit.plan``, or else the plan with the highest return. Only ``fit.step_time`` makes this read the clock.

    After a selection, ``report["plan"]`` is the value of ``fit.plan`` that gives the same critic.

    :param action_std: The standard deviation of the agent's scaled actions.
    """
    model = critic.model
    settings = model.task.fit
    assert isinstance(model, EnvModel)
    period = model.metadata.period or _DEFAULT_PERIOD
    plans = list_plans(estimate_cost, min(_STEP_TIME_FRACTION * period, estimate_cost(None) + _MAX_SEARCH_COST))
    # The actor keeps a plan too, for policies that ask for lookahead regardless.
    actor = replace(_apply_plan(critic, action_std, plans[-1]) if plans else critic, improve="actor")
    if isinstance(settings.plan, PlanSettings):
        return _apply_plan(critic, action_std, settings.plan)
    if settings.plan is not None:
        return replace(actor, adapts=settings.plan != "fixed")

    measure_time = cache(partial(_measure_step_time, critic, action_std, data))
    if settings.step_time:
        plans = list_plans(measure_time, _STEP_TIME_FRACTION * settings.step_time)
    episode_cost = model.episode_steps * max(map(estimate_cost, [None, *plans]))
    episode_count = min(max(int(_SELECTION_COST / episode_cost), _MIN_SELECTION_EPISODES), settings.validation_cases)
    candidates = {"actor": actor} | {str(plan): _apply_plan(critic, action_std, plan) for plan in plans}
    chosen = select_operator(candidates, factory, episode_count, np.random.default_rng(seed), progress)

    name = chosen.report["chosen"]
    chosen_plan = next((plan for plan in plans if str(plan) == name), None)
    chosen.report["plan"] = chosen_plan.model_dump(exclude={"spread", "caution"}) if chosen_plan else name
    if settings.step_time:
        chosen.report |= {"step_ms": 1e3 * measure_time(chosen_plan), "budget_ms": 1e3 * settings.step_time}
    return chosen
