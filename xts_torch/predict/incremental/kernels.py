"""What a layer does to `(rows, steps, channels)`, with no padding."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from xts_torch.predict.incremental.graph import Axes
from xts_torch.predict.incremental.recording import Operation, Traced

_SMALL = 2**18


def _taps(values: Tensor, size: int, stride: int, dilation: int) -> Tensor:
    """View what each step of the output reads, as `(rows, steps, size, channels)`."""
    n, n_steps, channels = values.shape
    row, step, channel = values.stride()
    n_out = (n_steps - (size - 1) * dilation - 1) // stride + 1
    return values.as_strided(
        (n, n_out, size, channels), (row, step * stride, step * dilation, channel)
    )


@dataclass(frozen=True)
class Convolution:
    """`weight` is `(out, in / groups, width)`."""

    weight: Tensor
    bias: Tensor | None
    stride: int
    dilation: int
    groups: int

    def scaled(self, scale: Tensor, shift: Tensor) -> "Convolution":
        """Return one that also does the BatchNorm after it."""
        bias = shift if self.bias is None else self.bias * scale + shift
        weight = self.weight * scale.view(-1, 1, 1)
        return Convolution(weight, bias, self.stride, self.dilation, self.groups)

    @cached_property
    def _filters(self) -> Tensor:
        """`(out, width, in)`."""
        return self.weight.mT.contiguous()

    def __call__(self, values: Tensor) -> Tensor:
        _, n_in, width = self.weight.shape
        # torch's own kernel repays its set-up only on many values, in many channels.
        if self.groups == 1 and (width == 1 or n_in < 8 or values.numel() * width < _SMALL):
            taps = _taps(values, width, self.stride, self.dilation).flatten(2).contiguous()
            return torch.nn.functional.linear(taps, self._filters.flatten(1), self.bias)
        image, filters = (t.unsqueeze(1).permute(0, 3, 1, 2) for t in (values, self._filters))
        steps = ((1, self.stride), 0, (1, self.dilation))
        return torch.conv2d(image, filters, self.bias, *steps, self.groups)[:, :, 0].mT.contiguous()


def pooling(largest: bool, size: int, stride: int, dilation: int) -> Callable[[Tensor], Tensor]:
    """Return a moving maximum or mean."""

    def apply(values: Tensor) -> Tensor:
        taps = _taps(values, size, stride, dilation)
        return taps.amax(2) if largest else taps.mean(2)

    return apply


@dataclass(frozen=True)
class Pointwise:
    """An ATen function; each `Traced` among its arguments stands for the next input."""

    function: Any
    arguments: dict[str, Any]

    def __call__(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        return self.function(
            **{
                name: next(given) if isinstance(v, Traced) else v
                for name, v in self.arguments.items()
            }
        )


@dataclass(frozen=True)
class AsRecorded:
    """A recorded operation that is local in time, run on a stretch of steps."""

    operation: Operation
    inputs: list[Axes]
    result: Traced
    axes: Axes
    changes: dict[str, Any]

    def __call__(self, *values: Tensor) -> Tensor:
        given = zip(self.operation.inputs, self.inputs, values, strict=True)
        results = self.operation.run({k: axes.to_model(v) for k, axes, v in given}, **self.changes)
        return self.axes.to_layer(
            results[self.operation.results.index(self.result)], len(values[0])
        )


def then(first: Callable[..., Tensor], second: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Return both in one. A ReLU works in place on what a kernel of ours has just made."""
    is_relu = isinstance(second, Pointwise) and second.function is torch.ops.aten.relu.default
    if is_relu and isinstance(first, Convolution | Pointwise):
        second = Tensor.relu_
    return lambda *inputs: second(first(*inputs))
