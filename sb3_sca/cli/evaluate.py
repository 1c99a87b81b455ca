"""The ``evaluate`` command."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from sb3_sca.cli.options import Cluster, Modules, OutputDirectory, Overwrite, Seed, import_modules, use_cluster
from sb3_sca.cli.output_guard import compute_task_digest
from sb3_sca.utils.files import check_output_is_not_input, hash_file, reserve_output_directory, write_atomically

if TYPE_CHECKING:
    from sb3_sca.evaluation.grid import GridResult

app = typer.Typer()
_SEPARATOR = re.compile(r",(?![^\[]*\])")  # a comma, unless it is inside an index such as [0,1]


def _print_summary(result: GridResult) -> None:
    from sb3_sca.evaluation.grid_report import make_grid_table, summarize_grid

    cell_count, episode_count = result.returns[result.feasible].shape
    has_intervals = episode_count > 1
    note = "with 95% intervals" if has_intervals else "too few for intervals"
    typer.echo(f"Return over {cell_count} cells. Episodes per cell: {episode_count}, {note}.")
    rows = [["", "η estimated", "base", "gain"]]
    template = "{:.5g} [{:.5g}, {:.5g}]" if has_intervals else "{:.5g}"
    for name, intervals in summarize_grid(result).items():
        rows.append([name, *(template.format(*interval) for interval in intervals)])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        typer.echo("  " + "   ".join(map(str.ljust, row, widths, strict=True)).rstrip())

    conditions = make_grid_table(result).iloc[result.feasible, : len(result.axes)]
    for label, returns in (("The worst cell", result.returns), ("The base's worst cell", result.baseline_returns)):
        cell = conditions.iloc[returns[result.feasible].mean(axis=1).argmin()]
        typer.echo(f"{label} is at {', '.join(f'{name} = {value:.4g}' for name, value in cell.items())}.")
    violations = [int(counts[result.feasible].sum()) for counts in (result.violations, result.baseline_violations)]
    if any(violations):
        typer.echo("Steps beyond a limit, which the return ignores: {}, and {} for the base.".format(*violations))
    if infeasible_count := (~result.feasible).sum():
        typer.echo(f"The summary leaves out the cells where the plant is infeasible: {infeasible_count}.")


@app.command()
def evaluate(
    source: Annotated[Path, Argument(metavar="FILE", help="A critic file, or a saved structured model (.zip).")],
    grid: Annotated[str, Option(help="One to three comma-separated conditions. The others stay nominal.")],
    out: OutputDirectory,
    values: Annotated[int, Option(min=2, max=100, help="Values of each condition, over its range.")] = 5,
    episodes: Annotated[int, Option(min=1, max=1000, help="Episodes in each cell.")] = 4,
    steps: Annotated[int | None, Option(min=1, help="The most steps in an episode.  [default: the task's]")] = None,
    linear: Annotated[bool, Option("--linear", help="Space the values evenly, even on a log scale.")] = False,
    endpoint: Annotated[bool, Option(help="Include the upper end of each range.")] = True,
    seed: Seed = 0,
    cluster: Cluster = None,
    overwrite: Overwrite = False,
    modules: Modules = None,
) -> None:
    """Run the controller and its base over a grid of conditions. Write grid.csv and grid.png."""
    from sb3_sca.deploy.loading import find_saved_model, resolve_critic

    path = find_saved_model(source.absolute()) or source.absolute()
    if not path.is_file() or path.suffix.lower() in (".yml", ".yaml"):
        raise ValueError(f"{source} isn't a critic file or a saved model. Make one with `sb3-sca fit TASK --out FILE`.")
    table_path = out / "grid.csv"
    plot_path = out / "grid.png"
    for output_path in (table_path, plot_path):
        check_output_is_not_input(output_path, path)
    import_modules(modules)
    critic = resolve_critic(path)

    from sb3_sca.evaluation.grid import GridConfig, evaluate_grid, make_axes
    from sb3_sca.evaluation.grid_report import make_grid_table, plot_grid
    from sb3_sca.evaluation.plots import to_png
    from sb3_sca.utils.tables import to_csv

    model = (critic.fitted or critic).model
    names = [name.strip() for name in _SEPARATOR.split(grid)]
    config = GridConfig(names, values, episodes, steps, linear, endpoint, seed)
    make_axes(model.space, config)  # validates the names before anything is written
    task_digest = compute_task_digest(model.get_resolved_task())
    with reserve_output_directory(out, task_digest, overwrite, table_path.name, plot_path.name):
        with use_cluster(cluster):
            result = evaluate_grid(critic, hash_file(path), config, out)
        write_atomically(table_path, to_csv(make_grid_table(result)))
        write_atomically(plot_path, to_png(plot_grid(result, model.task.name)))
    _print_summary(result)
    typer.echo(f"Table: {table_path}\nPlot: {plot_path}")
