"""Parts that have a place: whole channels, a stretch of time, or a band of frequencies."""

import dataclasses
import math
from dataclasses import dataclass
from typing import Annotated, Any

import torch
from pydantic import Field
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.schema import Index, NonNegative
from xts_torch.parts.base import Channels, Difference, Drawing, Part, Sides
from xts_torch.parts.joins import pasted
from xts_torch.parts.series import Series, Signal, from_spectrum, spectrum

_Frequency = Annotated[NonNegative, Field(le=0.5)]
_FINER = 8  # than the series' own frequencies, to place a peak


@dataclass(frozen=True)
class Region(Part, kind="region"):
    """Some channels: all of them, a stretch of them, or a band of their frequencies.

    In smooth series, the jump at each edge of a stretch dies away over up to 13 steps outside it.

    Args:
        channels: Their positions or names. None is all of them.
        steps: `(start, stop)`, a fixed stretch, as in a slice.
        frequencies: `(low, high)`, a closed band in cycles a step: hertz divided by the sampling
            rate. A tone in a series of T steps reaches about 2 / T to either side.

    Examples:
        >>> x, other = torch.tensor([[0.0, 1, 0, 1], [2, -2, 2, -2]])
        >>> Region(steps=(1, 3)).swap(x, other)
        tensor([ 0., -2.,  2.,  1.])
    """

    channels: Channels = None
    steps: tuple[int, int] | None = None
    frequencies: tuple[float, float] | None = None

    def __new__(
        cls, channels: Channels = None, steps: Any = None, frequencies: Any = None
    ) -> "Region":
        """Choose the class of its kind, as `pathlib.Path` does."""
        if steps is not None and frequencies is not None:
            raise DefinitionError("expected at most one of steps and frequencies")
        return super().__new__(
            Stretch if steps is not None else Band if frequencies is not None else WholeChannels
        )

    def __getnewargs__(self) -> tuple[Any, ...]:
        return dataclasses.astuple(self)

    def __repr__(self) -> str:
        given = (f"{k}={v}" for k, v in dataclasses.asdict(self).items() if v is not None)
        return f"Region({', '.join(given)})"


class WholeChannels(Region):
    """Everything in some channels, with their gaps."""

    def _replaced(self, own: Series, other: Series) -> Tensor:
        return other.continued().clone()

    def describe(self, names: Names) -> str:
        return "all" + (self._where(names, "of") or " of the series")


class Stretch(Region):
    """The same steps in every series."""

    steps: tuple[int, int]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("steps", tuple[Index, Index])
        if self.steps[0] >= self.steps[1]:
            raise DefinitionError("expected a start before the stop", ("steps",))

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        return pasted(own.x, other.x, self._inside(Series(own.x)))

    def _inside(self, series: Series) -> Tensor:
        steps = series.steps
        return (steps >= self.steps[0]) & (steps < self.steps[1])

    def require_fit(self, series: Series) -> None:
        super().require_fit(series)
        if self.steps[0] >= series.n_steps:
            raise ValueError(f"{self}: the series have only {series.n_steps} steps")

    def merged(self, other: Part, series: Series) -> Part | None:
        if not isinstance(other, Stretch) or other.channels != self.channels:
            return None
        starts, stops = zip(self.steps, other.steps, strict=True)
        touch = max(starts) <= min(stops)
        return Region(self.channels, steps=(min(starts), max(stops))) if touch else None

    def describe(self, names: Names) -> str:
        return f"the stretch {names.stretch(*self.steps)}{self._where(names, 'in')}"

    def drawing(self, series: Series) -> Drawing:
        return Drawing(self.of(series).x, self._inside(series))


class Band(Region):
    """Some frequencies of the series followed by its mirror image, whose ends make no jump."""

    frequencies: tuple[float, float]

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check("frequencies", tuple[_Frequency, _Frequency])
        if self.frequencies[0] > self.frequencies[1]:
            raise DefinitionError("expected the lower one first", ("frequencies",))

    def bins(self, n_steps: int) -> range:
        """Return its bins in the `spectrum` of so many steps. Bin T is always empty."""
        low, high = (2 * n_steps * frequency for frequency in self.frequencies)
        return range(
            min(math.ceil(low - 1e-6), n_steps - 1), min(math.floor(high + 1e-6) + 1, n_steps)
        )

    def waves(self, x: Tensor) -> Tensor:
        """Return what series hold within the band."""
        bins = spectrum(x)
        kept = self.bins(x.shape[-1])
        bins[..., : kept.start] = 0
        bins[..., kept.stop :] = 0
        return from_spectrum(bins)

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        return own.x + self.waves(other.x - own.x)

    def require_fit(self, series: Series) -> None:
        super().require_fit(series)
        if not self.bins(series.n_steps):
            raise ValueError(
                f"{self}: series of {series.n_steps} steps have no frequency in this band. Theirs "
                f"are {0.5 / series.n_steps:.3g} apart, so widen it"
            )

    def merged(self, other: Part, series: Series) -> Part | None:
        if not isinstance(other, Band) or other.channels != self.channels:
            return None
        lows, highs = zip(self.frequencies, other.frequencies, strict=True)
        touch = max(lows) <= min(highs) + 1 / series.n_steps
        # A tone would be lost from sight in a broad band beside it.
        is_like = len(other.bins(series.n_steps)) <= 2 * len(self.bins(series.n_steps)) + 4
        both = Region(self.channels, frequencies=(min(lows), max(highs)))
        return both if touch and is_like else None

    def describe(self, names: Names) -> str:
        return names.band(*self.frequencies) + self._where(names, "in")

    def quantities(self, series: Series) -> dict[str, Tensor]:
        signal = self.of(series).signal()
        waves = self.waves(signal.x)
        if self.frequencies[1] == 0:
            return {"it": signal.mean(waves)}
        return {"the amplitude there": (2 * signal.mean(waves.square())).sqrt()}

    def _contrast(self, difference: Difference, sides: Sides) -> str:
        words = super()._contrast(difference, sides)
        own, other = (
            _power(side.signal().x[:, difference.channel]).cpu()
            for side in (sides.own, sides.other)
        )
        frequencies = torch.arange(len(own), device="cpu") / (2 * (len(own) - 1))
        inside = (frequencies >= self.frequencies[0]) & (frequencies <= self.frequencies[1])
        excess = ((own - other) * math.copysign(1, difference.z)).clamp(min=0) * inside
        peak = float(frequencies[excess.argmax()])
        near = (frequencies - peak).abs() <= 1 / sides.own.n_steps
        is_tone = excess[near].sum() > 0.7 * excess.sum() and peak > 3 / sides.own.n_steps
        return words + (f", mostly near {sides.own.names.frequency(peak)}" if is_tone else "")

    def drawing(self, series: Series) -> Drawing:
        amplitudes = 2 * torch.fft.rfft(self.of(series).signal().centred(), norm="forward").abs()
        places = torch.arange(amplitudes.shape[-1], device=amplitudes.device)
        low, high = (round(frequency * series.n_steps) for frequency in self.frequencies)
        return Drawing(amplitudes, (places >= low) & (places <= high), is_spectrum=True)


def _power(x: Tensor) -> Tensor:
    """Return the mean power of series `(N, T)`, at evenly spaced frequencies from 0 to 0.5."""
    bins: Tensor = torch.fft.rfft(x - x.mean(-1, keepdim=True), _FINER * x.shape[-1])
    return bins.abs().square().mean(0)
