"""Compute in full precision, whatever the caller or the model has switched on."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.overrides import TorchFunctionMode


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Compute on `device` in full precision.

    Half precision and TF32 keep 10 bits, which rounds distinct attributions into ties.
    """
    with ExitStack() as stack:
        if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
            stack.enter_context(torch.autocast(device.type, enabled=False))
        turn_off_tf32(stack)
        yield


def turn_off_tf32(undo: ExitStack) -> None:
    """Switch TF32, and a CPU's bfloat16 products, off until `undo` closes."""
    # Reading these two older flags fails once the user has chosen through `fp32_precision`.
    with suppress(RuntimeError):
        if torch.backends.cudnn.allow_tf32:
            undo.callback(setattr, torch.backends.cudnn, "allow_tf32", True)
            torch.backends.cudnn.allow_tf32 = False
    with suppress(RuntimeError):
        # Not through `matmul.allow_tf32`, which cannot tell "medium" from "high".
        if (precision := torch.get_float32_matmul_precision()) != "highest":
            undo.callback(torch.set_float32_matmul_precision, precision)
            torch.set_float32_matmul_precision("highest")
    cudnn = torch.backends.cudnn
    mkldnn = torch.backends.mkldnn
    backends: Any = (
        torch.backends.cuda.matmul,
        *(getattr(library, k, None) for library in (cudnn, mkldnn) for k in ("conv", "rnn")),
        getattr(mkldnn, "matmul", None),
    )
    for backend in backends:
        if (chosen := getattr(backend, "fp32_precision", None)) in ("tf32", "bf16"):
            undo.callback(setattr, backend, "fp32_precision", chosen)
            backend.fp32_precision = "ieee"


class WithoutAutocast(TorchFunctionMode):
    """Switches autocast off wherever a model's own code has switched it on."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.was_on = False
        self._kinds = [k for k in {"cpu", device.type} if torch.amp.is_autocast_available(k)]

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in filter(torch.is_autocast_enabled, self._kinds):
            torch.set_autocast_enabled(kind, False)
            self.was_on = True
        return func(*args, **(kwargs or {}))
