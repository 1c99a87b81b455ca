"""The optimizer of every regression: SOAP (Vyas et al., arXiv 2409.11321), with a learning rate schedule.

SOAP is Adam in the eigenbasis of each weight matrix's gradient covariances. On the small, smooth regressions here it
reaches a far lower loss than Adam in the same time.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

_WARM_UP_STEPS = 50


class Soap:
    """Minimizes a loss with a learning rate that warms up, and then decays linearly to zero at ``update_count``.

    :param update_count: The total number of steps, or ``None`` for a constant rate after the warm-up.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], learning_rate: float, update_count: int | None) -> None:
        from pytorch_optimizer import SOAP  # its import takes seconds, which loading a cached critic shouldn't

        self._parameters = [parameter for parameter in parameters if parameter.numel()]
        self._optimizer = SOAP(self._parameters, learning_rate, betas=(0.95, 0.99), weight_decay=0.0, eps=1e-12)
        self._learning_rate = learning_rate
        self._update_count = update_count
        self._step_count = 0

    def state_dict(self) -> dict[str, Any]:
        return {"optimizer": self._optimizer.state_dict(), "step_count": self._step_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._optimizer.load_state_dict(state["optimizer"])
        self._step_count = state["step_count"]

    def step(self, loss: Tensor) -> None:
        """Differentiate ``loss`` with respect to the parameters only, and update them."""
        decay = 1 - self._step_count / self._update_count if self._update_count else 1.0
        self._step_count += 1
        self._optimizer.param_groups[0]["lr"] = self._learning_rate * min(self._step_count / _WARM_UP_STEPS, decay)
        loss.backward(inputs=self._parameters)
        self._optimizer.step()
        self._optimizer.zero_grad()
