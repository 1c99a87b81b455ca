"""The package's array type, and validation of the arrays that users pass in."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Vector = tuple[float, ...]  # what a plant's equations return


def _to_floats(values: ArrayLike, name: str) -> Array:
    try:
        return np.array(values, dtype=np.float64, order="C")
    except TypeError, ValueError:
        raise ValueError(f"The {name} must be an array of numbers, not {values!r:.200}.") from None


def as_vector(values: ArrayLike, size: int, name: str) -> Array:
    """Return a float64 copy of ``values``, which must have shape (size,)."""
    vector = _to_floats(values, name)
    if vector.shape != (size,):
        raise ValueError(f"The {name} must have shape ({size},), not {vector.shape}.")
    return vector


def as_rows(values: ArrayLike, size: int, name: str) -> Array:
    """Return a float64 copy of ``values``, which must be one row of ``size`` numbers, or several."""
    rows = np.array(_to_floats(values, name), ndmin=2, copy=False)
    if rows.shape[1:] != (size,):
        raise ValueError(f"The {name} must have shape (n, {size}), not {np.shape(values)}.")
    return rows
