"""Set up MuJoCo's batched rollouts as an env's model, if they reproduce its transitions."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from sb3_sca.models.adapters.mujoco_log import suppress_mujoco_log
from sb3_sca.models.adapters.pool import Transitions
from sb3_sca.models.gym.dynamics import SimulatorDynamics
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.learned import RewardTerminationHead
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, oversample_rows, run_regression, sample_minibatches
from sb3_sca.utils.onnx_export import export_onnx_model

_MAX_STEP_ERROR = 0.025  # the mean error from using fewer substeps, as a fraction of a typical_step step
_MAX_REWARD_ERROR = 0.1  # in standard deviations of the reward
_BATCH_SIZE = 256
_TERMINAL_ROWS = 32  # in each minibatch, since terminations are rare and dominate the return


def _find_min_substeps(simulator: SimulatorDynamics, data: Transitions) -> int:
    """Return the minimum number of MuJoCo substeps that reproduces the env's step, or 0 if none does."""
    if not hasattr(simulator.env.adapter, "simulation"):
        return 0
    from sb3_sca.models.adapters.mujoco_parameters import list_parameters  # MuJoCo is optional
    from sb3_sca.models.gym.mujoco_batch import MujocoBatch, get_state_indices

    if get_state_indices(simulator) is None or not MujocoBatch(simulator, 1, None).covers_conditions:
        return 0
    indices = np.flatnonzero((np.abs(data.states) < simulator.state_map.limits).all(axis=1))[-600:]
    arguments = data.states[indices], data.actions[indices], data.theta[indices]
    expected = simulator(*arguments).next_states
    typical_step = (expected - data.states[indices]).std(axis=0) + 1e-12
    frame_skip = getattr(simulator.env.adapter.simulation, "frame_skip", 0)
    # An attribute may be any model field, such as a solver option, whose effect depends on the step size.
    has_attribute = not set(simulator.env.space.names) <= set(list_parameters(simulator.env.adapter.simulation.model))
    for substeps in range(max(frame_skip, 1) if has_attribute else 1, frame_skip + 1):
        with suppress_mujoco_log():  # too few substeps may be unstable
            predicted = MujocoBatch(simulator, substeps, None)(*arguments).next_states
        if np.mean(np.abs(predicted - expected) / typical_step) < _MAX_STEP_ERROR:
            return substeps
    return 0


def _train_reward_head(data: Transitions, update_count: int) -> tuple[RewardTerminationHead, float]:
    """Return the trained head, and the mean error of its rewards in standard deviations."""
    inputs = torch.tensor(np.hstack([data.states, data.actions, data.next_states]), dtype=torch.float32)
    rewards = torch.tensor(data.rewards[:, None], dtype=torch.float32)
    terminal = torch.tensor(data.terminal[:, None], dtype=torch.float32)
    terminal_indices = terminal.nonzero()[:, 0]
    head = RewardTerminationHead(inputs.shape[1])
    head.inputs.calibrate(inputs)
    head.rewards.calibrate(rewards)
    targets = head.rewards(rewards)

    def compute_loss(batch: Tensor) -> Tensor:
        batch = oversample_rows(batch, terminal_indices, _TERMINAL_ROWS)
        predicted_rewards, terminal_logits = head.predict(inputs[batch])
        reward_loss = compute_robust_loss((predicted_rewards - targets[batch]).square())
        return reward_loss + binary_cross_entropy_with_logits(terminal_logits, terminal[batch])

    batches = sample_minibatches(len(inputs), update_count, _BATCH_SIZE)
    run_regression(Soap(head.parameters(), 1e-2, update_count), compute_loss, batches)
    with torch.no_grad():
        return head, float((head.predict(inputs)[0] - targets).abs().mean())


def make_batched_model(model: EnvModel, data: Transitions) -> EnvModel | None:
    """Return ``model`` with batched rollouts, or None if they can't reproduce the real transitions in ``data``."""
    simulator = model.source if model.is_simulator else None
    if not isinstance(simulator, SimulatorDynamics) or not (substeps := _find_min_substeps(simulator, data)):
        return None
    head, reward_error = _train_reward_head(data, max(model.task.fit.updates // 2, 300))
    if reward_error > _MAX_REWARD_ERROR:
        return None
    metadata = model.metadata.model_copy(update={"substeps": substeps})
    return EnvModel(model.task, metadata, export_onnx_model(head, len(head.inputs.mean)))
