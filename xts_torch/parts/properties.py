"""Parts that belong to a series as a whole, and not to a place in it."""

import dataclasses
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from xts_torch.core.names import Names
from xts_torch.core.numbers import percent, told_apart, trimmed
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import median
from xts_torch.parts.base import Channels, Difference, Drawing, Part, Sides
from xts_torch.parts.series import Series, Signal, from_spectrum, spectrum

_HARDLY = 0.15  # of a channel's standard deviation
_MEDIAN_SIZE = 0.6745  # of a standard normal number


@dataclass(frozen=True)
class Property(Part):
    """One number for each channel of a series."""

    channels: Channels = None
    noun: ClassVar[str]
    quantity: ClassVar[str] = "it"

    def _value(self, signal: Signal) -> Tensor:
        """Return the number, as `(N, C, 1)`."""
        raise NotImplementedError

    def merged(self, other: Part, series: Series) -> Part | None:
        channels = sorted({*self.places(series), *other.places(series)})
        everywhere = len(channels) == series.n_channels
        same = dataclasses.replace(self, channels=None if everywhere else channels)
        return same if type(other) is type(self) else None

    def describe(self, names: Names) -> str:
        return self.noun + self._where(names, "of")

    def quantities(self, series: Series) -> dict[str, Tensor]:
        return {self.quantity: self._value(self.of(series).signal())}

    def hardly_varies(self, series: Series) -> bool:
        signal = self.of(series).signal()
        return bool((self._value(signal).std(0) <= _HARDLY * signal.deviation().mean(0)).all())


class Level(Property, kind="level"):
    """The mean of each of the `channels`, which an offset changes.

    Examples:
        >>> Level().swap(torch.tensor([1.0, 2.0, 3.0]), torch.tensor([7.0, 7.0, 7.0]))
        tensor([6., 7., 8.])
    """

    noun = "the level"

    def _value(self, signal: Signal) -> Tensor:
        return signal.mean(signal.x)

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        return own.x + (self._value(other) - self._value(own))

    def drawing(self, series: Series) -> Drawing:
        own = self.of(series)
        return Drawing(own.x, fitted=self._value(own.signal()).expand_as(own.x))


class Scale(Property, kind="scale"):
    """The standard deviation of each of the `channels`, which a gain or another unit changes."""

    noun = "the scale"
    quantity = "the standard deviation"

    def _value(self, signal: Signal) -> Tensor:
        return signal.deviation()

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        before = self._value(own)
        gain = (self._value(other) / before).where(before > 0, 1)
        return own.x + own.centred() * (gain - 1)

    def _contrast(self, difference: Difference, sides: Sides) -> str:
        if difference.own < 1.5 * difference.other or not difference.other:
            return super()._contrast(difference, sides)
        [ratio] = told_apart(difference.own / difference.other)
        own, other = told_apart(difference.own, difference.other)
        return (
            f"{sides.own_name} vary about {trimmed(ratio)} times as much as {sides.other_name}, "
            f"with a standard deviation of {own} against {other}"
        )


class Slope(Property, kind="slope"):
    """The linear trend of each of the `channels`, which drift changes."""

    noun = "the slope"
    quantity = "the trend's rise over the series"

    def _line(self, signal: Signal) -> Tensor:
        """Return a line with a mean of 0, which rises by 1 up to the last real point."""
        steps = torch.arange(signal.x.shape[-1], device=signal.x.device).to(signal.x)
        last = steps[-1] if signal.real is None else (steps * signal.real).amax(-1, keepdim=True)
        return (steps - signal.mean(steps)) / last.clamp(min=1)

    def _value(self, signal: Signal) -> Tensor:
        line = self._line(signal)
        return signal.mean(signal.centred() * line) / signal.mean(line.square()).clamp(min=1e-12)

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        return own.x + (self._value(other) - self._value(own)) * self._line(own)

    def hardly_varies(self, series: Series) -> bool:
        signal = self.of(series).signal()
        spread = self._value(signal).std(0) / math.sqrt(12)  # that of the line's own values
        return bool((spread <= _HARDLY * signal.deviation().mean(0)).all())

    def drawing(self, series: Series) -> Drawing:
        own = self.of(series)
        signal = own.signal()
        line = signal.mean(signal.x) + self._value(signal) * self._line(signal)
        return Drawing(own.x, fitted=line)


