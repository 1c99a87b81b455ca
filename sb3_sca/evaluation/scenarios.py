"""The standard scenarios of a comparison."""

import numpy as np

from sb3_sca.config.schedules import NEVER, Abrupt, Gradual, Recurring, Sampler, Schedule, ScheduleSegments
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import Scenario

SCENARIO_NAMES = ("abrupt", "gradual", "recurring", "held_out", "tracking")
_HELD_OUT_MAX_THETA = 1.25  # the fitted range is |θ| ≤ 1


class HeldOut(Schedule):
    """A constant random condition. With probability 1/2 it lies outside the fitted range, by up to an eighth of it."""

    survives_reset: bool = True

    def plan(self, step: int, last: ScheduleSegments, sampler: Sampler) -> ScheduleSegments:
        space = sampler.space
        candidates = space.sample(sampler.rng, 64, range_scale=_HELD_OUT_MAX_THETA)
        theta = space.encode(candidates)
        sample_outside = sampler.rng.random() < 0.5
        is_outside = (np.abs(theta) > 1).any(axis=1)
        accepted = (is_outside == sample_outside) & (theta >= space.theta_bounds[0]).all(axis=1)
        return [(candidates[accepted.argmax()].tolist(), NEVER)]


def make_switch_scenario(model: Model) -> Scenario:
    """η jumps to a random value after a third of the run, and the goal moves after two thirds."""
    phase = model.phase_steps
    return Scenario(Abrupt(at=phase, survives_reset=True), 3 * phase, change_at=phase, goal_moves=(2 * phase,))


def make_tracking_scenario(model: Model) -> Scenario | None:
    """Each run follows a random path, and η jumps after a third of it. Return None without a goal or a reference."""
    if not (model.n_reference or model.goal_indices):
        return None
    steps = 2 * model.phase_steps
    return Scenario(Abrupt(at=steps // 3, survives_reset=True), steps, change_at=steps // 3, follows_path=True)


def make_scenarios(model: Model) -> dict[str, Scenario]:
    """Return the scenarios that apply to ``model``, by name."""
    phase = model.phase_steps
    goal_moves = (phase, 2 * phase, 3 * phase)
    by_name = {
        "abrupt": make_switch_scenario(model),
        "gradual": Scenario(Gradual(duration=3 * phase, survives_reset=True), 3 * phase, goal_moves=goal_moves[:2]),
        "recurring": Scenario(Recurring(dwell=phase), 4 * phase, goal_moves=goal_moves, period=2 * phase),
        "held_out": Scenario(HeldOut(), min(model.episode_steps, 1000)),
    }
    if tracking := make_tracking_scenario(model):
        by_name["tracking"] = tracking
    return by_name
