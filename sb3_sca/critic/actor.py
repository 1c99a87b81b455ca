"""The actor network that an env fit stores in the critic file."""

from torch import Tensor, nn

from sb3_sca.utils.networks import Standardize, make_mlp


class MlpActor(nn.Module):
    """Maps rows of (state, θ) to scaled actions. It is an Improve operator, and lookahead's initial action."""

    def __init__(self, n_inputs: int, n_action: int) -> None:
        super().__init__()
        self.n_inputs = n_inputs
        self.inputs = Standardize(n_inputs)
        self.body = make_mlp(n_inputs, 64, n_action, depth=3)

    def compute_preactivation(self, inputs: Tensor) -> Tensor:
        """Return the actions before ``squash_actions``."""
        return self.body(self.inputs(inputs))

    def forward(self, inputs: Tensor) -> Tensor:
        return squash_actions(self.compute_preactivation(inputs))


def squash_actions(preactivation: Tensor) -> Tensor:
    """Apply a scaled and clipped tanh. Unlike tanh it attains ±1, where optimal actions often lie."""
    return (1.05 * preactivation.tanh()).clamp(-1, 1)
