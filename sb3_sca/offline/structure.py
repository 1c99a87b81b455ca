"""Fit the structured critic to labels: fit J₀ at η₀, freeze it, and fit β over the sampled conditions."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import torch
from scipy.spatial.distance import cdist
from torch import Tensor, nn

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.config.fit_settings import FitSettings
from sb3_sca.critic.critic import Critic
from sb3_sca.critic.families import BANK_SIZE, BankCritic, make_network
from sb3_sca.critic.network import StructuredCritic
from sb3_sca.critic.shape import CriticArchitecture
from sb3_sca.models.model import Model
from sb3_sca.offline.curves import record_scalars
from sb3_sca.offline.plants.labels import Labels, concatenate_labels
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, run_regression, sample_minibatches
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.networks import freeze_parameters
from sb3_sca.utils.onnx_export import export_onnx_model
from sb3_sca.utils.progress import show_progress

# Returns labels at one θ, or at sampled conditions for None, on the given fraction of the labeling budget.
Labeler = Callable[[Array | None, float], Labels]

_BASE_BUDGET = 0.25  # labels and updates for J₀, relative to those for β
_BATCH_SIZE = 256
_UPDATES_PER_RECORD = 25
_LEARNING_RATE = 1.5e-2
_VALUE_FLOOR = 0.02  # errors are relative to J* plus this fraction of its mean
_ACTION_DERIVATIVE_WEIGHT = 10.0
_STATE_DERIVATIVE_WEIGHT = 0.5


def make_value_loss(
    compute_value: Callable[[Tensor], Tensor], labels: Labels, use_gradients: bool
) -> Callable[[Tensor], Tensor]:
    """Return the regression loss ‖J* − Ĵ‖ as a function of a minibatch's row indices.

    :param use_gradients: Also fit the directional derivatives of J* (Sobolev training). The greedy action depends only
        on those, and fitting the values leaves them almost unconstrained.
    """
    features, values, directions, derivatives, state_errors = map(torch.from_numpy, labels)
    error_scale = values + _VALUE_FLOOR * values.mean()
    state_scale = state_errors.square().mean(0).sqrt() / values.mean().sqrt()
    action_weights = torch.full((derivatives.shape[1] - len(state_scale),), _ACTION_DERIVATIVE_WEIGHT)
    derivative_weights = torch.cat([action_weights, _STATE_DERIVATIVE_WEIGHT * state_scale]).square()

    def compute_loss(batch: Tensor) -> Tensor:
        inputs = features[batch].requires_grad_(use_gradients)
        predicted = compute_value(inputs)
        squared_errors = ((predicted - values[batch]) / error_scale[batch]).square()
        if use_gradients:
            (gradient,) = torch.autograd.grad(predicted.sum(), inputs, create_graph=True)
            derivative_errors = (directions.index_select(0, batch) * gradient[:, None]).sum(2) - derivatives[batch]
            squared_errors = squared_errors + derivative_errors.square() @ derivative_weights / error_scale[batch]
        return compute_robust_loss(squared_errors)

    return compute_loss


def _fit_labels(
    name: str,
    compute_value: Callable[[Tensor], Tensor],
    parameters: Iterable[nn.Parameter],
    labels: Labels,
    settings: FitSettings,
    budget: float,
    progress: bool,
) -> None:
    """Train ``parameters`` for ``budget`` × ``settings.updates`` steps. ``name`` labels the progress bar."""
    update_count = max(int(budget * settings.updates), 1)
    compute_loss = make_value_loss(compute_value, labels, use_gradients=settings.loss == "gradients")
    batches = sample_minibatches(len(labels.values), update_count, _BATCH_SIZE)
    optimizer = Soap(parameters, _LEARNING_RATE, update_count)
    with show_progress(f"Fitting {name}", update_count, show=progress) as advance:
        for update_index, chunk in enumerate(batches.split(_UPDATES_PER_RECORD), start=1):
            loss = run_regression(optimizer, compute_loss, chunk, advance)
            record_scalars("loss", {name: loss}, min(update_index * _UPDATES_PER_RECORD, update_count))


def fit_base_critic(network: StructuredCritic, labels: Labels, settings: FitSettings, progress: bool) -> None:
    """Fit J₀ to ``labels`` of J*(x, η₀), and freeze it."""
    settings = settings.model_copy(update={"loss": "gradients"})  # the method takes J₀ as given; `fit.loss` is for β
    _fit_labels("J₀", network.compute_base_value, network.base.parameters(), labels, settings, _BASE_BUDGET, progress)
    freeze_parameters(network.base)


def fit_beta(network: StructuredCritic, labels: Labels, settings: FitSettings, progress: bool) -> None:
    """Fit β by minimizing ‖J*(x, η) − β(x, η)·J₀(x)‖ over ``labels``. J₀ must be frozen."""
    _fit_labels("β", network, network.parameters(), labels, settings, 1.0, progress)


def _fit_bank_members(network: BankCritic, labels: list[Labels], settings: FitSettings, progress: bool) -> None:
    """Fit each member to the ``labels`` at its anchor, starting from J₀."""
    for member, member_labels in zip(network.members, labels, strict=True):
        member.load_state_dict(network.base.state_dict())
        value = partial(network.compute_base_value, error_map=member)
        _fit_labels("a bank critic", value, member.parameters(), member_labels, settings, 1 / BANK_SIZE, progress)


def _select_anchors(space: ConditionSpace) -> Array:
    """Return θ₀ and BANK_SIZE more θ by farthest-point sampling. It favors corners, as a bank can't extrapolate."""
    theta = space.encode(space.sample(np.random.default_rng(0), 20_000))
    anchors = space.nominal_theta[None]
    for _ in range(BANK_SIZE):
        anchors = np.vstack([anchors, theta[cdist(theta, anchors).min(axis=1).argmax()]])
    return anchors


def fit_structure(model: Model, make_labels: Labeler, progress: bool) -> Critic:
    """Return a critic of the family ``fit.family``, fitted to the labels from ``make_labels``."""
    settings = model.task.fit
    width = settings.width or (
        64 if model.tracked_coordinates else 96
    )  # without an equilibrium, there is more to learn
    shape = CriticArchitecture(
        n_errors=model.n_errors, n_context=model.n_context, n_conditions=len(model.space), width=width
    )
    network = make_network(settings.family, shape)

    nominal_labels = make_labels(model.space.nominal_theta, _BASE_BUDGET)
    if isinstance(network, BankCritic):
        anchors = _select_anchors(model.space)
        network.set_anchors(torch.tensor(anchors, dtype=torch.float32))
        label_sets = [make_labels(theta, 1 / BANK_SIZE) for theta in anchors[1:]]
    else:
        label_sets = [make_labels(None, 1.0)]
    labels = concatenate_labels(label_sets)
    nominal_theta = torch.tensor(model.space.nominal_theta, dtype=torch.float32)
    network.calibrate(torch.from_numpy(labels.features), nominal_theta, float(labels.values.mean()))

    if settings.family == "joint":  # β(x, η₀) = 1 holds by construction, which makes J₀ and β unique
        all_labels = concatenate_labels([nominal_labels, labels])
        _fit_labels("J₀ and β", network, network.parameters(), all_labels, settings, 1 + _BASE_BUDGET, progress)
    else:
        fit_base_critic(network, nominal_labels, settings, progress)
        if isinstance(network, BankCritic):
            _fit_bank_members(network, label_sets, settings, progress)
        elif len(model.space):
            fit_beta(network, labels, settings, progress)
    return Critic(model, export_onnx_model(network, shape.n_features), shape)
