"""Save an env's Python state and restore it in place, so that trial episodes have no side effects."""

import random
from collections import deque
from collections.abc import Callable, Iterator
from copy import copy
from functools import partial
from typing import Any

import gymnasium
import numpy as np

Restore = Callable[[], None]
_MAX_CONTAINER_SIZE = 100_000  # a larger container is assumed to be a constant data set


def _get_package(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def _replace_contents(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, list | deque):
        container.extend(contents)
    else:
        container.update(contents)


def _save_value(value: Any, packages: set[str], visited: dict[int, Any]) -> Iterator[Restore]:
    """Yield a function that restores each mutable object within ``value``. Recurse only into ``packages``."""
    if id(value) in visited:
        return
    visited[id(value)] = value
    if isinstance(value, gymnasium.Env):
        packages = packages | ({_get_package(cls) for cls in type(value).__mro__} - {"builtins", "typing"})
    if isinstance(value, np.ndarray):
        if value.flags.writeable and value.flags.owndata and value.size <= _MAX_CONTAINER_SIZE:
            yield partial(np.copyto, value, value.copy())
    elif isinstance(value, np.random.Generator):
        yield partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    elif isinstance(value, np.random.RandomState):
        yield partial(value.set_state, value.get_state())
    elif isinstance(value, random.Random):
        yield partial(value.setstate, value.getstate())
    elif isinstance(value, dict | list | deque | set):
        if len(value) <= _MAX_CONTAINER_SIZE:
            yield partial(_replace_contents, value, copy(value))
            for item in value.values() if isinstance(value, dict) else value:
                yield from _save_value(item, packages, visited)
    elif _get_package(type(value)) in packages and hasattr(value, "__dict__"):
        yield from _save_value(vars(value), packages, visited)


def save_state(env: gymnasium.Env) -> Restore:
    """Return a function that restores ``env``'s attributes, recursing into objects from the packages of its classes.

    Unlike ``deepcopy``, this doesn't duplicate handles to external simulators or rebuild an ``EzPickle`` env.
    """
    restorers = list(_save_value(env, set(), {}))

    def restore() -> None:
        for restore_value in restorers:
            restore_value()

    return restore
