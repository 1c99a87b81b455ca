"""Explain a mismatch between an agent's inputs and those that it had in training."""

from itertools import groupby

import numpy as np
from gymnasium import spaces

from sb3_sca.utils.arrays import Array

_MAX_RMS_Z_SCORE = 5.0  # it is 1 on the training distribution
_MAX_CONSTANT_STD = 1e-3  # VecNormalize's epsilon and initial moments keep the std of a constant input above zero


def _format_indices(is_selected: Array) -> str:
    """Return the selected indices, with consecutive ones as a range: ``3, 27-104``."""
    runs = [list(run) for is_run, run in groupby(range(len(is_selected)), is_selected.__getitem__) if is_run]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def describe_input_shift(inputs: Array, mean: Array, std: Array) -> str:
    """Return sentences that name the inputs that are far from their training distribution, or ``""`` if none is.

    :param inputs: The agent's flat observations before normalization, (n, n_inputs).
    :param mean: That of each input in training, as in ``get_observation_statistics``. Likewise ``std``.
    """
    rms_z_scores = np.sqrt(np.mean(((inputs - mean) / std) ** 2, axis=0))
    is_shifted = rms_z_scores > _MAX_RMS_Z_SCORE
    was_constant = std < _MAX_CONSTANT_STD
    sentences = []
    for is_selected, problem in (
        (is_shifted & was_constant, "were constant in training, but have other values here"),
        (
            is_shifted & ~was_constant,
            f"are more than {_MAX_RMS_Z_SCORE:g} standard deviations from their training mean",
        ),
    ):
        if is_selected.any():
            index = np.where(is_selected, rms_z_scores, 0).argmax()
            sentences.append(
                f"The inputs at the indices [{_format_indices(is_selected)}] {problem}: input {index} was "
                f"{mean[index]:.3g} ± {std[index]:.2g}, and is {inputs[:, index].mean():.3g} ± "
                f"{inputs[:, index].std():.2g}."
            )
    return " ".join(sentences)


def count_stacked_frames(agent_space: spaces.Space, env_space: spaces.Space) -> int:
    """Return how many of the env's observations the shapes of ``agent_space`` hold, or 1 if it isn't a frame stack.

    SB3's ``VecFrameStack`` concatenates along the last axis. Gymnasium's ``FrameStackObservation`` adds a first one.
    """
    if isinstance(agent_space, spaces.Dict) and isinstance(env_space, spaces.Dict):
        if set(agent_space.spaces) != set(env_space.spaces):
            return 1
        counts = {count_stacked_frames(agent_space[key], env_space[key]) for key in env_space.spaces}
        return counts.pop() if len(counts) == 1 else 1
    if not (isinstance(agent_space, spaces.Box) and isinstance(env_space, spaces.Box) and env_space.shape):
        return 1
    count = spaces.flatdim(agent_space) // spaces.flatdim(env_space)
    *leading_sizes, last_size = env_space.shape
    return count if agent_space.shape in ((count, *env_space.shape), (*leading_sizes, count * last_size)) else 1
