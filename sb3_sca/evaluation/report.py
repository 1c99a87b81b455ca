"""A comparison's report, as one self-contained HTML page."""

import math
from base64 import b64encode
from pathlib import Path

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, NullLocator
from scipy.ndimage import uniform_filter1d

from sb3_sca.config.tasks import Task
from sb3_sca.evaluation import summary
from sb3_sca.evaluation.plots import to_png
from sb3_sca.evaluation.registry import ARMS
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.files import write_atomically

StepCosts = dict[tuple[str, str, int], Array]  # (scenario, arm, seed): costs of shape (steps, runs)
_PALETTE = [colormaps["tab20"](index) for index in (6, 2, 4, 0, 1, 14, 8, 10, 9, 13, 5, 12, 17, 16, 18, 19, 11)]
_COLORS = dict(zip(ARMS, _PALETTE[: len(ARMS)], strict=True))


def _plot_excess(excess: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(11, 1.3 + 0.28 * len(excess)), layout="constrained")
    panels = figure.subplots(1, excess.shape[1], sharey=True, sharex=True, squeeze=False)[0]
    for axes, (case, cells) in zip(panels, excess.items(), strict=True):
        for row, (arm, cell) in enumerate(cells.items()):
            if isinstance(cell, tuple):
                value, low, high = 100 * np.array(cell)
                axes.plot([low, high], [row, row], color=_COLORS[str(arm)], linewidth=2)
                axes.plot(value, row, "o", color=_COLORS[str(arm)], markersize=5)
        axes.set_xscale("symlog", linthresh=1)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.tick_params(axis="x", labelsize=7)
        axes.set_title(str(case), fontsize=10)
        axes.grid(alpha=0.25)
    panels[0].set_yticks(range(len(excess)), excess.index)
    panels[0].invert_yaxis()
    figure.supxlabel("cost above the reference [%], with 95% intervals", fontsize=10)
    return figure


def _plot_costs(costs: StepCosts, arms: list[str]) -> Figure:
    scenario_names = list(dict.fromkeys(name for name, _, _ in costs))
    column_count = min(len(scenario_names), 2)
    row_count = math.ceil(len(scenario_names) / column_count)
    figure = Figure(figsize=(11, 3 * row_count + 0.5), layout="constrained")
    for index, name in enumerate(scenario_names, 1):
        axes = figure.add_subplot(row_count, column_count, index)
        min_cost = np.inf
        for arm in arms:
            if costs_by_seed := [cost for key, cost in costs.items() if key[:2] == (name, arm)]:
                curve = uniform_filter1d(np.median(np.hstack(costs_by_seed), axis=1), 5)
                axes.plot(curve, color=_COLORS[arm], linewidth=2 if arm == "estimated" else 0.9, label=arm)
                min_cost = min(min_cost, curve.min())
        if min_cost > -1e-9:  # an env's costs can be negative
            top = axes.get_ylim()[1]
            axes.set(yscale="log", ylim=(max(min_cost, 1e-6 * top), 1.5 * top))
            axes.yaxis.set(major_formatter="{x:g}", minor_locator=NullLocator())
        axes.set(title=name, xlabel="step", ylabel="median cost per step")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center", frameon=False, fontsize=9)
    return figure


def write_report(path: Path, task: Task, results: pd.DataFrame, costs: StepCosts, reference_arm: str) -> None:
    excess = summary.build_excess_table(results)
    figures = (
        _plot_excess(excess.drop(index=reference_arm) if len(excess) > 1 else excess),
        _plot_costs(costs, list(excess.index)),
    )
    environment = Environment(loader=PackageLoader("sb3_sca.evaluation", "."), autoescape=True)
    page = environment.get_template("report.html").render(
        task=task,
        reference=reference_arm,
        runs=results.run.nunique(),
        seeds=results.seed.nunique(),
        headline=summary.format_headline(results),
        changes=summary.format_change_tables(results),
        excess=excess.map(summary.format_interval),
        details=summary.build_detail_table(results).map(summary.format_number),
        images=[b64encode(to_png(figure)).decode() for figure in figures],
    )
    write_atomically(path, page.encode())
