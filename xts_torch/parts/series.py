"""Series as parts see them: with their padding and their gaps set aside."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.functional import pad

from xts_torch.core.names import Names

_SHORTEST_GAP = 4  # equal values in a row
_MOST_HELD = 0.3  # of a series' values; if more are repeated, it simply moves in steps


@dataclass(frozen=True)
class Series:
    """A batch `(N, C, T)`. If it is padded, `lengths` holds each series' own number of steps."""

    x: Tensor
    lengths: Tensor | None = None
    names: Names = field(default_factory=Names)

    @classmethod
    def join(cls, batches: Sequence["Series"]) -> "Series":
        """Put batches end to end, padded to the longest."""
        n_steps = max(batch.n_steps for batch in batches)
        batches = [batch.resized(n_steps) for batch in batches]
        is_padded = any(batch.lengths is not None for batch in batches)
        lengths = torch.cat([batch.own_lengths for batch in batches]) if is_padded else None
        return cls(torch.cat([batch.x for batch in batches]), lengths, batches[0].names)

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor | slice) -> "Series":
        rows = rows.to(self.x.device) if isinstance(rows, Tensor) else rows
        lengths = None if self.lengths is None else self.lengths[rows]
        return Series(self.x[rows], lengths, self.names)

    @property
    def n_channels(self) -> int:
        return self.x.shape[1]

    @property
    def n_steps(self) -> int:
        return self.x.shape[2]

    @property
    def steps(self) -> Tensor:
        return torch.arange(self.n_steps, device=self.x.device)

    @property
    def own_lengths(self) -> Tensor:
        if self.lengths is None:
            return torch.full((len(self),), self.n_steps, device=self.x.device)
        return self.lengths

    @property
    def valid(self) -> Tensor | None:
        """`(N, 1, T)`, False in the padding."""
        return None if self.lengths is None else self.steps < self.lengths.view(-1, 1, 1)

    def holding(self, x: Tensor) -> "Series":
        return Series(x, self.lengths, self.names)

    def to(self, device: torch.device) -> "Series":
        lengths = None if self.lengths is None else self.lengths.to(device)
        return Series(self.x.to(device), lengths, self.names)

    def resized(self, n_steps: int) -> "Series":
        """Cut the batch to so many steps, or pad it with zeros."""
        if n_steps == self.n_steps:
            return self
        x = pad(self.x, (0, n_steps - self.n_steps))
        return dataclasses.replace(self, x=x, lengths=self.own_lengths.clamp(max=n_steps))

    def continued(self) -> Tensor:
        """Return the values, with each series' mirror image in place of its padding."""
        if self.lengths is None:
            return self.x
        places = _reflected(self.steps, self.lengths.view(-1, 1, 1))
        return self.x.gather(-1, places.expand_as(self.x))

    def gaps(self) -> Tensor | None:
        """Mark runs of equal values, such as dropouts and clipping. None if there is no run.

        A constant or coarsely rounded series has none, since runs are how it varies.
        """
        ties = self.x[..., 1:] == self.x[..., :-1]
        if (valid := self.valid) is not None:
            ties &= valid[..., 1:]
        if self.n_steps < _SHORTEST_GAP or not ties.any():
            return None
        starts = ties.unfold(-1, _SHORTEST_GAP - 1, 1).all(-1)
        n_held = (ties & ~pad(ties, (1, -1))).sum(-1, keepdim=True)
        n_values = self.own_lengths.view(-1, 1, 1) - ties.sum(-1, keepdim=True)
        starts &= n_held <= _MOST_HELD * n_values
        if not starts.any():
            return None
        return pad(starts, (_SHORTEST_GAP - 1,) * 2).unfold(-1, _SHORTEST_GAP, 1).any(-1)

    def signal(self) -> "Signal":
        """Return what was really recorded."""
        gaps = self.gaps()
        valid = self.valid
        if gaps is None:
            return Signal(self.continued(), None if valid is None else valid.expand_as(self.x))
        real = ~gaps if valid is None else valid & ~gaps
        return Signal(_filled(self.x, real), real)


@dataclass(frozen=True)
class Signal:
    """Series `(N, C, T)` in which the gaps and the padding mirror the points before them.

    Attributes:
        real: False at those points; None if there are none.
    """

    x: Tensor
    real: Tensor | None

    def mean(self, values: Tensor) -> Tensor:
        """Return the mean `(N, C, 1)` of any values over the real points."""
        if self.real is None:
            return values.mean(-1, keepdim=True)
        count = self.real.sum(-1, keepdim=True).clamp(min=1)
        return (values * self.real).sum(-1, keepdim=True) / count

    def centred(self) -> Tensor:
        return self.x - self.mean(self.x)

    def deviation(self) -> Tensor:
        # Measured from its first value, a constant series has exactly none.
        shifted = self.x - self.x[..., :1]
        return self.mean((shifted - self.mean(shifted)).square()).sqrt()

    def within(self, inside: Tensor) -> "Signal":
        """Return the same, with only those points counted as real."""
        return Signal(self.x, inside.expand_as(self.x) if self.real is None else self.real & inside)


def _reflected(places: Tensor, n: Tensor) -> Tensor:
    """Fold any places into `0..n - 1`, as two mirrors would."""
    places = places % (2 * n)
    return places.where(places < n, 2 * n - 1 - places)


def _filled(x: Tensor, real: Tensor) -> Tensor:
    steps = torch.arange(x.shape[-1], device=x.device)
    packed = x.gather(-1, (~real).to(torch.uint8).argsort(dim=-1, stable=True))
    n_seen = real.cumsum(-1)
    since_last = steps - steps.where(real, -1).cummax(-1).values
    places = _reflected(n_seen - since_last, n_seen[..., -1:].clamp(min=1))
    return x.where(real, packed.gather(-1, places))


def spectrum(x: Tensor) -> Tensor:
    """Transform each series followed by its mirror image, which has no jump at its ends.

    Bin k of the T + 1 stands for k / 2T cycles a step.
    """
    bins: Tensor = torch.fft.rfft(torch.cat([x, x.flip(-1)], -1))
    return bins


def from_spectrum(bins: Tensor) -> Tensor:
    x: Tensor = torch.fft.irfft(bins)[..., : bins.shape[-1] - 1]
    return x
