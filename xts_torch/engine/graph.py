"""A network as layers that are local in time: what each computes, and what an edit reaches."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.core.tensors import send
from xts_torch.engine.tracing import Operation, Traced

Steps = NDArray[np.int64]

N_RECORDED = 2  # rows in the recorded pass
MOVE = 24  # multiply-adds that take as long as moving one number
_SMALL = 2**18


@dataclass(eq=False)
class Layer:
    """Activations `(rows, length, channels)`.

    Step t is `apply` of the steps `t stride` to `t stride + span - 1` of each source. So `apply`
    works on any stretch of them, and pads nothing.

    Attributes:
        products: Multiply-adds for each step.
        fills: The values that others pad it with. They count as its steps `length`, `length + 1`...
    """

    length: int
    channels: int
    sources: list["LayerInput"] = field(default_factory=list)
    apply: Callable[..., Tensor] = Tensor.clone
    span: int = 1
    stride: int = 1
    products: int = 0
    fills: list[float] = field(default_factory=list)

    @property
    def cost(self) -> int:
        """For each step, in multiply-adds."""
        return self.products + MOVE * self.channels


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A layer's steps in some order, as after padding or slicing. -1 stands for `fill`."""

    layer: Layer
    steps: Steps
    fill: float = 0.0

    @classmethod
    def of(cls, layer: Layer) -> "LayerInput":
        return cls(layer, np.arange(layer.length))

    @cached_property
    def padding(self) -> tuple[int, int] | None:
        """The steps of fill before and after the whole layer, if that is all there is to it."""
        left = int((self.steps >= 0).argmax())
        right = len(self.steps) - left - self.layer.length
        plain = np.pad(np.arange(self.layer.length), (left, max(0, right)), constant_values=-1)
        return (left, right) if np.array_equal(plain, self.steps) else None

    @property
    def is_whole(self) -> bool:
        return np.array_equal(self.steps, np.arange(self.layer.length))

    def places(self) -> Steps:
        """Return `steps`, with the fill as one of the layer's own."""
        if self.steps.min() >= 0:
            return self.steps
        if self.fill not in self.layer.fills:
            self.layer.fills.append(self.fill)
        own = self.layer.length + self.layer.fills.index(self.fill)
        return np.where(self.steps < 0, own, self.steps)


@dataclass(frozen=True)
class Axes:
    """Where a tensor of the model has its rows and its time; both may be merged in one axis.

    A layer's channels are all the other axes, flattened.
    """

    shape: torch.Size
    row: int
    time: int

    @cached_property
    def others(self) -> list[int]:
        return [size for k, size in enumerate(self.shape) if k not in (self.row, self.time)]

    def to_model(self, values: Tensor) -> Tensor:
        """View `(rows, steps, channels)` as the model has it."""
        values = values.unflatten(2, self.others) if self.others else values.squeeze(2)
        if self.row == self.time:
            return values.flatten(0, 1).movedim(0, self.row)
        return values.movedim((0, 1), (self.row, self.time))

    def to_layer(self, values: Tensor, n_rows: int) -> Tensor:
        """Do the reverse."""
        if self.row == self.time:
            values = values.movedim(self.row, 0)
        else:
            values = values.movedim((self.row, self.time), (0, 1))
        return values.reshape(n_rows, -1, math.prod(self.others)).contiguous()


@dataclass(frozen=True, eq=False)
class Readout:
    """What the head takes of a layer: its `sum` over time, its one `step`, or the `whole` of it.

    Attributes:
        scale: Of a sum.
        maximum_of: For a step that is a maximum over time, the layer that it is taken over.
        axes: Of a whole layer.
    """

    value: Traced
    layer: Layer
    kind: Literal["sum", "step", "whole"]
    scale: float = 1
    maximum_of: Layer | None = None
    axes: Axes | None = None

    def to_model(self, taken: Tensor) -> Tensor:
        if self.axes:
            return self.axes.to_model(taken)
        scaled = taken if self.scale == 1 else taken * self.scale
        return scaled.view(len(taken), *self.value.shape[1:])


