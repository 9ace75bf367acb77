"""What users call their classes and channels, and how fast their series are sampled."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import Positive, parse, plain

TIME_UNITS = {"days": 86_400, "h": 3600, "min": 60, "s": 1}  # in seconds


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

    def duration(self, n_steps: int) -> str:
        """Return a number of steps in words; as a time, if the rate is known."""
        if not self.sampling_rate:
            return "1 step" if n_steps == 1 else f"{n_steps} steps"
        seconds = n_steps / self.sampling_rate
        unit = time_unit(seconds)
        return f"{seconds / TIME_UNITS[unit]:.4g} {unit}"

    def stretch(self, start: int, stop: int) -> str:
        """Return words such as "from 1.2 s to 1.5 s"."""
        if self.sampling_rate:
            return f"from {self.duration(start)} to {self.duration(stop)}"
        return f"at step {start}" if stop == start + 1 else f"from step {start} to step {stop - 1}"


def time_unit(seconds: float) -> str:
    """Return the largest unit of which that time holds a few."""
    return next((unit for unit, size in TIME_UNITS.items() if seconds >= 3 * size), "s")


def listed(names: list[str]) -> str:
    """Join names as a sentence does."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _given(given: Any, keyword: str) -> list[str]:
    listed = [given] if isinstance(given, str) else () if given is None else plain(given)
    names = [*map(str, parse(list[Any], listed, keyword))]
    if len(set(names)) < len(names):
        raise DefinitionError("a name is listed twice", (keyword,))
    return names
