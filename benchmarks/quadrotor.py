"""The quadrotor's accuracy and robustness, on cases that no fit used.

python benchmarks/quadrotor.py [accuracy] [robustness] [families]
"""

import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from sensors import build_airframe, get_condition_ranges

from sb3_sca.config.schedules import Abrupt
from sb3_sca.control.action_selectors import make_action_selector
from sb3_sca.control.loop import AdaptiveLoop
from sb3_sca.evaluation.arms import OracleController, StructuredCriticController
from sb3_sca.evaluation.scenarios import make_scenarios, make_switch_scenario
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.offline.cache import build_model, cached_fit
from sb3_sca.offline.plants.validation import Cases, evaluate_cases, make_fixed_base, sample_cases

RUNS = 100
SEED = 777
model = build_model("quadrotor")
test_cases = sample_cases(model, np.random.default_rng(SEED), 200)


def format_result(result):
    return f"{result.excess:.2%} ({result.crashed.sum()} crashes)"


def compute_coverage(trial, steps):
    return (np.abs(trial.theta_hat - trial.theta) <= 2 * trial.theta_std)[steps].mean(axis=(0, 1)).round(3)


def run_accuracy():
    optima = json.loads((Path(__file__).parents[1] / "tests/data/quadrotor.json").read_text())["optima"]
    theta = model.space.encode(np.array([model.space.vector(case["eta"]) for case in optima]))
    reference = Cases(np.array([c["state"] for c in optima]), theta, np.array([c["optimal_cost"] for c in optima]), 400)
    for seed in range(3):
        critic = cached_fit("quadrotor", seed=seed)
        policies = (
            make_action_selector(critic),
            make_action_selector(critic, reconfigure=False),
            make_fixed_base(critic),
        )
        print(
            f"seed {seed}: reference cases {format_result(evaluate_cases(model, policies[0], reference))};",
            "fresh cases, with β, β = 1 and fixed:",
            *(format_result(evaluate_cases(model, policy, test_cases)) for policy in policies),
        )
        estimated, oracle = (
            run_trial(model, partial(make_controller, critic), make_switch_scenario(model), RUNS, SEED + seed)
            for make_controller in (StructuredCriticController, OracleController)
        )
        mass = model.space.decode(estimated.theta_hat[310])[:, 0] / model.space.decode(estimated.theta[310])[:, 0]
        print(
            f"  switch: {estimated.cost.sum() / oracle.cost.sum() - 1:.2%} above the oracle, "
            f"{estimated.ended[-1].sum()} crashes, "
            f"peak {100 * np.median(estimated.error[300:600].max(axis=0)):.2f} cm, "
            f"mass error {np.median(np.abs(mass - 1)):.1%}, "
            f"fallback {estimated.fallback.mean():.2%}\n"
            f"  ±2σ coverage {compute_coverage(estimated, np.r_[50:300, 350:900])}, "
            f"at hover after the jump {compute_coverage(estimated, np.r_[350:600])}"
        )
    ramp = run_trial(model, partial(StructuredCriticController, critic), make_scenarios(model)["gradual"], RUNS, SEED)
    print(f"gradual: ±2σ coverage {compute_coverage(ramp, np.r_[50:900])}, fallback {ramp.fallback.mean():.2%}")


class MismatchedController(StructuredCriticController):
    """The default critic's controller with a choice of ``fallback``, for plants that differ from its model."""

    def __init__(self, critic, fallback, n):
        super().__init__(critic, n)
        if fallback != "actuators":
            action_selector = make_action_selector(critic)
            self.loop = AdaptiveLoop(model, action_selector, n, critic, protect=False)
            self.loop.fallback = make_fixed_base(critic) if fallback == "fixed J₀" else action_selector

    def act(self, time_step):
        return super().act(time_step._replace(measured=time_step.measured[:, :18].copy()))

    def compute_value(self, states):
        return np.zeros(len(states))


def run_robustness():
    critic = cached_fit("quadrotor")
    scenario = make_switch_scenario(model)
    lag_free_cost = run_trial(model, partial(StructuredCriticController, critic), scenario, RUNS, SEED).cost.sum()
    faulty = build_model({"plant": "quadrotor", "conditions": get_condition_ranges(model) | {"rotor3_gain": [0.5, 1]}})
    for fallback in ("actuators", "carry on", "fixed J₀"):
        make_controller = partial(MismatchedController, critic, fallback)
        for lag in (0.045, 0.06):
            true_model = build_airframe(model, drag=0, rotor_lag=lag)
            trial = run_trial(true_model, make_controller, scenario, RUNS, SEED)
            print(
                f"{fallback}, {1000 * lag:.0f} ms lag: {trial.cost.sum() / lag_free_cost:.2f} times the cost, "
                f"{trial.ended[-1].sum()} crashes"
            )
        for before in ({}, {"mass": 1.2, "inertia_scale": 0.6}, {"mass": 2.0, "inertia_scale": 6}):
            fault = Abrupt(at=300, before=before, after=before | {"rotor3_gain": 0.65})
            trial = run_trial(faulty, make_controller, replace(scenario, schedule=fault), RUNS // 2, SEED)
            print(
                f"{fallback}, rotor 3 at 65%, {before}: "
                f"flagged within {trial.fallback[300:].argmax(axis=0).max() / 100} s in "
                f"{trial.fallback[300:].any(axis=0).mean():.0%}, "
                f"error {100 * np.median(trial.error[400:600]):.1f} cm, {trial.ended[-1].sum()} crashes"
            )


def run_families():
    for settings in ({}, {"family": "joint"}, {"family": "additive"}, {"family": "bank"}, {"loss": "values"}):
        try:
            critic = cached_fit({"plant": "quadrotor", "fit": settings})
            print(settings, format_result(evaluate_cases(model, make_action_selector(critic), test_cases)))
        except ValueError as error:
            print(settings, error)


BENCHMARKS = {"accuracy": run_accuracy, "robustness": run_robustness, "families": run_families}

if __name__ == "__main__":
    for benchmark in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[benchmark]()
