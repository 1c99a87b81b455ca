"""The table, the summary statistics and the heat maps of a grid evaluation."""

from collections.abc import Callable
from itertools import combinations, product
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, LogNorm, Normalize
from matplotlib.figure import Figure
from scipy import stats

from sb3_sca.evaluation.grid import GridResult
from sb3_sca.evaluation.summary import Interval
from sb3_sca.utils.arrays import Array

_RESAMPLE_COUNT = 1000
_MAX_TICKS = 10
_STATISTICS: dict[str, Callable[..., Array]] = {  # of the cells' mean returns
    "mean": np.mean,
    "interquartile mean": lambda values, axis: stats.trim_mean(values, 0.25, axis=axis),
    "worst cell": np.min,
}


def make_grid_table(result: GridResult) -> pd.DataFrame:
    """Return one row per cell: its conditions, and the means over its episodes."""
    conditions = pd.DataFrame(product(*result.axes.values()), columns=list(result.axes))
    columns = {
        "return": result.returns.mean(axis=1),
        "baseline_return": result.baseline_returns.mean(axis=1),
        "ended": result.ended.mean(axis=1),
        "baseline_ended": result.baseline_ended.mean(axis=1),
        "violations": result.violations.mean(axis=1),
        "baseline_violations": result.baseline_violations.mean(axis=1),
        "beta_median": np.median(result.beta, axis=1),
        "feasible": result.feasible.astype(int),
    }
    return pd.concat([conditions, pd.DataFrame(columns)], axis=1)


def summarize_grid(result: GridResult) -> dict[str, list[Interval]]:
    """Return each statistic over the feasible cells for the controller, for the base, and for their difference.

    An interval is ±1.96 standard errors of a paired bootstrap within each cell, or NaN with one episode per cell.
    Each resample draws one episode fewer than the cell has, which makes the variance of its mean unbiased.
    """
    returns = np.array([result.returns, result.baseline_returns])[:, result.feasible]

    def compute_statistics(samples: Array) -> Array:
        values = np.array([statistic(samples.mean(axis=2), axis=1) for statistic in _STATISTICS.values()])
        return np.column_stack([values, values[:, 0] - values[:, 1]])

    estimates = compute_statistics(returns)
    margins = np.full_like(estimates, np.nan)
    _, cell_count, episode_count = returns.shape
    if episode_count > 1:
        rng = np.random.default_rng(0)
        draws = (rng.integers(episode_count, size=(1, cell_count, episode_count - 1)) for _ in range(_RESAMPLE_COUNT))
        resampled = [compute_statistics(np.take_along_axis(returns, indices, axis=2)) for indices in draws]
        margins = 1.96 * np.std(resampled, axis=0)
    intervals = np.stack([estimates, estimates - margins, estimates + margins], axis=-1).tolist()
    return {name: list(map(Interval._make, row)) for name, row in zip(_STATISTICS, intervals, strict=True)}


def _draw_heat_map(axes: Axes, values: pd.Series, norm: Normalize, colormap: str) -> Any:
    """Draw ``values``, which are indexed by two conditions. Cells without a value stay gray."""
    matrix = values.unstack(level=0)
    axes.set_facecolor("0.6")
    image = axes.imshow(matrix, norm=norm, cmap=colormap, origin="lower", aspect="auto", interpolation="nearest")
    for axis, index in ((axes.xaxis, matrix.columns), (axes.yaxis, matrix.index)):
        positions = range(0, len(index), -(-len(index) // _MAX_TICKS))
        axis.set_ticks(positions, [f"{index[position]:.3g}" for position in positions], fontsize=8)
        axis.set_label_text(index.name, parse_math=False)
    axes.tick_params(axis="x", labelrotation=45)
    return image


def _draw_heat_maps(figure: Figure, cells: pd.DataFrame) -> None:
    """Draw one row of maps for each pair of conditions, averaged over the third."""
    means = [cells.groupby(list(pair)).mean() for pair in combinations(cells.index.names, 2)]
    shown = pd.concat([table.reset_index(drop=True) for table in means])
    returns = shown[["return", "baseline_return"]]
    return_norm = Normalize(returns.min(axis=None), returns.max(axis=None))
    beta_limit = max(np.exp(np.log(shown.beta_median[shown.beta_median > 0]).abs().max()), 1.01)
    styles = {
        "return": ("Return, η estimated", return_norm, "viridis"),
        "baseline_return": ("Return of the base", return_norm, "viridis"),
        "gain": ("Gain over the base", CenteredNorm(halfrange=shown.gain.abs().max() or 1), "RdBu"),
        "beta_median": ("Median β", LogNorm(1 / beta_limit, beta_limit), "PuOr_r"),
    }
    figure.set_size_inches(15, 0.4 + 3.3 * len(means))
    for panels, table in zip(figure.subplots(len(means), len(styles), squeeze=False), means, strict=True):
        for axes, (column, (title, norm, colormap)) in zip(panels, styles.items(), strict=True):
            axes.set_title(title, fontsize=10)
            colorbar = figure.colorbar(_draw_heat_map(axes, table[column], norm, colormap))
            if isinstance(norm, LogNorm):
                ticks = np.geomspace(1 / beta_limit, beta_limit, 5).tolist()
                colorbar.set_ticks(ticks, labels=[f"{tick:.3g}" for tick in ticks])
                colorbar.minorticks_off()


def _draw_curves(figure: Figure, cells: pd.DataFrame) -> None:
    figure.set_size_inches(10, 3.7)
    return_axes, beta_axes = figure.subplots(1, 2)
    values = cells.index.get_level_values(0)
    return_axes.plot(values, cells["return"], "o-", label="η estimated")
    return_axes.plot(values, cells.baseline_return, "s-", color="C3", label="base")
    return_axes.legend()
    beta_axes.plot(values, cells.beta_median, "o-")
    for axes, label in ((return_axes, "return"), (beta_axes, "median β")):
        axes.set_xlabel(cells.index.names[0], parse_math=False)
        axes.set_ylabel(label)
        axes.grid(alpha=0.2)


def plot_grid(result: GridResult, task_name: str) -> Figure:
    """Plot both returns and β: as heat maps, or as curves if one condition varies."""
    axis_count = len(result.axes)
    cells = make_grid_table(result).iloc[:, axis_count:].astype(float)
    cells["gain"] = cells["return"] - cells.baseline_return
    cells.loc[~result.feasible] = np.nan
    cells.index = pd.MultiIndex.from_product(result.axes.values(), names=list(result.axes))
    figure = Figure(layout="constrained")
    (_draw_curves if axis_count == 1 else _draw_heat_maps)(figure, cells)
    title = f"{task_name}. Episodes per cell: {result.returns.shape[1]}."
    if axis_count > 2:
        title += " Each map is averaged over the third condition."
    if not result.feasible.all():
        title += " Infeasible cells are left out."
    figure.suptitle(title, fontsize=11, parse_math=False)
    return figure
