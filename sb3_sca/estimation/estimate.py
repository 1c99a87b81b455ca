"""An estimate in the user's units."""

from dataclasses import dataclass, field
from typing import Any

from sb3_sca.config.conditions import ConditionSpace
from sb3_sca.utils.arrays import Array

NamedValues = dict[str, float]


@dataclass(frozen=True)
class Estimate:
    """η̂ and its standard deviation, by name and in the plant's units, and the filtered state.

    ``state`` includes hidden and missing entries. Its positions are absolute, and it holds no reference. For several
    envs, each value in ``eta`` and ``std`` is a list, and ``state`` has one row per env.
    """

    eta: dict[str, Any]
    std: dict[str, Any]
    state: Array = field(compare=False)


def decode_estimates(
    space: ConditionSpace, theta: Array, theta_std: Array
) -> tuple[list[NamedValues], list[NamedValues]]:
    """Convert θ̂ and its standard deviation, (n_envs, n_theta), to each env's η̂ and its standard deviation."""
    values = space.decode(theta).tolist() + space.decode_std(theta, theta_std).tolist()
    rows = [dict(zip(space.names, row)) for row in values]  # noqa: B905 (strict is slow)
    return rows[: len(theta)], rows[len(theta) :]
