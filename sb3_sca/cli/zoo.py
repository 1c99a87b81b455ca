"""The ``zoo-configs`` command."""

import os
import shlex
import shutil
import sys
from importlib.resources import files
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from sb3_sca.cli.options import Modules, Overwrite, find_module_file, load_task_argument
from sb3_sca.cli.output_guard import compute_task_digest
from sb3_sca.utils.files import check_output_is_not_input, reserve_output_directory, write_atomically

app = typer.Typer()
_ALGORITHMS = ("sac", "td3", "tqc", "ppo", "a2c")


def _copy_shipped_configs(output_directory: Path) -> None:
    for config in sorted(files("sb3_sca.zoo_configs").iterdir(), key=lambda path: path.name):
        if config.name.endswith((".yml", "custom_envs.py")):
            target = output_directory / config.name
            if target.exists() and target.read_bytes() != config.read_bytes():
                typer.echo(f"Kept {target}, which differs from the shipped one")
            else:
                write_atomically(target, config.read_bytes())
                typer.echo(f"Wrote {target}")


def _make_python_command(modules: list[str]) -> tuple[list[str], list[str]]:
    """Return a command for this interpreter that finds ``modules`` from any directory, and their import names."""
    is_on_path = Path(shutil.which("python") or "").parent == Path(sys.executable).parent
    command = ["python" if is_on_path else sys.executable]
    if not modules:
        return command, []
    paths = [find_module_file(module) for module in modules]
    directories = [str(path.parent if path else Path.cwd()) for path in paths]
    directories += map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    names = [path.stem if path else module for module, path in zip(modules, paths, strict=True)]
    return ["env", f"PYTHONPATH={os.pathsep.join(dict.fromkeys(directories))}", *command], names


@app.command()
def zoo_configs(
    task: Annotated[str | None, Argument(metavar="[TASK]", help="A plant's name, or a YAML task file.")] = None,
    algo: Annotated[str | None, Option(help=f"One of {', '.join(_ALGORITHMS)}.  [default: sac]")] = None,
    out: Annotated[Path, Option(help="The directory for the configs.")] = Path("zoo_configs"),
    critic: Annotated[Path | None, Option(help="A critic file to use, instead of a fit on first use.")] = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Write a structured and a vanilla rl-zoo config for TASK. Without TASK, copy the shipped configs."""
    if task is None:
        if algo or critic or overwrite or modules:
            raise ValueError("--algo, --critic, --overwrite and --import need a TASK.")
        _copy_shipped_configs(out)
        return

    from sb3_sca.utils.settings import match_name

    algorithm = match_name("zoo-configs", "--algo", algo or "sac", _ALGORITHMS)
    loaded_task = load_task_argument(task, modules)
    is_file = task != loaded_task.plant and Path(task).is_file()
    task_source = str(Path(task).absolute()) if is_file else loaded_task.name
    if loaded_task.env and not critic and Path(task).suffix.lower() not in (".yml", ".yaml"):
        raise ValueError(f"The config names the task file {task}, so that must end in .yml or .yaml.")
    names = {"structured": f"{algorithm}.yml", "vanilla": f"{algorithm}_vanilla.yml"}
    for name in names.values():
        check_output_is_not_input(out / name, task, critic)

    from sb3_sca.evaluation.comparison import load_or_fit_critics
    from sb3_sca.evaluation.zoo_pair import make_zoo_pair
    from sb3_sca.offline.cache import resolve_any_task

    if critic:
        load_or_fit_critics(loaded_task, critic, 1)  # refuses the critic of another task
    resolved_task = resolve_any_task(loaded_task)
    pair = make_zoo_pair(resolved_task, task_source, algorithm, str(critic.absolute()) if critic else None)
    with reserve_output_directory(out, compute_task_digest(loaded_task), overwrite, *names.values()):
        write_atomically(out / names["structured"], pair.to_yaml(pair.structured))
        write_atomically(out / names["vanilla"], pair.to_yaml(pair.vanilla))

    typer.echo(f"Wrote {out / names['structured']}")
    typer.echo(f"Wrote {out / names['vanilla']}, with {pair.vanilla_source}")
    typer.echo("Train both, and compare them in TensorBoard's Custom Scalars tab:\n")
    python, module_names = _make_python_command(modules or [])
    run_directory = out.absolute() / "runs"
    for run_name, name in names.items():
        command = [*python, "-m", "rl_zoo3.train", "--algo", algorithm, *pair.list_env_arguments(module_names)]
        command += ["--conf-file", str(out.absolute() / name), "--seed", "0"]
        command += ["-f", str(run_directory / run_name), "--tensorboard-log", str(run_directory / run_name)]
        typer.echo(shlex.join(command))
    typer.echo(shlex.join(["tensorboard", "--logdir", str(run_directory)]))
