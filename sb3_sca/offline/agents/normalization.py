"""Decide whether an agent was trained with VecNormalize, and which file holds its statistics.

A saved model keeps `_last_obs`, as its policy saw it, and `_last_original_obs`, without normalization:

| Algorithm | `_last_original_obs` without VecNormalize | With VecNormalize |
|---|---|---|
| On-policy | None | The first observation of training |
| Off-policy | The observation one step before `_last_obs` | The same observation as `_last_obs` |
"""

import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_sca.models.adapters.spaces import describe_space, flatten
from sb3_sca.offline.agents.unpickling import explain_errors, rebuild_space, unpickle_data
from sb3_sca.offline.agents.zoo_run import BEST_MODEL_NAME, ZooRun, read_model
from sb3_sca.utils.arrays import Array

# Bounds on |normalize(_last_original_obs) − _last_obs| / |_last_original_obs − _last_obs| in an off-policy model.
_MAX_EXACT_ERROR = 0.02  # CheckpointCallback saves statistics that are one step newer than these observations
_MAX_DRIFT_ERROR = 0.5  # for statistics from another time in the same run


class _Match(NamedTuple):
    """Evidence that a statistics file belongs to a model, strongest first."""

    same_step: bool  # its `old_obs` is the model's last observation
    maps_pair: bool
    step_count: bool
    name: bool


def get_observation_statistics(space: spaces.Space, normalizer: Any) -> Array:
    """Return three rows: the mean, standard deviation and clip limit of each element of the flattened `space`."""
    subspaces = space.items() if isinstance(space, spaces.Dict) else [(None, space)]
    obs_rms = normalizer.obs_rms if normalizer is not None and normalizer.norm_obs else {}
    columns = []
    for key, subspace in subspaces:
        moments = obs_rms.get(key) if isinstance(obs_rms, dict) else obs_rms
        ones = np.ones(spaces.flatdim(subspace))
        if moments is None:
            columns.append([0 * ones, ones, np.inf * ones])
        else:
            std = np.sqrt(np.ravel(moments.var) + normalizer.epsilon)
            columns.append([np.ravel(moments.mean), std, normalizer.clip_obs * ones])
    return np.hstack(columns)


def get_reward_std(normalizer: Any) -> float:
    """Return the divisor that `normalizer` applies to rewards if its `norm_reward` is set."""
    return float(np.sqrt(normalizer.ret_rms.var + normalizer.epsilon))


def _get_name_words(path: Path) -> set[str]:
    """Return the same words for `ppo_100_steps.zip` and `ppo_vecnormalize_100_steps.pkl`."""
    return set(re.findall(r"[^\W_]+", path.stem.lower())) - {"vec", "normalize", "vecnormalize", "env", "stats"}


def _normalize(space: spaces.Space, normalizer: Any, observations: Array) -> Array:
    mean, std, clip_limit = get_observation_statistics(space, normalizer)
    return np.clip((observations - mean) / std, -clip_limit, clip_limit)


def _read_normalizer(path: Path, space: spaces.Space) -> Any:
    with explain_errors(f"{path} can't be used"):
        normalizer = unpickle_data(path.read_bytes())
        saved_space = rebuild_space(normalizer.observation_space)
        if describe_space(saved_space, "It") != describe_space(space, "The agent"):
            raise ValueError(f"It is for the observation space {saved_space}")
        mean, std, _ = get_observation_statistics(space, normalizer)
        if not np.isfinite([*mean, *std, get_reward_std(normalizer)]).all():
            raise ValueError("Its statistics include NaN or infinity")
    return normalizer


