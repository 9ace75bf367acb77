"""Draw a batch: each distinct signal and feature in one vectorised pass over the rows it is in."""

import weakref
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.core.errors import choose
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import send
from xts_torch.data.base import normalize
from xts_torch.synthetic.arrangement import Arrangement
from xts_torch.synthetic.definition import Definition
from xts_torch.synthetic.distributions import Drawn
from xts_torch.synthetic.placement import Placement
from xts_torch.synthetic.processes import Process
from xts_torch.synthetic.signals import Feature, Signal

# Points made in one pass: what a CPU's cache holds, and what keeps a GPU busy.
_CPU_POINTS = 2**21
_DEVICE_POINTS = 2**26


@dataclass(frozen=True)
class _Slot:
    """A part that stands at the same position in the classes where `in_class` is True."""

    role: str
    position: int
    part: Signal
    in_class: NDArray[np.bool_]
    arranged: tuple[str, ...]  # what of its place is drawn together with the class's other parts
    shapes: dict[Any, Tensor] = field(default_factory=dict)  # kept by `Placement` between batches

    def __reduce__(self) -> tuple[Any, ...]:
        return _Slot, (self.role, self.position, self.part, self.in_class, self.arranged)


@dataclass(frozen=True)
class _DisjointGroup:
    """Parts that keep apart in the same way, in the classes where `in_class` is True."""

    what: str  # `start` or `first_channel`
    arrangement: Arrangement
    parts: dict[tuple[str, int], Feature]
    in_class: NDArray[np.bool_]


