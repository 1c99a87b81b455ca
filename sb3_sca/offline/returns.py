"""λ-returns, the regression targets of policy evaluation."""

import torch
from torch import Tensor

from sb3_sca.models.objective import bellman_backup


def compute_lambda_returns(
    rewards: Tensor,
    next_values: Tensor,
    terminated: Tensor,
    discount: float | Tensor,
    trace_decay: float,
    truncated: Tensor | None = None,
) -> Tensor:
    """Return G[k] = r[k] + γ·(1 − terminated[k])·((1 − λ)·V(x[k+1]) + λ·G[k+1]). The last step bootstraps from V.

    All tensors are (step_count, ...), and broadcast within a step. The result is differentiable.

    :param rewards: r, or stage costs if ``next_values`` are costs-to-go.
    :param next_values: V(x[k+1]).
    :param terminated: The probability, as a float, that x[k+1] is terminal.
    :param discount: γ.
    :param trace_decay: λ.
    :param truncated: Boolean. Where it is set, step k + 1 belongs to another episode, so λ is 0.
    """
    returns = []
    next_return = next_values[-1]
    for step in reversed(range(len(rewards))):
        decay = trace_decay if truncated is None else trace_decay * ~truncated[step]
        bootstrap = torch.lerp(next_values[step], next_return, decay)
        next_return = bellman_backup(rewards[step], bootstrap, terminated[step], discount, 0.0)
        returns.append(next_return)
    return torch.stack(returns[::-1])
