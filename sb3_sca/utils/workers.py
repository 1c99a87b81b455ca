"""The number of threads that parallel work may use. No result depends on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import joblib

_WORKER_COUNT = ContextVar[int | None]("worker_count", default=None)


def get_worker_count(default: int | None = None) -> int:
    """Return the count that ``limit_workers`` set, or else ``default``, or else this process's number of cores."""
    return _WORKER_COUNT.get() or default or joblib.cpu_count()


@contextmanager
def limit_workers(worker_count: int | None) -> Iterator[None]:
    if worker_count is not None and not (isinstance(worker_count, int) and worker_count >= 1):
        raise ValueError(f"workers must be a positive integer, not {worker_count!r}.")
    with _WORKER_COUNT.set(worker_count):
        yield
