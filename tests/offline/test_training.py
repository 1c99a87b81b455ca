"""The shared regression loop and λ-returns, against closed-form results."""

import pytest
import torch

from sb3_sca.offline.returns import compute_lambda_returns
from sb3_sca.offline.soap import Soap
from sb3_sca.offline.training import compute_robust_loss, oversample_rows, run_regression, sample_minibatches


@pytest.mark.parametrize(
    ("trace_decay", "terminated", "truncated", "expected"),
    [
        (0.0, [0, 0, 0], [0, 0, 0], [6, 12, 18]),  # one-step TD targets
        (1.0, [0, 0, 0], [0, 0, 0], [6.5, 11, 18]),  # bootstrapped only at the end
        (0.5, [0, 0, 0], [0, 0, 0], [6.375, 11.5, 18]),
        (0.5, [0, 1, 0], [0, 0, 0], [4, 2, 18]),
        (0.5, [0, 0, 0], [0, 1, 0], [6.5, 12, 18]),
    ],
)
def test_lambda_returns_match_literal_values(trace_decay, terminated, truncated, expected):
    rewards = torch.tensor([1.0, 2, 3])
    next_values = torch.tensor([10.0, 20, 30])
    returns = compute_lambda_returns(
        rewards, next_values, torch.tensor(terminated).float(), 0.5, trace_decay, torch.tensor(truncated).bool()
    )
    assert returns.tolist() == expected


def test_robust_regression_recovers_a_linear_map_despite_outliers():
    torch.manual_seed(0)
    inputs = torch.randn(500, 2)
    targets = inputs @ torch.tensor([[1.0], [-2.0]]) + 0.5
    targets[:25] = 100
    layer = torch.nn.Linear(2, 1)

    def compute_loss(batch):
        return compute_robust_loss((layer(inputs[batch]) - targets[batch]).square())

    run_regression(Soap(layer.parameters(), 0.1, 300), compute_loss, sample_minibatches(500, 300, 64))
    assert [*layer.weight[0].tolist(), layer.bias.item()] == pytest.approx([1, -2, 0.5], abs=0.01)
    assert layer.weight.grad is None


def test_rare_rows_are_oversampled_only_if_there_are_any():
    assert oversample_rows(torch.arange(4), torch.tensor([9]), 2).tolist() == [9, 9, 2, 3]
    assert oversample_rows(torch.arange(4), torch.arange(0), 2).tolist() == [0, 1, 2, 3]
