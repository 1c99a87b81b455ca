"""Convert an env's observations and actions to flat rows. Both descriptions are JSON data, stored in critic files."""

from functools import cached_property
from typing import Any, Self

import numpy as np
from gymnasium import spaces

from sb3_sca.utils.arrays import Array, as_rows
from sb3_sca.utils.settings import Settings

MAX_OBSERVATION_SIZE = 1024


def describe_space(space: spaces.Space, owner: str) -> dict[str, Any]:
    """Return the layout of an observation space, such as ``{"dict": {"x": {"box": [3]}}}``.

    :param owner: The env's name, for error messages.
    """
    if not isinstance(space, spaces.Box) and space.is_np_flattenable and spaces.flatdim(space) > MAX_OBSERVATION_SIZE:
        raise ValueError(
            f"{owner} observes {spaces.flatdim(space)} numbers, and the limit is {MAX_OBSERVATION_SIZE}. "
            "Images aren't supported."
        )
    if isinstance(space, spaces.Dict):
        return {"dict": {key: describe_space(subspace, owner) for key, subspace in space.items()}}
    if isinstance(space, spaces.Tuple):
        return {"tuple": [describe_space(subspace, owner) for subspace in space]}
    if isinstance(space, spaces.Discrete):
        return {"discrete": [int(space.n), int(space.start)]}
    if not isinstance(space, spaces.Box):
        raise ValueError(f"{owner} observes a {type(space).__name__}. Box, Discrete, Dict and Tuple are supported.")
    if (space.dtype == np.uint8 and len(space.shape) > 1) or spaces.flatdim(space) > MAX_OBSERVATION_SIZE:
        raise ValueError(
            f"{owner} has observations of shape {space.shape} and type {space.dtype}. Images aren't supported: "
            f"fitting needs the state, as at most {MAX_OBSERVATION_SIZE} numbers."
        )
    return {"box": list(space.shape)}


def _flatten_unchecked(layout: dict[str, Any], observations: Any) -> Array:
    ((kind, spec),) = layout.items()
    if kind == "dict":
        return np.concatenate([_flatten_unchecked(part, observations[key]) for key, part in spec.items()], axis=-1)
    if kind == "tuple":
        return np.concatenate([_flatten_unchecked(*pair) for pair in zip(spec, observations, strict=True)], axis=-1)
    values = np.array(observations, dtype=np.float64)
    if kind == "discrete":
        size, start = spec
        return (values[..., None] == start + np.arange(size)).astype(np.float64)
    batch_ndim = values.ndim - len(spec)
    if batch_ndim not in (0, 1) or list(values.shape[batch_ndim:]) != spec:
        raise ValueError(f"The observation must have shape {tuple(spec)}, not {values.shape}.")
    return values.reshape(*values.shape[:batch_ndim], -1)


def flatten(layout: dict[str, Any], observations: Any) -> Array:
    """Flatten one observation, or a vector env's batch, to float64 in the order of ``gymnasium.spaces.flatten``."""
    try:
        return _flatten_unchecked(layout, observations)
    except KeyError, IndexError, TypeError:
        raise ValueError(f"The observation must have the layout {layout}, but is {observations!r:.200}.") from None


def cast_actions(space: spaces.Space, actions: Array) -> Array:
    """Return ``actions``, one or a batch, with the dtype of ``space`` and within its bounds."""
    if isinstance(space, spaces.Box):
        actions = actions if space.dtype.kind == "f" else np.rint(actions)
        actions = np.minimum(np.maximum(actions, space.low), space.high)  # much faster than np.clip on small arrays
    return actions.astype(space.dtype)


class Actions(Settings):
    """Converts between an env's actions and *scaled* actions, which are flat and lie in [−1, 1].

    A scaled discrete action has one score for each choice. The argmax of each discrete component is the env's action.
    """

    low: list[float]
    high: list[float]
    sizes: list[int] = []  # noqa: RUF012 (the number of choices of each discrete component; empty for a Box)
    starts: list[int] = []  # noqa: RUF012 (the first choice of each discrete component)
    shape: list[int] | None = None  # of the env's action; flat by default

    @classmethod
    def from_space(cls, space: spaces.Space, owner: str) -> Self:
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
            sizes = np.ravel(space.n if isinstance(space, spaces.Discrete) else space.nvec).tolist()
            starts = np.ravel(space.start).tolist()
            shape = list(space.shape or ())
            return cls(low=[-1] * sum(sizes), high=[1] * sum(sizes), sizes=sizes, starts=starts, shape=shape)
        if not isinstance(space, spaces.Box) or not space.is_bounded():
            raise ValueError(f"{owner} has the actions {space}. A bounded Box, Discrete or MultiDiscrete is needed.")
        return cls(low=space.low.ravel().tolist(), high=space.high.ravel().tolist(), shape=list(space.shape))

    @cached_property
    def _low_and_half_width(self) -> tuple[Array, Array]:
        return np.array(self.low), (np.array(self.high) - self.low) / 2

    @cached_property
    def _offsets(self) -> Array:
        """The index of each discrete component's first score."""
        return np.cumsum([0, *self.sizes[:-1]])

    def _decode_choices(self, scores: Array) -> Array:
        choices = np.empty((*scores.shape[:-1], len(self.sizes)), dtype=np.int64)
        for index, (offset, size) in enumerate(zip(self._offsets.tolist(), self.sizes, strict=True)):
            choices[..., index] = scores[..., offset : offset + size].argmax(axis=-1)
        return choices

    def _encode_choices(self, choices: Array) -> Array:
        """Return scores of 1 for the zero-based ``choices``, and −1 for the others."""
        is_chosen = ((choices + self._offsets)[..., None] == np.arange(len(self.low))).any(axis=-2)
        return 2.0 * is_chosen - 1

    def project(self, actions: Array) -> Array:
        """Return the nearest valid scaled actions."""
        return self._encode_choices(self._decode_choices(actions)) if self.sizes else actions.clip(-1.0, 1.0)

    def read(self, actions: Any, label: str) -> Array:
        """Convert one env action, or a batch, to scaled rows. Error messages call the input ``label``."""
        size = len(self.sizes or self.low)
        rows = as_rows(np.reshape(actions, (-1, size)) if np.size(actions) % size == 0 else actions, size, label)
        if not self.sizes:
            low, half_width = self._low_and_half_width
            return self.project((rows - low) / half_width - 1)
        choices = rows - self.starts
        if ((choices != choices.round()) | (choices < 0) | (choices >= self.sizes)).any():
            raise ValueError(f"The {label} must be one of the env's {self.sizes} choices, not {actions!r}.")
        return self._encode_choices(choices.astype(int))

    def unscale(self, scaled: Array) -> Array:
        """Convert scaled actions to the env's units and shape. ``cast_actions`` then gives them the env's dtype."""
        if self.sizes:
            actions = self._decode_choices(scaled) + self.starts
        else:
            low, half_width = self._low_and_half_width
            actions = low + (scaled + 1) * half_width
        return actions if self.shape is None else actions.reshape((*scaled.shape[:-1], *self.shape))[()]

    def get_idle_actions(self) -> Array:
        """Return the scaled constant actions that serve as baselines: zero, or each discrete choice."""
        if not self.sizes:
            return self.read(np.zeros(len(self.low)), "action")
        return self._encode_choices(np.minimum(np.arange(max(self.sizes))[:, None], np.subtract(self.sizes, 1)))
