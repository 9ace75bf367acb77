"""Draw a batch: group its rows by class, and make each group in one vectorised pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.data.definition import ClassDefinition, Definition
from xts_torch.data.normalization import fit_normalization
from xts_torch.data.parts import Signal
from xts_torch.data.placement import Layer, blank_canvas, series_on
from xts_torch.streams import Stream
from xts_torch.support.devices import send

Column = Literal["x", "twin", "mask", "background", "features"]

# Points made in one pass: what a CPU's cache holds, and what keeps a GPU busy.
_CPU_POINTS, _DEVICE_POINTS = 2**21, 2**26


@dataclass
class Group:
    """Samples of one class. Each column is `(B, C, T)`, and is made when first read."""

    definition: Definition
    spec: ClassDefinition
    stream: Stream
    dtype: torch.dtype

    @property
    def x(self) -> Tensor:
        return self._normalize(self._series)

    @property
    def twin(self) -> Tensor:
        return self._normalize(self.background)

    @property
    def mask(self) -> Tensor:
        canvas = self._blank(torch.bool)
        for layer in self._features.values():
            layer.mark(canvas)
        return series_on(canvas, self.definition)

    @property
    def background(self) -> Tensor:
        return series_on(self._background_canvas, self.definition)

    @property
    def features(self) -> Tensor:
        return self._with_features(self._blank(self.dtype))

    @property
    def layers(self) -> dict[str, Layer]:
        """Every part, under a name such as `feature_0`."""
        return self._signals | self._features

    @cached_property
    def _signals(self) -> dict[str, Layer]:
        return self._lay("signal", self.spec.signals)

    @cached_property
    def _features(self) -> dict[str, Layer]:
        return self._lay("feature", self.spec.features)

    @cached_property
    def _background_canvas(self) -> Tensor:
        canvas = self._blank(self.dtype)
        for layer in self._signals.values():
            layer.paint(canvas)
        return canvas

    @cached_property
    def _series(self) -> Tensor:
        return self._with_features(self._background_canvas.clone())

    @cached_property
    def _normalize(self) -> Callable[[Tensor], Tensor]:
        return fit_normalization(self._series, self.background, self.definition)

    def _with_features(self, canvas: Tensor) -> Tensor:
        for layer in self._features.values():
            layer.paint(canvas)
        return series_on(canvas, self.definition)

    def _lay(self, role: str, parts: Sequence[Signal]) -> dict[str, Layer]:
        return {
            f"{role}_{i}": Layer(part, self.definition, self.stream.fork(role, i), self.dtype)
            for i, part in enumerate(parts)
        }

    def _blank(self, dtype: torch.dtype) -> Tensor:
        return blank_canvas(self.stream, self.definition, dtype)


@dataclass
class Batch:
    """The samples at `indices`, whose classes are `definition.classes[kinds]`.

    Indices and classes stay on the host, so grouping by class never waits for the device.
    """

    definition: Definition
    key: tuple[int | str, ...]
    indices: NDArray[np.int64]
    kinds: NDArray[np.intp]
    device: torch.device
    dtype: torch.dtype

    def labels(self) -> Tensor:
        """Return `y`: each class's position among the sorted ids."""
        ids = [spec.id for spec in self.definition.classes]
        return self._send(np.argsort(np.argsort(ids))[self.kinds])

    def columns(self, *names: Column) -> list[Tensor]:
        """Return the named columns in the definition's layout."""
        last = self.definition.data_format == "channels_last"
        size = (self.definition.n_dimensions, self.definition.n_timesteps)
        shape = (len(self.indices), *(size[::-1] if last else size))
        columns = [
            torch.empty(shape, dtype=torch.bool if n == "mask" else self.dtype, device=self.device)
            for n in names
        ]
        for rows, group in self._groups():
            for name, column in zip(names, columns, strict=True):
                values = getattr(group, name).to(column.dtype)
                column.index_copy_(0, rows, values.mT if last else values)
        return columns

    def details(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each part's windows `(B, C, 2)` and drawn parameters `(B, C)`."""
        windows: dict[str, Tensor] = {}
        params: dict[str, Tensor] = {}
        blank = torch.zeros(len(self.indices), self.definition.n_dimensions, device=self.device)
        for rows, group in self._groups():
            for name, layer in group.layers.items():
                at = (rows[:, None, None], layer.channels)
                window = windows.setdefault(name, torch.stack([blank, blank], -1).long())
                window[..., 0][at], window[..., 1][at] = layer.start, layer.length
                for key, value in _drawn(layer.params):
                    table = params.setdefault(f"{name}.{key}", blank.to(group.dtype) + torch.nan)
                    table[at] = value.to(group.dtype)
        return windows, params

    def _groups(self) -> Iterator[tuple[Tensor, Group]]:
        order = np.argsort(self.kinds, kind="stable")
        rows, indices = self._send(np.stack([order, self.indices[order]]))
        keys = Stream.for_rows(indices, *self.key).keys
        points = _CPU_POINTS if self.device.type == "cpu" else _DEVICE_POINTS
        block = max(1, points // (self.definition.n_dimensions * self.definition.n_timesteps))
        dtype = torch.promote_types(self.dtype, torch.float32)
        end = 0
        for spec, count in zip(self.definition.classes, np.bincount(self.kinds), strict=False):
            begin, end = end, end + int(count)
            for first in range(begin, end, block):
                part = slice(first, min(first + block, end))
                yield rows[part], Group(self.definition, spec, Stream(keys[part]), dtype)

    def _send(self, values: NDArray[Any]) -> Tensor:
        return send(torch.from_numpy(values.astype(np.int64, copy=False)), self.device)


def _drawn(params: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in params.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from _drawn({f"{name}[{i}]": item for i, item in enumerate(value)})
