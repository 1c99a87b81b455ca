"""The trainer's saved state, from which a fit continues: a checkpoint, or the weights in a finished critic."""

import hashlib
import io
import pickle
import time
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from sb3_sca.config.tasks import Task
from sb3_sca.critic.storage import load_critic
from sb3_sca.utils.files import write_atomically

_SAVE_INTERVAL = 30.0  # [s]
# A resumed fit may differ from the first one in these settings.
_FREE_SETTINGS: dict[str, Any] = dict.fromkeys(("agent", "schedule", "log", "limits", "tracking"), True)
_FREE_SETTINGS["fit"] = {"practice", "plan", "step_time", "validation_cases"}


def get_checkpoint_path(critic_path: str | Path) -> Path:
    return Path(f"{critic_path}.checkpoint")


@dataclass
class Checkpoint:
    """``stages`` maps the name of each stage of training to the result of ``ActorCriticTrainer.state_dict``.

    :param digest: Identifies the task, its agent and the seed, on which the networks depend.
    :param path: The file to save to, if any.
    """

    digest: str
    path: Path | None = None
    stages: dict[str, dict[str, Any]] = field(default_factory=dict)
    _save_time: float = field(default_factory=time.monotonic)

    @property
    def is_due(self) -> bool:
        return self.path is not None and time.monotonic() - self._save_time > _SAVE_INTERVAL

    def save_stage(self, name: str, state: dict[str, Any]) -> None:
        self.stages[name] = state
        self.save()

    def save(self) -> None:
        if self.path is not None:
            torch.save({"digest": self.digest, "stages": self.stages}, stream := io.BytesIO())
            try:
                write_atomically(self.path, stream.getvalue())
            except OSError as error:  # the fit itself can still finish, and save its critic elsewhere
                warnings.warn(f"The checkpoint isn't saved. {error}", stacklevel=2)
        self._save_time = time.monotonic()

    def export_weights(self) -> dict[str, Any]:
        """Return the networks of all stages as arrays, for a critic file."""
        return {
            f"{name}.{key}": tensor.cpu().numpy().copy()
            for name, stage in self.stages.items()
            for key, tensor in stage["networks"].items()
        }


def compute_fit_digest(task: Task, agent_files: list[Path], seed: int) -> str:
    digest = hashlib.sha256(f"{task.model_dump_json(exclude=_FREE_SETTINGS)}{seed}".encode())
    for path in agent_files:
        digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _read_checkpoint(path: Path) -> tuple[str, dict[str, Any]]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
        return content["digest"], content["stages"]
    except RuntimeError, OSError, EOFError, KeyError, TypeError, pickle.UnpicklingError:
        raise ValueError(f"{path} is damaged, or isn't a checkpoint. Fit again without resume.") from None


def _read_finished_fit(path: Path) -> tuple[str, dict[str, Any]]:
    critic = load_critic(path)
    if "training" not in critic.report or critic.actor is None:
        raise ValueError(f"{path} holds no state of the actor-critic trainer, so it can't be resumed. Fit again.")
    training = critic.report["training"]
    stages: dict[str, Any] = {name: {"networks": {}, "steps": steps} for name, steps in training["steps"].items()}
    for key, array in critic.actor.weights.items():
        name, _, tensor_name = key.partition(".")
        stages[name]["networks"][tensor_name] = torch.tensor(array)
    return training["digest"], stages


def open_checkpoint(digest: str, resume: Path | None, path: Path | None) -> Checkpoint:
    """Return an empty checkpoint, or else that beside the critic file ``resume``, or else that file's own state."""
    if resume is None:
        return Checkpoint(digest, path)
    source = resume if zipfile.is_zipfile(resume) else get_checkpoint_path(resume)  # torch saves a zip archive
    if source.is_file():
        saved_digest, stages = _read_checkpoint(source)
    elif resume.is_file():
        saved_digest, stages = _read_finished_fit(source := resume)
    else:
        raise FileNotFoundError(f"resume={str(resume)!r} names neither a critic file nor an interrupted fit.")
    if saved_digest != digest:
        raise ValueError(
            f"{source} is of another task, agent or seed. A resumed fit may change only these settings under `fit`: "
            f"{', '.join(sorted(_FREE_SETTINGS['fit']))}."
        )
    return Checkpoint(digest, path, stages)
