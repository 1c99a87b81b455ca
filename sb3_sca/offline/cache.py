"""An on-disk cache of fitted critics, keyed by the task, the seed and the code."""

import hashlib
import inspect
import sys
import warnings
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from sb3_sca.config.env_kwargs import replace_paths_with_hashes
from sb3_sca.config.setters import load_setter
from sb3_sca.config.tasks import Task, TaskLike, load_task
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.storage import load_critic, to_bytes
from sb3_sca.models.adapters.factory import make_env
from sb3_sca.models.compiled.compiler import hash_plant
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model
from sb3_sca.offline.agents.zoo_run import find_run
from sb3_sca.offline.envs.probe import probe_env
from sb3_sca.offline.fit import fit
from sb3_sca.offline.pipeline import resolve_task_with_agent
from sb3_sca.offline.summary import describe_fit
from sb3_sca.utils.closure_capture import hash_code
from sb3_sca.utils.files import get_cache_directory, write_with_fallback
from sb3_sca.utils.sources import compute_package_digest

NON_FIT_SETTINGS = {"schedule", "log", "limits", "tracking"}  # settings that no fit depends on
_UNHASHED_MODULES = ("builtins", "typing", "gymnasium.core")


def resolve_any_task(task: Task) -> Task:
    """Return the task with every range and nominal value filled in."""
    return resolve_task_with_agent(task) if task.plant is None else PlantModel(task).get_resolved_task()


def compute_task_identity(task: Task) -> tuple[str, str]:
    """Return the resolved task as JSON, and a hash of the code and the files that it depends on."""
    if task.plant is not None:
        model = PlantModel(task)
        return model.get_resolved_task().model_dump_json(exclude=NON_FIT_SETTINGS), hash_plant(model.plant)
    task = resolve_task_with_agent(task)
    with make_env(task) as env:
        classes = [cls for cls in type(env.unwrapped).__mro__ if cls.__module__ not in _UNHASHED_MODULES]
    methods = [value for cls in classes for value in vars(cls).values() if inspect.isfunction(value)]
    setters = [load_setter(task.setter)] if task.setter else []
    models = [task.agent] if task.agent else [teacher.model for teacher in task.fit.teachers]
    files = [file for model in models for file in find_run(model).files]
    file_hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in files]
    code_hash = hash_code([[*methods, *setters], file_hashes, probe_env(task).metadata.typical_states])
    hashed_kwargs = replace_paths_with_hashes(task.env_kwargs)
    # The agent is identified by its files' hashes, so that a relative and an absolute path share one fit.
    return task.model_dump_json(exclude={"agent", *NON_FIT_SETTINGS}), f"{code_hash}{hashed_kwargs or ''}"


def get_cache_path(task: Task, seed: int = 0) -> Path:
    key = *compute_task_identity(task), seed, compute_package_digest()
    return get_cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}.sca"


def cached_fit(task: TaskLike, *, seed: int = 0, verbose: bool = True) -> Critic:
    """Fit ``task``, unless the same task was fitted before, with the same seed and the same env and package code.

    :param verbose: Print a new fit's validation results to standard error, where its progress bars are.
    """
    task = load_task(task)
    path = get_cache_path(task, seed)
    with ExitStack() as stack:
        with suppress(OSError):  # a read-only cache can still be read
            path.parent.mkdir(parents=True, exist_ok=True)
            stack.enter_context(FileLock(path.with_suffix(".lock")))  # a second process waits for the first one's fit
        with suppress(OSError, ValueError):
            critic = load_critic(path)
            critic.model.task = critic.model.task.replace(**{name: getattr(task, name) for name in NON_FIT_SETTINGS})
            return critic
        critic = fit(task, seed=seed)
        if verbose:
            print(describe_fit(critic), file=sys.stderr)
        try:
            write_with_fallback(path, to_bytes(critic))
        except OSError as error:
            warnings.warn(f"The critic isn't cached. {error}", stacklevel=2)
    return critic


def build_model(task: TaskLike) -> Model:
    """Return a model of ``task``, fitting it only if the model has to be learned."""
    task = load_task(task)
    if task.plant is not None:
        return PlantModel(task)
    model = probe_env(resolve_task_with_agent(task))
    return model if model.metadata.source == "simulator" else cached_fit(task).model
