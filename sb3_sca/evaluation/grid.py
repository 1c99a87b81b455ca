"""Evaluate a controller and its base over a grid of constant conditions.

The episodes are split into jobs of a fixed size with their own seeds, so the result doesn't depend on the workers.
"""

import io
import pickle
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cloudpickle
import numpy as np

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.control.action_selectors import ActionSelector, get_nominal_critic, make_action_selector
from sb3_sca.critic.critic import Critic
from sb3_sca.evaluation.jobs import Job, compute_digest, raise_failures, run_jobs
from sb3_sca.offline.cache import compute_task_identity
from sb3_sca.offline.episodes import Evaluator
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.settings import match_name
from sb3_sca.utils.sources import compute_package_digest

MAX_AXES = 3
_EPISODES_PER_JOB = 25
_BETA_INTERVAL = 10  # calls of the action selector between the states at which β is computed


@dataclass(frozen=True)
class GridConfig:
    names: Sequence[str]  # the conditions that vary; the others are nominal
    value_count: int = 5
    episode_count: int = 4  # per cell
    steps: int | None = None  # per episode; by default the task's time limit
    linear: bool = False  # space the values evenly in η, even if a condition has a log scale
    endpoint: bool = True  # include the upper end of each range
    seed: int = 0


class GridResult(NamedTuple):
    """Cells are in C order: the last axis varies fastest."""

    axes: dict[str, Array]  # the values of each condition
    feasible: Array  # (n_cells,)
    returns: Array  # this and the rest are (n_cells, episode_count)
    baseline_returns: Array
    ended: Array  # crashed or terminated
    baseline_ended: Array
    violations: Array  # the number of steps beyond a limit, which the return ignores
    baseline_violations: Array
    beta: Array  # the median of β(x, η) over the controller's states, at the true η


def make_axes(space: ConditionSpace, config: GridConfig) -> dict[str, Array]:
    """Return the values of each of ``config.names``, which span its range."""
    names = [match_name(space.owner, "condition", name, space.names) for name in config.names]
    if not 1 <= len(set(names)) == len(names) <= MAX_AXES:
        raise ValueError(
            f"--grid takes 1 to {MAX_AXES} different conditions, not {names}. {space.owner} has: "
            f"{', '.join(space.names) or 'none'}."
        )
    axes = {}
    for name in names:
        condition = space.conditions[space.names.index(name)]
        make_values = np.geomspace if condition.scale == "log" and not config.linear else np.linspace
        axes[name] = make_values(condition.low, condition.high, config.value_count, endpoint=config.endpoint)
    return axes


class _BetaRecorder:
    """An action selector that also computes β at the true ``theta``, for a sample of the states that it gets."""

    def __init__(self, selector: ActionSelector, critic: Critic, theta: Array) -> None:
        self._selector = selector
        self._critic = critic
        self._theta = theta
        self._nominal_theta = np.tile(critic.model.space.nominal_theta, (len(theta), 1))
        self._call_count = 0
        self.samples: list[Array] = []  # NaN for the episodes that have ended

    def __call__(self, states: Array, theta: Array, last_actions: Array | None) -> Array:
        if self._call_count % _BETA_INTERVAL == 0:
            compute_value = partial(self._critic.compute_value, states)
            self.samples.append(compute_value(self._theta) / compute_value(self._nominal_theta))
        self._call_count += 1
        return self._selector(states, theta, last_actions)


def _run_episodes(pickled_critic: bytes, eta: Array, steps: int, seed: int, log_directory: Path) -> bytes:
    """Return an .npy file with a row for each per-episode field of ``GridResult``, and a column for each ``eta``.

    Each job unpickles its own critic, so that no simulator state passes between jobs that share a process.
    """
    critic: Critic = pickle.loads(pickled_critic)
    fitted = critic.fitted or critic
    evaluator = Evaluator.from_conditions(fitted.model, eta, steps, seed)
    recorder = _BetaRecorder(make_action_selector(critic), fitted, fitted.model.space.encode(eta))
    episodes = evaluator.run_with_estimate(critic, recorder)
    baseline = evaluator.run_with_parameters(get_nominal_critic(fitted), truth=False)
    fields = [getattr(result, name) for name in ("returns", "ended", "violations") for result in (episodes, baseline)]
    np.save(stream := io.BytesIO(), [*fields, np.nanmedian(recorder.samples, axis=0)])
    return stream.getvalue()


def evaluate_grid(critic: Critic, file_digest: str, config: GridConfig, output_directory: Path) -> GridResult:
    """Run both controllers on the same episodes, on joblib's current backend. Finished jobs are reused.

    :param file_digest: Identifies the file that ``critic`` came from.
    """
    model = (critic.fitted or critic).model
    if "can't be rebuilt" in critic.report.get("reason", ""):
        raise ValueError(f"This critic was fitted on a function's envs, which the id {model.task.name} can't rebuild.")
    axes = make_axes(model.space, config)
    cells = np.array([model.space.vector(dict(zip(axes, values, strict=True))) for values in product(*axes.values())])
    feasible = model.space.is_feasible(cells)
    if not feasible.any():
        raise ValueError(f"{model.task.name} is infeasible in every cell of the grid over {', '.join(axes)}.")

    eta = cells.repeat(config.episode_count, axis=0)
    batches = np.split(eta, range(_EPISODES_PER_JOB, len(eta), _EPISODES_PER_JOB))
    seeds = np.random.SeedSequence(config.seed).generate_state(len(batches)).tolist()
    code_hash = compute_task_identity(model.task.replace(agent=None, fit={}))[1]
    key = compute_digest(file_digest, astuple(config), code_hash, compute_package_digest())
    run = partial(_run_episodes, cloudpickle.dumps(critic))
    steps = config.steps or model.episode_steps
    jobs = [
        Job(f"grid-{index}", key, ".npy", partial(run, batch, steps, seed))
        for index, (batch, seed) in enumerate(zip(batches, seeds, strict=True))
    ]
    raise_failures(run_jobs(f"Running {2 * len(eta):,} episodes", jobs, output_directory, model.task.env))
    fields = np.hstack([np.load(job.get_result_path(output_directory)) for job in jobs])
    return GridResult(axes, feasible, *fields.reshape(len(fields), len(cells), config.episode_count))
