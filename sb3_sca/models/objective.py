"""The conversion between rewards and costs, and the Bellman backup. Both work on arrays and on tensors."""

from typing import Any, NamedTuple

from numba.extending import register_jitable


@register_jitable
def bellman_backup(stage_cost: Any, next_value: Any, terminated: Any, discount: float, terminal_value: float) -> Any:
    """Return g + α·J(x'), with J = ``terminal_value`` where ``terminated``, which may be a probability."""
    return stage_cost + discount * (next_value + terminated * (terminal_value - next_value))


class Objective(NamedTuple):
    """The stage cost is g = offset − scale·reward. After termination the reward is 0, so g = offset forever."""

    discount: float
    offset: float = 0.0
    scale: float = 1.0

    @property
    def terminal_cost(self) -> float:
        """The cost-to-go of a terminal state."""
        return self.offset / (1 - self.discount)

    def cost(self, reward: Any) -> Any:
        return self.offset - self.scale * reward

    def reward(self, cost: Any) -> Any:
        return (self.offset - cost) / self.scale

    def cost_to_go(self, discounted_return: Any) -> Any:
        """Convert Σ αᵏ·reward to Σ αᵏ·g."""
        return self.cost((1 - self.discount) * discounted_return) / (1 - self.discount)

    def compute_bellman_target(self, cost: Any, next_value: Any, terminated: Any = 0.0) -> Any:
        return bellman_backup(cost, next_value, terminated, self.discount, self.terminal_cost)
