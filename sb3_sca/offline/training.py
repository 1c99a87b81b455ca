"""The minibatch training loop that every regression uses, and its loss and sampling helpers."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from sb3_sca.offline.soap import Soap


def run_regression[Batch](
    optimizer: Soap,
    compute_loss: Callable[[Batch], Tensor],
    batches: Iterable[Batch],
    on_update: Callable[[], None] | None = None,
) -> float:
    """Take one optimizer step on ``compute_loss(batch)`` for each of ``batches``, and return the last loss.

    :param on_update: Called after each step.
    """
    loss = torch.tensor(torch.nan)
    for batch in batches:
        optimizer.step(loss := compute_loss(batch))
        if on_update is not None:
            on_update()
    return loss.item()


def compute_robust_loss(squared_errors: Tensor, epsilon: float = 1e-4) -> Tensor:
    """Return the Charbonnier loss mean(√(e² + epsilon)): quadratic for |e| < √epsilon, and linear beyond."""
    return (squared_errors + epsilon).sqrt().mean()


def sample_minibatches(row_count: int, update_count: int, batch_size: int) -> Tensor:
    """Return (update_count, batch_size) row indices, drawn with replacement from torch's global generator."""
    return torch.randint(row_count, (update_count, batch_size))


def oversample_rows(batch: Tensor, rare_indices: Tensor, count: int) -> Tensor:
    """Overwrite the first ``count`` indices of ``batch`` with draws from ``rare_indices``, if any, and return it."""
    if len(rare_indices):
        batch[:count] = rare_indices[torch.randint(len(rare_indices), (count,))]
    return batch
