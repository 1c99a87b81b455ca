"""Evaluate candidate Improve operators on the real env, with η estimated, and select the best."""

from dataclasses import replace

import numpy as np

from sb3_sca.critic.critic import Critic
from sb3_sca.models.adapters.factory import EnvFactory
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.offline.validation import compute_paired_gain
from sb3_sca.utils.progress import show_progress


def select_operator(
    candidates: dict[str, Critic], factory: EnvFactory, episode_count: int, rng: np.random.Generator, progress: bool
) -> Critic:
    """Return the candidate with the highest mean return, the first among equals. Its report lists all the returns.

    If the first candidate with η fixed at η₀ is significantly better, return that one with adaptation turned off.
    """
    default = next(iter(candidates.values()))
    model = default.model
    eta = model.space.sample(rng, episode_count)
    evaluator = Evaluator.from_conditions(model, eta, model.episode_steps, int(rng.integers(2**31)), factory)
    results = {}
    with show_progress("Evaluating the Improve operators", len(candidates), show=progress) as advance:
        for name, candidate in candidates.items():
            results[name] = evaluator.run_with_estimate(candidate)
            advance()
    best_name = max(results, key=lambda name: results[name].returns.mean())
    results["fixed"] = evaluator.run_with_parameters(default, truth=False)
    adapts = compute_paired_gain(results[best_name], results["fixed"])[2] >= 0
    selected = candidates[best_name] if adapts else replace(default, adapts=False)
    mean_returns = {name: float(episodes.returns.mean()) for name, episodes in results.items()}
    selected.report = selected.report | {"tried": mean_returns, "chosen": best_name if adapts else "fixed"}
    return selected