@dataclass(frozen=True)
class DrawingPlan:
    """A definition's parts in painting order. What classes have in common is drawn together."""

    definition: Definition
    slots: tuple[_Slot, ...]
    apart: tuple[_DisjointGroup, ...]

    @classmethod
    def of(cls, definition: Definition) -> "DrawingPlan":
        slots: dict[Hashable, _Slot] = {}
        apart: dict[Hashable, _DisjointGroup] = {}

        def nowhere() -> NDArray[np.bool_]:
            return np.zeros(len(definition.classes), dtype=bool)

        for k, spec in enumerate(definition.classes):
            windowed = spec.windowed
            moved = set()
            for what, arrangement in (
                ("start", spec.arrangement(definition.n_timesteps)),
                ("first_channel", spec.channel_arrangement(definition.n_dimensions)),
            ):
                if arrangement and arrangement.free:
                    moved |= {(what, *list(windowed)[place]) for place in arrangement.free}
                    sizes = (
                        (*name, *part.placement(), part.n_channels)
                        for name, part in windowed.items()
                    )
                    group = _DisjointGroup(what, arrangement, windowed, nowhere())
                    apart.setdefault((what, arrangement, *sizes), group).in_class[k] = True
            for role in ("signal", "decoy", "feature"):
                for position, part in enumerate(getattr(spec, f"{role}s")):
                    fields = dict(part) | {"function": part.function.kind}
                    arranged = tuple(sorted(m[0] for m in moved if m[1:] == (role, position)))
                    if spec.channels == "same" and role != "signal":
                        arranged += ("same",)
                    slot = _Slot(role, position, part, nowhere(), arranged)
                    key = (role, position, slot.arranged, *fields.values())
                    identity = _identity((*key, *part.function.params.items()))
                    slots.setdefault(identity, slot).in_class[k] = True
        in_order = sorted(slots.values(), key=lambda slot: slot.position)
        return cls(definition, tuple(in_order), tuple(apart.values()))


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

    plan: DrawingPlan
    key: tuple[int | str, ...]
    indices: NDArray[np.int64]
    kinds: NDArray[np.intp]
    device: torch.device
    dtype: torch.dtype
    split: str  # whose recordings to draw from

    def labels(self) -> Tensor:
        """Return `y`: each class's position among the sorted ids, or a regression's target."""
        definition = self.plan.definition
        if definition.process:
            y = self._process(slice(None)).y()
            return y.to(self.dtype) if y.is_floating_point() else y
        if definition.target is not None:
            name = choose("target", definition.target, definition.drawn_parameters)
            placements = _Block(self, slice(None)).placements
            for slot, placement in placements:
                if slot.role == "feature":
                    return cast(Tensor, placement.params[name]).flatten().to(self.dtype)
            return torch.empty(0, dtype=self.dtype, device=self.device)  # there are no rows
        ids = [spec.id for spec in definition.classes]
        return _send(np.argsort(np.argsort(ids))[self.kinds], self.device)

    def columns(self, *names: str) -> list[Tensor]:
        """Return the named columns in the definition's layout."""
        definition = self.plan.definition
        n = len(self.indices)
        points = _CPU_POINTS if self.device.type == "cpu" else _DEVICE_POINTS
        size = max(1, points // definition.n_points)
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
        for slot, placement in block.placements:
            name = f"{slot.role}_{slot.position}"
            at = placement.rows[:, None, None], placement.channels
            window = windows.setdefault(name, torch.stack([blank, blank], -1).long())
            window[..., 0][at] = placement.start
            window[..., 1][at] = placement.length
            for key, value in _drawn(placement.params):
                params.setdefault(f"{name}.{key}", blank + torch.nan)[at] = value.to(blank)
        return windows, params

    def _process(self, rows: slice) -> Process:
        definition = self.plan.definition
        ids = _send(self.indices[rows], self.device)
        assert definition.process_type
        dtype = torch.promote_types(self.dtype, torch.float32)
        return definition.process_type(
            Stream.for_rows(ids, *self.key), definition.n_timesteps, dtype
        )

    def _columns(self, rows: slice, names: tuple[str, ...]) -> list[Tensor]:
        block = self._process(rows) if self.plan.definition.process else _Block(self, rows)
        if not all(hasattr(block, name) for name in names):
            raise ValueError(
                f"{self.plan.definition.process} is a process and not a sum of components, so its "
                "series have no background or twin"
            )
        columns = [getattr(block, name)() for name in names]
        if self.plan.definition.data_format == "channels_last":
            columns = [column.mT.contiguous() for column in columns]
        return [c.to(self.dtype) if c.is_floating_point() else c for c in columns]


class _Block:
    """Rows of a batch that are made in one pass. Each column is a method that gives `(B, C, T)`."""

    def __init__(self, drawing: Drawing, rows: slice) -> None:
        self.settings = drawing.plan.definition
        self.device = drawing.device
        self.dtype = torch.promote_types(drawing.dtype, torch.float32)
        kinds = drawing.kinds[rows]
        self.split = drawing.split
        self.shape = torch.Size([len(kinds), self.settings.n_dimensions, self.settings.n_timesteps])
        keys = Stream.for_rows(_send(drawing.indices[rows], self.device), *drawing.key).keys
        starts: dict[tuple[str, str, int], Tensor] = {}
        for group in drawing.plan.apart:
            if (found := group.in_class[kinds].nonzero()[0]).size:
                self._arrange(group, _send(found, self.device), keys, starts)
        self.placements = []
        for slot in drawing.plan.slots:
            if (found := slot.in_class[kinds].nonzero()[0]).size:
                name = (slot.role, slot.position)
                own = _send(found, self.device)
                placement = self._placement(slot.part, name, own, keys, slot.shapes)
                for what in slot.arranged:
                    if what == "same":  # from the sample's own stream, which all parts share
                        n_places = self.shape[1] - slot.part.n_covered(self.shape[1]) + 1
                        shared = Stream(placement.stream.keys, ("channel",))
                        placement.first_channel = shared.below(n_places)
                        continue
                    drawn = starts[what, slot.role, slot.position].index_select(0, own)[:, None]
                    setattr(placement, what, drawn[..., None] if what == "start" else drawn)
                if slot.role != "signal":  # weakly, or a cycle would hold on to every batch
                    placement.background = partial(_Block._signals_of, weakref.proxy(self), own)
                self.placements.append((slot, placement))

    def x(self) -> Tensor:
        return self._normalised(with_features=True)

    def twin(self) -> Tensor:
        return self._normalised(with_features=False)

    def decoy_twin(self) -> Tensor:
        reference = self._paint("signal")
        canvas = self._paint("feature", self._paint("signal"))
        if self.settings.normalization != "background":
            reference = self._paint("feature", self._paint("decoy", reference))
        options = vars(self.settings.normalization_kwargs)
        normalize(
            self.settings.normalization, self._series(reference), self._series(canvas), **options
        )
        return self._series(canvas)

    def mask(self) -> Tensor:
        return self._marked("feature")

    def decoy_mask(self) -> Tensor:
        return self._marked("decoy") & ~self.mask()

    def background(self) -> Tensor:
        return self._series(self._paint("signal"))

    def features(self) -> Tensor:
        return self._series(self._paint("feature"))

    def decoys(self) -> Tensor:
        return self._series(self._paint("decoy"))

    def _placement(
        self,
        part: Signal,
        name: tuple[str, int],
        rows: Tensor,
        keys: Tensor,
        shapes: dict[Any, Any],
    ) -> Placement:
        stream = Stream(keys.index_select(0, rows), name)
        return Placement(
            part, self.settings, rows, stream, self.dtype, self.shape.numel(), shapes, self.split
        )

    def _arrange(
        self,
        group: _DisjointGroup,
        rows: Tensor,
        keys: Tensor,
        starts: dict[tuple[str, str, int], Tensor],
    ) -> None:
        """Note in `starts` where the group's windows begin in its `rows`."""
        placements = [
            self._placement(part, name, rows, keys, {}) for name, part in group.parts.items()
        ]

        def columns(values: list[int | Tensor]) -> Tensor:
            table = rows.new_empty(len(rows), len(values))
            for k, value in enumerate(values):
                table[:, k] = value.view(-1) if isinstance(value, Tensor) else value
            return table

        plan = group.arrangement
        names = list(group.parts)
        sizes = [
            placement.length if group.what == "start" else placement.part.n_covered(plan.n_steps)
            for placement in placements
        ]
        purpose = "windows" if group.what == "start" else "channels"
        pinned = columns([placements[place].start for place in plan.pinned])
        drawn = plan.draw(Stream(placements[0].stream.keys, (purpose,)), columns(sizes), pinned)
        for place, column in zip(plan.free, drawn.unbind(1), strict=True):
            starts.setdefault((group.what, *names[place]), torch.empty_like(keys)).index_copy_(
                0, rows, column
            )

    def _signals_of(self, rows: Tensor) -> Tensor:
        return self._signals.index_select(0, rows)

    @cached_property
    def _signals(self) -> Tensor:
        return self.background()

    def _marked(self, role: str) -> Tensor:
        canvas = self._blank(torch.bool)
        for slot, placement in self.placements:
            if slot.role == role:
                placement.mark(canvas)
        return self._series(canvas)

    def _normalised(self, with_features: bool) -> Tensor:
        """Return the series or its twin, under the series' own normalisation."""
        signals = self._paint("signal")
        if self.settings.normalization == "background":
            reference = signals
            canvas = self._paint("decoy", signals.clone())
            canvas = self._paint("feature", canvas) if with_features else canvas
        else:
            canvas = self._paint("decoy", signals)
            reference = self._paint("feature", canvas if with_features else canvas.clone())
        others = [] if reference is canvas else [self._series(canvas)]
        options = vars(self.settings.normalization_kwargs)
        normalize(self.settings.normalization, self._series(reference), *others, **options)
        return self._series(canvas)

    def _paint(self, role: str, canvas: Tensor | None = None) -> Tensor:
        for slot, placement in self.placements:
            if slot.role == role:
                canvas = placement.paint(canvas)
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
