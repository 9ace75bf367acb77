"""A network as layers that are local in time, and a head on what is pooled from them."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.predict.incremental.recording import Operation, Traced

Steps = NDArray[np.int64]

_MOVE = 24  # multiply-adds that take as long as moving one number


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
        return self.products + _MOVE * self.channels


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A layer's steps in some order, as after padding or slicing. -1 stands for `fill`."""

    layer: Layer
    steps: Steps
    fill: float = 0.0

    @classmethod
    def of(cls, layer: Layer) -> "LayerInput":
        return cls(layer, np.arange(layer.length))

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
class Readout:
    """What the head takes of a layer: its sum over time by `scale`, or else its one step."""

    value: Traced
    layer: Layer
    scale: float | None = None


@dataclass(frozen=True)
class Graph:
    """`layers` are in the order of work, and the first is the series."""

    layers: list[Layer]
    readouts: list[Readout]
    head: list[Operation]
    output: Traced

    @property
    def cost(self) -> int:
        """Of a whole pass."""
        return sum(layer.cost * layer.length for layer in self.layers)

    def finish(self, pooled: list[Tensor]) -> Tensor:
        """Return the outputs, given `(rows, channels)` for each readout."""
        n, recorded = len(pooled[0]), self.output.shape[0]
        known = {
            readout.value: (one * readout.scale if readout.scale else one).view(
                n, *readout.value.shape[1:]
            )
            for readout, one in zip(self.readouts, pooled, strict=True)
        }
        for operation in self.head:
            sizes = {k: v for k, v in operation.arguments.items() if k in ("size", "shape")}
            resized = {k: [n, *v[1:]] for k, v in sizes.items() if v[:1] == [recorded]}
            known.update(zip(operation.results, operation.run(known, **resized), strict=True))
        return known[self.output]
