"""``sb3-sca compare``: run every arm through every scenario, with common random numbers."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from torch.utils.tensorboard import SummaryWriter

from sb3_sca.config.tasks import Task
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import load_critic
from sb3_sca.evaluation import metrics
from sb3_sca.evaluation.jobs import Job, compute_digest, raise_failures, run_jobs
from sb3_sca.evaluation.registry import (
    ARMS,
    CRITIC_ARMS,
    PEER_ARMS,
    PLANT_ARMS,
    QUICK_ARMS,
    ControllerSpec,
    make_training_job,
)
from sb3_sca.evaluation.report import write_report
from sb3_sca.evaluation.scenarios import make_scenarios
from sb3_sca.evaluation.trial import Trial, run_trial
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.matching import require_same_problem
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import Scenario
from sb3_sca.offline.cache import cached_fit, compute_task_identity, resolve_any_task
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.files import write_atomically
from sb3_sca.utils.settings import match_name
from sb3_sca.utils.sources import compute_package_digest
from sb3_sca.utils.tables import to_csv

_LATENCY_STEPS = 120
TrialKey = tuple[str, str, int]  # scenario name, arm, training seed


@dataclass(frozen=True)
class ComparisonConfig:
    arms: Sequence[str]
    seeds: int  # the number of training seeds of each peer
    runs: int  # per scenario
    peer_steps: int
    seed: int = 0  # of the scenarios; the same for all training seeds
    scenarios: Sequence[str] | None = None  # by default, all that apply to the task


def get_reference_arm(task: Task) -> str:
    """Return the arm that costs are reported against."""
    return "optimal" if task.plant else "oracle"


def choose_arms(task: Task, names: Sequence[str] | None, quick: bool, from_agent: bool) -> list[str]:
    """Validate the arm ``names``, or take the default arms, and add the reference arm.

    :param from_agent: Whether J₀ is an agent's critic. It can't be adapted directly, and the agent replaces the peers.
    """
    valid_arms = [arm for arm in ARMS if task.plant or arm not in PLANT_ARMS]
    if from_agent:
        valid_arms.remove("direct")
    if names:
        selected = [match_name(f"A comparison on {task.name}", "arm", name, valid_arms) for name in names]
    elif quick:
        selected = list(QUICK_ARMS)
    else:
        selected = list(CRITIC_ARMS if from_agent else ARMS)
    return [arm for arm in valid_arms if arm in selected or arm == get_reference_arm(task)]


def _select_scenarios(model: Model, names: Sequence[str] | None) -> dict[str, Scenario]:
    valid = make_scenarios(model)
    selected = {match_name(f"A comparison on {model.task.name}", "scenario", name, valid) for name in names or valid}
    return {name: scenario for name, scenario in valid.items() if name in selected}


def load_or_fit_critics(task: Task, path: Path | None, seed_count: int) -> list[Critic]:
    """Return the critic at ``path``, with the noise and schedule of ``task``, or else one cached fit per seed."""
    if path is None:
        return [cached_fit(task, seed=seed) for seed in range(seed_count)]
    critic = load_critic(path)
    model = PlantModel(task) if task.plant else critic.model
    task = resolve_any_task(task)
    require_same_problem(critic.model.get_resolved_task(), task)
    if task.discount != critic.model.discount:
        raise ValueError(
            f"{path} was fitted for a discount of {critic.model.discount}, but the task has {task.discount}."
        )
    return [replace(critic, model=model)]


def _log_curves(log_directory: Path, model: Model, trial: Trial) -> None:
    curves = {"cost": trial.cost.mean(axis=1), "tracking_error": np.median(trial.error, axis=1)}
    for index, name in enumerate(model.space.names):
        for group, theta in (("eta", trial.theta), ("eta_hat", trial.theta_hat)):
            curves[f"{group}/{name}"] = model.space.decode(theta[:, 0])[:, index]
    with SummaryWriter(str(log_directory)) as writer:
        for tag, values in curves.items():
            for step in np.flatnonzero(np.isfinite(values))[::5]:
                writer.add_scalar(f"sca/{tag}", values[step], step)


def _evaluate_arm(
    spec: ControllerSpec, scenario_name: str, scenario: Scenario, config: ComparisonConfig, log_directory: Path
) -> bytes:
    """Return an .npz file with ``cost``, (steps, runs), and one ``table.COLUMN`` array per metric."""
    arm = spec.load()
    seed = config.seed + 1000
    trial = run_trial(spec.model, arm.make_controller, scenario, config.runs, seed)
    latency_scenario = replace(scenario, steps=min(_LATENCY_STEPS, scenario.steps // 2))
    step_seconds = run_trial(spec.model, arm.make_controller, latency_scenario, 1, seed).seconds

    table = metrics.compute_metrics(spec.model, spec.critic, trial, scenario)
    table["update_latency_us"] = 1e6 * step_seconds[len(step_seconds) // 6 :].mean()  # without the warm-up steps
    table["memory_kb"] = arm.weight_bytes / 1e3
    table["offline_seconds"] = arm.offline_seconds
    if arm.mpc_horizon:
        table["horizon"] = arm.mpc_horizon
    _log_curves(log_directory / scenario_name / f"{spec.arm}_{spec.seed}", spec.model, trial)

    stream = io.BytesIO()
    columns = {f"table.{name}": np.array(column.tolist()) for name, column in table.items()}
    np.savez_compressed(stream, allow_pickle=False, cost=trial.cost, **columns)
    return stream.getvalue()


def _build_results_table(
    task: Task, trials: dict[TrialKey, dict[str, Array]], scenarios_by_name: dict[str, Scenario]
) -> pd.DataFrame:
    """Concatenate the trials' metrics, and add those that are relative to the reference arm."""
    reference_arm = get_reference_arm(task)
    tables = []
    for (name, arm, seed), arrays in trials.items():
        scenario = scenarios_by_name[name]
        table = pd.DataFrame({key.removeprefix("table."): value for key, value in arrays.items() if key != "cost"})
        reference = trials.get((name, reference_arm, seed)) or trials.get((name, reference_arm, 0))
        if reference is not None:
            reference_costs = reference["cost"]
            table.insert(4, "reference_cost", reference_costs.sum(axis=0))
            table.insert(3, "reference_cost_after_change", metrics.compute_cost_after_change(reference_costs, scenario))
            if scenario.change_at and not scenario.follows_path:
                table["recovery_steps"] = metrics.count_recovery_steps(arrays["cost"], reference_costs, scenario)
        tables.append(pd.DataFrame({"task": task.name, "arm": arm, "scenario": name, "seed": seed} | dict(table)))
    return pd.concat(tables, ignore_index=True)


