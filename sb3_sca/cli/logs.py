"""The commands that read recorded data."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sb3_sca.cli.options import Modules, Overwrite, TaskArgument, import_modules, load_task_argument, split_names
from sb3_sca.utils.files import (
    check_output_directory,
    check_output_is_not_input,
    hash_file,
    reserve_output_directory,
    write_atomically,
)

if TYPE_CHECKING:
    from sb3_sca.config.tasks import Task

app = typer.Typer()
Columns = Annotated[str | None, Option(help="Comma-separated column names, in the plant's order.")]
_FORMATS = "CSV, Parquet or PX4 ULog"


def _prepare_outputs(
    outputs: list[Path], task_argument: str, task: Task, logs: list[Path], overwrite: bool
) -> Callable[..., None]:
    """Check that ``outputs``, which share a directory, may be written. Return a function that writes their contents.

    Without ``overwrite``, only unedited results of the same task and log contents are replaced.
    """
    for output in outputs:
        check_output_is_not_input(output, task_argument, *logs)
    owner = hashlib.sha256((task.model_dump_json() + "".join(map(hash_file, logs))).encode()).hexdigest()
    names = [output.name for output in outputs]
    check_output_directory(outputs[0].parent, owner, overwrite, *names)

    def write_outputs(*contents: bytes) -> None:
        with reserve_output_directory(outputs[0].parent, owner, overwrite, *names):  # checks again, for recent edits
            for output, content in zip(outputs, contents, strict=True):
                write_atomically(output, content)

    return write_outputs


@app.command()
def identify(
    task: Annotated[str, Argument(metavar="TASK", help="A task's name or file, or a critic file.")],
    log: Annotated[Path, Argument(exists=True, dir_okay=False, help=f"A {_FORMATS} file.")],
    out: Annotated[Path | None, Option(help="The directory for the results.  [default: runs/LOG]")] = None,
    measurements: Columns = None,
    actions: Columns = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Estimate η ± σ over time from a log, report what has changed, and check the model's predictions."""
    from sb3_sca.config.tasks import load_task
    from sb3_sca.deploy.loading import is_critic_file, resolve_critic
    from sb3_sca.evaluation.plots import to_png
    from sb3_sca.logs.log_analysis import analyze_log
    from sb3_sca.logs.recordings import build_log_model, load_log
    from sb3_sca.logs.replay import replay_log
    from sb3_sca.logs.report import plot_replay, render_report
    from sb3_sca.logs.summary_text import describe_identification, describe_log
    from sb3_sca.utils.tables import to_csv

    import_modules(modules)
    model = resolve_critic(task).model if is_critic_file(task) else build_log_model(load_task(task))
    recording = load_log(model, log, split_names(measurements), split_names(actions))
    output_directory = out or Path("runs") / log.stem
    outputs = [output_directory / name for name in ("estimates.csv", "estimates.png", "prediction.csv", "report.html")]
    write_outputs = _prepare_outputs(outputs, task, model.task, [log], overwrite)
    log_description = describe_log(recording)
    typer.echo(log_description)

    replay = replay_log(model, recording)
    analysis = analyze_log(model, recording, replay)
    summary = describe_identification(model, recording, replay, analysis)
    metrics = analysis.metrics if analysis else None
    tables = {"Conditions over the second half of the log": analysis.conditions} if analysis else {}
    estimates_png = to_png(plot_replay(model, recording, replay))
    write_outputs(
        to_csv(replay.to_table(model, recording)),
        estimates_png,
        to_csv(metrics.prediction) if metrics else b"quantity,steps,time,model,nominal,naive\n",
        render_report(f"{model.task.name} on {log.name}", [log_description, *summary], tables, metrics, estimates_png),
    )
    typer.echo("\n".join([*summary, f"Wrote {outputs[-1]}, with estimates.csv, estimates.png and prediction.csv."]))


@app.command()
def calibrate(
    task: TaskArgument,
    logs: Annotated[list[Path], Argument(metavar="LOG...", exists=True, dir_okay=False, help=f"{_FORMATS} files.")],
    out: Annotated[Path, Option(help="The new task file. Its report goes beside it, as FILE.html.")],
    parameters: Annotated[str | None, Option(help="Comma-separated names of the parameters to fit.")] = None,
    horizon: Annotated[int, Option(min=1, max=50, help="The maximum prediction horizon of the fit, in steps.")] = 50,
    measurements: Columns = None,
    actions: Columns = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Fit the named parameters, the noise and the latency to logs, and write them to a new task file."""
    from sb3_sca.logs.calibrated_task import build_calibrated_task, to_yaml
    from sb3_sca.logs.calibration import calibrate as calibrate_plant
    from sb3_sca.logs.recordings import DraftModel, load_log
    from sb3_sca.logs.report import build_parameter_table, render_report
    from sb3_sca.logs.summary_text import describe_calibration, describe_log, describe_parameters

    if out.suffix.lower() not in (".yml", ".yaml"):
        raise ValueError(f"--out names a task file, so it must end in .yml or .yaml, unlike {out}.")
    draft = load_task_argument(task, modules)
    if draft.plant is None:
        raise ValueError(f"`calibrate` fits a plant's equations, but {draft.name} is an env. `identify` takes envs.")
    model = DraftModel(draft)
    recordings = [load_log(model, log, split_names(measurements), split_names(actions)) for log in logs]
    write_outputs = _prepare_outputs([out, out.with_suffix(".html")], task, draft, logs, overwrite)
    log_descriptions = [describe_log(recording) for recording in recordings]
    typer.echo("\n".join(log_descriptions))

    names = [name for name in split_names(parameters) or () if name]
    calibration = calibrate_plant(model, recordings, names, horizon)
    calibrated_task, notes = build_calibrated_task(draft, model, recordings, calibration)
    title = f"{draft.name}, calibrated on {', '.join(log.name for log in logs)}"
    parameter_lines = describe_parameters(model, calibration)
    summary = describe_calibration(model, calibration) + notes
    tables = {"Parameters, with 95% intervals": build_parameter_table(model, calibration)}
    write_outputs(
        to_yaml(calibrated_task, [title, *parameter_lines, *summary]),
        render_report(title, log_descriptions + summary, tables, calibration.held_out),
    )
    typer.echo("\n".join([*parameter_lines, *summary, f"Wrote {out} and {out.with_suffix('.html')}."]))
