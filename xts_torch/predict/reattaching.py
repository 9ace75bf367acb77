"""Follow the paths that a model hides from its gradient, with `detach` or `no_grad`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_CUTS = ("detach", "detach_", "data")
_EXITS = ("numpy", "__array__")


class Reattached(TorchFunctionMode):
    """Within it, whatever is computed from the series stays in their graph.

    Attributes:
        has_mended: Whether the model tried to cut the graph.
        has_lost: Whether values went where no graph can follow: into NumPy, or into integers.
    """

    def __init__(self) -> None:
        super().__init__()
        self.has_mended = False
        self.has_lost = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        name = func.__self__.__name__ if name == "__get__" else name
        first = args[0] if args else None
        is_weight = isinstance(first, nn.Parameter)
        is_followed = isinstance(first, Tensor) and first.requires_grad and not is_weight
        if name == "_set_grad_enabled" and not first:
            self.has_mended = True
            return None
        if is_followed and name in _CUTS:
            self.has_mended = True
            return first
        if is_followed and name in _EXITS:
            self.has_lost = True
            return func(args[0].detach(), *args[1:], **(kwargs or {}))
        self.has_lost |= is_followed and ("quantiz" in name or "dynamic" in name)
        if is_weight and name.endswith("_") and not name.endswith("__"):  # an edit of a weight
            with torch.no_grad():
                return func(*args, **(kwargs or {}))
        if torch.is_inference_mode_enabled():
            self.has_mended = True
            with _recording():
                return func(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def _recording() -> Iterator[None]:
    with torch.inference_mode(False), torch.enable_grad():
        yield