def _prepare_arms(
    critics: Sequence[Critic], config: ComparisonConfig, code_digest: str, output_directory: Path
) -> tuple[list[tuple[ControllerSpec, str]], dict[str, str]]:
    """Train and tune the arms. Return (spec, cache key) for each arm and seed that succeeded, and the failures."""
    model = critics[0].model
    seed_counts = dict.fromkeys(CRITIC_ARMS, len(critics)) | dict.fromkeys(PEER_ARMS, config.seeds)
    jobs = {
        (arm, seed): make_training_job(arm, seed, critics[0], config.peer_steps, code_digest)
        for arm in config.arms
        for seed in range(seed_counts.get(arm, 1))
    }
    unique_jobs = {job.name: job for job in jobs.values() if job}  # `sac` and `sac_online` share one, for example
    failures = run_jobs("Training and tuning", list(unique_jobs.values()), output_directory, model.task.env)

    specs = []
    for (arm, seed), job in jobs.items():
        if job and job.name in failures:
            continue
        critic = critics[seed] if arm in CRITIC_ARMS else None
        training_result = job.get_result_path(output_directory).read_bytes() if job else b""
        task_settings = model.task.model_dump(mode="json")
        key = compute_digest(
            task_settings, code_digest, critic and critic.fingerprint, job and job.key, config.runs, config.seed
        )
        specs.append((ControllerSpec(arm, seed, model, critic, training_result), key))
    return specs, failures


def compare(critics: Sequence[Critic], config: ComparisonConfig, output_directory: Path) -> pd.DataFrame:
    """Write results.csv, report.html and TensorBoard runs. Finished runs are reused from ``output_directory``.

    :param critics: One for each training seed, or a single one.
    """
    model = critics[0].model
    task = model.task
    scenarios_by_name = _select_scenarios(model, config.scenarios)
    code_digest = compute_digest(compute_task_identity(task.replace(agent=None))[1], compute_package_digest())
    specs, failures = _prepare_arms(critics, config, code_digest, output_directory)

    jobs: dict[TrialKey, Job] = {}
    for spec, key in specs:
        for name, scenario in scenarios_by_name.items():
            evaluate = partial(_evaluate_arm, spec, name, scenario, config)
            jobs[name, spec.arm, spec.seed] = Job(f"{name}-{spec.arm}-{spec.seed}", key, ".npz", evaluate)
    failures |= run_jobs("Running the scenarios", list(jobs.values()), output_directory, task.env)

    trials = {
        trial_key: dict(np.load(job.get_result_path(output_directory)))
        for trial_key, job in jobs.items()
        if job.name not in failures
    }
    if not trials:
        raise_failures(failures)
    results = _build_results_table(task, trials, scenarios_by_name)
    write_atomically(output_directory / "results.csv", to_csv(results))
    if "reference_cost" in results:
        costs = {trial_key: arrays["cost"] for trial_key, arrays in trials.items()}
        write_report(output_directory / "report.html", task, results, costs, get_reference_arm(task))
    raise_failures(failures)
    return results
