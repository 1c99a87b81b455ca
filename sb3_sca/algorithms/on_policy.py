"""PPO and A2C, with the fitted actor as the initial policy and β·J₀ as the initial value function."""

from typing import ClassVar

from stable_baselines3 import A2C, PPO

from sb3_sca.algorithms.base import StructuredAlgorithm
from sb3_sca.policies.ppo import StructuredPPOPolicy


class StructuredPPO(StructuredAlgorithm, PPO):
    """It takes ``PPO``'s arguments, and PPO's own update trains the residuals that ``StructuredPPOPolicy`` adds."""

    policy: StructuredPPOPolicy
    policy_aliases: ClassVar = {"MlpPolicy": StructuredPPOPolicy}

    def train(self) -> None:
        with self.policy.cache_features():
            super().train()


class StructuredA2C(StructuredAlgorithm, A2C):
    """It takes ``A2C``'s arguments, and trains the same residuals as ``StructuredPPO``."""

    policy: StructuredPPOPolicy
    policy_aliases: ClassVar = {"MlpPolicy": StructuredPPOPolicy}
