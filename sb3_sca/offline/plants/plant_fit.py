"""Fit a plant: generate labels from optimal trajectories, train the critic, and compare it with the optimum."""

import math
from dataclasses import dataclass

import numpy as np
from joblib import Parallel, delayed

from sb3_sca.config.schedules import Constant
from sb3_sca.control.newton_lookahead import NewtonLookahead
from sb3_sca.critic.critic import Critic
from sb3_sca.models.compiled.checks import check_plant
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.offline.identifiability import check_identifiability
from sb3_sca.offline.plants.labels import Labels, concatenate_labels, generate_labels
from sb3_sca.offline.plants.validation import evaluate_cases, make_fixed_base, sample_cases
from sb3_sca.offline.structure import fit_structure
from sb3_sca.offline.validation import sample_validation_parameters, validate_critic
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.progress import show_progress
from sb3_sca.utils.workers import get_worker_count

_TRAJECTORIES_PER_JOB = 50


@dataclass
class _LabelGenerator:
    """Generates labels on local threads, or on the caller's joblib backend, and counts the solver's failures."""

    model: PlantModel
    seed: np.random.SeedSequence
    progress: bool
    trajectory_count: int = 0
    converged_count: int = 0

    def __call__(self, theta: Array | None, budget_fraction: float) -> Labels:
        count = max(int(budget_fraction * self.model.task.fit.trajectories), 2)
        job_count = math.ceil(count / _TRAJECTORIES_PER_JOB)
        chunks = np.array_split(np.arange(count), job_count)
        jobs = (
            delayed(generate_labels)(self.model, seed, len(chunk), theta)
            for seed, chunk in zip(self.seed.spawn(job_count), chunks, strict=True)
        )
        self.trajectory_count += count
        batches = []
        description = "Solving sampled conditions" if theta is None else "Solving one condition"
        with show_progress(description, job_count, show=self.progress) as advance:
            for labels, converged_count in Parallel(
                get_worker_count(default=-1), prefer="threads", return_as="generator"
            )(jobs):
                batches.append(labels)
                self.converged_count += converged_count
                advance()
        return concatenate_labels(batches)


def fit_plant(model: PlantModel, seed: int, progress: bool) -> Critic:
    label_seed, optimum_seed, validation_seed = np.random.SeedSequence(seed).spawn(3)
    case_count = model.task.fit.validation_cases
    validation_rng = np.random.default_rng(validation_seed)
    states = model.typical_states()
    eta = sample_validation_parameters(model.space, validation_rng, case_count)
    check_plant(model)
    actions = model.project_action(np.random.default_rng(0).uniform(-1, 1, (len(states), model.n_action)))
    confounded = check_identifiability(model, states, actions)

    generator = _LabelGenerator(model, label_seed, progress)
    critic = fit_structure(model, generator, progress)
    unsolved_fraction = 1 - generator.converged_count / generator.trajectory_count
    critic.report = {"model": "plant", "confounded": confounded, "unsolved": unsolved_fraction}

    with show_progress("Validating on held-out conditions", 1, show=progress):
        cases = sample_cases(model, np.random.default_rng(optimum_seed), case_count)
        critic.report["lookahead"] = evaluate_cases(model, NewtonLookahead(critic), cases).summarize()
        critic.report["fixed"] = evaluate_cases(model, make_fixed_base(critic), cases).summarize()
        scenario = Scenario(Constant(), model.episode_steps, eta=eta, is_validation=True)
        evaluator = Evaluator(model, scenario, len(eta), int(validation_rng.integers(2**31)))
        validate_critic(critic, evaluator, np.zeros((1, model.n_action)), "fit.trajectories and fit.updates")
    return critic
