"""Read SB3's pickled spaces and statistics as plain data, without the `gym` or NumPy release that wrote them."""

import io
import pickle
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

from gymnasium import spaces

_ALLOWED_NAMES = {
    "numpy": {"ndarray", "dtype", "scalar", "_reconstruct", "_frombuffer"},
    "collections": {"OrderedDict", "deque"},
}


class _Attributes(SimpleNamespace):
    """Replaces any other pickled class or function, and keeps only the instance's attributes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state if isinstance(state, dict) else {})


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED_NAMES.get(module.partition(".")[0], ()):
            return super().find_class(module, name)
        return type(name, (_Attributes,), {})


def unpickle_data(content: bytes) -> Any:
    """Return arrays and containers as they were, and other objects as namespaces of their attributes."""
    return _DataUnpickler(io.BytesIO(content)).load()


def rebuild_space(saved: Any) -> spaces.Space:
    """Return the Gymnasium space for a `gym` or Gymnasium space that `unpickle_data` read."""
    if isinstance(getattr(saved, "spaces", None), dict):
        return spaces.Dict([(key, rebuild_space(subspace)) for key, subspace in saved.spaces.items()])
    if hasattr(saved, "low"):
        return spaces.Box(saved.low, saved.high, dtype=saved.low.dtype)
    if hasattr(saved, "nvec"):
        return spaces.MultiDiscrete(saved.nvec, start=getattr(saved, "start", None))
    if type(saved).__name__ == "MultiBinary":
        return spaces.MultiBinary(saved.n)
    return spaces.Discrete(saved.n, start=getattr(saved, "start", 0))


@contextmanager
def explain_errors(context: str) -> Iterator[None]:
    """Raise any error as a ValueError that starts with `context`. Damaged files and users' code can raise anything."""
    try:
        yield
    except Exception as error:
        cause = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
        raise ValueError(f"{context}: {cause}") from error
