"""The structured policy for sb3-contrib's TQC."""

from typing import Any

from sb3_contrib.tqc.policies import TQCPolicy
from torch import Tensor

from sb3_sca.critic.critic import Critic
from sb3_sca.policies.q_function import StructuredQ
from sb3_sca.policies.reader import ObservationDecoder
from sb3_sca.policies.structured import StructuredQPolicy


class StructuredQuantiles(StructuredQ):
    """Q in TQC's shape, (batch_size, n_critics, n_quantiles). The backup is deterministic, so all quantiles agree."""

    def __init__(self, source: Critic, decoder: ObservationDecoder, n_critics: int, n_quantiles: int) -> None:
        super().__init__(source, decoder, n_critics)
        self.n_quantiles = n_quantiles

    def forward(self, observations: Tensor, actions: Tensor) -> Any:
        return self.q1_forward(observations, actions)[:, :, None].expand(-1, self.n_critics, self.n_quantiles)


class StructuredTQCPolicy(StructuredQPolicy, TQCPolicy):
    """For ``TQC``."""

    algorithm_names = ("TQC",)

    def make_critic(self, features_extractor: Any = None) -> Any:
        kwargs = self.critic_kwargs
        critic = StructuredQuantiles(self.corrected, self.reader, kwargs["n_critics"], kwargs["n_quantiles"])
        return critic.to(self.device)
