"""Discounted cost above the optimum on reference steps, with η estimated, against the baselines.

A case is the second reference step of an episode under a random constant η. Each arm's optimum is solved from the
state that this arm is in when the reference steps. Both costs include the penalty on state limits.

python benchmarks/drives.py [FOLDER]   # FOLDER/TASK holds a comparison with sac_estimate, to include it
"""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from scipy.optimize import minimize
from stable_baselines3 import SAC

from sb3_sca.config.schedules import PerEpisode
from sb3_sca.evaluation.arms import EstimatingController, NominalController, StructuredCriticController
from sb3_sca.evaluation.baselines.peers import PeerObservationEncoder
from sb3_sca.evaluation.baselines.tuning import make_classical_controller, tune_classical_gains
from sb3_sca.evaluation.peer_arms import ConditionedPolicyController
from sb3_sca.evaluation.trial import run_trial
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.cache import build_model, cached_fit
from sb3_sca.offline.plants.ilqr import optimize_trajectory

RUNS = 100
SEED = 777


def describe_excess_cost(model, make_controller):
    n = model.plant.reference_steps
    trial = run_trial(model, make_controller, Scenario(PerEpisode(), 2 * n), RUNS, SEED)
    surviving_runs = np.flatnonzero(~trial.ended[-1])
    first_step = n + model.task.action_delay  # no controller can affect the earlier steps
    limits = model.limits(
        trial.states[first_step + 1 :].reshape(-1, model.n_state),
        trial.theta[first_step:-1].reshape(-1, len(model.space)),
    )
    costs = trial.cost[first_step:-1] + model.discount * model.compute_limit_penalty(limits).reshape(-1, RUNS)
    discounted_costs = model.discount ** np.arange(len(costs)) @ costs[:, surviving_runs]
    optimal_costs = np.array(
        [
            optimize_trajectory(model, trial.states[first_step, run], trial.theta[first_step, run], len(costs)).values[
                0
            ]
            for run in surviving_runs
        ]
    )
    resamples = np.random.default_rng(0).integers(len(surviving_runs), size=(2000, len(surviving_runs)))
    low, high = 100 * np.quantile(
        discounted_costs[resamples].sum(axis=1) / optimal_costs[resamples].sum(axis=1) - 1, [0.025, 0.975]
    )
    final_errors = trial.error[-5:, surviving_runs].mean(axis=0)
    return (
        f"{100 * (discounted_costs.sum() / optimal_costs.sum() - 1):.3f}% [{low:.3f}, {high:.3f}], "
        f"settled error median {np.median(final_errors):.2g} "
        f"worst {final_errors.max():.2g}, violations {trial.violation.sum()}, crashes {RUNS - len(surviving_runs)}"
    )


def compare_ilqr_with_slsqp(model):
    """The PMSM's problem is convex, so SLSQP on the same rollout cost gives its exact optimum."""
    rng = np.random.default_rng(SEED)
    gaps = []
    eta = model.space.sample(rng, 3)
    for start, theta in zip(model.sample_starts(rng, eta)[:, None], model.space.encode(eta)[:, None], strict=True):

        def compute_cost(flat_actions, state=start, theta=theta):
            total = 0.0
            for k, action in enumerate(flat_actions.reshape(-1, 1, 2)):
                total = total + 0.99**k * model.cost(state, action, theta)[0]
                state = model.predict(state, action, theta)
            return total

        voltage_constraint = {
            "type": "ineq",
            "fun": lambda flat_actions: 1 - (flat_actions.reshape(-1, 2) ** 2).sum(axis=1),
        }
        exact = minimize(
            compute_cost,
            np.zeros(60),
            constraints=voltage_constraint,
            method="SLSQP",
            tol=1e-10,
            options={"maxiter": 400},
        ).fun
        gaps.append(optimize_trajectory(model, start[0], theta[0], 30).values[0] / exact - 1)
    print(f"iLQR against SLSQP: at most {np.abs(gaps).max():.1e} apart")


for name in ("pmsm", "dc-motor", "vehicle"):
    critic = cached_fit(name)
    model = critic.model
    gains = tune_classical_gains(critic.model)
    arms = {
        "estimated": partial(StructuredCriticController, critic),
        "β = 1": partial(StructuredCriticController, critic, reconfigure=False),
        "fixed": partial(NominalController, critic),
        "classical": lambda n, model=model, gains=gains: EstimatingController(
            model, make_classical_controller(model, gains), n
        ),
    }
    for path in sorted(Path(sys.argv[1], name).glob("cache/sac_estimate-*.zip")) if len(sys.argv) > 1 else ():
        arms[path.stem[:14]] = partial(
            ConditionedPolicyController, SAC.load(path), model, PeerObservationEncoder(model)
        )
    print(f"{name}: fitted in {critic.report['seconds']} s")
    for label, make_controller in arms.items():
        print(f"  {label}: {describe_excess_cost(model, make_controller)}", flush=True)
    if name == "pmsm":
        compare_ilqr_with_slsqp(model)
        for label, changes in (("no noise", {"sensor_noise": 0}), ("noise and delay", {"action_delay": 1})):
            changed_model = build_model({"plant": name} | changes)
            make_controller = partial(StructuredCriticController, replace(critic, model=changed_model))
            print(f"  estimated, {label}: {describe_excess_cost(changed_model, make_controller)}")