class Noise(Property, kind="noise"):
    """The strength of the white noise in each of the `channels`, which differs between devices.

    Noise that is lacking is drawn with torch's generator. Where there is too much, the waves that
    are no larger than the noise shrink.
    """

    noun = "the noise"
    quantity = "its standard deviation"

    def _value(self, signal: Signal) -> Tensor:
        """A median over time ignores spikes, and one over frequency ignores tones."""
        x = signal.x
        n_steps = signal.x.shape[-1]
        if n_steps < 4:
            return torch.zeros_like(x[..., :1])
        in_time = median(x.diff(2).abs()) / math.sqrt(6)
        in_frequency = median(spectrum(x)[..., n_steps // 4 : n_steps].abs())
        return in_time.minimum(in_frequency / math.sqrt(2 * n_steps)) / _MEDIAN_SIZE

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        before = self._value(own)
        wanted = self._value(other)
        return _with_less_noise(own, before, wanted) + _lacking_noise(own.x, before, wanted)

    def shuffle(self, series: Series, others: Series) -> Series:
        return _NoiseWithoutTrace(self.channels).move(series, others)

    def hardly_varies(self, series: Series) -> bool:
        values = self._value(self.of(series).signal())
        return bool((values.std(0) <= 2 * _HARDLY * values.mean(0)).all())


class _NoiseWithoutTrace(Noise):
    """Removing noise leaves a trace. So quiet series first get noise, and then that trace too."""

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        before = self._value(own)
        wanted = self._value(other)
        strong = wanted.sort(0).values[len(wanted) * 7 // 8].maximum(wanted)
        noisy = Signal(own.x + _lacking_noise(own.x, before, strong), own.real)
        return _with_less_noise(noisy, before.maximum(strong), wanted)


def _with_less_noise(signal: Signal, before: Tensor, wanted: Tensor) -> Tensor:
    bins = spectrum(signal.centred())
    is_noise = bins.abs() < 3 * before * math.sqrt(2 * signal.x.shape[-1])
    excess = (1 - wanted / before).where(before > wanted, 0)
    return signal.x - from_spectrum(bins * (is_noise * excess))


def _lacking_noise(x: Tensor, before: Tensor, wanted: Tensor) -> Tensor:
    # The keys come from the host, so that every device draws the same noise.
    keys = torch.randint(2**62, x.shape[:2], device="cpu").to(x.device)
    lacking = (wanted.square() - before.square()).clamp(min=0).sqrt()
    return Stream(keys).normal(x.shape[-1]).to(x) * lacking


class Gaps(Property, kind="gaps"):
    """Runs of four or more equal values: padding that was not declared, dropouts and clipping.

    A series' own runs are filled with the mirror image of the points before them.
    """

    noun = "the gaps"

    def _replaced(self, own: Series, other: Series) -> Tensor:
        gaps = other.gaps()
        x = own.signal().x
        return x if gaps is None else other.x.where(gaps, x)

    def describe(self, names: Names) -> str:
        return "the runs of equal values" + self._where(names, "in")

    def quantities(self, series: Series) -> dict[str, Tensor]:
        gaps = self._inside(series).sum(-1, keepdim=True)
        return {"": gaps / series.own_lengths.view(-1, 1, 1)}

    def _inside(self, series: Series) -> Tensor:
        own = self.of(series)
        gaps = own.gaps()
        return torch.zeros_like(own.x, dtype=torch.bool) if gaps is None else gaps

    def _contrast(self, difference: Difference, sides: Sides) -> str:
        return (
            f"they fill {percent(difference.own)} of {sides.own_name}, "
            f"and {percent(difference.other)} of {sides.other_name}"
        )

    def hardly_varies(self, series: Series) -> bool:
        return Part.hardly_varies(self, series)

    def drawing(self, series: Series) -> Drawing:
        return Drawing(self.of(series).x, self._inside(series))


@dataclass(frozen=True)
class Length(Part, kind="length"):
    """The declared length. A series is cut, or continued by its mirror image, and gets the new one.

    Examples:
        >>> Length().swap(torch.tensor([1.0, 2.0, 3.0]), torch.zeros(5))
        tensor([1., 2., 3., 3., 2.])
    """

    channels = None

    def move(self, series: Series, other: Series) -> Series:
        n_steps = max(series.n_steps, other.n_steps)
        series = series.resized(n_steps)
        other = other.resized(n_steps)
        valid = other.valid
        x = series.continued() if valid is None else series.continued().where(valid, other.x)
        return Series(x, other.lengths, series.names)

    def describe(self, names: Names) -> str:
        return "the length"

    def quantities(self, series: Series) -> dict[str, Tensor]:
        return {"it": series.own_lengths.view(-1, 1, 1)}

    def contrast(self, sides: Sides) -> str:
        if (difference := self.difference(sides)) is None:
            return ""
        own, other = sides.own.names.durations(difference.own, difference.other)
        return f"it is about {own} in {sides.own_name}, and {other} in {sides.other_name}"
