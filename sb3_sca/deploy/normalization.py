"""Recover an env's raw observation from the one that a ``VecNormalize`` returned."""

import sys
from typing import Any
from weakref import WeakSet

import numpy as np

from sb3_sca.utils.instances import find_instances


def _is_equal(first: Any, second: Any) -> bool:
    if isinstance(first, dict):
        return isinstance(second, dict) and all(np.array_equal(first[key], second.get(key, ())) for key in first)
    return np.array_equal(first, second)


class NormalizerLookup:
    """The ``VecNormalize`` wrappers that existed when this was created. Copies and pickles of it are empty."""

    def __init__(self, search: bool = True) -> None:
        # A deployed controller doesn't import SB3, and without it there is nothing to find.
        module = sys.modules.get("stable_baselines3.common.vec_env") if search else None
        self._normalizers = WeakSet[Any](find_instances(module.VecNormalize) if module else ())

    def __reduce__(self) -> tuple[Any, ...]:
        return NormalizerLookup, (False,)

    def find_original(self, observation: Any) -> Any | None:
        """Return the unnormalized observation if ``observation`` is the latest output of one of the wrappers."""
        for normalizer in self._normalizers:
            original = vars(normalizer).get("old_obs")
            if (
                normalizer.norm_obs
                and original is not None
                and _is_equal(normalizer.normalize_obs(original), observation)
            ):
                return original
        return None
