"""The one hook into SB3: ``TD3(StructuredTD3Policy, env)`` becomes a ``StructuredTD3``.

Users and rl-zoo name the stock algorithm and choose only the policy, and SB3 tells a policy nothing about its
algorithm. Both the constructor and ``load`` assign ``algorithm.policy_class``, so a descriptor on that attribute sees
the structured policy and changes the instance's class. Algorithms with any other policy are unaffected.
"""

from functools import cache
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

import sb3_sca
from sb3_sca.policies.base import StructuredPolicy


@cache
def _derive_class(algorithm_class: type, structured_class: type) -> type:
    """Combine another subclass of the stock algorithm, such as DDPG or a user's, with the structured one."""

    def reduce(algorithm: BaseAlgorithm) -> tuple[Any, ...]:
        return _create_instance, (algorithm_class, structured_class), vars(algorithm)

    return type(algorithm_class.__name__, (algorithm_class, structured_class), {"__reduce__": reduce})


def _create_instance(algorithm_class: type, structured_class: type) -> Any:
    return object.__new__(_derive_class(algorithm_class, structured_class))


def _select_class(algorithm_class: type, policy_class: type[StructuredPolicy]) -> type:
    for name in policy_class.algorithm_names:
        structured_class = getattr(sb3_sca, f"Structured{name}")
        stock_class = structured_class.__bases__[-1]
        if issubclass(algorithm_class, structured_class):
            return algorithm_class
        if issubclass(algorithm_class, stock_class):
            return (
                structured_class if algorithm_class is stock_class else _derive_class(algorithm_class, structured_class)
            )
    raise ValueError(
        f"{algorithm_class.__name__} can't use {policy_class.__name__}. Use StructuredPPOPolicy with PPO and A2C, "
        "StructuredTD3Policy with TD3 and DDPG, StructuredSACPolicy with SAC, and StructuredTQCPolicy with TQC."
    )


class PolicyClassDescriptor:
    """It defines no ``__get__``, so reading the attribute still finds the instance's own value."""

    def __set__(self, algorithm: BaseAlgorithm, policy_class: Any) -> None:
        vars(algorithm)["policy_class"] = policy_class
        if isinstance(policy_class, type) and issubclass(policy_class, StructuredPolicy):
            algorithm.__class__ = _select_class(type(algorithm), policy_class)
