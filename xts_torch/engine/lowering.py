"""From recorded operations to layers. Padding, slices and changes of layout cost nothing.

An operation that is not local in time begins the head, which then reads its input whole.
"""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.engine.graph import (
    N_RECORDED,
    AsRecorded,
    Axes,
    Convolution,
    Graph,
    Layer,
    LayerInput,
    Pointwise,
    Readout,
    pooling,
    products_of,
    then,
)
from xts_torch.engine.tracing import Operation, Traced, UnsupportedError

# Pointwise, though not every release of torch tags them so.
_ACTIVATIONS = """_prelu_kernel celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
mish silu softplus softshrink threshold _to_copy""".split()  # noqa: SIM905
_ACROSS_CHANNELS = """cat stack split split_with_sizes unbind glu addmm mm native_layer_norm
_softmax _log_softmax var std linalg_vector_norm"""
_BATCH_NORMS = "native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm"
_RESHAPES = "view _unsafe_view _reshape_alias unsqueeze squeeze expand alias detach clone"


@dataclass(frozen=True)
class _Series:
    """A value that still has time.

    Attributes:
        exclusive: Nothing else reads its layer, which may therefore take on further work.
    """

    source: LayerInput
    axes: Axes
    exclusive: bool = False

    @property
    def length(self) -> int:
        return len(self.source.steps)

    @property
    def channels(self) -> int:
        return self.source.layer.channels

    def with_steps(self, steps: Any) -> "_Series":
        return dataclasses.replace(self, source=dataclasses.replace(self.source, steps=steps))


def _require(condition: object) -> None:
    if not condition:
        raise UnsupportedError


