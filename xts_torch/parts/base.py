"""What all parts have in common, and a user's own function as one."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

import torch
from pydantic import BeforeValidator, Field
from torch import Tensor

from xts_torch.core.names import Names
from xts_torch.core.numbers import told_apart
from xts_torch.core.schema import Index, parse, plain
from xts_torch.core.tensors import TensorLike, as_float, as_tensor
from xts_torch.parts.series import Series, Signal

Channels = int | str | Sequence[int | str] | None
Swap = Callable[[Tensor, Tensor], Tensor]

_KINDS: dict[str, Callable[..., "Part"]] = {}
_BY_CHANCE = 3  # standard errors, by which the means of two sides may differ


def _listed(given: Any) -> Any:
    return [given] if isinstance(plain(given), int | str) else plain(given)


_Channels = Annotated[
    tuple[Annotated[str, Field(strict=True)] | Index, ...],
    Field(min_length=1),
    BeforeValidator(_listed),
]


class Sides(NamedTuple):
    """Two groups of series, and the words for them in a sentence."""

    own: Series
    other: Series
    own_name: str = "such series"
    other_name: str = "the others"


class Difference(NamedTuple):
    """The mean of some quantity on both sides, and by how many standard errors those differ."""

    quantity: str
    channel: int
    own: float
    other: float
    z: float


class Drawing(NamedTuple):
    """How a part looks in some series.

    Attributes:
        curves: `(N, C, L)`: the series, or their amplitudes by frequency.
        marked: `(N, C, L)`, or what broadcasts to it: where the part lies.
        fitted: A line through each curve, such as its level.
    """

    curves: Tensor
    marked: Tensor | None = None
    fitted: Tensor | None = None
    is_spectrum: bool = False


class Part:
    """Anything of a series that can be moved into another one, without asking a model.

    `channels` takes positions or the data's names, and is None for all of them.
    """

    channels: Channels
    kind: ClassVar[str] = ""

    def __init_subclass__(cls, kind: str = "") -> None:
        if kind:
            cls.kind = kind
            _KINDS[kind] = cls

    def __post_init__(self) -> None:
        if self.channels is not None:
            self._check("channels", _Channels)

    def _check(self, name: str, annotation: Any) -> None:
        object.__setattr__(self, name, parse(annotation, getattr(self, name), name))

    def swap(self, x: TensorLike, other: TensorLike) -> Tensor:
        """Return the series `x`, `(..., C, T)`, with this part of the series `other`.

        Runs of four or more equal values stay where they are, since they are a part of their own.
        """
        own, given = (v if isinstance(v, Tensor) else as_tensor(v) for v in (x, other))
        own = as_float(own)
        given = given.to(own).expand(*own.shape[:-1], -1)
        n_channels = torch.atleast_2d(own).shape[-2]
        receivers, sources = (Series(v.reshape(-1, n_channels, v.shape[-1])) for v in (own, given))
        self.require_fit(receivers)
        moved = self.move(receivers, sources)
        n_steps = moved.n_steps if moved.lengths is None else int(moved.lengths[0])
        return moved.x[..., :n_steps].reshape(*own.shape[:-1], n_steps)

    def move(self, series: Series, other: Series) -> Series:
        """Internal: do as `swap`, for series that may be padded. The padding stays."""
        own = self.of(series)
        moved = self._replaced(own, self.of(other).resized(series.n_steps))
        if (valid := series.valid) is not None:
            moved = moved.where(valid, own.x)
        if self.channels is None:
            return series.holding(moved)
        x = series.x.clone()
        x[:, self.places(series)] = moved
        return series.holding(x)

    def shuffle(self, series: Series, others: Series) -> Series:
        """Internal: do as `move` for a training batch, in which no trace of the old may remain."""
        return self.move(series, others)

    def _replaced(self, own: Series, other: Series) -> Tensor:
        """Return the new values of the part's channels."""
        signal = own.signal()
        moved = self._moved(signal, other.signal())
        return moved if signal.real is None else moved.where(signal.real, own.x)

    def _moved(self, own: Signal, other: Signal) -> Tensor:
        """Do the same for series without gaps."""
        raise NotImplementedError

    def places(self, series: Series) -> list[int]:
        """Internal: return the positions of its channels."""
        if self.channels is None:
            return list(range(series.n_channels))
        return series.names.places(_listed(self.channels))

    def of(self, series: Series) -> Series:
        """Internal: return its channels of the series."""
        return series if self.channels is None else series.holding(series.x[:, self.places(series)])

    def on(self, channels: Sequence[int], series: Series) -> "Part":
        """Internal: return the same part in some of its channels."""
        return dataclasses.replace(self, channels=channels)  # type: ignore[type-var]

    def require_fit(self, series: Series) -> None:
        """Internal: refuse series that hold nothing of the part."""
        if max(self.places(series)) >= series.n_channels:
            raise ValueError(
                f"{self}: the series have {series.n_channels} channel(s), counted from 0"
            )

    def completed(self, sides: Sides) -> "Part":
        """Internal: return the part with whatever the user left for us to find."""
        return self

    @property
    def is_complete(self) -> bool:
        """Internal: whether the user has left nothing for us to find."""
        return True

    def merged(self, other: "Part", series: Series) -> "Part | None":
        """Internal: return one part for both, if they are really the same thing."""
        return None

    @property
    def key(self) -> str:
        """Internal: a name for it that any logger takes, such as `level` or `stretch_0_10`."""
        fields = [v for k, v in self.settings.items() if k not in ("kind", "pattern") and v]
        words = [type(self).__name__.lower(), *map(str, fields)]
        return re.sub(r"[^\w.-]+", "_", " ".join(words)).strip("_")

    def describe(self, names: Names) -> str:
        """Internal: name the part in a sentence."""
        raise NotImplementedError

    def _where(self, names: Names, preposition: str) -> str:
        if self.channels is None:
            return f' {preposition} "{names.channels[0]}"' if len(names.channels) == 1 else ""
        return f" {preposition} {names.quoted_channels(names.places(_listed(self.channels)))}"

    def quantities(self, series: Series) -> dict[str, Tensor]:
        """Internal: return numbers `(N, C, 1)` that describe the part, by their names."""
        signal = self.of(series).signal().within(self._inside(series))
        return {"its mean": signal.mean(signal.x), "its standard deviation": signal.deviation()}

    def _inside(self, series: Series) -> Tensor:
        """Mark the steps at which the part lies."""
        return series.steps >= 0

    def difference(self, sides: Sides) -> Difference | None:
        """Internal: return the quantity in which two sides differ most clearly, if any does."""
        found = []
        own = self.quantities(sides.own)
        other = self.quantities(sides.other)
        for name in own:
            a, b = (side[name][..., 0].cpu().double() for side in (own, other))
            errors = (a.var(0) / len(a) + b.var(0) / len(b)).sqrt()
            z = ((a.mean(0) - b.mean(0)) / errors).nan_to_num(0)
            k = int(z.abs().argmax())
            means = float(a[:, k].mean()), float(b[:, k].mean())
            found.append(Difference(name, self.places(sides.own)[k], *means, float(z[k])))
        best = max(found, key=lambda one: abs(one.z), default=None)
        return best if best and abs(best.z) > _BY_CHANCE else None

    def contrast(self, sides: Sides) -> str:
        """Internal: say how the part differs between two sides; nothing, if no number shows it."""
        if (difference := self.difference(sides)) is None:
            return ""
        words = self._contrast(difference, sides)
        if len(self.places(sides.own)) == 1:
            return words
        return f"in {sides.own.names.quoted_channels([difference.channel])}, {words}"

    def _contrast(self, difference: Difference, sides: Sides) -> str:
        own, other = told_apart(difference.own, difference.other)
        return (
            f"{difference.quantity} is about {own} in {sides.own_name}, "
            f"and {other} in {sides.other_name}"
        )

    def hardly_varies(self, series: Series) -> bool:
        """Internal: tell whether all the series have about the same of this part."""
        moved = self.move(series, series[torch.arange(len(series), device="cpu").roll(1)])
        change = (moved.x - series.x).square().mean((0, 2))
        return bool((change <= 1e-6 * series.x.var((0, 2))).all())

    def drawing(self, series: Series) -> Drawing:
        """Internal: return how it looks in some series, in its own channels."""
        return Drawing(self.of(series).x)

    @property
    def settings(self) -> dict[str, Any]:
        """Internal: the part as plain data."""
        return {"kind": self.kind, **dataclasses.asdict(self)}  # type: ignore[call-overload]

    @staticmethod
    def from_settings(stored: Mapping[str, Any]) -> "Part":
        """Internal: read what `settings` gave."""
        return _KINDS[stored["kind"]](**{k: v for k, v in stored.items() if k != "kind"})


