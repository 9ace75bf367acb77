"""What users call their classes and channels, and how fast their series are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xts_torch.core.errors import DefinitionError, choose
from xts_torch.core.numbers import told_apart, trimmed
from xts_torch.core.schema import Positive, parse, plain

TIME_UNITS = {"days": 86_400, "h": 3600, "min": 60, "s": 1, "ms": 0.001}  # in seconds
_FROM = {"days": 3 * 86_400, "h": 3 * 3600, "min": 180, "s": 0.1, "ms": 0}  # seconds
_SPELLED = {"h": "hours", "min": "minutes"}
_FAST = 0.5  # Hz; of anything slower, people name the period


@dataclass(frozen=True)
class Names:
    """Each is empty where it is not known. `sampling_rate` is in Hz.

    If the last axis holds frequencies, `spectrum_of` is the number of steps that they came from.
    If `y` holds positions among the classes, `ranks` orders those from normal to anomalous.
    """

    classes: Sequence[Any] = ()
    channels: Sequence[str] = ()
    sampling_rate: float | None = None
    spectrum_of: int | None = None
    ranks: Sequence[int] = ()

    @classmethod
    def of(cls, dataset: object) -> "Names":
        """Read them off any dataset that has them as attributes."""
        classes, channels = (
            plain(getattr(dataset, key, None)) for key in ("classes", "channel_names")
        )
        rate = plain(getattr(dataset, "sampling_rate", None))
        return cls(
            classes if isinstance(classes, list | tuple) else (),
            [*map(str, channels)] if isinstance(channels, list | tuple) else (),
            rate if isinstance(rate, int | float) and rate > 0 else None,
            ranks=getattr(dataset, "class_ranks", ()),
        )

    def replaced(
        self,
        n_channels: int,
        class_names: Sequence[Any] | None = None,
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
    ) -> "Names":
        """Check the names that a user gave, and put them in the place of these."""
        classes = _given(class_names, "class_names")
        channels = _given(channel_names, "channel_names")
        if channels and len(channels) != n_channels:
            raise DefinitionError(
                f"expected {n_channels} name(s), got {len(channels)}", ("channel_names",)
            )
        rate = parse(Positive | None, sampling_rate, "sampling_rate")
        own = self.channels if len(self.channels) == n_channels else ()
        rate = rate or self.sampling_rate
        return Names(classes or self.classes, channels or own, rate, ranks=self.ranks)

    def completed_by(self, other: "Names") -> "Names":
        """Take from another dataset's names whatever these lack."""
        labelled = self if self.classes else other
        return Names(
            labelled.classes,
            self.channels or other.channels,
            self.sampling_rate or other.sampling_rate,
            ranks=labelled.ranks,
        )

    @property
    def names_classes(self) -> bool:
        """Whether the classes are called anything but their numbers."""
        return [*map(str, self.classes)] != [*map(str, range(len(self.classes)))]

    @property
    def bin_width(self) -> float:
        """From one frequency to the next: in Hz if the rate is known, else in cycles per series."""
        return (
            self.sampling_rate / self.spectrum_of if self.sampling_rate and self.spectrum_of else 1
        )

    def of_class(self, number: int) -> str:
        """Return a class's name, such as "Running". A number becomes "class 2"."""
        name = self.classes[number] if 0 <= number < len(self.classes) else number
        return name if isinstance(name, str) else f"class {name}"

    def of_channel(self, number: int) -> str:
        return self.channels[number] if self.channels else f"channel {number}"

    def quoted_class(self, number: int) -> str:
        """Return a class as a sentence names it."""
        name = self.of_class(number)
        return f'"{name}"' if name in self.classes else name

    def quoted_channels(self, numbers: Sequence[int]) -> str:
        """Return one or more channels as a sentence names them."""
        if self.channels:
            return listed([f'"{self.channels[k]}"' for k in numbers])
        return f"{'channels' if len(numbers) > 1 else 'channel'} {listed([*map(str, numbers)])}"

    def places(self, channels: Sequence[int | str]) -> list[int]:
        """Return the positions of channels that are given by position or by name."""
        if not self.channels and (named := [k for k in channels if isinstance(k, str)]):
            raise ValueError(
                f"the channel {named[0]!r} is given by name, and these series have no names. "
                "Give its position, or give the dataset channel_names="
            )
        return [
            self.channels.index(choose("channel", k, self.channels)) if isinstance(k, str) else k
            for k in channels
        ]

    def channel_order(self, other: "Names", whose: str) -> list[int] | None:
        """Return where these channels lie in another dataset; None if they need no reordering."""
        if not (self.channels and other.channels) or [*self.channels] == [*other.channels]:
            return None
        own = self.channels
        theirs = other.channels
        if sorted(own) != sorted(theirs):
            own, theirs = ([name.casefold() for name in names] for names in (own, theirs))
        if sorted(own) != sorted(theirs):
            raise ValueError(
                f"{whose}: expected the channels {listed([*map(repr, self.channels)])}, got "
                f"{listed([*map(repr, other.channels)])}. Give both the same channel_names"
            )
        return [theirs.index(name) for name in own]

    def durations(self, *n_steps: float) -> list[str]:
        """Write numbers of steps in one unit: as times, if the rate is known."""
        unit = "steps"
        size = 1.0
        if self.sampling_rate:
            symbol = time_unit(max(n_steps) / self.sampling_rate)
            unit = _SPELLED.get(symbol, symbol)
            size = TIME_UNITS[symbol] * self.sampling_rate
        numbers = told_apart(*(n / size for n in n_steps), digits=3)
        return [f"{trimmed(number)} {unit}" for number in numbers]

    def duration(self, n_steps: float) -> str:
        return "1 step" if n_steps == 1 and not self.sampling_rate else self.durations(n_steps)[0]

    def stretch(self, start: int, stop: int, last: int = 0) -> str:
        """Return words such as "from 1.2 s to 1.5 s", in a unit that suits the step `last` too."""
        if self.sampling_rate:
            return "from {} to {}".format(*self.durations(start, stop, max(stop, last)))
        return f"at step {start}" if stop == start + 1 else f"from step {start} to step {stop - 1}"

    def frequency(self, cycles_a_step: float) -> str:
        """Return words such as "50 Hz", or "a period of 24 hours"."""
        if (hertz := cycles_a_step * (self.sampling_rate or 0)) >= _FAST:
            return f"{trimmed(told_apart(hertz, digits=3)[0])} Hz"
        return f"a period of {self.duration(1 / cycles_a_step)}"

    def band(self, low: float, high: float) -> str:
        """Name the frequencies between two, which are in cycles a step."""
        rate = self.sampling_rate or 0
        if high == 0:
            return "the mean"
        if low == high:
            return f"the wave with {self.frequency(low)}"
        if high * rate >= _FAST:
            ends = map(trimmed, told_apart(low * rate, high * rate, digits=3))
            return "the frequencies from {} Hz to {} Hz".format(*ends)
        if low == 0:
            return f"the slow changes that take {self.duration(1 / high)} or more"
        shortest, longest = self.durations(1 / high, 1 / low)
        return f"the waves that repeat every {shortest.split()[0]} to {longest}"


def time_unit(seconds: float) -> str:
    """Return the largest unit of which that time holds a few."""
    return next((unit for unit, least in _FROM.items() if seconds >= least), "ms")


def listed(names: list[str]) -> str:
    """Join names as a sentence does."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _given(given: Any, keyword: str) -> list[str]:
    listed = [given] if isinstance(given, str) else () if given is None else plain(given)
    names = [*map(str, parse(list[Any], listed, keyword))]
    if len(set(names)) < len(names):
        raise DefinitionError("a name is listed twice", (keyword,))
    return names