class _Lowering:
    """Each rule takes an operation, its first input, its arguments and one of its results."""

    def __init__(self, first: Traced, operations: list[Operation]) -> None:
        _, n_channels, n_steps = first.shape
        self.layers = [Layer(n_steps, n_channels)]
        self.series = {first: _Series(LayerInput.of(self.layers[0]), Axes(first.shape, 0, 2))}
        self.readouts: list[Readout] = []
        self.head: list[Operation] = []
        self.first_global = ""
        self._in_head: set[Traced] = set()
        self._uses = Counter(value for operation in operations for value in operation.inputs)

    def take(self, operation: Operation) -> None:
        if self.series.keys() >= set(operation.inputs):
            with suppress(UnsupportedError):
                return self._take_local(operation)
        for value in operation.inputs:
            self.read_whole(value, operation.name)
        self.head.append(operation)
        return self._in_head.update(operation.results)

    def read_whole(self, value: Traced, reason: str) -> None:
        if value not in self._in_head:
            x = self.series[value]
            self.first_global = self.first_global or reason
            self._read_out(Readout(value, self._own_layer(x), "whole", axes=x.axes))

    def _take_local(self, operation: Operation) -> None:
        rule = _RULES.get(operation.name)
        if torch.Tag.pointwise in operation.function.tags or operation.name in _ACTIVATIONS:
            rule = rule or _Lowering.pointwise
        used = [out for out in operation.results if self._uses[out]] or operation.results[:1]
        _require(rule and (used == operation.results[:1] or rule is _Lowering.across_channels))
        assert rule is not None
        for out in used:
            series = rule(
                self, operation, self.series[operation.inputs[0]], operation.arguments, out
            )
            if series and series.length == 1:
                _require(series.axes.row == 0)
                self._read_out(Readout(out, self._own_layer(series), "step"))
            elif series:
                exclusive = series.exclusive and self._uses[out] == 1
                axes = dataclasses.replace(series.axes, shape=out.shape)
                self.series[out] = _Series(series.source, axes, exclusive)

    def reshape(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        """The other axes may be split or joined. Rows and time may be merged, as Linear does."""
        old = x.axes
        new = out.shape
        _require(old.shape.numel() == new.numel())
        before_row = old.shape[: old.row].numel()
        before_time = (
            N_RECORDED * before_row if old.row == old.time else old.shape[: old.time].numel()
        )
        axes = {(new[:k].numel(), size): k for k, size in enumerate(new)}
        row = axes.get((before_row, N_RECORDED))
        time = axes.get((before_time, x.length))
        if (row is None or time is None) and before_time == N_RECORDED * before_row:
            row = time = axes.get((before_row, N_RECORDED * x.length))
        if row is None or time is None:
            raise UnsupportedError
        return dataclasses.replace(x, axes=Axes(new, row, time))

    def permute(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        order = list(range(len(out.shape)))
        if "dims" in given:
            order = [order[k] for k in given["dims"]]
        else:
            a = given["dim0"]
            b = given["dim1"]
            order[a], order[b] = order[b], order[a]
        axes = Axes(out.shape, order.index(x.axes.row), order.index(x.axes.time))
        others = [k for k in order if k not in (x.axes.row, x.axes.time) and x.axes.shape[k] > 1]
        if others == sorted(others):
            return dataclasses.replace(x, axes=axes)
        return self._as_recorded(operation, out, axes)

    def slice(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        if out.shape == x.axes.shape:
            return x
        if not _is_time(x, given["dim"]):
            return self.across_channels(operation, x, given, out)
        layer = x.source.layer
        steps = x.source.steps[given["start"] : given["end"] : given["step"]]
        if not (x.exclusive and x.source.is_whole and given["step"] == 1):
            return x.with_steps(steps)
        # As after a causal convolution: what is cut off need not be computed.
        read = slice(steps[0] * layer.stride, steps[-1] * layer.stride + layer.span)
        layer.sources = [dataclasses.replace(s, steps=s.steps[read]) for s in layer.sources]
        layer.length = len(steps)
        return dataclasses.replace(x, source=LayerInput.of(layer))

    def select(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        if _is_time(x, given["dim"]):
            return x.with_steps(x.source.steps[[given["index"]]])
        return self.across_channels(operation, x, given, out)

    def pad(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        sizes = given.get("pad") or given["padding"]
        last = len(out.shape) - 1
        pairs = {last - k // 2: sizes[k : k + 2] for k in range(0, len(sizes), 2)}
        left, right = pairs.pop(x.axes.time, (0, 0))
        _require(
            not any(map(any, pairs.values())) and min(left, right) >= 0 and _is_time(x, x.axes.time)
        )
        if operation.name == "constant_pad_nd":
            return dataclasses.replace(x, source=self._padded(x, left, right, given["value"]))
        mode: Any = "reflect" if operation.name.startswith("reflection") else "edge"
        return x.with_steps(np.pad(x.source.steps, (left, right), mode))

    def convolution(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        weight = given["weight"]
        _require(
            len(operation.inputs) == 1 and isinstance(weight, Tensor) and not given["transposed"]
        )
        _require(x.axes.row == 0 and x.axes.time > 1)
        axis = x.axes.time - 2
        stride, padding, dilation = (
            _by_axis(given[k], weight.ndim - 2) for k in ("stride", "padding", "dilation")
        )
        span = (weight.shape[2 + axis] - 1) * dilation[axis] + 1
        source = self._padded(x, padding[axis], padding[axis], 0)
        if weight.ndim > 3:
            padding[axis] = 0
            axes = Axes(out.shape, 0, x.axes.time)
            return self._as_recorded(
                operation, out, axes, [source], span, stride[axis], padding=padding
            )
        kernel = Convolution(weight, given["bias"], stride[0], dilation[0], given["groups"])
        layer = self._layer([source], len(weight), kernel, span, stride[0], weight.numel())
        return _Series(LayerInput.of(layer), x.axes, exclusive=True)

    def pool(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        """torch pools over time as over an image that is one pixel high."""
        sizes, strides = (
            _by_axis(v, 2) for v in (given["kernel_size"], given["stride"] or given["kernel_size"])
        )
        size = sizes[1]
        stride = strides[1]
        padding = given["padding"][-1]
        dilation = given.get("dilation", [1])[-1]
        flat = len(out.shape) == 4 and x.axes.shape[2] == out.shape[2] and sizes[0] == 1
        _require(flat and (x.axes.row, x.axes.time) == (0, 3))
        largest = operation.name != "avg_pool2d"
        span = (size - 1) * dilation + 1
        overhang = max(0, (out.shape[-1] - 1) * stride + span - x.length - 2 * padding)
        evenly = not overhang and (not padding or given.get("count_include_pad"))
        _require(largest or (evenly and not given["divisor_override"]))
        source = self._padded(x, padding, padding + overhang, -math.inf if largest else 0)
        layer = self._pooled(source, largest, size, stride, dilation)
        return _Series(LayerInput.of(layer), x.axes, exclusive=True)

    def batch_norm(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        fixed = len(operation.inputs) == 1 and not given.get("training") and not given.get("update")
        _require(fixed and 1 not in (x.axes.row, x.axes.time))
        scale = (given["running_var"] + given.get("eps", given.get("epsilon"))).rsqrt()
        scale = scale if given["weight"] is None else scale * given["weight"]
        shift = (0 if given["bias"] is None else given["bias"]) - given["running_mean"] * scale
        scale, shift = (
            _by_channel(v.view(-1, *[1] * (len(out.shape) - 2)), x.axes) for v in (scale, shift)
        )
        layer = x.source.layer
        if x.exclusive and x.source.is_whole and isinstance(layer.apply, Convolution):
            layer.apply = layer.apply.scaled(scale, shift)
            return x
        return self._pointwise([x], x.axes, lambda values: torch.addcmul(shift, values, scale))

    def pointwise(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        axes = dataclasses.replace(x.axes, shape=out.shape)
        inputs = self._aligned(operation)
        _require(len(x.axes.shape) == len(out.shape))
        constants = {
            k: _by_channel(v, axes) for k, v in given.items() if isinstance(v, Tensor) and v.ndim
        }
        if any(one.channels not in (1, math.prod(axes.others)) for one in inputs):
            return self._as_recorded(operation, out, axes)
        return self._pointwise(inputs, axes, Pointwise(operation.function, given | constants))

    def across_channels(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series:
        """Work along other axes than the rows and time, as a gate, a norm or a Linear does."""
        old = x.axes
        n_axes = len(x.axes.shape)
        if "mat2" in given:
            by_weights = operation.inputs == [given.get("mat1", given["self"])]
            _require(by_weights and ("mat1" not in given or given["self"].ndim == 1))
            dims = [n_axes - 1]
        elif "normalized_shape" in given:
            dims = list(range(n_axes - len(given["normalized_shape"]), n_axes))
        else:
            dims = _listed(
                given.get("dim"), len(out.shape) if operation.name == "stack" else n_axes
            )
        _require(len(given.get("tensors", operation.inputs)) == len(self._aligned(operation)))
        if operation.name == "stack":
            return self._as_recorded(
                operation, out, Axes(out.shape, *(k + (k >= dims[0]) for k in (old.row, old.time)))
            )
        _require(old.row not in dims and old.time not in dims)
        gone = dims if len(out.shape) < n_axes else []
        row, time = (k - sum(dim < k for dim in gone) for k in (old.row, old.time))
        return self._as_recorded(operation, out, Axes(out.shape, row, time))

    def reduce(self, operation: Operation, x: _Series, given: Any, out: Traced) -> _Series | None:
        """A mean, a sum or a maximum over all of time."""
        dims = _listed([-1, -2] if "output_size" in given else given.get("dim"), len(x.axes.shape))
        if x.axes.time not in dims and "output_size" not in given:
            return self.across_channels(operation, x, given, out)
        _require(x.axes.row == 0 and 0 not in dims and x.axes.time in dims)
        _require(out.shape[1:].numel() == x.channels and out.dtype == operation.inputs[0].dtype)
        _require(set(given.get("output_size", [1])) == {1} and out.dtype.is_floating_point)
        own = self._own_layer(x)
        if "max" not in operation.name:
            self._read_out(Readout(out, own, "sum", 1 if operation.name == "sum" else 1 / x.length))
            return None
        # By blocks, so that an edit needs the maxima of some and not of every step.
        size = math.isqrt(x.length)
        whole = _Series(LayerInput.of(own), x.axes)
        blocks = self._pooled(self._padded(whole, 0, -x.length % size, -math.inf), True, size, size)
        top = self._pooled(LayerInput.of(blocks), True, blocks.length, 1)
        self._read_out(Readout(out, top, "step", maximum_of=own))
        return None

    def _aligned(self, operation: Operation) -> list[_Series]:
        """Return the inputs, if they all have their rows and their time in the same places."""
        inputs = [self.series[value] for value in operation.inputs]
        _require(len({(len(x.axes.shape), x.axes.row, x.axes.time, x.length) for x in inputs}) == 1)
        return inputs

    def _as_recorded(
        self,
        operation: Operation,
        out: Traced,
        axes: Axes,
        sources: list[LayerInput] | None = None,
        span: int = 1,
        stride: int = 1,
        **changes: Any,
    ) -> _Series:
        """Return a layer that runs the operation itself, on a stretch of steps."""
        inputs = [self.series[value] for value in operation.inputs]
        kernel = AsRecorded(operation, [x.axes for x in inputs], out, axes, changes)
        layer = self._layer(
            sources or [x.source for x in inputs], math.prod(axes.others), kernel, span, stride
        )
        layer.products = products_of(operation) // (N_RECORDED * layer.length)
        return _Series(LayerInput.of(layer), axes, exclusive=not operation.function.is_view)

    def _layer(
        self,
        sources: list[LayerInput],
        channels: int,
        apply: Callable[..., Tensor],
        span: int = 1,
        stride: int = 1,
        products: int = 0,
    ) -> Layer:
        length = (len(sources[0].steps) - span) // stride + 1
        self.layers.append(Layer(length, channels, sources, apply, span, stride, products))
        return self.layers[-1]

    def _pooled(
        self, source: LayerInput, largest: bool, size: int, stride: int, dilation: int = 1
    ) -> Layer:
        kernel = pooling(largest, size, stride, dilation)
        channels = source.layer.channels
        return self._layer(
            [source], channels, kernel, (size - 1) * dilation + 1, stride, 8 * size * channels
        )

    def _own_layer(self, x: _Series) -> Layer:
        return (
            x.source.layer
            if x.source.is_whole
            else self._layer([x.source], x.channels, Tensor.clone)
        )

    def _padded(self, x: _Series, left: int, right: int, fill: float) -> LayerInput:
        source = x.source
        if not left + right:
            return source
        if source.steps.min() < 0 and source.fill != fill:
            source = LayerInput.of(self._own_layer(x))
        return LayerInput(
            source.layer, np.pad(source.steps, (left, right), constant_values=-1), fill
        )

    def _pointwise(
        self, inputs: list[_Series], axes: Axes, apply: Callable[..., Tensor]
    ) -> _Series:
        """Return a layer whose step t needs only step t of each input."""
        x = inputs[0]
        channels = math.prod(axes.others)
        layer = inputs[0].source.layer
        if len(inputs) == 1 and x.exclusive and x.source.is_whole and channels == layer.channels:
            layer.apply = then(layer.apply, apply)
        else:
            layer = self._layer([series.source for series in inputs], channels, apply)
        return _Series(LayerInput.of(layer), axes, exclusive=True)

    def _read_out(self, readout: Readout) -> None:
        self.readouts.append(readout)
        self._in_head.add(readout.value)


def _is_time(x: _Series, axis: int) -> bool:
    return axis % len(x.axes.shape) == x.axes.time != x.axes.row


def _listed(dims: int | Sequence[int] | None, n_axes: int) -> list[int]:
    """Return the axes that an argument `dim` names; an empty one names all."""
    return [k % n_axes for k in ([dims] if isinstance(dims, int) else dims or range(n_axes))]


def _by_axis(sizes: Sequence[int], n_axes: int) -> list[int]:
    return list(sizes) * (n_axes // len(sizes))


def _by_channel(constant: Tensor, axes: Axes) -> Tensor:
    """Return a constant that broadcasts to the model's tensor as one for a layer's channels."""
    constant = constant[(None,) * (len(axes.shape) - constant.ndim)]
    _require(constant.shape[axes.row] == constant.shape[axes.time] == 1)
    sizes = [1 if k in (axes.row, axes.time) else size for k, size in enumerate(axes.shape)]
    return constant.expand(sizes).flatten()


_RULES: dict[str, Callable[[_Lowering, Operation, _Series, Any, Traced], _Series | None]] = {
    name: rule
    for rule, names in {
        _Lowering.reshape: _RESHAPES,
        _Lowering.permute: "permute transpose",
        _Lowering.slice: "slice",
        _Lowering.select: "select",
        _Lowering.pad: "constant_pad_nd reflection_pad1d replication_pad1d",
        _Lowering.convolution: "convolution",
        _Lowering.pool: "avg_pool2d max_pool2d max_pool2d_with_indices",
        _Lowering.batch_norm: _BATCH_NORMS,
        _Lowering.across_channels: _ACROSS_CHANNELS,
        _Lowering.reduce: "mean sum amax max _adaptive_avg_pool2d adaptive_max_pool2d",
    }.items()
    for name in names.split()
}


def lower(first: Traced, operations: list[Operation], last: Traced) -> Graph:
    """Return the graph of a recorded pass."""
    lowering = _Lowering(first, operations)
    for operation in operations:
        lowering.take(operation)
    lowering.read_whole(last, "the output")
    return Graph(lowering.layers, lowering.readouts, lowering.head, last, lowering.first_global)
