"""The filter's state besides its mean and covariance, as structured dtypes whose fields the kernels read by name."""

from typing import Any, NamedTuple

import numpy as np

from sb3_sca.utils.arrays import Array


def _make_record_dtype(*names: str) -> np.dtype:
    return np.dtype([(name, np.float64) for name in names])


CHANNEL = _make_record_dtype(
    "declared_variance",  # of the measurement noise, from the task
    "variance",  # of the measurement noise, as estimated: an entry of R
    "sample_count",  # the effective sample count of that estimate
    "difference_variance",  # the moving average of ½(z − previous z)², which is 1 if `variance` is correct
    "is_sensor",  # whether noise estimation and outlier rejection apply in this step
    "is_expected",  # whether a missing sample sets the MISSING flag, once the channel has had one
    "has_sample",  # whether the channel has had a sample in this episode
    "z",  # this step's normalized innovation, or NaN without a sample
    "previous_z",
    "noise_fraction",  # R / S: the part of the innovation's variance that is measurement noise
    "trend",  # the EWMA of z
    "run_length",  # the number of consecutive steps in which z was large and had the same sign
    "outlier_threshold_scale",  # above 1 for a few steps after a detected change
    "consistent_outlier_count",  # consecutive outliers of similar size and the same sign
    "outlier_count",  # consecutive outliers of any size
)
"""One per channel."""

COORDINATE = _make_record_dtype(
    "control_authority",  # the largest change that one action causes in one step
    "is_driven",  # whether the derivative depends on a parameter or an action, which a position's doesn't
    "start_variance",  # among the initial states of episodes
    "resolution",  # the variance of an error that the sensors can just detect; it makes coordinates comparable
    "noise_allocation",  # the weight with which process noise is first assigned to this coordinate
    "process_variance",  # the estimated model error per step: an entry of Q
    "normalized_correction",  # the latest correction, in standard deviations
    "trend",  # the EWMA of `normalized_correction`
    "mean_correction",  # a fast moving average of the corrections
    "bias",  # a slow one: the constant part of the model error, per step
)
"""One per coordinate of δ."""

CONDITION = _make_record_dtype(
    "low",
    "high",
    "prior_variance_scale",  # the fraction of the prior variance that applies at the start and after a jump
    "random_walk_variance",  # per step
    "drift_rate",  # the estimated magnitude of the change per step
    "drift_sign",
    "trend",  # the EWMA of the normalized corrections
    "saved_theta",  # the estimate before the latest series of alarms
    "saved_variance",
    "typical_sensitivity",  # the squared effect on a typical step; zero if it affects only a signal or an output
    "is_excited",  # whether the effect on this step is a significant fraction of the typical one
    "update_weight",  # of the partial update: near 0 if the effect on this step is below the model error, else 1
)
"""One per coordinate of θ."""

STATUS = _make_record_dtype(
    "has_equations",  # false for a learned model, which supplies its process noise
    "action_delay",  # the number of initial steps whose actions predate the episode, and so are unknown
    "step_count",  # since the start of the episode
    "alarm_count",  # a decaying count of detected changes
    "last_alarm_step",
    "false_jump_count",  # a decaying count of suspected jumps that the next step didn't confirm
    "was_jump_suspected",  # in the previous step
    "resolution_update_step",  # the step at which the coordinates' `resolution` expires
    "control_authority",  # Σ control_authority² / resolution over the coordinates
    "process_noise_level",  # max(process_variance / resolution) over the coordinates; 0 while the model is exact
    "relative_model_error",  # the recent unexplained change of the state, relative to the control authority
    "log_likelihood",  # the log-likelihood of this step's samples
)
"""One per plant."""


class PlantFilter(NamedTuple):
    """Views of one plant's filter state, linearization and residual."""

    covariance: Array
    theta: Array
    status: Any
    channels: Array
    coordinates: Array
    conditions: Array
    jacobian: Array  # F, (n_x + n_signals, n_x + n_theta)
    previous_jacobian: Array
    measurement_jacobian: Array  # H, (n_outputs, n_x + n_theta)
    process_std: Array  # from the model, (n_x + n_signals,)
    residual: Array  # measured minus predicted, (n_channels,)


class JumpHypothesis(NamedTuple):
    """The posterior under the hypothesis that this step's outliers come from a jump of θ."""

    state_correction: Array
    theta: Array
    covariance: Array


class Workspace(NamedTuple):
    """Scratch arrays of the joint vector's size."""

    joint: Array  # the joint vector's covariance
    correction: Array  # its posterior mean minus its prediction
    correction_variance: Array  # diag(P⁻ − P⁺): the variance of each correction if the model is correct
    column: Array
