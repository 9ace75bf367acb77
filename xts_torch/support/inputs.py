"""Checks on the tensors that users pass in."""

import torch
from torch import Tensor

from xts_torch.support.layout import TensorLike, as_tensor


class NonFiniteError(ValueError):
    """A series, an attribution or a model's output holds NaN or infinity."""


def require_finite(values: Tensor, name: str, ids: Tensor | None = None) -> None:
    """Raise an error that names the first sample with NaN or infinity."""
    # One sum settles the usual case; it can also overflow, hence the second look.
    if not values.is_floating_point() or values.sum().isfinite():
        return
    rows = (~values.isfinite()).reshape(len(values), -1).any(1).nonzero()
    if len(rows):
        sample = int(rows[0]) if ids is None else int(ids[int(rows[0])])
        raise NonFiniteError(f"{name}: NaN or infinity in sample {sample}")


def as_float(values: Tensor) -> Tensor:
    """Return `values` in float32 or wider."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def as_mask(mask: Tensor, validate: bool = True) -> Tensor:
    """Return a mask as booleans."""
    if validate and mask.dtype != torch.bool and ((mask != 0) & (mask != 1)).any():
        raise ValueError("mask: expected only 0 and 1, or booleans. Are the arguments swapped?")
    return mask.bool()


def whole_numbers(values: TensorLike, n: int, name: str) -> Tensor:
    """Return `(n,)` int64 from one number, `(n,)` or `(n, 1)`, of any type."""
    given = as_tensor(values)
    if given.shape not in ((), (n,), (n, 1)):
        raise ValueError(f"{name}: expected one value or {n}, got shape {tuple(given.shape)}")
    if given.is_floating_point() and (given != given.round()).any():
        raise ValueError(f"{name}: expected whole numbers")
    return given.long().reshape(-1).expand(n)


def sample_keys(sample_ids: TensorLike | None, n: int, device: torch.device) -> Tensor:
    """Return the ids that key each sample's random numbers; by default 0..n-1."""
    if sample_ids is None:
        return torch.arange(n, device=device)
    return whole_numbers(sample_ids, n, "sample_ids").to(device)
