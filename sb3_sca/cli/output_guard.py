"""Identify a task's inputs and results, so that no command overwrites another task's files without --overwrite."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_sca.config.tasks import Task


def compute_task_digest(task: Task) -> str:
    """Return a digest of ``task`` that ignores its ``fit`` settings."""
    return hashlib.sha256(task.model_dump_json(exclude={"fit"}).encode()).hexdigest()[:16]


def list_task_inputs(argument: str, task: Task) -> list[str | Path]:
    """Return the files that a fit of ``task`` reads."""
    inputs: list[str | Path] = [argument]
    if task.agent:  # a saved model, with or without its suffix, or an rl-zoo run directory
        agent = Path(task.agent)
        inputs += [agent, f"{agent}.zip", *agent.glob("*.zip"), *agent.glob("*/*"), *agent.parent.glob("*.pkl")]
    for teacher in task.fit.teachers:
        inputs += [teacher.model, f"{teacher.model}.zip"]
    return inputs


def require_same_task(path: Path, task: Task) -> None:
    """Raise unless ``path`` is a critic for the same plant or env, agent, conditions and parameters."""
    from sb3_sca.critic.storage import load_critic
    from sb3_sca.offline.cache import NON_FIT_SETTINGS, resolve_any_task

    try:
        fitted = load_critic(path).model.get_resolved_task()
    except ValueError:
        fitted = None
    ignored = {"fit", *NON_FIT_SETTINGS}
    if fitted is None or fitted.model_dump(exclude=ignored) != resolve_any_task(task).model_dump(exclude=ignored):
        raise ValueError(f"{path} exists, and isn't a critic of this task. Choose another --out, or pass --overwrite.")
