"""The arguments of a fit that aren't part of its task."""

from dataclasses import dataclass
from pathlib import Path

import torch

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class FitOptions:
    """See ``fit`` for their meanings."""

    seed: int = 0
    progress: bool = False
    device: torch.device = _CPU
    resume: Path | None = None
    checkpoint: Path | None = None


def select_device(name: str) -> torch.device:
    """Return the device for ``auto``, ``cpu``, ``cuda`` or ``cuda:INDEX``."""
    cuda_count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        name = "cuda" if cuda_count else "cpu"
    valid_names = ["cpu", *["cuda"][:cuda_count], *(f"cuda:{index}" for index in range(cuda_count))]
    if name not in valid_names:
        raise ValueError(f"device={name!r} isn't available. Valid devices here: auto, {', '.join(valid_names)}.")
    return torch.device(name)
