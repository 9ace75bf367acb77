"""The model's answers when a region moves from series of one class into other series."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.regions import Region
from xts_torch.predict.prepared import BatchModel, PreparedModel

Swap = Callable[[Tensor, Tensor], Tensor]  # (x, other) -> x with a part from other

_SHRINK = 0.7  # from one width of a moving event to the next


@dataclass(frozen=True)
class Swaps:
    """Series with their predicted `classes` `(N,)`, and the class that is looked at.

    Attributes:
        boundary: Where a real output divides into its two classes.
    """

    model: PreparedModel
    series: Batch
    classes: Tensor
    boundary: Tensor
    target: int
    rng: np.random.Generator

    def __getitem__(self, rows: Tensor) -> "Swaps":
        return dataclasses.replace(self, series=self.series[rows], classes=self.classes[rows])

    @property
    def members(self) -> Tensor:
        """The rows of the class."""
        return (self.classes == self.target).nonzero()[:, 0]

    @property
    def others(self) -> Tensor:
        return (self.classes != self.target).nonzero()[:, 0]

    def drawn(self, rows: Tensor, n: int) -> Tensor:
        """Draw `n` of the rows. None comes again before all have come."""
        turns = [self.rng.permutation(len(rows)) for _ in range(-(-n // len(rows)))]
        return rows[torch.from_numpy(np.concatenate(turns)[:n]).to(rows.device)]

    def pairs(self, n: int) -> tuple[Tensor, Tensor]:
        """Draw series of other classes to receive a region, and series of the class to give it."""
        return self.drawn(self.others, n), self.drawn(self.members, n)

    def filled(self, rows: Tensor) -> Tensor:
        """Return those series, repeated in place of any padding."""
        part = self.series[rows]
        return part.continued(part.x, part.x.shape[-1])

    def answers(self, rows: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the classes, and the target's log-odds, with `x` in place of those rows."""
        outputs = BatchModel(self.model, self.series[rows]).in_passes(
            x, self.model.widened(self.model.rows)
        )
        odds = self.model.log_odds(
            outputs, torch.full_like(rows, self.target).repeat(len(x) // len(rows))
        )
        if not self.model.kind.has_classes:
            odds = odds if self.target else -odds
        return self.model.kind.classes(outputs, self.boundary), odds

    def moved(self, swap: Swap, into: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
        """Return the answers for the series `into`, after each takes a part from its `source`."""
        return self.answers(into, swap(self.series.x[into], self.filled(source)))

    def transfer(self, swap: Swap, into: Tensor, source: Tensor) -> tuple[float, float]:
        """Return the share that then have the class, and their mean log-odds."""
        classes, odds = self.moved(swap, into, source)
        return float((classes == self.target).float().mean()), float(odds.mean())


def event_widths(n_steps: int, least: int = 1) -> list[int]:
    """Return the widths through which the search for an event narrows, down to `least`."""
    widths = [n_steps]
    while widths[-1] > least:
        widths.append(max(least, int(_SHRINK * widths[-1])))
    return widths[1:]


class Events:
    """A window in each of some series, which narrows round what speaks most for a class.

    That is judged with the window set into the median of the opposite series, and so without a
    look at the series that it will be moved into.

    Args:
        sign: 1 for series of the class, and -1 for the others.
    """

    def __init__(self, swaps: Swaps, rows: Tensor, channels: Region, sign: int) -> None:
        self.swaps, self.rows, self.sign, self.x = (
            swaps,
            rows.unique(),
            sign,
            swaps.filled(rows.unique()),
        )
        opposite = swaps.filled(swaps.others if sign > 0 else swaps.members)
        self._median = opposite.sort(0).values[len(opposite) // 2]
        self._channels = channels.channel_mask(self.x.shape[1], self.x.device)[:, None]
        self.starts, self.width = torch.zeros_like(self.rows), self.x.shape[-1]

    def narrow(self, width: int) -> None:
        """Keep the best of the first, the middle and the last `width` steps of each window."""
        spare = self.width - width
        starts = torch.stack([self.starts + shift for shift in sorted({0, spare // 2, spare})])
        series = self.x.where(self._marks(starts, width), self._median)
        odds = self.swaps.answers(self.rows, series.flatten(0, 1))[1].view(len(starts), -1)
        self.starts, self.width = starts.gather(0, (self.sign * odds).argmax(0)[None])[0], width

    def marks(self, rows: Tensor) -> Tensor:
        """Mark the windows of any rows, as `(N, C, T)`. A row that it does not hold has none."""
        places = torch.searchsorted(self.rows, rows).clamp(max=len(self.rows) - 1)
        return self._marks(self.starts[places], self.width) & (self.rows[places] == rows).view(
            -1, 1, 1
        )

    def _marks(self, starts: Tensor, width: int) -> Tensor:
        offsets = torch.arange(self.x.shape[-1], device=starts.device) - starts[..., None, None]
        marked: Tensor = (offsets >= 0) & (offsets < width) & self._channels
        return marked


def at_events(events: list[Events], into: Tensor, source: Tensor) -> Swap:
    """Return the swap that moves each source's event in, and the receiver's own out."""
    marked = torch.stack([one.marks(rows) for one in events for rows in (into, source)]).any(0)
    return lambda x, other: other.where(marked, x)
