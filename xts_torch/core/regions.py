"""A `Region` that can be swapped between series."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.schema import Count, Index, NonNegative, parse, plain
from xts_torch.core.tensors import TensorLike, as_float, as_tensor

_Channels = Annotated[
    tuple[Index, ...],
    Field(min_length=1),
    BeforeValidator(lambda given: [given] if isinstance(plain(given), int) else plain(given)),
]
_Frequency = Annotated[NonNegative, Field(le=0.5)]
_TYPES: dict[str, Any] = {
    "channels": _Channels,
    "steps": tuple[Index, Index],
    "frequencies": tuple[_Frequency, _Frequency],
    "width": Count,
}


@dataclass(frozen=True)
class Region:
    """Some channels, and at most one of a stretch, a band and a moving event.

    Args:
        channels: Their positions. None is all of them.
        steps: `(start, stop)`, a fixed stretch, as in a slice.
        frequencies: `(low, high)`, a closed band in cycles a step: hertz divided by the sampling
            rate. `(0, 0)` is the level.
        width: An event of so many steps, wherever it lies.

    Examples:
        >>> Region(steps=(1, 3)).swap(torch.zeros(1, 1, 4), torch.ones(1, 1, 4))
        tensor([[[0., 1., 1., 0.]]])
    """

    channels: Sequence[int] | None = None
    steps: tuple[int, int] | None = None
    frequencies: tuple[float, float] | None = None
    width: int | None = None

    def __post_init__(self) -> None:
        for name, kind in _TYPES.items():
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, parse(kind, value, name))
        if sum(part is not None for part in (self.steps, self.frequencies, self.width)) > 1:
            raise DefinitionError("expected at most one of steps, frequencies and width")
        if self.steps and self.steps[0] >= self.steps[1]:
            raise DefinitionError("expected a start before the stop", ("steps",))
        if self.frequencies and self.frequencies[0] > self.frequencies[1]:
            raise DefinitionError("expected the lower one first", ("frequencies",))

    def swap(self, x: TensorLike, other: TensorLike) -> Tensor:
        """Return series `(..., C, T)` that are `other` within the region, and `x` elsewhere."""
        if self.width is not None:
            raise ValueError(
                "a moving event has no fixed place, so it cannot be swapped or shuffled. Remove it "
                "from the data, or add such events to the other classes"
            )
        own = as_float(x if isinstance(x, Tensor) else as_tensor(x))
        new = (other if isinstance(other, Tensor) else as_tensor(other)).to(own)
        n_channels, n_steps = torch.atleast_2d(own).shape[-2:]
        self.require_fit(n_channels, n_steps)
        places = torch.arange(n_steps, device=own.device)
        start, stop = self.steps or (0, n_steps)
        marked = (places >= start) & (places < stop)
        if self.channels is not None and n_channels > 1:
            marked = marked & self.channel_mask(n_channels, own.device)[:, None]
        if self.frequencies is not None:
            bins, spectrum = self.bins(n_steps), torch.fft.rfft(new - own)
            inside = (places >= bins.start) & (places < bins.stop)
            new = own + torch.fft.irfft(spectrum * inside[: spectrum.shape[-1]], n_steps)
        return new.where(marked, own)

    def channel_mask(self, n_channels: int, device: torch.device) -> Tensor:
        """Internal: mark its channels, as `(C,)`."""
        chosen = [k in (self.channels or (k,)) for k in range(n_channels)]
        return torch.tensor(chosen, device="cpu").to(device)

    def bins(self, n_steps: int) -> range:
        """Internal: return the bins of the band, in the spectrum of so many steps."""
        low, high = self.frequencies or (0, 0.5)
        return range(math.ceil(low * n_steps - 1e-6), math.floor(high * n_steps + 1e-6) + 1)

    def require_fit(self, n_channels: int, n_steps: int) -> None:
        """Internal: refuse series that hold nothing of the region."""
        if self.channels and max(self.channels) >= n_channels:
            raise ValueError(f"{self}: the series have {n_channels} channel(s), counted from 0")
        if (self.steps and self.steps[0] >= n_steps) or (self.width or 0) > n_steps:
            raise ValueError(f"{self}: the series have only {n_steps} steps")
        if not self.bins(n_steps):
            raise ValueError(
                f"{self}: series of {n_steps} steps have no frequency in this band. Theirs are "
                f"{1 / n_steps:.3g} apart, so widen it"
            )

    def describe(self, names: Names, n_steps: int) -> str:
        """Internal: name the region in a sentence."""
        channels = names.quoted_channels(self.channels) if self.channels else ""
        within = f" in {channels}" if channels else ""
        if self.steps:
            return f"{channels or 'the stretch'} {names.stretch(*self.steps)}"
        if self.width:
            return f"an event of about {names.duration(self.width)}{within}, wherever it lies"
        if self.frequencies is None:
            return f"all of {channels or 'the series'}"
        if self.bins(n_steps) == range(1):
            return f"the mean level of {channels or 'the series'}"
        return _band(self.bins(n_steps), n_steps, names.sampling_rate) + within


def _band(bins: range, n_steps: int, rate: float | None) -> str:
    low, high = bins[0] / n_steps, bins[-1] / n_steps
    is_tone, middle = high <= 1.5 * low and len(bins) <= max(5, n_steps // 10), (low + high) / 2
    if rate and is_tone:
        return f"a tone near {middle * rate:.3g} Hz"
    if rate:
        return f"the frequencies from {low * rate:.3g} Hz to {high * rate:.3g} Hz"
    if is_tone:
        return f"a wave that repeats about every {1 / middle:.3g} steps"
    if not low:
        return f"slow changes that take {1 / high:.3g} steps or more"
    return f"waves that repeat every {1 / high:.3g} to {1 / low:.3g} steps"
