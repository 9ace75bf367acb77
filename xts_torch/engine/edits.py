"""Two kinds of edit. In both, points of the series `x` take the values of `fill`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True)
class Patches:
    """E edits, each made alone on every series.

    Attributes:
        starts: `(E,)`: each lies within the `width` steps from there.
        covers: From `(e,)` edits and their `(e, width)` steps to the `(e, C, width)` points.
    """

    starts: Tensor
    width: int
    covers: Callable[[Tensor, Tensor], Tensor]

    def __len__(self) -> int:
        return len(self.starts)

    def steps(self, edit: Tensor) -> Tensor:
        return self.starts[edit, None] + torch.arange(self.width, device=edit.device)

    def pairs(self, n_series: int, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield every series with every edit, `size` pairs at a time."""
        for first in range(0, total := n_series * len(self), size):
            numbers = torch.arange(first, min(first + size, total), device=self.starts.device)
            sample = numbers.div(len(self), rounding_mode="floor")
            yield sample, numbers - sample * len(self)

    def apply(self, x: Tensor, fill: Tensor, sample: Tensor, edit: Tensor) -> Tensor:
        """Return the `(e, C, width)` edited steps."""
        steps = self.steps(edit)
        new, old = (series[sample[:, None], :, steps].mT for series in (fill, x))
        return torch.where(self.covers(edit, steps), new, old)


@dataclass(frozen=True)
class Segments:
    """Groups of points that are replaced together. `numbers` is `(C, T)`, from 0 to `count - 1`."""

    numbers: Tensor
    count: int

    @classmethod
    def of(cls, numbers: Tensor) -> "Segments":
        return cls(numbers.long(), int(numbers.max()) + 1)

    @cached_property
    def patches(self) -> Patches:
        """Each segment as an edit."""
        n_channels, n_steps = self.numbers.shape
        steps = torch.arange(n_steps, device=self.numbers.device).repeat(n_channels)
        first, last = (
            steps.new_zeros(self.count).scatter_reduce_(
                0, self.numbers.flatten(), steps, end, include_self=False
            )
            for end in ("amin", "amax")
        )
        width = int((last - first).max()) + 1

        def covers(edit: Tensor, steps: Tensor) -> Tensor:
            return self.numbers.T[steps].mT == edit.view(-1, 1, 1)

        return Patches(first.clamp(max=n_steps - width), width, covers)

    def points(self, by_segment: Tensor) -> Tensor:
        """Spread `(n, count)` values over their segments' points, as `(n, C, T)`."""
        return by_segment.index_select(1, self.numbers.flatten()).view(-1, *self.numbers.shape)

    def sums(self, values: Tensor) -> Tensor:
        """Add up `(n, C, T)` within each segment. On the host, where the order of sums repeats."""
        points = values.flatten(1).cpu()
        sums = points.new_zeros(len(points), self.count)
        return sums.index_add_(1, self.numbers.flatten().cpu(), points).to(values.device)


@dataclass(frozen=True)
class Orderings:
    """R orders in which to replace one point, or one segment, after another.

    Attributes:
        sample: `(R,)`: whose series.
        ranks: `(R, C, T)`: each point's turn, from 0.
        wanted: `(R, M)`: whether the output after m replacements is asked for.
        starts: For segments, `(R, M - 1)`: each turn lies within the `width` steps from there.
    """

    sample: Tensor
    ranks: Tensor
    wanted: Tensor
    starts: Tensor | None = None
    width: int = 1

    def first_steps(self) -> Tensor:
        """Return `starts`; for points, each one's step."""
        if self.starts is not None:
            return self.starts
        return self.ranks.flatten(1).argsort(dim=1) % self.ranks.shape[-1]

    def ends(self) -> tuple[Tensor, Tensor]:
        """Return each ordering's first and last wanted count; 0 if there is none."""
        counts = torch.arange(self.wanted.shape[1], device=self.wanted.device)
        last = (counts * self.wanted).amax(1)
        return counts.where(self.wanted, last[:, None]).amin(1), last

    def apply(self, x: Tensor, fill: Tensor, ordering: Tensor, count: Tensor) -> Tensor:
        """Return the whole series of those orderings after so many replacements."""
        sample = self.sample.index_select(0, ordering)
        replaced = self.ranks.index_select(0, ordering) < count.int().view(-1, 1, 1)
        return torch.where(replaced, fill.index_select(0, sample), x.index_select(0, sample))
