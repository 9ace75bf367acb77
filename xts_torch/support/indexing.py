"""The ways to ask for rows and steps."""

import math
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Indices = int | slice | Sequence[int] | Tensor | NDArray[Any]


def to_steps(share: float, total: int) -> int:
    """Return floor(share total), taking 0.29 of 100 for the 29 that was meant."""
    return math.floor(round(share * total, 6))


def resolve_indices(
    index: Indices, size: int, check_count: Callable[[int], None] = lambda _: None
) -> NDArray[np.int64]:
    """Return positions in `0..size - 1`: a scalar for an integer, otherwise a vector.

    `check_count` may refuse the number of rows before a slice is spelled out.
    """
    if isinstance(index, slice):
        index = range(size)[index]
    if isinstance(index, range):
        check_count(len(index))
        rows = np.arange(index.start, index.stop, index.step)
    else:
        if isinstance(index, list) and index and isinstance(index[0], Tensor):
            index = [row.tolist() for row in index]  # from a Subset, perhaps on a device
        rows = np.asarray(index.cpu() if isinstance(index, Tensor) else index)
        if rows.dtype == bool and rows.shape == (size,):
            rows = np.flatnonzero(rows)
        check_count(rows.size)
    if isinstance(index, tuple) or rows.ndim > 1 or (rows.size and rows.dtype.kind not in "iu"):
        raise TypeError(
            f"expected an integer, a slice or a list of integers, got {reprlib.repr(index)}"
        )
    lowest, highest = (rows.min(), rows.max()) if rows.size else (0, -1)
    if lowest < -size or highest >= size:
        raise IndexError(
            f"index {lowest if lowest < -size else highest} is out of range for size {size}"
        )
    rows = rows.astype(np.int64)
    return np.asarray(rows % size) if lowest < 0 else rows
