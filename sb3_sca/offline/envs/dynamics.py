"""Train a one-step model of an env's dynamics, reward and termination."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, oversample_rows, run_regression

_BATCH_SIZE = 256
_TERMINAL_ROWS = 16  # in each minibatch, since terminations are rare and dominate the return
_LEARNING_RATE = 5e-3


def convert_to_tensors(data: Transitions) -> list[Tensor]:
    """Return the fields of ``data`` as float32 tensors, which may share its memory."""
    return [torch.from_numpy(column.astype(np.float32, copy=False)) for column in data]


def make_dynamics(data: Transitions) -> LearnedDynamics:
    """Return an untrained model whose inputs and outputs are standardized on ``data``."""
    states, actions, theta, next_states, rewards, terminal = convert_to_tensors(data)
    dynamics = LearnedDynamics(states.shape[1], actions.shape[1], theta.shape[1])
    dynamics.inputs.calibrate(torch.cat([states, actions, theta], dim=1))
    dynamics.change.calibrate(next_states - states)
    calibrate_rewards(dynamics, rewards, terminal > 0)
    return dynamics


def calibrate_rewards(dynamics: LearnedDynamics, rewards: Tensor, terminal: Tensor) -> None:
    """Standardize terminal rewards separately, since they are often far larger. A scale that is set is unchanged."""
    scaler = dynamics.rewards
    for column, sample in enumerate((rewards[~terminal], rewards[terminal])):
        if len(sample) and scaler.gain[column] == 0:
            scaler.mean[column] = sample.mean()
            scaler.std[column] = max(sample.std(correction=0), 1e-3 * sample.abs().max())
            scaler.gain[column] = 1 / scaler.std[column] if scaler.std[column] > 0 else 0.0


def compute_std_loss(log_std: Tensor, errors: Tensor) -> Tensor:
    """Return the elementwise robust negative log-likelihood log σ + √(1 + (e/σ)²). It trains only σ."""
    return log_std + (1 + (errors.detach() * (-log_std).exp()).square()).sqrt()


def train_dynamics(dynamics: LearnedDynamics, data: Transitions, update_count: int) -> None:
    states, actions, theta, next_states, rewards, terminal = convert_to_tensors(data)
    calibrate_rewards(dynamics, rewards, terminal > 0)  # the first termination or reward may be in later data

    def compute_loss(batch: Tensor) -> Tensor:
        predicted = dynamics.predict(states[batch], actions[batch], theta[batch])
        errors = (predicted.next_states - next_states[batch]) * dynamics.change.gain
        reward_errors = (predicted.rewards - rewards[batch, None]) * dynamics.rewards.gain  # if it continues, or ends
        state_loss = compute_robust_loss(errors.square().mean(1))
        std_loss = compute_std_loss(predicted.log_std, errors).mean()
        reward_loss = compute_robust_loss(reward_errors[:, 0].lerp(reward_errors[:, 1], terminal[batch]).square())
        termination_loss = binary_cross_entropy_with_logits(predicted.termination_logit, terminal[batch])
        return state_loss + 0.01 * std_loss + 0.5 * reward_loss + termination_loss

    batches = sample_transition_batches(terminal, update_count, _BATCH_SIZE)
    run_regression(Soap(dynamics.parameters(), _LEARNING_RATE, update_count), compute_loss, batches)


def sample_transition_batches(terminal: Tensor, update_count: int, batch_size: int) -> Iterator[Tensor]:
    """Yield minibatches of row indices, in which the rows where ``terminal`` is nonzero are oversampled."""
    terminal_indices = terminal.nonzero()[:, 0]
    for _ in range(update_count):
        yield oversample_rows(torch.randint(len(terminal), (batch_size,)), terminal_indices, _TERMINAL_ROWS)
