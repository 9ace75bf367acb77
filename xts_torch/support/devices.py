"""Which device to work on, and what fits on it."""

import os

import torch
from torch import Tensor

from xts_torch.support.errors import TooLargeError

# Devices without float64. Before torch 2.8 they also round large integers in a remainder.
NARROW = {"mps"}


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
