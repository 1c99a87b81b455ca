"""Time-series plots of estimates and tracking errors."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.evaluation.trial import Trial
from sb3_sca.models.model import Model
from sb3_sca.models.simulation import Scenario
from sb3_sca.utils.arrays import Array


def to_png(figure: Figure) -> bytes:
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=110)
    return stream.getvalue()


def plot_estimates(panels: Array, space: ConditionSpace, time: Array, theta: Array, theta_std: Array) -> None:
    """Draw η̂ ± 2σ, with one condition per panel. ``theta`` and ``theta_std`` are (steps, n_conditions)."""
    mean, low, high = (space.decode(theta + factor * theta_std) for factor in (0, -2, 2))
    theta_limits = np.clip(space.theta_bounds, np.minimum(theta.min(0), -1.15), np.maximum(theta.max(0), 1.15))
    limits = space.decode(theta_limits)
    for index, (axes, condition) in enumerate(zip(panels, space.conditions, strict=True)):
        axes.plot(time, mean[:, index], color="C0", linewidth=1.2, label="estimate ± 2σ")
        axes.fill_between(time, low[:, index], high[:, index], color="C0", alpha=0.2, linewidth=0)
        axes.set(yscale=condition.scale, ylim=limits[:, index])
        axes.yaxis.set_major_locator(MaxNLocator(3) if condition.scale == "linear" else LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter("{x:g}")
        axes.minorticks_off()
        axes.set_ylabel(f"{condition.name} [{condition.unit}]" if condition.unit else condition.name, parse_math=False)


def _plot_error_quartiles(axes: Axes, model: Model, time: Array, trials: dict[str, Trial]) -> None:
    """Draw each trial's tracking error, or its cost if the task has no tracking error."""
    colors = ("C3", "C1", "C0", "k") if len(trials) == 4 else ("C3", "C0", "k")  # the second is the optional actor
    for (label, trial), color in zip(trials.items(), colors, strict=True):
        low, median, high = np.quantile(
            trial.error if model.tracked_coordinates else trial.cost, [0.25, 0.5, 0.75], axis=1
        )
        axes.plot(time, median, color=color, linewidth=1.2, linestyle=":" if color == "k" else "-", label=label)
        axes.fill_between(time, low, high, color=color, alpha=0.12, linewidth=0)
    if model.tracked_coordinates:
        top = max(np.quantile(trial.error, 0.75, axis=1).max() for trial in trials.values())
        unit = f" [{model.tracked_unit}]" if model.tracked_unit else ""
        axes.set(yscale="log", ylim=(3e-4 * top, 1.5 * top), ylabel=f"tracking error{unit}")
    else:
        axes.set(ylabel="cost per step (−reward)")
    axes.legend(ncols=len(trials), loc="lower center", bbox_to_anchor=(0.5, 1.0), frameon=False)


def plot_switch(model: Model, scenario: Scenario, trials: dict[str, Trial], estimated_label: str) -> Figure:
    """Plot every trial's tracking error, and below it η̂ in one run of ``trials[estimated_label]``.

    That run is the one in which the first trial has its median cost after the jump.
    """
    space = model.space
    time = np.arange(scenario.steps) * model.dt
    figure = Figure(figsize=(9, 3.4 + 1.5 * len(space)), layout="constrained")
    panels = figure.subplots(1 + len(space), sharex=True, height_ratios=[2.2] + [1] * len(space), squeeze=False)[:, 0]
    _plot_error_quartiles(panels[0], model, time, trials)

    costs = next(iter(trials.values())).cost[scenario.change_at :].sum(axis=0)
    run = np.argsort(costs)[len(costs) // 2]
    trial = trials[estimated_label]
    plot_estimates(panels[1:], space, time, trial.theta_hat[:, run], trial.theta_std[:, run])
    for axes, true_eta in zip(panels[1:], space.decode(trial.theta[:, run]).T, strict=True):
        axes.plot(time, true_eta, "k--", linewidth=1, label="true")
    if len(space):
        panels[1].legend(ncols=2, fontsize=8, loc="upper right")

    for axes in panels:
        axes.axvline(time[scenario.change_at or 0], color="grey", linewidth=0.6)
        axes.grid(alpha=0.2)
    panels[-1].set(xlabel=model.time_label, xlim=(0, time[-1]))
    title = f"{model.task.name}: η jumps at the grey line. Top: median and quartiles of {len(costs)} runs. η̂: one run."
    figure.suptitle(title, fontsize=10, parse_math=False)
    return figure