@dataclass(frozen=True)
class Graph:
    """`layers` are in the order of work, and the first is the series.

    Attributes:
        first_global: The operation that made the head read a whole layer, if one did.
    """

    layers: list[Layer]
    readouts: list[Readout]
    head: list[Operation]
    output: Traced
    first_global: str

    @cached_property
    def cost(self) -> int:
        """Of a whole pass."""
        return sum(layer.cost * layer.length for layer in self.layers) + self.head_cost

    @cached_property
    def head_cost(self) -> int:
        """For one row. A head on pooled values costs next to nothing."""
        if not self.first_global:
            return 0
        total = sum(r.layer.length * r.layer.channels * MOVE for r in self.readouts if r.axes)
        for operation in (one for one in self.head if not one.function.is_view):
            size = max(value.shape.numel() for value in (*operation.inputs, *operation.results))
            total += (size * MOVE + products_of(operation)) // N_RECORDED
        return total

    @cached_property
    def _places(self) -> dict[LayerInput, Steps]:
        return {source: source.places() for layer in self.layers for source in layer.sources}

    def run(self, x: Tensor, wanted: Collection[Layer]) -> dict[Layer, Tensor]:
        """Return the `wanted` layers for series `(N, C, T)`. The others are dropped when done."""
        places = self._places
        values = {self.layers[0]: x.mT.contiguous()}
        last_use = {source.layer: layer for layer in self.layers for source in layer.sources}

        def read(source: LayerInput) -> Tensor:
            own = values[source.layer]
            if source.is_whole:
                return own
            if (ends := source.padding) is not None:
                return torch.nn.functional.pad(own, (0, 0, *ends), value=source.fill)
            steps = send(torch.from_numpy(places[source]), x.device)
            return with_fills(own, source.layer).index_select(1, steps)

        for layer in self.layers[1 : 1 + max(map(self.layers.index, wanted))]:
            values[layer] = layer.apply(*map(read, layer.sources))
            for done in {s.layer for s in layer.sources if last_use[s.layer] is layer} - {*wanted}:
                del values[done]
        return values

    def finish(self, taken: Sequence[Tensor]) -> Tensor:
        """Return the outputs, given what each readout takes."""
        n = len(taken[0])
        known = {r.value: r.to_model(one) for r, one in zip(self.readouts, taken, strict=True)}
        for operation in self.head:
            if operation.name in ("view", "_unsafe_view", "squeeze"):
                # With one row, a squeeze would take that axis too.
                [result] = operation.results
                [given] = operation.inputs
                known[result] = known[given].reshape(_resized(result.shape, n))
                continue
            sizes = {
                k: _resized(v, n) for k, v in operation.arguments.items() if k in ("size", "shape")
            }
            known.update(zip(operation.results, operation.run(known, **sizes), strict=True))
        return known[self.output]


def _resized(sizes: Sequence[int], n_rows: int) -> list[int]:
    """Return a recorded shape for another number of rows, which lie along its first axis."""
    if not sizes or sizes[0] % N_RECORDED:
        return list(sizes)
    return [sizes[0] // N_RECORDED * n_rows, *sizes[1:]]


def products_of(operation: Operation) -> int:
    """Return the multiply-adds of a recorded convolution or matrix product."""
    given = operation.arguments
    size = operation.results[0].shape.numel()
    if operation.name == "convolution":
        return int(size * given["weight"].shape[1:].numel())
    return int(size * given["mat2"].shape[-2]) if "mat2" in given else 0


def with_fills(values: Tensor, layer: Layer) -> Tensor:
    """Append the values that a layer is padded with, as further steps."""
    steps = [values.new_full((len(values), 1, layer.channels), fill) for fill in layer.fills]
    return torch.cat([values, *steps], 1)


@dataclass(frozen=True)
class ChangedSteps:
    """`width` steps of a layer, from `starts[s]` for an edit that starts at step s."""

    starts: Steps
    width: int

    @property
    def steps(self) -> Steps:
        return self.starts[:, None] + np.arange(self.width)

    def reach(self, source: LayerInput) -> tuple[Steps, Steps]:
        """Return the first and the last of the source's places that lie in this window."""
        n = len(source.steps)
        places = np.flatnonzero(source.steps >= 0)
        first = np.full(source.layer.length, n)
        last = np.full(source.layer.length, -1)
        np.minimum.at(first, source.steps[places], places)
        np.maximum.at(last, source.steps[places], places)
        return (
            sliding_window_view(first, self.width).min(1)[self.starts],
            sliding_window_view(last, self.width).max(1)[self.starts],
        )


def windows_of(graph: Graph, width: int) -> dict[Layer, ChangedSteps]:
    """Return each layer's window. It is as wide everywhere, so near an end it moves inwards."""
    series, *layers = graph.layers
    windows = {series: ChangedSteps(np.arange(series.length - width + 1), width)}
    for layer in layers:
        firsts, lasts = zip(*(windows[s.layer].reach(s) for s in layer.sources), strict=True)
        first = (-((layer.span - 1 - np.min(firsts, 0)) // layer.stride)).clip(min=0)
        last = (np.max(lasts, 0) // layer.stride).clip(max=layer.length - 1)
        widest = max(1, int((last - first).max()) + 1)
        windows[layer] = ChangedSteps(first.clip(max=layer.length - widest), widest)
    return windows


def cost_of(windows: dict[Layer, ChangedSteps]) -> int:
    """Return the multiply-adds for one edit."""
    return sum(layer.cost * window.width for layer, window in windows.items())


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
