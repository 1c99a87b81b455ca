"""Train an observer together with the dynamics of its latent state, on a multi-step prediction loss.

The data's states are the rows of a ``History``. A latent state from which the actions alone predict future
observations and rewards is sufficient for control.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, pad

from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.dynamics import FORECAST_INFLATION
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.history import FORECAST_STEPS, ObserverConfig, find_successors
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.models.gym.observer import Observer
from sb3_sca.offline.envs.dynamics import (
    calibrate_rewards,
    compute_std_loss,
    convert_to_tensors,
    sample_transition_batches,
)
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.onnx_export import export_onnx_model

_BATCH_SIZE = 160
_HORIZON = 6  # predicted steps
_LATENT_STEP = 0.3  # the typical change per step of a latent element, whose standard deviation is about 1
_MIN_ERROR_SCALE = 0.02  # in typical steps; the loss is quadratic at least up to this error
_MIN_STD = 0.005  # in typical steps; the lower bound on the prediction error that identification assumes
_CONSTANT_FRACTION = 0.9  # an element that is unchanged in this fraction of steps, like a set-point, can't identify η
_IGNORED_STD = 1e9  # of such an element
_UNIT_NORMAL_STD = 0.64  # the σ that minimizes ``compute_std_loss`` for standard normal errors
# Loss weights, relative to the prediction of observations.
_LATENT_WEIGHT = 0.3
_DENOISING_WEIGHT = 0.3


def compute_sampling_weights(data: Transitions, n_envs: int) -> Array:
    """Return a weight for each transition, which is low where the reward is far below that at an episode's start.

    Exploration can drive a slow plant far from its goal, and those rewards would dominate the loss.
    """
    is_first = np.ones(len(data.rewards) + 1, dtype=bool)
    is_first[find_successors(data, n_envs)] = False
    regret = (np.quantile(data.rewards, 0.98) - data.rewards).clip(min=0) * ~data.terminal
    typical_regret = max(np.quantile(regret[is_first[:-1]], 0.9), np.quantile(regret, 0.3))
    return 1 / (1 + (regret / (2 * typical_regret)) ** 6) if typical_regret > 0 else np.ones(len(regret))


def make_observer(config: ObserverConfig, data: Transitions) -> tuple[Observer, LearnedDynamics]:
    """Return an untrained observer and dynamics of the state (observation, latent), standardized on ``data``."""
    histories, actions, theta, next_histories, _, _ = convert_to_tensors(data)
    n_observed = len(config.noise)
    observer = Observer(config, histories.shape[1], theta.shape[1])
    dynamics = LearnedDynamics(n_observed + config.n_hidden, actions.shape[1], theta.shape[1])
    latents = torch.randn(len(histories), config.n_hidden)
    changes = (next_histories - histories)[:, :n_observed]
    observer.inputs.calibrate(torch.cat([histories, theta], dim=1))
    dynamics.inputs.calibrate(torch.cat([histories[:, :n_observed], latents, actions, theta], dim=1))
    dynamics.change.calibrate(torch.cat([changes, _LATENT_STEP * latents], dim=1))
    is_constant = (changes == 0).float().mean(0) > _CONSTANT_FRACTION
    observer.step_std = changes.std(0).repeat(FORECAST_STEPS)
    observer.least_std = torch.where(is_constant, _IGNORED_STD, _MIN_STD * changes.std(0)).repeat(FORECAST_STEPS)
    return observer, dynamics


def _compute_prediction_loss(errors: Tensor, mask: Tensor, min_scale: float) -> Tensor:
    """Return the Charbonnier loss of ``errors`` (step, batch, element), in units of their mean magnitude."""
    scale = (errors.detach().abs() * mask).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1) + min_scale
    return (((errors / scale).square() + 1).sqrt() * mask).mean()


def _compute_denoising_loss(
    observer: Observer, histories: Tensor, theta: Tensor, predicted: Tensor, log_std: Tensor
) -> Tensor:
    """Regress on a Kalman update: the observation minus the innovation times the noise's fraction of the variance."""
    n_observed = observer.n_observed
    observations = histories[:, :n_observed]
    noise_std = observer.noise.clamp(min=1e-12)
    with torch.no_grad():
        innovation_std = log_std.exp() * observer.step_std[:n_observed] + 1e-12
        noise_fraction = (_UNIT_NORMAL_STD * observer.noise / innovation_std).square().clamp(max=1)
        targets = observations - (noise_fraction * (observations - predicted)).clamp(-3 * noise_std, 3 * noise_std)
    errors = (observer.states(histories, theta)[:, :n_observed] - targets) / noise_std * (observer.noise > 0)
    return compute_robust_loss(errors.square(), epsilon=1)


