"""From recorded operations to layers. Padding, slices and changes of layout cost nothing."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.predict.incremental.graph import Graph, Layer, LayerInput, Readout
from xts_torch.predict.incremental.kernels import Convolution, Pointwise, pooling, then
from xts_torch.predict.incremental.recording import Operation, Traced, UnsupportedError

# Pointwise, though not every release of torch tags them so.
_ACTIVATIONS = """_prelu_kernel celu elu gelu hardshrink hardsigmoid hardswish hardtanh leaky_relu
mish silu softplus softshrink threshold""".split()  # noqa: SIM905
_BATCH_NORMS = "native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm"
_RESHAPES = "view _unsafe_view _reshape_alias unsqueeze squeeze expand alias detach clone _to_copy"


@dataclass(frozen=True)
class _Series:
    """A value that still has time. Its rows are on axis 0, and its other axes have size 1.

    Attributes:
        channel: None if there is only one.
        exclusive: Nothing else reads its layer, which may therefore take on further work.
    """

    source: LayerInput
    time: int
    channel: int | None
    exclusive: bool = False

    @property
    def length(self) -> int:
        return len(self.source.steps)


def _require(condition: object, what: str) -> None:
    if not condition:
        raise UnsupportedError(what)


class _Lowering:
    def __init__(self, first: Traced, operations: list[Operation]) -> None:
        _, n_channels, n_steps = first.shape
        self.layers = [Layer(n_steps, n_channels)]
        self.series = {
            first: _Series(LayerInput.of(self.layers[0]), 2, 1 if n_channels > 1 else None)
        }
        self.readouts: list[Readout] = []
        self.head: list[Operation] = []
        self._pooled: set[Traced] = set()
        self._uses = Counter(value for operation in operations for value in operation.inputs)

    def take(self, operation: Operation) -> None:
        if self._pooled.issuperset(operation.inputs):
            self.head.append(operation)
            self._pooled.update(operation.results)
            return
        _require(self.series.keys() >= set(operation.inputs), "what is pooled goes back into time")
        rule = _RULES.get(operation.name)
        if torch.Tag.pointwise in operation.function.tags or operation.name in _ACTIVATIONS:
            rule = rule or _Lowering.pointwise
        if rule is None:
            raise UnsupportedError(f"{operation.name} is not known to be local in time")
        out, x = operation.results[0], self.series[operation.inputs[0]]
        if (series := rule(self, operation, x, operation.arguments)) is None:
            return
        if series.length == 1:
            self._read_out(out, self._own_layer(series))
        else:
            exclusive = series.exclusive and self._uses[out] == 1
            self.series[out] = dataclasses.replace(series, exclusive=exclusive)

    def reshape(self, operation: Operation, x: _Series, given: Any) -> _Series:
        """Axes of size 1 come and go, and nothing else changes."""
        before, after = operation.inputs[0], operation.results[0]
        old, new = ([k for k, n in enumerate(v.shape) if n > 1] for v in (before, after))
        same = [before.shape[k] for k in old] == [after.shape[k] for k in new]
        _require(same and new[0] == 0 and before.dtype == after.dtype, "axes are merged or cast")
        return _moved(x, dict(zip(old, new, strict=True)))

    def permute(self, operation: Operation, x: _Series, given: Any) -> _Series:
        order = list(range(len(operation.inputs[0].shape)))
        if "dims" in given:
            order = [order[k] for k in given["dims"]]
        else:
            a, b = given["dim0"], given["dim1"]
            order[a], order[b] = order[b], order[a]
        _require(order[0] == 0, "the rows leave the first axis")
        return _moved(x, {old: new for new, old in enumerate(order)})

    def slice(self, operation: Operation, x: _Series, given: Any) -> _Series:
        if operation.results[0].shape == operation.inputs[0].shape:
            return x
        axis, part = (
            _axis(operation, given["dim"]),
            slice(given["start"], given["end"], given["step"]),
        )
        if axis == x.channel:
            return self._pointwise(operation, x, [x], lambda values: values[..., part])
        _require(axis == x.time, "rows are sliced")
        layer, steps = x.source.layer, x.source.steps[part]
        if not (x.exclusive and x.source.is_whole and given["step"] == 1):
            return dataclasses.replace(x, source=dataclasses.replace(x.source, steps=steps))
        # As after a causal convolution: what is cut off need not be computed.
        read = slice(steps[0] * layer.stride, steps[-1] * layer.stride + layer.span)
        layer.sources = [dataclasses.replace(s, steps=s.steps[read]) for s in layer.sources]
        layer.length = len(steps)
        return dataclasses.replace(x, source=LayerInput.of(layer))

    def select(self, operation: Operation, x: _Series, given: Any) -> _Series:
        axis, index = _axis(operation, given["dim"]), given["index"]
        if axis == x.time:
            source = dataclasses.replace(x.source, steps=x.source.steps[[index]])
            return dataclasses.replace(x, source=source)
        if axis == x.channel:
            layer = self._layer([x.source], 1, lambda values: values[..., index, None])
            x = _Series(LayerInput.of(layer), x.time, None)
        _require(axis, "a row is picked")
        return _moved(x, {k: k - (k > axis) for k in range(len(operation.inputs[0].shape))})

    def pad(self, operation: Operation, x: _Series, given: Any) -> _Series:
        sizes, last = given.get("pad") or given["padding"], len(operation.inputs[0].shape) - 1
        pairs = {last - k // 2: sizes[k : k + 2] for k in range(0, len(sizes), 2)}
        left, right = pairs.pop(x.time, (0, 0))
        _require(not any(map(any, pairs.values())) and min(left, right) >= 0, "channels are padded")
        if operation.name == "constant_pad_nd":
            return dataclasses.replace(x, source=self._padded(x, left, right, given["value"]))
        mode: Any = "reflect" if operation.name == "reflection_pad1d" else "edge"
        steps = np.pad(x.source.steps, (left, right), mode)
        return dataclasses.replace(x, source=dataclasses.replace(x.source, steps=steps))

    def convolution(self, operation: Operation, x: _Series, given: Any) -> _Series:
        weight, (stride,), (padding,), (dilation,) = (
            given["weight"],
            *(given[name][-1:] for name in ("stride", "padding", "dilation")),
        )
        plain = (
            len(operation.inputs) == 1 and isinstance(weight, Tensor) and not given["transposed"]
        )
        _require(plain and weight.ndim == 3 and x.time == 2, "this convolution is not over time")
        kernel = Convolution(weight, given["bias"], stride, dilation, given["groups"])
        span = (weight.shape[-1] - 1) * dilation + 1
        source = self._padded(x, padding, padding, 0)
        layer = self._layer([source], len(weight), kernel, span, stride, weight.numel())
        return _Series(LayerInput.of(layer), 2, 1 if len(weight) > 1 else None, exclusive=True)

    def pool(self, operation: Operation, x: _Series, given: Any) -> _Series:
        """torch pools over time as over an image that is one pixel high."""
        size, stride = given["kernel_size"][-1], (given["stride"] or given["kernel_size"])[-1]
        padding, dilation = given["padding"][-1], given.get("dilation", [1])[-1]
        before, after = operation.inputs[0].shape, operation.results[0].shape
        flat = len(before) == 4 and before[2] == after[2] == given["kernel_size"][0] == 1
        _require(flat and x.time == 3, "this pooling is not over time")
        largest, span = operation.name != "avg_pool2d", (size - 1) * dilation + 1
        overhang = max(0, (after[-1] - 1) * stride + span - x.length - 2 * padding)
        evenly = not overhang and (not padding or given.get("count_include_pad"))
        _require(largest or (evenly and not given["divisor_override"]), "the divisor varies")
        source = self._padded(x, padding, padding + overhang, -math.inf if largest else 0)
        channels = x.source.layer.channels
        layer = self._layer(
            [source],
            channels,
            pooling(largest, size, stride, dilation),
            span,
            stride,
            8 * size * channels,
        )
        return dataclasses.replace(x, source=LayerInput.of(layer), exclusive=True)

    def batch_norm(self, operation: Operation, x: _Series, given: Any) -> _Series:
        fixed = len(operation.inputs) == 1 and not given.get("training") and not given.get("update")
        _require(fixed and x.time != 1, "this normalisation takes statistics over time")
        scale = (given["running_var"] + given.get("eps", given.get("epsilon"))).rsqrt()
        scale = scale if given["weight"] is None else scale * given["weight"]
        shift = (0 if given["bias"] is None else given["bias"]) - given["running_mean"] * scale
        layer = x.source.layer
        if x.exclusive and x.source.is_whole and isinstance(layer.apply, Convolution):
            layer.apply = layer.apply.scaled(scale, shift)
            return x
        return self._pointwise(
            operation, x, [x], lambda values: torch.addcmul(shift, values, scale)
        )

    def pointwise(self, operation: Operation, x: _Series, given: Any) -> _Series:
        shape, inputs = operation.results[0].shape, [self.series[v] for v in operation.inputs]
        aligned = all(len(value.shape) == len(shape) for value in operation.inputs)
        _require(aligned and len({(s.time, s.length) for s in inputs}) == 1, "axes are crossed")
        others = [k for k, n in enumerate(shape) if n > 1 and k not in (0, x.time)]
        _require(len(others) <= 1, "axes are crossed")

        def by_channel(argument: Any) -> Any:
            if not isinstance(argument, Tensor) or not argument.ndim:
                return argument
            sizes = (1,) * (len(shape) - argument.ndim) + argument.shape
            _require(sizes[0] == sizes[x.time] == 1, "a constant varies with time or with the row")
            return argument.flatten()

        kernel = Pointwise(operation.function, {k: by_channel(v) for k, v in given.items()})
        return self._pointwise(
            operation, dataclasses.replace(x, channel=next(iter(others), None)), inputs, kernel
        )

    def cat(self, operation: Operation, x: _Series, given: Any) -> _Series:
        axis, inputs = _axis(operation, given["dim"]), [self.series[v] for v in operation.inputs]
        alike = all(s.time == x.time and s.channel in (None, axis) for s in inputs)
        _require(
            alike and axis not in (0, x.time) and len(inputs) == len(given["tensors"]),
            "this joins no channels",
        )
        return self._pointwise(
            operation,
            dataclasses.replace(x, channel=axis),
            inputs,
            lambda *parts: torch.cat(parts, -1),
        )

    def reduce(self, operation: Operation, x: _Series, given: Any) -> _Series | None:
        """A mean, a sum or a maximum over all of time."""
        out, channels = operation.results[0], x.source.layer.channels
        axes = given.get("dim") if "output_size" not in given else [-1, -2]
        axes = [_axis(operation, k) for k in ([axes] if isinstance(axes, int) else axes or [0])]
        whole = x.time in axes and 0 not in axes and math.prod(out.shape[1:]) == channels
        _require(whole and out.dtype == operation.inputs[0].dtype, "this does not pool over time")
        if "max" not in operation.name:
            self._read_out(out, self._own_layer(x), 1 if operation.name == "sum" else 1 / x.length)
            return None
        # By blocks, so that an edit needs the maxima of some and not of every step.
        size = math.isqrt(x.length)
        source = self._padded(x, 0, -x.length % size, -math.inf)
        blocks = self._layer(
            [source], channels, pooling(True, size, size, 1), size, size, 8 * size * channels
        )
        amax = partial(torch.amax, dim=1, keepdim=True)
        self._read_out(
            out,
            self._layer(
                [LayerInput.of(blocks)],
                channels,
                amax,
                blocks.length,
                1,
                8 * blocks.length * channels,
            ),
        )
        return None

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

    def _own_layer(self, x: _Series) -> Layer:
        layer = x.source.layer
        return layer if x.source.is_whole else self._layer([x.source], layer.channels, Tensor.clone)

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
        self, operation: Operation, x: _Series, inputs: list[_Series], apply: Callable[..., Tensor]
    ) -> _Series:
        """Return a layer with the axes of `x`, whose step t needs only step t of each input."""
        out, layer = operation.results[0], x.source.layer
        channels = math.prod(out.shape[1:]) // x.length
        if len(inputs) == 1 and x.exclusive and x.source.is_whole and channels == layer.channels:
            layer.apply = then(layer.apply, apply)
        else:
            layer = self._layer([series.source for series in inputs], channels, apply)
        return _Series(
            LayerInput.of(layer), x.time, x.channel if channels > 1 else None, exclusive=True
        )

    def _read_out(self, value: Traced, layer: Layer, scale: float | None = None) -> None:
        self.readouts.append(Readout(value, layer, scale))
        self._pooled.add(value)


def _axis(operation: Operation, axis: int) -> int:
    return axis % len(operation.inputs[0].shape)


def _moved(x: _Series, places: dict[int, int]) -> _Series:
    channel = None if x.channel is None else places[x.channel]
    return dataclasses.replace(x, time=places[x.time], channel=channel)


_RULES: dict[str, Callable[[_Lowering, Operation, _Series, Any], _Series | None]] = {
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
        _Lowering.cat: "cat",
        _Lowering.reduce: "mean sum amax max _adaptive_avg_pool2d adaptive_max_pool2d",
    }.items()
    for name in names.split()
}


def lower(first: Traced, operations: list[Operation], last: Traced) -> Graph:
    """Return the graph of a recorded pass, or raise `UnsupportedError`."""
    lowering = _Lowering(first, operations)
    for operation in operations:
        lowering.take(operation)
    _require(last not in lowering.series, "the output is not pooled")
    return Graph(lowering.layers, lowering.readouts, lowering.head, last)
