"""Validate a fitted controller in closed loop, with η estimated, on held-out episodes over the whole range."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import stats

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.control.action_selectors import get_nominal_critic
from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.models.model import Model
from sb3_sca.offline.episodes import Episodes, Evaluator
from sb3_sca.utils.arrays import Array

MAX_IDENTIFICATION_ERROR = 0.1  # as a fraction of the range; a constant estimate at its midpoint has 0.25
_FEASIBILITY_SAMPLES = 20_000


class FitFailed(ValueError):
    """The fitted controller crashes, or doesn't beat its baselines. ``critic`` holds it, with its ``report``."""

    def __init__(self, message: str, critic: Critic) -> None:
        super().__init__(message)
        self.critic = critic

    def __reduce__(self) -> tuple[Any, ...]:
        return FitFailed, (str(self), self.critic)


def sample_range_ends(space: ConditionSpace, rng: np.random.Generator) -> Array:
    """Return one feasible η at each end of each range. Refuse a range with an end that is never feasible."""
    ends = np.empty((len(space), 2, len(space)))
    for index, condition in enumerate(space.conditions):
        eta = space.decode(rng.uniform(-1, 1, (_FEASIBILITY_SAMPLES, len(space))))
        feasible_values = eta[space.is_feasible(eta), index]
        for side, value in enumerate((condition.low, condition.high)):
            eta[:, index] = value
            if not (is_feasible := space.is_feasible(eta)).any():
                hint = (
                    f"Keep it within [{feasible_values.min():.3g}, {feasible_values.max():.3g}]"
                    if len(feasible_values)
                    else "Narrow it"
                )
                raise ValueError(
                    f"{space.owner} is infeasible at {condition.name} = {value:g}, whatever the other conditions are: "
                    f"no controller could hold it there. {hint}, or give the plant stronger actuators."
                )
            ends[index, side] = eta[is_feasible.argmax()]
    return ends.reshape(2 * len(space), len(space))


def sample_validation_parameters(space: ConditionSpace, rng: np.random.Generator, n: int) -> Array:
    """Return at least ``n`` conditions: both ends of each range, and then samples."""
    ends = sample_range_ends(space, rng)
    return np.vstack([ends, space.sample(rng, max(n - len(ends), 2))])


def compute_paired_gain(episodes: Episodes, baseline: Episodes) -> list[float]:
    """Return the mean reduction in cost from ``baseline`` to ``episodes``, and the ends of its 95% interval."""
    gains = baseline.costs - episodes.costs
    margin = stats.t.ppf(0.975, len(gains) - 1) * gains.std(ddof=1) / np.sqrt(len(gains))
    return [float(gains.mean() + side * margin) for side in (0, -1, 1)]


def _is_significantly_better(episodes: Episodes, baseline: Episodes) -> bool:
    """Accept a paired t-test or a sign test, since a few very large gains widen the t interval past zero."""
    mean_gain, lower_bound, _ = compute_paired_gain(episodes, baseline)
    if not mean_gain > 1e-6 * abs(baseline.costs.mean()):
        return False
    win_count = int((episodes.costs < baseline.costs).sum())
    return lower_bound > 0 or stats.binomtest(win_count, len(episodes.costs), alternative="greater").pvalue < 0.07


def _diagnose_failure(critic: Critic, eta: Array, results: dict[str, Episodes], budget_settings: str) -> str | None:
    """Return why validation failed and the likely cause, or None if it passed."""
    report = critic.report
    episodes = results["estimated"]
    # For an agent's critic the oracle runs the actor, so it is compared with the actor under an estimated η.
    estimated_episodes = results.get("actor", episodes) if critic.is_from_agent else episodes
    is_oracle_better = compute_paired_gain(estimated_episodes, results["oracle"])[2] < 0
    if critic.model.termination_label == "crashed" and episodes.ended.any():
        crash_eta = critic.model.space.named(eta[episodes.ended.argmax()])
        example = ", ".join(f"{name} = {value:.4g}" for name, value in crash_eta.items())
        symptom = f"It crashes in {episodes.ended.sum()} of {len(eta)} episodes, as at {example or 'η₀'}."
        is_oracle_better = results["oracle"].ended.sum() < episodes.ended.sum()
    elif not _is_significantly_better(episodes, results["nothing"]):
        symptom = "It doesn't clearly beat doing nothing."
    elif report["gains"]["fixed"][2] < -0.01 * abs(results["fixed"].costs.mean()):
        symptom = "It is clearly worse than the fixed base."
    else:
        return None
    if not is_oracle_better:
        return (
            f"{symptom} Knowing η doesn't help, so the likely cause is a poor critic, or a range too wide. "
            f"Raise {budget_settings}."
        )
    names = [name for name, error in report["identification"].items() if error > MAX_IDENTIFICATION_ERROR]
    cause = f"{', '.join(names)} isn't identified" if names else "identification is too slow for these ranges"
    return f"{symptom} It does better given the true η, so the likely cause is that {cause}. Narrow the ranges."


def make_validation_evaluator(model: Model, case_count: int, seed: int, factory: EnvFactory | None = None) -> Evaluator:
    """Return an evaluator of a wrapped env's full episodes over the whole range. ``seed`` determines the episodes."""
    rng = np.random.default_rng(seed)
    eta = sample_validation_parameters(model.space, rng, case_count)
    return Evaluator.from_conditions(model, eta, model.episode_steps, int(rng.integers(2**31)), factory)


def validate_critic(critic: Critic, evaluator: Evaluator, idle_actions: Array, budget_settings: str) -> None:
    """Compare the controller with its baselines on ``evaluator``, and write the results to ``critic.report``.

    :param idle_actions: Scaled constant actions, of which the best is the baseline ``nothing``.
    :param budget_settings: The settings that a failure message recommends raising.
    """
    model = critic.model
    eta = evaluator.scenario.eta
    assert eta is not None
    estimated = evaluator.run_with_estimate(critic)
    base_critic = get_nominal_critic(critic)  # without an agent's lookahead, which takes most of the time
    baselines = {
        "oracle": evaluator.run_with_parameters(base_critic, truth=True),
        "fixed": evaluator.run_with_parameters(base_critic, truth=False),
        "nothing": evaluator.run_constant_action(idle_actions),
    }
    if critic.actor is not None and critic.improve == "lookahead":
        baselines["actor"] = evaluator.run_with_estimate(replace(critic, improve="actor"))
    results = {"estimated": estimated} | baselines
    sample = model.space.decode(np.random.default_rng(0).uniform(-1, 1, (_FEASIBILITY_SAMPLES, len(model.space))))
    critic.report |= {
        "cases": len(eta),
        "steps": evaluator.scenario.steps,
        "costs": {name: float(episodes.costs.mean()) for name, episodes in results.items()},
        "ended": {name: int(episodes.ended.sum()) for name, episodes in results.items()},
        "violations": int(estimated.violations.sum()),
        "gains": {name: compute_paired_gain(estimated, episodes) for name, episodes in baselines.items()},
        "identification": model.space.named(np.median(estimated.errors, axis=0)),
        "infeasible": float(1 - model.space.is_feasible(sample).mean()),
    }
    returns = {name: float(episodes.returns.mean()) for name, episodes in results.items()}
    critic.report["returns"] = returns | {critic.improve: returns["estimated"]}
    critic.report["failure"] = _diagnose_failure(critic, eta, results, budget_settings)