class _SavedObservations:
    """The last observations in a saved model, flattened to (n_envs, size). Each is None if it wasn't saved."""

    def __init__(self, run: ZooRun) -> None:
        self.run = run
        self.space = rebuild_space(run.read_attribute("observation_space"))
        self.is_off_policy = "buffer_size" in run.data
        self.last = self._flatten(run.read_attribute("_last_obs"))
        self.original = self._flatten(run.read_attribute("_last_original_obs"))
        self.has_pair = self.is_off_policy and self.last is not None and self.original is not None

    def _flatten(self, observations: Any) -> Any:
        if observations is None or len(observations) == 0:
            return None
        return flatten(describe_space(self.space, str(self.run.model)), observations)

    def maps_pair(self, normalizer: Any, max_error: float) -> bool:
        """Return whether `normalizer` maps `original` to `last`."""
        error = np.linalg.norm(_normalize(self.space, normalizer, self.original) - self.last)
        return bool(error <= max_error * np.linalg.norm(self.original - self.last))

    def _is_same_step(self, normalizer: Any) -> bool:
        old_obs = self._flatten(getattr(normalizer, "old_obs", None))
        if old_obs is None:
            return False
        if self.is_off_policy:
            is_consistent = not self.has_pair or self.maps_pair(normalizer, _MAX_EXACT_ERROR)
            return is_consistent and np.array_equal(old_obs, self.original)
        normalized = _normalize(self.space, normalizer, old_obs)
        return normalized.shape == np.shape(self.last) and np.allclose(normalized, self.last, atol=1e-5)

    def compute_match(self, path: Path, normalizer: Any) -> _Match:
        is_zoo_file = self.run.config_directory is not None and path.parent.samefile(self.run.config_directory)
        return _Match(
            same_step=self._is_same_step(normalizer),
            maps_pair=self.has_pair and self.maps_pair(normalizer, _MAX_EXACT_ERROR),
            step_count=round(normalizer.ret_rms.count) == self.run.data.get("num_timesteps"),
            name=is_zoo_file or _get_name_words(path) == _get_name_words(self.run.model),
        )


def _find_mismatch(saved: _SavedObservations, path: Path, normalizer: Any) -> str | None:
    """Return why the statistics in `path` aren't the model's, or None if they may be."""
    match = saved.compute_match(path, normalizer)
    if match.same_step:
        return None
    model = saved.run.model.absolute()
    for other_model in path.parent.glob("*.zip"):
        with suppress(ValueError, AttributeError):  # not a model with the same observation space
            other = _SavedObservations(read_model(other_model))
            is_other_run = other.run.data.get("start_time") != saved.run.data.get("start_time")
            if is_other_run and other.compute_match(path, normalizer) > match:
                return f"belongs to {other_model.name}"
    if match.name:
        return None
    if saved.has_pair and not saved.maps_pair(normalizer, _MAX_DRIFT_ERROR):
        return "doesn't reproduce the model's last observation"
    # EvalCallback saves no statistics, and often saves its model in a subdirectory of the run.
    is_adjacent = path.parent == model.parent or (model.name == BEST_MODEL_NAME and path.parent == model.parent.parent)
    if not match.step_count and (path.stem.endswith("_steps") or not is_adjacent):
        return f"was saved at step {normalizer.ret_rms.count:.0f}, not {saved.run.data.get('num_timesteps')}"
    return None


def find_normalizer(run: ZooRun, is_raw_transition: Callable[[Array, Array], bool]) -> Any:
    """Return the attributes of the agent's VecNormalize, or None if it was trained without one.

    :param is_raw_transition: Whether the env can show its second argument one step after its first.
    """
    with explain_errors(f"The last observations in {run.model} can't be read"):
        saved = _SavedObservations(run)
    normalizers = {}
    rejections = []
    for path in run.find_statistics_files():
        try:
            normalizers[path] = _read_normalizer(path, saved.space)
        except ValueError as error:
            rejections.append(f" {error}.")
    matches = {path: saved.compute_match(path, normalizer) for path, normalizer in normalizers.items()}

    if run.config.get("normalize"):
        was_normalized = True
    elif saved.is_off_policy and not any(match.same_step or match.maps_pair for match in matches.values()):
        was_normalized = saved.has_pair and not run.config and not is_raw_transition(saved.original, saved.last)
    else:
        was_normalized = saved.original is not None
    if not was_normalized:
        return None

    for path, normalizer in normalizers.items():
        if reason := _find_mismatch(saved, path, normalizer):
            rejections.append(f" {path} {reason}.")
            del matches[path]
    if not matches:
        raise ValueError(
            f"{run.model} was trained with VecNormalize, but its vecnormalize.pkl is missing. Put the file that "
            f"VecNormalize.save wrote, under any name, in {run.config_directory or run.model.parent}."
            + "".join(rejections[:5])
        )
    best_paths = [path for path, match in matches.items() if match == max(matches.values())]
    distinct_statistics = {
        (get_observation_statistics(saved.space, normalizers[path]).tobytes(), get_reward_std(normalizers[path]))
        for path in best_paths
    }
    if len(distinct_statistics) > 1:
        raise ValueError(
            f"The VecNormalize statistics of {run.model} are ambiguous: {', '.join(map(str, best_paths))}. "
            f"Rename the right file to {run.model.stem}_vecnormalize.pkl."
        )
    return normalizers[best_paths[0]]
