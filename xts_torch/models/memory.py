"""Keep each step's channels side by side in memory, as a CPU's convolutions want them.

`conv1d` converts to that order and back in every layer, in both directions of a gradient.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Do as `conv1d`, but leave the `(N, C, T)` result channels last in memory."""
    # Spelled out, since vmap refuses `memory_format=torch.channels_last`.
    image = x.mT.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    return torch.conv2d(image, weight.unsqueeze(2), bias, padding=(0, padding)).squeeze(2)


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case (Tensor(is_cpu=True, ndim=3) as x, weight, bias, (1,), (int(pad),), (1,), 1) if (
                func is torch.conv1d
            ):
                return convolve(x, weight, bias, pad)
            case (Tensor(is_cpu=True, ndim=3) as x, *rest) if func is nn.functional.batch_norm:
                return func(x.mT.flatten(0, 1), *rest, **kwargs).view(x.mT.shape).mT
        return func(*args, **(kwargs or {}))


def channels_last(layers: nn.Module) -> AbstractContextManager[Any]:
    """Use that order for a gradient, unless a hook or a user's own layer would see it."""
    private = all(
        type(layer).__module__.startswith(("torch.nn.", "xts_torch."))
        and not any(getattr(layer, hooks) for hooks in _HOOKS)
        for layer in layers.modules()
    )
    return _ChannelsLast() if private and torch.is_grad_enabled() else nullcontext()
