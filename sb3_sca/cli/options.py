"""Arguments and options that several commands share."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from runpy import run_path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from sb3_sca.config.setters import SCRIPT_GLOBALS

if TYPE_CHECKING:
    from sb3_sca.config.tasks import Task

TaskArgument = Annotated[str, Argument(metavar="TASK", help="quadrotor, pmsm, dc-motor, vehicle, or a YAML task file.")]
Seed = Annotated[int, Option(min=0, max=2**31, help="The same seed gives the same result.")]
OutputDirectory = Annotated[Path, Option(help="The directory for the results.")]
Cluster = Annotated[str | None, Option(help="A Dask scheduler's address.  [default: this machine's cores]")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the results of another task.")]
Modules = Annotated[list[str] | None, Option("--import", help="A module that registers an env or a plant.")]


def split_names(names: str | None) -> list[str] | None:
    """Parse a comma-separated option."""
    return [name.strip() for name in names.split(",")] if names else None


def find_module_file(module: str) -> Path | None:
    """Return the absolute path that ``--import module`` gives, or None if it gives a module's name."""
    is_file = module.endswith(".py") or Path(module).name != module
    return Path(module.removesuffix(".py") + ".py").resolve() if is_file else None


def import_modules(modules: list[str] | None) -> None:
    """Import each of ``modules``, given by name or by file path."""
    for module in modules or ():
        path = find_module_file(module)
        if path and not path.is_file():
            raise ValueError(f"--import {module} failed: there is no such file.")
        sys.path.append(str(Path.cwd()))
        try:
            if path:
                sys.path.append(str(path.parent))
                SCRIPT_GLOBALS[path.stem] = run_path(str(path), run_name=path.stem)
            else:
                import_module(module)
        except (ImportError, SyntaxError, TypeError) as error:
            raise ValueError(f"--import {module} failed: {error}.") from None


def load_task_argument(task: str, modules: list[str] | None) -> Task:
    """Load the TASK argument, after importing the ``--import`` modules that may register its plant or env."""
    from sb3_sca.config.tasks import load_task

    import_modules(modules)
    return load_task(task)


@contextmanager
def use_cluster(cluster: str | None) -> Iterator[None]:
    """Run joblib's parallel work on the Dask scheduler at the address ``cluster``, or locally if it is None."""
    if cluster is None:
        yield
        return
    from joblib import parallel_config

    try:
        from distributed import Client
    except ModuleNotFoundError:
        raise ValueError("--cluster needs Dask, which the `dask` extra installs.") from None
    with Client(cluster, timeout=10), parallel_config(backend="dask"):
        yield
