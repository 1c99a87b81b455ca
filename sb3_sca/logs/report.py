"""The plots and the HTML report of ``identify`` and ``calibrate``."""

import math
from base64 import b64encode
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from jinja2 import Environment, PackageLoader
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from sb3_sca.evaluation.plots import plot_estimates, to_png
from sb3_sca.logs.calibration import Calibration
from sb3_sca.logs.prediction_metrics import PredictionMetrics
from sb3_sca.logs.reading import Log
from sb3_sca.logs.replay import Replay
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model

_MAX_PANELS = 12
_CURVES = {"model": ("C0.-", "model, with η̂"), "nominal": ("C0.:", "model, at η₀"), "naive": ("C3.-", "naive")}


def plot_replay(model: Model, log: Log, replay: Replay) -> Figure:
    space = model.space
    time = replay.steps * log.dt
    n_panels = max(len(space), 1)
    figure = Figure(figsize=(9, 1 + 1.3 * n_panels), layout="constrained")
    panels = figure.subplots(n_panels, sharex=True, squeeze=False)[:, 0]
    plot_estimates(panels[: len(space)], space, time, replay.theta, replay.theta_std)
    for axes, nominal in zip(panels, space.nominal, strict=False):
        axes.axhline(nominal, color="k", linewidth=0.6, linestyle="--", label="nominal")
    for axes in panels:
        transform = axes.get_xaxis_transform()
        for mask, color, label in ((replay.rejected, "C3", "flagged"), (~log.usable[replay.steps], "grey", "not used")):
            axes.fill_between(time, 0, 1, mask, color=color, alpha=0.2, lw=0, transform=transform, label=label)
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=4, loc="outside upper center", frameon=False)
    panels[-1].set_xlabel("step" if log.dt == 1 else "time [s]")
    return figure


def _create_panels(n_panels: int, max_columns: int, row_height: float) -> tuple[Figure, list[Axes]]:
    n_columns = min(n_panels, max_columns)
    n_rows = math.ceil(n_panels / n_columns)
    figure = Figure(figsize=(11, 0.6 + row_height * n_rows), layout="constrained")
    return figure, [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]


def _plot_prediction_errors(metrics: PredictionMetrics) -> Figure:
    groups = list(metrics.prediction.groupby("quantity", sort=False))[:_MAX_PANELS]
    figure, panels = _create_panels(len(groups), max_columns=4, row_height=2.8)
    for axes, (quantity, rows) in zip(panels, groups, strict=True):
        for key, (style, label) in _CURVES.items():
            axes.plot(rows.time, rows[key].where(rows[key] > 0), style, label=label)
        axes.set(xscale="log", yscale="log" if (rows.model > 0).any() else "linear")
        axes.set_xlabel("steps ahead" if (rows.time == rows.steps).all() else "seconds ahead")
        axes.set_title(str(quantity), fontsize=10, parse_math=False)
        ticks = rows.time[rows.steps.isin([1, 5, 10, 50])]
        axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.grid(alpha=0.25)
    panels[0].set_ylabel("RMS error")
    figure.legend(*panels[0].get_legend_handles_labels(), ncols=3, loc="outside upper center", frameon=False)
    return figure


def _plot_residuals(metrics: PredictionMetrics) -> Figure:
    """Of many channels, show those that fit worst."""
    worst_names = set(metrics.channels.over_naive.nlargest(_MAX_PANELS).index)
    names = [name for name in metrics.residuals if name in worst_names] or list(metrics.residuals)[:1]
    figure, panels = _create_panels(len(names), max_columns=3, row_height=1.5)
    for axes, name in zip(panels, names, strict=True):
        values = metrics.residuals[name].dropna().to_numpy()
        axes.plot(values, ".", markersize=1.5, color="C3" if name in metrics.poorly_predicted_channels else "C0")
        if len(values) and (limit := 1.5 * np.quantile(np.abs(values), 0.99)):
            axes.set_ylim(-limit, limit)
        axes.axhline(0, color="k", linewidth=0.5)
        axes.set_title(str(name), fontsize=9, parse_math=False)
        axes.tick_params(labelsize=7)
    figure.supxlabel("held-out steps, in order", fontsize=9)
    return figure


def build_parameter_table(model: PlantModel, calibration: Calibration) -> pd.DataFrame:
    rows = {name: (model.nominal[name], *interval) for name, interval in calibration.parameters.items()}
    rows["action_delay"] = (model.task.action_delay, *calibration.delay)
    return pd.DataFrame.from_dict(rows, orient="index", columns=["before", "fitted", "from", "to"])


def render_report(
    title: str,
    summary: Sequence[str],
    tables: Mapping[str, pd.DataFrame],
    metrics: PredictionMetrics | None,
    estimates_png: bytes | None = None,
) -> bytes:
    """Return a self-contained HTML page. ``tables`` are keyed by their headings."""
    images = {"estimates": estimates_png}
    if metrics:
        images["prediction"] = to_png(_plot_prediction_errors(metrics))
        images["residuals"] = to_png(_plot_residuals(metrics))
    encoded_images = {name: b64encode(content).decode() for name, content in images.items() if content}
    template = Environment(loader=PackageLoader("sb3_sca.logs", "."), autoescape=True).get_template("report.html")
    return template.render(title=title, summary=summary, tables=tables, metrics=metrics, images=encoded_images).encode()
