"""Turn what users pass into tensors, and check their values."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from typing_extensions import TypeAliasType

from xts_torch.support.errors import NonFiniteError

# As an alias, so that `help` shows this name and not a page of NumPy's types.
TensorLike = TypeAliasType("TensorLike", Tensor | ArrayLike)


def as_tensor(values: Any) -> Tensor:
    """Return a tensor without a graph. Arrays are copied: they may be read-only or reversed."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


def as_float(values: Tensor) -> Tensor:
    """Return `values` in float32 or wider."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def as_mask(mask: Tensor, name: str = "mask") -> Tensor:
    """Return zeros and ones as booleans."""
    if mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError(f"{name}: expected only 0 and 1, or booleans. Are the arguments swapped?")
    return mask.bool()


def require_finite(values: Tensor, name: str, ids: Tensor | None = None) -> None:
    """Raise an error that names the first row with NaN or infinity."""
    # One sum settles the usual case; it can also overflow, hence the second look.
    if not values.is_floating_point() or values.sum().isfinite():
        return
    rows = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()
    if len(rows):
        sample = int(rows[0]) if ids is None else int(ids[int(rows[0])])
        raise NonFiniteError(f"{name}: NaN or infinity in sample {sample}")


def whole_numbers(values: TensorLike, n: int, name: str) -> Tensor:
    """Return `(n,)` int64 from one number, `(n,)` or `(n, 1)`, of any type."""
    given = as_tensor(values)
    if given.shape not in ((), (n,), (n, 1)):
        raise ValueError(f"{name}: expected one value or {n}, got shape {tuple(given.shape)}")
    if given.is_floating_point() and (given != given.round()).any():
        raise ValueError(f"{name}: expected whole numbers")
    return given.long().reshape(-1).expand(n)
