"""A fit's learning curves, in TensorBoard."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_WRITER = ContextVar[Any]("curve_writer", default=None)


@contextmanager
def write_curves(directory: Path | None) -> Iterator[None]:
    """Send ``record_scalars`` to the next run ``fit_N`` in ``directory`` until exit, or nowhere if that is None."""
    if directory is None:
        yield
        return
    from stable_baselines3.common.utils import get_latest_run_id
    from torch.utils.tensorboard import SummaryWriter

    run_directory = directory / f"fit_{get_latest_run_id(str(directory), 'fit') + 1}"
    run_directory.mkdir(parents=True, exist_ok=True)  # SummaryWriter would read a URL as a remote file system
    with SummaryWriter(run_directory.resolve(), flush_secs=10) as writer, _WRITER.set(writer):
        yield


def record_scalars(group: str, scalars: dict[str, float], step: int) -> None:
    if (writer := _WRITER.get()) is not None:
        for name, value in scalars.items():
            writer.add_scalar(f"{group}/{name}", value, step)
