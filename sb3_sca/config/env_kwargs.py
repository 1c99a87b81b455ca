"""A task's ``env_kwargs``: their values, and the files and modules that their strings name."""

import hashlib
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from importlib.resources import files
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

EnvKwargs = dict[str, Any]
_RELATIVE_PATH = re.compile(r"(\.\.?|~)[/\\]")
_XML_INCLUDE = re.compile(rb"""<include\s+file\s*=\s*["']([^"']+)""")


def to_json_value(value: Any) -> Any:
    """Convert tuples, arrays and paths to JSON's types. Infinity is allowed, since envs use it for bounds."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [to_json_value(item) for item in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: to_json_value(item) for key, item in value.items()}
    if isinstance(value, Path):
        return str(value.absolute())
    if isinstance(value, str | int | None) or (isinstance(value, float) and not np.isnan(value)):
        return value
    raise ValueError(f"{value!r:.60} isn't a number, a boolean, a string, a list or a mapping with string keys.")


def _map_strings(value: Any, convert: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {key: _map_strings(item, convert) for key, item in value.items()}
    if isinstance(value, list):
        return [_map_strings(item, convert) for item in value]
    return convert(value) if isinstance(value, str) else value


def _iter_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _iter_strings(item)


def _is_gymnasium_asset(name: str) -> bool:
    return files("gymnasium").joinpath("envs/mujoco/assets", name).is_file()


def resolve_paths(env_kwargs: EnvKwargs, task_directory: Path | None = None) -> EnvKwargs:
    """Make relative paths absolute, against ``task_directory`` or else the working directory.

    A string is a path if it exists and starts with ``./``, ``../`` or ``~/``, or if it has a suffix and is a file in
    one of those directories. The working directory doesn't shadow Gymnasium's own assets, such as ``hopper.xml``.
    """

    def resolve_path(text: str) -> str:
        candidates = []
        if _RELATIVE_PATH.match(text):
            candidates = [directory / os.path.expanduser(text) for directory in (task_directory, Path()) if directory]
        elif task_directory and Path(text).suffix and (task_directory / text).is_file():
            candidates = [task_directory / text]
        elif Path(text).suffix and Path(text).is_file() and not _is_gymnasium_asset(text):
            candidates = [Path(text)]
        return next((str(path.resolve()) for path in candidates if path.exists()), text)

    return _map_strings(env_kwargs, resolve_path)


def _hash_with_includes(path: Path) -> str:
    """Return the SHA-256 of a file, and of the files that it includes if it is a MuJoCo model."""
    digest = hashlib.sha256()
    paths = [path]
    for file in paths:
        content = file.read_bytes()
        digest.update(content)
        included = [(path.parent / os.fsdecode(name)).resolve() for name in _XML_INCLUDE.findall(content)]
        paths.extend(other for other in included if other.is_file() and other not in paths)
    return digest.hexdigest()


def hash_files(env_kwargs: EnvKwargs) -> dict[str, str]:
    """Return the SHA-256 of each file that ``env_kwargs`` names, by its path."""
    paths = [text for text in _iter_strings(env_kwargs) if Path(text).suffix and Path(text).is_file()]
    return {text: _hash_with_includes(Path(text)) for text in paths}


def replace_paths_with_hashes(env_kwargs: EnvKwargs) -> EnvKwargs:
    """Return a form of ``env_kwargs`` that compares equal for any path to a file, and for a copy of the file."""
    resolved = resolve_paths(env_kwargs)
    hashes = hash_files(resolved)
    return _map_strings(resolved, lambda text: f"<file with SHA-256 {hashes[text][:12]}>" if text in hashes else text)


def relocate_files(env_kwargs: EnvKwargs, hashes: Mapping[str, str], directory: Path) -> EnvKwargs:
    """Find the files that had these ``hashes``, in case they were moved along with a critic file in ``directory``.

    Each tail of a file's path is tried under ``directory`` and its parents. An unmodified file is preferred.
    """

    def relocate_file(text: str) -> str:
        parts = Path(text).parts
        tails = [Path(*parts[start:]) for start in range(len(parts))] if text in hashes else []
        candidates = [(root / tail).resolve() for root in (directory, *directory.parents) for tail in tails]
        found = [path for path in dict.fromkeys(candidates) if path.is_file()]
        return str(min(found, key=lambda path: _hash_with_includes(path) != hashes[text], default=text))

    return resolve_paths(_map_strings(env_kwargs, relocate_file), directory)


def _find_unimported_module(text: str) -> str | None:
    """Return the first module that resolving ``module:name`` or ``module.name`` would execute. This imports none."""
    if ":" not in text and ("." not in text or Path(text).is_file()):
        return None
    names = list(accumulate(text.partition(":")[0].split("."), "{}.{}".format))
    name = next((name for name in names if name not in sys.modules), None)
    try:
        spec = find_spec(name) if name else None
    except ModuleNotFoundError:  # its parent isn't a package
        return None
    if spec is None or (spec.origin is None and name == names[-1]):  # a namespace package has no code, as in cuda:0
        return None
    return name


def require_no_imports(env_kwargs: EnvKwargs) -> None:
    """Refuse env ids and entry points through which an env's constructor could import a module."""
    for text in _iter_strings(env_kwargs):
        if module := _find_unimported_module(text):
            raise ValueError(
                f"Its env_kwargs hold {text!r}, which names a module, and a critic file may import none. "
                f"If you trust {module}, import it first (on the command line, with --import {module})."
            )
