"""Draw a batch: each distinct signal and feature in one vectorised pass over the rows it is in."""

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.data.definition import Definition
from xts_torch.data.distributions import Drawn
from xts_torch.data.normalization import normalize
from xts_torch.data.parts import Signal
from xts_torch.data.placement import Layer
from xts_torch.streams import Stream
from xts_torch.support.devices import send

Column = Literal["x", "twin", "mask", "background", "features"]

# Points made in one pass: what a CPU's cache holds, and what keeps a GPU busy.
_CPU_POINTS, _DEVICE_POINTS = 2**21, 2**26


@dataclass(frozen=True)
class _Slot:
    """A part that stands at the same position in the classes where `in_class` is True."""

    role: Literal["signal", "feature"]
    position: int
    part: Signal
    in_class: NDArray[np.bool_]
    shapes: dict[Any, Tensor] = field(default_factory=dict)  # kept by `Layer` between batches

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.role, self.position, self.part, self.in_class)


@dataclass(frozen=True)
class Recipe:
    """A definition's parts in painting order. What classes have in common is drawn together."""

    definition: Definition
    slots: tuple[_Slot, ...]

    @classmethod
    def of(cls, definition: Definition) -> "Recipe":
        slots: dict[Hashable, _Slot] = {}
        for k, spec in enumerate(definition.classes):
            for role in ("signal", "feature"):
                for position, part in enumerate(getattr(spec, f"{role}s")):
                    fields = dict(part) | {"function": part.function.kind}
                    key = _identity(
                        (role, position, *fields.values(), *part.function.params.items())
                    )
                    unused = np.zeros(len(definition.classes), dtype=bool)
                    slots.setdefault(key, _Slot(role, position, part, unused)).in_class[k] = True
        return cls(definition, tuple(sorted(slots.values(), key=lambda slot: slot.position)))


def _identity(value: Any) -> Hashable:
    """Compare plain values by content, and a user's own objects by identity."""
    if isinstance(value, tuple):
        return tuple(map(_identity, value))
    return value if isinstance(value, str | int | float | Drawn) else ("id", id(value))


@dataclass(frozen=True)
class Drawing:
    """The samples at `indices`, whose classes are `definition.classes[kinds]`.

    Indices and classes stay on the host, so picking a class's rows never waits for the device.
    """

    recipe: Recipe
    key: tuple[int | str, ...]
    indices: NDArray[np.int64]
    kinds: NDArray[np.intp]
    device: torch.device
    dtype: torch.dtype

    def labels(self) -> Tensor:
        """Return `y`: each class's position among the sorted ids."""
        ids = [spec.id for spec in self.recipe.definition.classes]
        return _send(np.argsort(np.argsort(ids))[self.kinds], self.device)

    def columns(self, *names: Column) -> list[Tensor]:
        """Return the named columns in the definition's layout."""
        definition, n = self.recipe.definition, len(self.indices)
        points = _CPU_POINTS if self.device.type == "cpu" else _DEVICE_POINTS
        size = max(1, points // (definition.n_dimensions * definition.n_timesteps))
        columns = self._columns(slice(size), names)
        if n <= size:
            return columns
        whole = [column.new_empty(n, *column.shape[1:]) for column in columns]
        for first in range(0, n, size):
            rows = slice(first, first + size)
            for column, part in zip(
                whole, self._columns(rows, names) if first else columns, strict=True
            ):
                column[rows] = part
        return whole

    def details(self) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Return each part's windows `(B, C, 2)` and drawn parameters `(B, C)`."""
        windows: dict[str, Tensor] = {}
        params: dict[str, Tensor] = {}
        block = _Block(self, slice(None))
        blank = torch.zeros(block.shape[:2], dtype=block.dtype, device=self.device)
        for slot, layer in block.layers:
            name, at = f"{slot.role}_{slot.position}", (layer.rows[:, None, None], layer.channels)
            window = windows.setdefault(name, torch.stack([blank, blank], -1).long())
            window[..., 0][at], window[..., 1][at] = layer.start, layer.length
            for key, value in _drawn(layer.params):
                params.setdefault(f"{name}.{key}", blank + torch.nan)[at] = value.to(blank)
        return windows, params

    def _columns(self, rows: slice, names: tuple[Column, ...]) -> list[Tensor]:
        block = _Block(self, rows)
        columns = [getattr(block, name)() for name in names]
        if self.recipe.definition.data_format == "channels_last":
            columns = [column.mT.contiguous() for column in columns]
        return [c.to(self.dtype) if c.is_floating_point() else c for c in columns]


class _Block:
    """Rows of a batch that are made in one pass. Each column is a method that gives `(B, C, T)`."""

    def __init__(self, drawing: Drawing, rows: slice) -> None:
        self.settings, self.device = drawing.recipe.definition, drawing.device
        self.dtype = torch.promote_types(drawing.dtype, torch.float32)
        kinds = drawing.kinds[rows]
        self.shape = torch.Size([len(kinds), self.settings.n_dimensions, self.settings.n_timesteps])
        keys = Stream.for_rows(_send(drawing.indices[rows], self.device), *drawing.key).keys
        self.layers = []
        for slot in drawing.recipe.slots:
            if (found := slot.in_class[kinds].nonzero()[0]).size:
                own = _send(found, self.device)
                stream = Stream(keys.index_select(0, own), (slot.role, slot.position))
                layer = Layer(
                    slot.part,
                    self.settings,
                    own,
                    stream,
                    self.dtype,
                    self.shape.numel(),
                    slot.shapes,
                )
                self.layers.append((slot, layer))

    def x(self) -> Tensor:
        if self.settings.normalization == "background":
            return self._with_twin()[0]
        series = self._series(self._paint("feature", self._paint("signal")))
        normalize(self.settings, series)
        return series

    def twin(self) -> Tensor:
        return self._with_twin()[1]

    def mask(self) -> Tensor:
        canvas = self._blank(torch.bool)
        for slot, layer in self.layers:
            if slot.role == "feature":
                layer.mark(canvas)
        return self._series(canvas)

    def background(self) -> Tensor:
        return self._series(self._paint("signal"))

    def features(self) -> Tensor:
        return self._series(self._paint("feature"))

    def _with_twin(self) -> tuple[Tensor, Tensor]:
        canvas = self._paint("signal")
        pair = self._series(self._paint("feature", canvas.clone())), self._series(canvas)
        normalize(
            self.settings, *(pair[::-1] if self.settings.normalization == "background" else pair)
        )
        return pair

    def _paint(self, role: str, canvas: Tensor | None = None) -> Tensor:
        for slot, layer in self.layers:
            if slot.role == role:
                canvas = layer.paint(canvas)
        return self._blank(self.dtype) if canvas is None else canvas

    def _blank(self, dtype: torch.dtype) -> Tensor:
        return torch.zeros(self.shape.numel() + 1, dtype=dtype, device=self.device)

    def _series(self, canvas: Tensor) -> Tensor:
        return canvas[:-1].view(self.shape)


def _send(values: NDArray[Any], device: torch.device) -> Tensor:
    return send(torch.from_numpy(values.astype(np.int64, copy=False)), device)


def _drawn(params: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
    for name, value in params.items():
        if isinstance(value, Tensor):
            yield name, value
        elif isinstance(value, tuple):
            yield from _drawn({f"{name}[{i}]": item for i, item in enumerate(value)})
