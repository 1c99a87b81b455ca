"""The results of ``identify`` and ``calibrate``, as sentences for the terminal and the report."""

from collections.abc import Sequence

import numpy as np

from sb3_sca.logs.calibration import Calibration
from sb3_sca.logs.log_analysis import LogAnalysis
from sb3_sca.logs.prediction_metrics import PredictionMetrics
from sb3_sca.logs.reading import Log
from sb3_sca.logs.replay import Replay
from sb3_sca.models.compiled.plant_model import PlantModel
from sb3_sca.models.model import Model

_MAX_LISTED_RESETS = 10


def describe_log(log: Log) -> str:
    text = (
        f"{log.name}: {log.usable.sum():,} of {len(log.usable):,} steps used. "
        f"Measurements: {', '.join(log.measurement_columns)}. Actions: {', '.join(log.action_columns)}."
    )
    reset_times = [f"{time:.2f}" for time in log.time[np.diff(log.resets, prepend=False) & log.resets]]
    if reset_times:
        listed = ", ".join(reset_times[:_MAX_LISTED_RESETS])
        if len(reset_times) > _MAX_LISTED_RESETS:
            listed += ", ..."
        text += f" Excluded {len(reset_times)} jump(s) in the measurements, such as estimator resets, at {listed} s."
    if log.is_undersampled:
        text += (
            f" The actions were logged in only {log.action_logged[log.usable].mean():.0%} of these steps, which is "
            "too few to identify the latency or fast dynamics. "
            "Log them at the model's rate (in PX4, set the high rate bit of SDLOG_PROFILE)."
        )
    return text


def _describe_confounded(groups: Sequence[list[str]], hint: str) -> list[str]:
    return [
        f"The data can't tell {', '.join(group)} apart: only combinations of them are identified. {hint}"
        if len(group) > 1
        else f"The data barely identify {group[0]}."
        for group in groups
    ]


def _describe_prediction(metrics: PredictionMetrics) -> list[str]:
    """List the first four quantities, at 10 steps and at the longest horizon."""
    table = metrics.prediction
    table = table[table.quantity.isin(table.quantity.unique()[:4]) & table.steps.isin([10, table.steps.max()])]
    lines = []
    for row in table.itertuples():
        horizon = f"{row.steps} steps" if row.time == row.steps else f"{row.time:g} s"
        ratio = f", {row.model / row.naive:.2f} of the naive predictor's" if row.naive > 0 else ""
        lines.append(f"Held-out RMS error of {row.quantity} {horizon} ahead: {row.model:.3g}{ratio}.")
    if channels := metrics.poorly_predicted_channels:
        lines.append(
            f"The model doesn't fit {', '.join(channels[:6])}: it predicts worse there than the naive predictor does. "
            "Check the columns' units, signs and order, and the parameters that act on them."
        )
    return lines


def _describe_replay(model: Model, log: Log, replay: Replay) -> list[str]:
    eta = model.space.decode(replay.theta[-1])
    eta_std = model.space.decode_std(replay.theta[-1], replay.theta_std[-1])
    lines = [
        f"{condition.name} = {value:.5g} ± {std:.2g} {condition.unit}".strip()
        for condition, value, std in zip(model.space.conditions, eta, eta_std, strict=True)
    ]
    n_usable = int(log.usable.sum())
    missing = f" {replay.n_missing:,} had no measurement." if replay.n_missing else ""
    lines.append(f"{replay.n_rejected:,} of {n_usable:,} steps flagged ({replay.n_rejected / n_usable:.1%}).{missing}")
    if counts := replay.worst_channel_counts:
        worst = ", ".join(f"{name} in {counts[name] / sum(counts.values()):.0%}" for name in list(counts)[:3])
        lines.append(f"Of the steps rejected for their residuals, the channel that fits worst is {worst}.")
    return lines


def describe_identification(model: Model, log: Log, replay: Replay, analysis: LogAnalysis | None) -> list[str]:
    lines = _describe_replay(model, log, replay)
    if analysis is None:
        return [*lines, "The log has too few complete steps in a row to evaluate predictions or detect changes."]
    for condition, row in zip(model.space.conditions, analysis.conditions.itertuples(), strict=True):
        if row.changed:
            percentage = f" ({row.median / row.nominal - 1:+.0%})" if condition.low > 0 else ""
            lines.append(f"Changed: {condition.name}, from {row.nominal:.4g} to {row.median:.4g}{percentage}.")
    if not analysis.conditions.changed.any():
        lines.append("No condition has clearly changed.")
    lines += _describe_confounded(analysis.confounded, "Take one out of `conditions` to estimate the others.")
    return lines + _describe_prediction(analysis.metrics)


def describe_parameters(model: PlantModel, calibration: Calibration) -> list[str]:
    lines = []
    for name, (value, low, high) in calibration.parameters.items():
        quantity = f"{value:.5g} {model.plant.parameters[name].unit}".strip()
        lines.append(f"{name} = {quantity} (95%: {low:.4g} to {high:.4g}; was {model.nominal[name]:.4g})")
    delay = calibration.delay
    alternatives = f" ({delay.low} to {delay.high} fit as well)" if delay.low < delay.high else ""
    return [*lines, f"action_delay = {delay.value}{alternatives}"]


def describe_calibration(model: PlantModel, calibration: Calibration) -> list[str]:
    """Return the warnings and the held-out errors."""
    lines = _describe_confounded(calibration.confounded, "Measure one, and leave it out of --parameters.")
    implausible_names = [
        name
        for name, interval in calibration.parameters.items()
        if model.nominal[name] > 0 and not 1 / 4 < interval.value / model.nominal[name] < 4
    ]
    if implausible_names:
        lines.append(
            f"{', '.join(implausible_names)} changed more than fourfold. Check the units. Gentle maneuvers under "
            "feedback identify little, so fit only the parameters that the logs excite."
        )
    if not calibration.converged:
        lines.append("The fit didn't converge, so its values are rough. Name fewer parameters, or check the layout.")
    return lines + _describe_prediction(calibration.held_out)