def _compute_loss(observer: Observer, dynamics: LearnedDynamics, segments: list[Tensor], is_valid: Tensor) -> Tensor:
    """Return the loss of open-loop predictions from the observer's state at the start of each segment.

    :param segments: The fields of ``Transitions``, as (step, batch, ...).
    :param is_valid: (step, batch). False for the steps after the end of an episode.
    """
    histories, actions, theta, next_histories, rewards, terminal = segments
    n = observer.n_observed
    states, forecast_log_std = observer.read(histories[0], theta[0])
    latents = states[:, n:]
    predictions = []
    for step in range(_HORIZON):
        predictions.append(dynamics.predict(states, actions[step], theta[step]))
        states = predictions[-1].next_states
    predicted, step_log_std, predicted_rewards, terminal_logits = map(torch.stack, zip(*predictions, strict=True))
    with torch.no_grad():
        encoded = observer.states(next_histories.flatten(0, 1), theta.flatten(0, 1)).view_as(predicted)
    errors = (predicted - torch.cat([next_histories[..., :n], encoded[..., n:]], dim=2)) * dynamics.change.gain
    reward_errors = (predicted_rewards - rewards[..., None]) * dynamics.rewards.gain
    reward_errors = reward_errors.gather(2, terminal[..., None].long())
    mask = is_valid[..., None].float()

    loss = _compute_prediction_loss(errors[..., :n], mask, _MIN_ERROR_SCALE)
    loss = loss + _LATENT_WEIGHT * _compute_prediction_loss(errors[..., n:], mask, 0.2)
    loss = loss + _compute_prediction_loss(reward_errors, mask, _MIN_ERROR_SCALE / 4)
    loss = loss + 3 * binary_cross_entropy_with_logits(terminal_logits, terminal, mask[..., 0])
    log_std = forecast_log_std.view(-1, FORECAST_STEPS, n).transpose(0, 1)
    loss = loss + 0.05 * (compute_std_loss(log_std, errors[:FORECAST_STEPS, :, :n]) * mask[:FORECAST_STEPS]).mean()
    denoising_loss = _compute_denoising_loss(observer, next_histories[0], theta[0], predicted[0, :, :n], log_std[0])
    loss = loss + _DENOISING_WEIGHT * denoising_loss
    one_step_errors = (predicted[0] - encoded[0]) * dynamics.change.gain
    loss = loss + 0.01 * (compute_std_loss(step_log_std[0], one_step_errors) * mask[0]).mean()
    return loss + 0.03 * (latents.mean(0).square() + (latents.std(0) - 1).square()).mean()  # keeps them standardized


def train_observer(
    observer: Observer,
    dynamics: LearnedDynamics,
    data: Transitions,
    n_envs: int,
    start_indices: Tensor,
    update_count: int,
    learning_rate: float,
) -> None:
    """Train both networks on the segments that begin at ``start_indices`` in ``data``, from a pool of ``n_envs``."""
    columns = convert_to_tensors(data)
    *_, rewards, terminal = columns
    calibrate_rewards(dynamics, rewards[start_indices], terminal[start_indices] > 0)
    next_indices = pad(
        torch.from_numpy(find_successors(data, n_envs)), (0, 1), value=-1
    )  # −1, no successor, maps to −1
    steps = [start_indices]
    for _ in range(_HORIZON - 1):
        steps.append(next_indices[steps[-1]])
    segment_indices = torch.stack(steps)

    def compute_batch_loss(batch: Tensor) -> Tensor:
        indices = segment_indices[:, batch]
        return _compute_loss(observer, dynamics, [column[indices] for column in columns], indices >= 0)

    has_termination = (terminal[segment_indices] * (segment_indices >= 0)).any(0)
    optimizer = Soap([*observer.parameters(), *dynamics.parameters()], learning_rate, update_count)
    run_regression(optimizer, compute_batch_loss, sample_transition_batches(has_termination, update_count, _BATCH_SIZE))


@torch.no_grad()
def export_observer_model(
    model: EnvModel, config: ObserverConfig, observer: Observer, dynamics: LearnedDynamics, data: Transitions
) -> EnvModel:
    """Return the probed ``model`` with the learned state and its dynamics."""
    indices = np.random.default_rng(0).choice(len(data.states), 1024)
    histories, _, theta, *_ = (column[indices] for column in convert_to_tensors(data))
    outputs = observer(torch.cat([histories, theta], dim=1))
    typical_std = FORECAST_INFLATION * outputs[:, -observer.n_observed :].median(0).values
    changes = {
        "sensing": config.model_copy(update={"usual_std": typical_std.tolist()}),
        "typical_states": outputs[:64, : observer.n_observed + config.n_hidden].tolist(),
        "resolution": [*model.metadata.resolution, *[1e-3 * _LATENT_STEP] * config.n_hidden],
    }
    networks = (export_onnx_model(network, network.n_inputs) for network in (dynamics, observer))
    return EnvModel(model.task, model.metadata.model_copy(update=changes), *networks)