@dataclass(frozen=True)
class Custom(Part, kind="custom"):
    """A user's function `(x, other) -> x`. A stored one has only its name."""

    name: str
    function: Swap | None = None
    channels = None

    def _replaced(self, own: Series, other: Series) -> Tensor:
        if self.function is None:
            raise ValueError(f"{self.name} was stored by its name only; pass the function itself")
        moved = self.function(own.continued().clone(), other.continued().clone())
        if (shape := tuple(getattr(moved, "shape", ()))) != own.x.shape:
            raise ValueError(
                f"the part {self.name} must return series shaped like x, {tuple(own.x.shape)}, "
                f"got {shape or type(moved).__name__}"
            )
        return as_tensor(moved).to(own.x)

    @property
    def key(self) -> str:
        return self.name.replace(" ", "_")

    def describe(self, names: Names) -> str:
        return f'the part "{self.name}"'

    def quantities(self, series: Series) -> dict[str, Tensor]:
        return {}

    @property
    def settings(self) -> dict[str, Any]:
        return {"kind": self.kind, "name": self.name}


def as_parts(given: Any, keyword: str) -> list[Part]:
    """Check one or several parts that a user passed. Functions get distinct names."""
    parts: list[Part] = []
    listed = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
    for one in listed:
        if isinstance(one, Part):
            parts.append(one)
        elif callable(one) and not isinstance(one, type):
            name = getattr(getattr(one, "func", one), "__name__", type(one).__name__)
            name = "function" if name == "<lambda>" else name
            is_taken = any(getattr(part, "name", "") == name for part in parts)
            parts.append(Custom(f"{name} {len(parts) + 1}" if is_taken else name, one))
    if not parts or len(parts) < len(listed):
        raise TypeError(
            f"{keyword}: expected one or more parts, such as Region(steps=(0, 10)), parts.Level() "
            "or a function (x, other) -> x"
        )
    return parts
