"""A part that lies at another place in each series, and the search for its pattern."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import conv1d

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.schema import Count
from xts_torch.core.tensors import as_tensor, median, send
from xts_torch.parts.base import Channels, Drawing, Part, Sides
from xts_torch.parts.joins import pasted
from xts_torch.parts.series import Series, Signal

_N_SERIES, _N_SOURCES = 32, 6  # of each side, to judge a pattern by; and to take patterns from
_MOST_PRODUCTS = 5e8  # that trying the patterns of one width may take
_TELLING = 0.5  # the gap between two sides' matches that the best of many patterns has by chance
_IN_PLACE = 0.75  # of the series; an event that so many have at one place is a stretch


@dataclass(frozen=True)
class Event(Part, kind="event"):
    """The best match of a pattern, wherever it lies, such as a spike or a burst.

    The other series' match moves in at its own place, and the receiver's own match is covered.

    Args:
        width: The event's number of steps.
        channels: Their positions or names. None is all of them.
        pattern: `(width,)`, or one row for each of the channels. The best match is the window that
            has the largest product with it, once the series' mean is taken off. If it is None,
            `diagnose` finds it.
        either_sign: Whether the pattern also matches upside down, as a bump that points up in one
            class and down in the other.

    Examples:
        >>> x, other = torch.tensor([[0.0, 9, 0, 1, 0, 1], [1, 0, 1, 0, 8, 0]])
        >>> Event(1, pattern=[1]).swap(x, other)
        tensor([0., 0., 0., 1., 8., 1.])
    """

    width: int
    channels: Channels = None
    pattern: Any = field(default=None, repr=False)
    either_sign: bool = field(default=False, repr=False, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("width", Count)
        self._check("either_sign", bool)
        if self.pattern is None:
            return
        rows = torch.atleast_2d(as_tensor(self.pattern)).cpu().double()
        if rows.shape[1:] != (self.width,) or not rows.isfinite().all():
            raise DefinitionError(
                f"expected {self.width} numbers for each channel, got shape {tuple(rows.shape)}",
                ("pattern",),
            )
        object.__setattr__(self, "pattern", tuple(map(tuple, rows.tolist())))

    @cached_property
    def _weights(self) -> Tensor:
        if self.pattern is None:
            raise ValueError(
                f"{self} has no pattern yet. Give it pattern=, or take the event that diagnose "
                "finds: diagnose(model, data, regions=event).findings[0].region"
            )
        return torch.tensor(self.pattern, dtype=torch.float64, device="cpu")

    def _window(self, signal: Signal) -> Tensor:
        """Mark the best match in each series, as `(N, 1, T)`."""
        x = signal.centred()
        weights = send(self._weights, x.device).to(x.dtype).expand(x.shape[1], -1)
        matches = conv1d(x, weights[None])
        if self.either_sign:
            matches = matches.abs()
        if signal.real is not None:
            is_recorded = signal.real.any(1, keepdim=True).unfold(-1, self.width, 1).any(-1)
            matches = matches.where(is_recorded, -torch.inf)
        offsets = torch.arange(x.shape[-1], device=x.device) - matches.argmax(-1, keepdim=True)
        return (offsets >= 0) & (offsets < self.width)

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        return pasted(own.x, other.x, self._window(own) | self._window(other))

    def _inside(self, series: Series) -> Tensor:
        return self._window(self.of(series).signal())

    def on(self, channels: Sequence[int], series: Series) -> Part:
        places = self.places(series)
        pattern = [self.pattern[places.index(k)] for k in channels]
        return replace(self, channels=channels, pattern=pattern)

    def require_fit(self, series: Series) -> None:
        super().require_fit(series)
        if self.width > series.n_steps:
            raise ValueError(f"{self}: the series have only {series.n_steps} steps")
        if self.pattern and len(self.pattern) not in (1, len(self.places(series))):
            raise ValueError(
                f"{self}: the pattern has {len(self.pattern)} rows, and the event has "
                f"{len(self.places(series))} channel(s)"
            )

    @property
    def is_complete(self) -> bool:
        return self.pattern is not None

    def completed(self, sides: Sides) -> Part:
        return self if self.is_complete else max(self._telling(sides), key=lambda one: one[0])[1]

    def candidates(self, sides: Sides) -> list["Event"]:
        """Internal: return the events that one side has more of, and that lie at many places."""
        found = zip(self._telling(sides), (sides.own, sides.other), strict=True)
        events = [event for (gap, event), side in found if gap > _TELLING and event._moves(side)]
        if len(events) == 2:  # each side has one of its own, which may be the other's upside down
            events.append(replace(events[0], either_sign=True))
        return events

    def _moves(self, series: Series) -> bool:
        starts = self._starts(series).cpu()
        return bool(((starts - median(starts)).abs() <= self.width / 2).float().mean() < _IN_PLACE)

    def _telling(self, sides: Sides) -> list[tuple[float, "Event"]]:
        own, other = (
            self.of(side[:_N_SERIES]).signal().centred() for side in (sides.own, sides.other)
        )
        unit = torch.cat([own, other]).std((0, 2), keepdim=True)
        unit = unit.where(unit > 0, 1)
        found = [
            _telling_pattern(a / unit, b / unit, self.width)
            for a, b in ((own, other), (other, own))
        ]
        return [(gap, replace(self, pattern=pattern / unit[0])) for gap, pattern in found]

    def merged(self, other: Part, series: Series) -> Part | None:
        if not isinstance(other, Event):
            return None
        overlap = (self._inside(series) & other._inside(series)).any(-1).float().mean()
        return max(self, other, key=lambda event: event.width) if overlap > 0.35 else None

    def describe(self, names: Names) -> str:
        width = names.duration(self.width)
        return f"a moving event of up to {width}{self._where(names, 'in')}"

    def _starts(self, series: Series) -> Tensor:
        return self._inside(series).to(torch.uint8).argmax(-1)[:, 0]

    def quantities(self, series: Series) -> dict[str, Tensor]:
        starts = self._starts(series).view(-1, 1, 1)
        return super().quantities(series) | {"the step at which it starts": starts}

    def drawing(self, series: Series) -> Drawing:
        return Drawing(self.of(series).x, self._inside(series))


def _telling_pattern(own: Tensor, other: Tensor, width: int) -> tuple[float, Tensor]:
    """Return the window of `own` whose best match tells the sides apart most, and by how much."""
    windows = own[:_N_SOURCES].unfold(-1, width, max(1, width // 4)).transpose(1, 2).flatten(0, 1)
    cost = (own.numel() + other.numel()) * width
    n_tried = int(min(64, max(2, _MOST_PRODUCTS / cost / 3)))
    shapes = windows - windows.mean(-1, keepdim=True)
    # A bump has large values, a spike is far from its window's mean, and a burst has large steps.
    patterns = torch.cat(
        [
            source[size.square().sum((1, 2)).argsort(descending=True, stable=True)[:n_tried]]
            for source, size in ((windows, windows), (shapes, shapes), (shapes, shapes.diff()))
        ]
    )
    _, best, places = _best(patterns, own, other)
    # The mean of its matches has less noise.
    steps = places[:, None, None] + torch.arange(width, device=own.device)
    mean = own.take_along_dim(steps, -1).mean(0)
    gap, best, _ = _best(torch.stack([best, mean, mean - mean.mean(-1, keepdim=True)]), own, other)
    return gap, best


def _best(patterns: Tensor, own: Tensor, other: Tensor) -> tuple[float, Tensor, Tensor]:
    matches, places = conv1d(own, patterns).max(-1)
    others = conv1d(other, patterns).amax(-1)
    spread = (matches.var(0, correction=0) + others.var(0, correction=0) + 1e-9).sqrt()
    gaps = (matches.mean(0) - others.mean(0)) / spread
    k = int(gaps.argmax())
    return float(gaps[k]), patterns[k], places[:, k]
