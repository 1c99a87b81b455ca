"""Find the envs that returned an observation, in this process or in its worker processes.

SB3's ``predict`` receives an array and no env. A structured policy still needs the env: to check that it encodes
η as the critic does, and to give its filter the dynamics that training has corrected.
"""

import multiprocessing
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import numpy as np
from gymnasium.vector import AsyncVectorEnv
from stable_baselines3.common.vec_env import SubprocVecEnv

from sb3_sca.deploy.normalization import NormalizerLookup
from sb3_sca.utils.arrays import Array
from sb3_sca.utils.instances import find_instances
from sb3_sca.wrappers.lookup import get_env_attrs

OBSERVATION_KEY = "sca_observation"  # in ``info``: the observation as this package's outermost wrapper returned it
_local_envs = WeakSet["ObservationSource"]()
attachments = WeakKeyDictionary[Any, object]()
"""Maps each env to the object that was last attached to its filter: a policy's correction, or else its critic."""


class ObservationSource:
    """A wrapper whose observations hold the state and θ̂. It stores the latest one, by which it is found."""

    sca_latest_observation = b""

    def record_observations(self, observations: Array) -> Array:
        self.sca_latest_observation = observations[0].tobytes()
        _local_envs.add(self)
        return observations


def _is_idle(vector_env: Any, workers: list[Any]) -> bool:
    """Whether this process owns the workers of ``vector_env``, and no step of it is pending."""
    is_waiting = vector_env.waiting if isinstance(vector_env, SubprocVecEnv) else vector_env._state.value != "default"
    return not is_waiting and all(process in workers for process in vector_env.processes)


class EnvFinder:
    """Caches a scan of the heap, and repeats it when there are new envs or worker processes."""

    def __init__(self) -> None:
        self._scanned_ids: set[int] = set()
        self._remote_envs = WeakSet[Any]()
        self._normalizers = NormalizerLookup(search=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return EnvFinder, ()

    def _scan_heap(self) -> None:
        workers = multiprocessing.active_children()
        ids = {*map(id, _local_envs), *(worker.pid or 0 for worker in workers)}
        if not ids <= self._scanned_ids:
            self._normalizers = NormalizerLookup()
            candidates = [*find_instances(SubprocVecEnv), *find_instances(AsyncVectorEnv)] if workers else []
            self._remote_envs = WeakSet(env for env in candidates if hasattr(env, "observation_space"))
        self._scanned_ids = ids

    def find_local(self, observations: Array) -> list[Any]:
        """Return the wrappers in this process whose latest observation is a row of ``observations``."""
        rows = set(map(np.ndarray.tobytes, observations.astype(np.float32)))
        return [env for env in list(_local_envs) if env.sca_latest_observation in rows]

    def find_remote(self, observations: Array, attachment: object) -> list[Any]:
        """Return the multiprocess vector envs that returned ``observations``, unless they have ``attachment``."""
        self._scan_heap()
        envs = []
        for env in list(self._remote_envs):
            if attachments.get(env) is attachment or not _is_idle(env, multiprocessing.active_children()):
                continue
            latest = get_env_attrs(env, "sca_latest_observation")
            if not latest:
                self._remote_envs.discard(env)
            elif any(row.tobytes() in latest for row in observations.astype(np.float32)):
                envs.append(env)
        return envs

    def find_unnormalized(self, observation: Array) -> Array | None:
        """Return the unnormalized observation, if ``observation`` is the latest output of a ``VecNormalize``."""
        self._scan_heap()
        return self._normalizers.find_original(observation)
