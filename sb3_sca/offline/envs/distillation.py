"""Distill a wrapped env's per-condition returns and actions into labels for J₀ and β, and into an actor."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sb3_sca.critic.actor import MlpActor
from sb3_sca.models.gym.env_model import EnvModel
from sb3_sca.models.gym.learned import LearnedDynamics
from sb3_sca.offline.plants.labels import Labels
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression, sample_minibatches

TensorFunction = Callable[[Tensor], Tensor]
_ACTION_STEP = 0.1  # for finite differences in the scaled action
_UPPER_BOUND_MARGIN = 0.05  # as a fraction of the range of returns


@torch.no_grad()
def estimate_return_upper_bound(compute_returns: TensorFunction, inputs: Tensor) -> float:
    """Return a bound above the returns at ``inputs``. The cost-to-go is that bound minus the return, so positive."""
    returns = compute_returns(inputs)
    margin = _UPPER_BOUND_MARGIN * (returns.max() - returns.min())
    return float(returns.max() + margin + 1e-3 * returns.abs().max() + 1e-6)


def make_labels(
    model: EnvModel, dynamics: LearnedDynamics, compute_returns: TensorFunction, actor: TensorFunction, inputs: Tensor
) -> Labels:
    """Label rows of (state, θ) with the cost-to-go, and its derivatives along ∂x'/∂u and along the state's axes."""
    n_state = model.n_state
    differentiable_inputs = inputs.clone().requires_grad_()
    cost_to_go = model.objective.cost_to_go(compute_returns(differentiable_inputs))
    (gradient,) = torch.autograd.grad(cost_to_go.sum(), differentiable_inputs)
    with torch.no_grad():
        states = inputs[:, :n_state]
        theta = inputs[:, n_state:]
        values = cost_to_go.detach().clamp(min=1e-3 * cost_to_go.mean())
        actions = actor(inputs)
        steps = _ACTION_STEP * torch.eye(model.n_action + 1, model.n_action).roll(1, 0)  # the first is zero
        next_states = torch.stack([dynamics.predict(states, actions + step, theta).next_states for step in steps], 1)
        action_directions = (next_states[:, 1:] - next_states[:, :1]) / (_ACTION_STEP * values.mean().sqrt())
        directions = torch.cat([action_directions, torch.eye(n_state).expand(len(inputs), -1, -1)], dim=1)
        derivatives = (directions @ gradient[:, :n_state, None])[:, :, 0]
    features = model.features(states.numpy(), theta.numpy())  # (1, state, θ)
    feature_directions = np.pad(directions, ((0, 0), (0, 0), (1, theta.shape[1])))
    state_errors = 0.3 * (states - states.mean(0)).numpy()
    return Labels(features, values.numpy(), feature_directions, derivatives.numpy(), state_errors)


def clone_behavior(policy: TensorFunction, inputs: Tensor, update_count: int) -> MlpActor:
    """Return an actor that is regressed on the actions of ``policy`` at ``inputs``, which are rows of (state, θ)."""
    with torch.no_grad():
        targets = policy(inputs)
    actor = MlpActor(inputs.shape[1], targets.shape[1])
    actor.inputs.calibrate(inputs)

    def compute_loss(batch: Tensor) -> Tensor:
        errors = actor.compute_preactivation(inputs[batch]).tanh() - targets[batch]
        return compute_robust_loss(errors.square().sum(1))

    batches = sample_minibatches(len(inputs), update_count, batch_size=256)
    run_regression(Soap(actor.parameters(), 5e-3, update_count), compute_loss, batches)
    return actor
