"""The registry of plants by name. Critic files and task files can refer only to registered plants."""

from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from sb3_sca.config.plant import Plant

_built_in_loaders: dict[str, Callable[[], Plant]] = {}
_custom_plants: dict[str, Plant] = {}


def add_built_in(name: str, load: Callable[[], Plant]) -> None:
    _built_in_loaders[name] = load


def add_plant(plant: Plant) -> None:
    if is_built_in(plant.name):
        raise ValueError(f"{plant.name!r} is a built-in plant. Choose another name.")
    _custom_plants[plant.name] = plant


def is_built_in(name: str) -> bool:
    return name in _built_in_loaders


def plant_names() -> list[str]:
    return [*_built_in_loaders, *_custom_plants]


def get_plant(name: str) -> Plant:
    """Return the plant called ``name``, which must be among ``plant_names()``."""
    return _built_in_loaders[name]() if is_built_in(name) else _custom_plants[name]
