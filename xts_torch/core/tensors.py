"""Turn what users pass into checked tensors, indices and devices."""

import math
import os
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor
from typing_extensions import TypeAliasType

from xts_torch.core.errors import NonFiniteError, TooLargeError

# As an alias, so that `help` shows this name and not a page of NumPy's types.
TensorLike = TypeAliasType("TensorLike", Tensor | ArrayLike)
Indices = int | slice | Sequence[int] | Tensor | NDArray[Any]
# Devices without float64. Before torch 2.8 they also round large integers in a remainder.
NARROW = {"mps"}
HOST = torch.device("cpu")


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
    if not values.is_floating_point() or math.isfinite(values.sum().item()):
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


def median(values: Tensor) -> Tensor:
    """Return the lower median along the last axis, which stays with a size of 1."""
    middle = (values.shape[-1] - 1) // 2
    if values.is_cpu:
        return values.kthvalue(middle + 1, keepdim=True).values
    # CUDA refuses `median` and `kthvalue` under deterministic algorithms.
    return values.sort().values[..., middle : middle + 1]


def cumulative(values: Tensor, axis: int) -> Tensor:
    """Do as `cumsum`, which CUDA refuses for real numbers under deterministic algorithms."""
    if values.is_cpu or not torch.are_deterministic_algorithms_enabled():
        return values.cumsum(axis)
    sums = values.movedim(axis, -1).clone()
    reach = 1
    while reach < sums.shape[-1]:  # each round doubles the steps that a sum covers
        sums = sums + torch.nn.functional.pad(sums, (reach, -reach))
        reach *= 2
    return sums.movedim(-1, axis)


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


def usable_device(device: str | torch.device) -> torch.device:
    """Return `device`, or say what to do if this machine lacks it."""
    try:
        device = torch.device(device)
    except RuntimeError:
        raise ValueError(f"unknown device {device!r}; expected 'cpu', 'cuda' or 'mps'") from None
    if device.type in ("cpu", "meta"):
        return device
    backend = getattr(torch, device.type, None)
    found = backend.device_count() if backend and hasattr(backend, "device_count") else 0
    if (device.index or 0) >= found:
        raise ValueError(
            f"device '{device}' is not available: torch finds {found} {device.type} device(s). "
            f"Use device='cpu', or install a build of torch and a driver for {device.type}"
        )
    return device


def send(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor, without making the host wait for a CUDA device."""
    if device.type in NARROW and tensor.dtype == torch.float64:
        tensor = tensor.float()
    return tensor.to(device, non_blocking=device.type == "cuda")


def require_memory(n_bytes: int, device: torch.device, what: str, cure: str) -> None:
    """Refuse at once a request that would exhaust the device's memory."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
    elif hasattr(os, "sysconf"):
        total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    else:  # Windows does not overcommit, so the allocation itself fails at once.
        return
    if n_bytes > 0.8 * total:
        raise TooLargeError(
            f"{what} would take {n_bytes / 1e9:,.1f} GB, and {device} has {total / 1e9:,.1f} GB "
            f"of memory. {cure}"
        )
