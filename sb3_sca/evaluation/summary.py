"""Summary tables of a comparison's results, with bootstrap intervals."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from sb3_sca.evaluation.registry import PRIVILEGED_ARMS
from sb3_sca.utils.arrays import Array

_COST_COLUMN = "cost after the change"
_EXCESS_COLUMN = "estimated above it [%]"
_RESAMPLE_COUNT = 2000
_DETAIL_COLUMNS = {  # a column of results.csv: its label, and the factor to the label's unit
    "recovery_steps": ("recovery [steps]", 1),
    "identification_error": ("η̂ error [% of range]", 100),
    "identification_delay": ("η̂ delay [steps]", 1),
    "critic_error_total": ("critic error [%]", 100),
    "critic_error_identification": ("from identification [%]", 100),
    "critic_error_structure": ("from structure [%]", 100),
    "bellman_error": ("Bellman error [%]", 100),
    "update_latency_us": ("step [µs]", 1),
    "horizon": ("horizon [steps]", 1),
    "memory_kb": ("weights [kB]", 1),
    "offline_seconds": ("offline [s]", 1),
}


class Interval(NamedTuple):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


def _pivot_column(rows: pd.DataFrame, column: str) -> Array:
    """Return ``column`` as (seeds, runs)."""
    return rows.pivot(index="seed", columns="run", values=column).to_numpy(float)


def _compute_relative_excess(costs: Array, reference_costs: Array) -> Array:
    """Return (mean cost − mean reference cost) / mean |reference cost| over the last two axes, (seeds, runs)."""
    axes = (-2, -1)
    return (costs.mean(axes) - reference_costs.mean(axes)) / np.abs(reference_costs).mean(axes)


def bootstrap_excess(costs: Array, reference_costs: Array, *, paired_seeds: bool) -> Interval:
    """Return the relative excess of ``costs`` over ``reference_costs``, both (seeds, runs), resampling seeds and runs.

    Runs are always paired, because all arms have the same initial states, conditions and noise.
    """
    rng = np.random.default_rng(0)
    seeds = rng.integers(len(costs), size=(_RESAMPLE_COUNT, len(costs), 1))
    reference_seeds = seeds
    if not paired_seeds:
        reference_seeds = rng.integers(len(reference_costs), size=(_RESAMPLE_COUNT, len(reference_costs), 1))
    runs = rng.integers(costs.shape[1], size=(_RESAMPLE_COUNT, 1, costs.shape[1]))
    resampled = _compute_relative_excess(costs[seeds, runs], reference_costs[reference_seeds, runs])
    low, high = np.quantile(resampled, [0.025, 0.975])
    return Interval(float(_compute_relative_excess(costs, reference_costs)), float(low), float(high))


def _compute_failure_rates(results: pd.DataFrame) -> dict[str, pd.Series]:
    by_arm = results.groupby("arm", sort=False)
    return {f"runs {name} [%]": 100 * by_arm[name].mean() for name in ("crashed", "terminated") if name in results}


def build_change_table(results: pd.DataFrame, scenario: str) -> pd.DataFrame:
    """Return each arm's mean cost after the jump of η, lowest first, and the ``estimated`` arm's excess over it."""
    rows = results[results.scenario == scenario]
    by_arm = rows.groupby("arm", sort=False)
    table = by_arm.cost_after_change.mean().to_frame(_COST_COLUMN)
    costs = {arm: _pivot_column(arm_rows, "cost_after_change") for arm, arm_rows in by_arm}
    if "estimated" in costs:
        estimated_costs = costs.pop("estimated")
        excess = {arm: bootstrap_excess(estimated_costs, costs[arm], paired_seeds=False) for arm in costs}
        table[_EXCESS_COLUMN] = pd.Series(excess, dtype=object)
    if "tracking_error" in rows and rows.tracking_error.notna().any():
        table["tracking error (median RMS)"] = by_arm.tracking_error.median()
    table = table.assign(**_compute_failure_rates(rows))
    table["violations per run"] = by_arm.violations.mean()
    return table.sort_values(_COST_COLUMN, kind="stable")


def format_headline(results: pd.DataFrame) -> str:
    """Compare the ``estimated`` arm with the best unprivileged baseline. Return "" if either is missing."""
    table = build_change_table(results, "abrupt").drop(index=list(PRIVILEGED_ARMS), errors="ignore")
    if "estimated" not in table.index or len(table) < 2:
        return ""
    baseline = table.drop(index="estimated").iloc[0]
    value, low, high = (format_number(100 * fraction) for fraction in baseline[_EXCESS_COLUMN])
    return (
        f"After the change, estimated costs {table.at['estimated', _COST_COLUMN]:.4g} "
        f"and the best baseline, {baseline.name}, costs {baseline[_COST_COLUMN]:.4g}. "
        f"That is a difference of {value}% (95% interval: {low}% to {high}%)."
    )


def format_change_tables(results: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return ``build_change_table`` as text, for each scenario in which η jumps exactly once."""
    formatters = {_COST_COLUMN: format_cost, _EXCESS_COLUMN: format_interval}
    tables = {}
    for scenario in results.scenario[results.cost_after_change.notna()].unique():
        table = build_change_table(results, scenario)
        tables[scenario] = table.apply(lambda column: column.map(formatters.get(column.name, format_number)))
    return tables


def build_excess_table(results: pd.DataFrame) -> pd.DataFrame:
    """Return the excess of the total cost over the reference arm's as an ``Interval`` per arm (row) and scenario."""
    cases = results.scenario.mask(results.scenario == "held_out", "held_out " + results.region)
    cells = {
        key: bootstrap_excess(_pivot_column(rows, "cost"), _pivot_column(rows, "reference_cost"), paired_seeds=True)
        for key, rows in results.assign(case=cases).dropna(subset="reference_cost").groupby(["arm", "case"])
    }
    column_order = sorted(cases.unique(), key=lambda case: (case == "tracking", case.startswith("held_out"), case))
    return pd.Series(cells).unstack().reindex(index=results.arm.unique(), columns=column_order)


def build_detail_table(results: pd.DataFrame) -> pd.DataFrame:
    """Return the remaining metrics, with one row per arm. Those of ``_DETAIL_COLUMNS`` are medians over all runs."""
    by_arm = results.groupby("arm", sort=False)
    columns = _compute_failure_rates(results)
    columns["violations per run (mean)"] = by_arm.violations.mean()
    if "return_cost" in results:
        first_visit_cost = by_arm.first_visit_cost.sum()
        columns["cost on return [%]"] = 100 * (by_arm.return_cost.sum() - first_visit_cost) / first_visit_cost.abs()
    for name, (label, factor) in _DETAIL_COLUMNS.items():
        if name in results:
            columns[label] = factor * by_arm[name].median()
    return pd.DataFrame(columns).dropna(axis=1, how="all")


def format_cost(value: float) -> str:
    """Format with four significant digits, and without an exponent for large values."""
    return f"{value:.4g}" if abs(value) < 1e4 else f"{value:,.0f}"


def format_number(value: float) -> str:
    """Format with two significant digits, or as an integer from 100 on."""
    if not np.isfinite(value):
        return "–"
    if abs(value) >= 100:
        return f"{value:,.0f}"
    return np.format_float_positional(round(value, 3) + 0.0, 2, fractional=False, trim="-")  # + 0.0 turns −0 into 0


def format_interval(cell: Interval | float) -> str:
    """Format in percent. A missing cell is NaN."""
    if not isinstance(cell, tuple):
        return "–"
    value, low, high = (format_number(100 * fraction) for fraction in cell)
    return f"{value} [{low}, {high}]"
