"""The offline stage, from a task to a validated critic."""

import time
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from sb3_sca.config.tasks import TaskLike, load_task
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import to_bytes
from sb3_sca.models.adapters.factory import EnvFactory, get_env_task
from sb3_sca.models.adapters.mujoco_log import suppress_mujoco_log
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.offline.agents.loading import apply_agent_settings
from sb3_sca.offline.curves import write_curves
from sb3_sca.offline.options import FitOptions, select_device
from sb3_sca.offline.pipeline import fit_wrapped_env, resolve_task_with_agent
from sb3_sca.offline.plants.plant_fit import fit_plant
from sb3_sca.offline.summary import describe_fit
from sb3_sca.offline.validation import FitFailed
from sb3_sca.utils.determinism import run_deterministically
from sb3_sca.utils.files import FIT_BYTES, get_cache_directory, require_writable, write_with_fallback
from sb3_sca.utils.workers import limit_workers


def _silence_factory(factory: EnvFactory) -> EnvFactory:
    """Return ``factory`` with MuJoCo's log off, since every copy of an env would repeat the XML compiler's warnings."""
    with suppress(ImportError, OSError, RuntimeError):  # MuJoCo is optional, and its import fails on a bad MUJOCO_GL
        import_module("mujoco")  # gymnasium.make imports it lazily, which is too late for the first copy
    return suppress_mujoco_log()(factory)


def _to_path(name: str | Path | None) -> Path | None:
    return None if name is None else Path(name)


def _fit_task(task: TaskLike | EnvFactory, changes: dict[str, Any], options: FitOptions) -> Critic:
    if callable(task):
        factory = _silence_factory(task)
        with factory() as env:
            env_task = apply_agent_settings(get_env_task(env).replace(**changes))
        return fit_wrapped_env(env_task, factory, options)
    task = load_task(task).replace(**changes)
    if task.plant is None:
        return fit_wrapped_env(resolve_task_with_agent(task), None, options)
    if options.resume:
        raise ValueError(f"resume is for envs. {task.name} is a plant, so raise fit.trajectories and fit.updates.")
    return fit_plant(PlantModel(task), options.seed, options.progress)


def fit(
    task: TaskLike | EnvFactory,
    *,
    seed: int = 0,
    progress: bool = True,
    keep: Path | None = None,
    workers: int | None = None,
    device: str = "auto",
    resume: str | Path | None = None,
    checkpoint: str | Path | None = None,
    tensorboard_log: str | Path | None = None,
    **changes: Any,
) -> Critic:
    """Fit J₀ and then β, and validate the controller in closed loop. ``critic.report`` holds the results.

    The same seed and device give the same critic, whatever the machine's speed or ``workers``. One exception is a fit
    that was interrupted. The other is a task that sets ``fit.step_time``, which times lookahead on this machine. To
    repeat such a fit, give ``report["plan"]`` as ``fit.plan``.

    :param task: A task, or a function that makes an env wrapped in ``VaryCondition``.
    :param keep: The path to which a failed critic is written before ``FitFailed`` is raised. By default, in the cache.
    :param workers: The number of threads. By default, one for each core.
    :param device: Where the actor-critic trainer updates networks: ``cpu``, ``cuda``, or ``auto`` for CUDA if present.
    :param resume: A critic file, which the trainer extends by ``fit.practice`` steps. If ``FILE.checkpoint`` exists, or
        ``resume`` is itself a checkpoint, the interrupted fit in that is finished instead.
    :param checkpoint: A file to which the trainer saves its state every 30 s. By default, none is written.
    :param tensorboard_log: A directory for the learning curves.
    :param changes: Task settings to replace, such as ``agent="model.zip"`` or ``fit={"sweeps": 1000}``.
    """
    for output in filter(None, (keep, checkpoint)):
        require_writable(Path(output), FIT_BYTES)
    options = FitOptions(seed, progress, select_device(device), _to_path(resume), _to_path(checkpoint))
    start_time = time.perf_counter()
    with limit_workers(workers), write_curves(_to_path(tensorboard_log)), run_deterministically(seed):
        critic = _fit_task(task, changes, options)
    critic.report |= {"seed": seed, "seconds": round(time.perf_counter() - start_time, 1)}
    if failure := critic.report["failure"]:
        path = Path(keep or get_cache_directory() / f"failed-{critic.fingerprint}.sca")
        try:
            write_with_fallback(path, to_bytes(critic))
            location = f"The critic is kept in {path}."
        except OSError as error:
            location = str(error)
        raise FitFailed(f"The fit failed. {failure}\n{describe_fit(critic)}\n{location}", critic)
    return critic
