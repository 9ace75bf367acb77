"""What is drawn for each sample: its components' parameters, and its class."""

import math
import reprlib
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cache, cached_property, lru_cache
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import Integer, Number, known_keys, parse, validated_by
from xts_torch.core.streams import Stream, digest
from xts_torch.core.tensors import send

_NORMAL_REACH = 5.42  # deviations; see Stream.normal
_LARGEST = 1e15  # squares and sums of such values still fit float32
_LOW_BITS = 20


@dataclass(frozen=True)
class Uniform:
    """A parameter that is drawn evenly from a range. For a whole number, both ends are included."""

    lo: float
    hi: float


@dataclass(frozen=True)
class Normal:
    """A parameter that is drawn from a normal distribution, truncated to its valid values."""

    mean: float
    std: float


@dataclass(frozen=True)
class Choice:
    """A parameter that is drawn from a list."""

    values: Sequence[float]


@dataclass(frozen=True)
class Poisson:
    """A parameter that is drawn from a Poisson distribution, truncated to its valid values."""

    mean: float


Distribution = Uniform | Normal | Choice | Poisson


@dataclass(frozen=True)
class Limits:
    """The valid values of a numeric parameter."""

    low: float = -_LARGEST
    high: float = _LARGEST
    open: bool = False
    whole: bool = False

    def parse(self, value: Any) -> "float | Drawn":
        """Validate a number or a distribution, written in Python or as in YAML."""
        if isinstance(value, Mapping):
            value = _from_config(value)
        if isinstance(value, Uniform):
            lo = self.number(value.lo)
            hi = self.number(value.hi)
            if lo > hi:
                raise DefinitionError(f"expected a range from low to high, got {lo} to {hi}")
            return Drawn(Uniform(lo, hi), self, lo, hi)
        if isinstance(value, Normal):
            mean = self.number(value.mean)
            std = Limits(low=0).number(value.std)
            margin = 1e-6 if self.open else 0
            low = min(mean, max(mean - _NORMAL_REACH * std, self.low + margin))
            high = max(mean, min(mean + _NORMAL_REACH * std, self.high - margin))
            return Drawn(Normal(mean, std), self, low, high)
        if isinstance(value, Choice):
            values = tuple(map(self.number, parse(_Choices, value.values)))
            return Drawn(Choice(values), self, min(values), max(values))
        if isinstance(value, Poisson):
            mean = Limits(low=0, high=1e6, open=True).number(value.mean)
            reach = _NORMAL_REACH * math.sqrt(mean) + 8
            lowest = math.floor(self.low) + 1 if self.open else math.ceil(self.low)
            highest = math.ceil(self.high) - 1 if self.open else math.floor(self.high)
            low = max(0, int(mean - reach), lowest)
            high = min(int(mean + reach), highest)
            if low > high:
                raise DefinitionError(f"a Poisson draw with mean {mean:g} gives no valid value")
            return Drawn(Poisson(mean), self, low, high)
        return self.number(value)

    def number(self, value: object) -> float:
        """Validate one number."""
        number: float = parse(Integer if self.whole else Number, value)
        if number < self.low or (self.open and number == self.low):
            expected = f"{'more than' if self.open else 'at least'} {self.low:g}"
        elif number > self.high or (self.open and number == self.high):
            expected = f"{'less than' if self.open else 'at most'} {self.high:g}"
        else:
            return number
        raise DefinitionError(f"expected {expected}, got {reprlib.repr(number)}")


@dataclass(frozen=True)
class Drawn:
    """A validated distribution, whose draws lie between `low` and `high`."""

    distribution: Distribution
    limits: Limits
    low: float
    high: float

    def draw(self, stream: Stream, dtype: torch.dtype) -> Tensor:
        """Draw `(*stream.keys.shape, 1)` values. Whole numbers are int64, others `dtype`."""
        source = self.distribution
        whole = self.limits.whole
        if isinstance(source, Choice):
            values = torch.tensor(source.values, dtype=torch.long if whole else dtype, device="cpu")
            return send(values, stream.keys.device)[stream.below(len(values))]
        if isinstance(source, Uniform) and whole:
            return stream.below(int(self.high - self.low) + 1) + int(self.low)
        if isinstance(source, Poisson):
            ends = send(
                _poisson_ends(source.mean, int(self.low), int(self.high)), stream.keys.device
            )
            counts = torch.searchsorted(ends, stream.below(2**40), right=True) + int(self.low)
            return counts if whole else counts.to(dtype)
        share = stream.uniform(1, dtype)
        if isinstance(source, Uniform):
            return share * (self.high - self.low) + self.low
        unit = statistics.NormalDist()
        std = source.std or 1
        first, last = (2 * unit.cdf((end - source.mean) / std) - 1 for end in (self.low, self.high))
        z = (share * (last - first) + first).erfinv() * math.sqrt(2)
        values = (z * source.std + source.mean).clamp(self.low, self.high)
        return values.round().long() if whole else values

    def to_config(self) -> dict[str, Any]:
        """Write the distribution as in YAML."""
        source = self.distribution
        if isinstance(source, Choice):
            return {"choice": list(source.values)}
        if isinstance(source, Uniform):
            return {"range": [source.lo, source.hi]}
        if isinstance(source, Poisson):
            return {"poisson": source.mean}
        return {"normal": [source.mean, source.std]}


@cache
def _poisson_ends(mean: float, low: int, high: int) -> Tensor:
    """Return where each count's share of 2^40 ends; in integers, all devices draw alike."""
    counts = torch.arange(low, high + 1, dtype=torch.float64, device="cpu")
    shares = (counts * math.log(mean) - (counts + 1).lgamma()).softmax(0)
    return (shares.cumsum(0)[:-1] * 2**40).round().long()


_Choices = Annotated[tuple[Any, ...], Field(min_length=1)]


def _from_config(config: Mapping[str, Any]) -> Distribution:
    known = known_keys("distribution", config, ("range", "normal", "choice", "poisson"))
    if len(known) != 1:
        raise DefinitionError("expected exactly one of range, normal, choice and poisson")
    [(name, arguments)] = known.items()
    if name == "choice":
        return Choice(arguments)
    if name == "poisson":
        return Poisson(arguments)
    with located(name):
        return (Uniform if name == "range" else Normal)(*parse(tuple[Any, Any], arguments))


def extent(value: "float | Drawn") -> tuple[float, float]:
    """Return the lowest and the highest value that a parameter can take."""
    return (value.low, value.high) if isinstance(value, Drawn) else (value, value)


Bounded = Annotated[float, validated_by(Limits().number)]

# A component receives a number where the parameter is fixed, and a tensor where it is drawn.
Value = Annotated[float | Tensor, validated_by(Limits().parse)]
PositiveValue = Annotated[float | Tensor, validated_by(Limits(low=1e-9).parse)]
Spread = Annotated[float | Tensor, validated_by(Limits(low=0).parse)]
Share = Annotated[float | Tensor, validated_by(Limits(low=0, high=1).parse)]
Memory = Annotated[float | Tensor, validated_by(Limits(low=-1, high=1, open=True).parse)]
Whole = Annotated[int | Tensor, validated_by(Limits(whole=True).parse)]
Steps = Annotated[int | Tensor, validated_by(Limits(low=1, whole=True).parse)]


def exact_counts(weights: Sequence[float], total: int) -> list[int]:
    """Share `total` by the largest remainder; among equal remainders the earlier class wins."""
    shares = [Fraction(str(weight)) for weight in weights]
    scale = total / sum(shares)
    counts = [math.floor(share * scale) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda k: counts[k] - shares[k] * scale)
    for k in by_remainder[: total - sum(counts)]:
        counts[k] += 1
    return counts


@lru_cache
def golden_stride(n: int) -> int:
    """Return a stride near n / phi that visits all n places. It spreads every prefix evenly."""
    stride = (math.isqrt(5 * n * n) - n) // 2
    while math.gcd(stride, n) != 1:
        stride += 1
    return stride


@dataclass(frozen=True)
class Labelling:
    """Lines the samples up class by class, and walks that line with a stride."""

    weights: tuple[float, ...]
    n_samples: int
    exact: bool = True
    shuffle: bool = True

    def classes_at(self, indices: NDArray[np.int64], *key: int | str) -> NDArray[np.intp]:
        """Return the position in `weights` of each index's class."""
        n = self.n_samples
        places = indices
        if self.shuffle:
            stride = golden_stride(n)
            offset = digest(*key, "labels") % n
            # index * stride could overflow, so multiply the two halves of the index apart.
            high, low = np.divmod(indices, 1 << _LOW_BITS)
            places = (high * ((stride << _LOW_BITS) % n) + low * stride + offset) % n
        return self._ends(key).searchsorted(places, side="right")

    @cached_property
    def _exact_ends(self) -> NDArray[np.int64]:
        return np.cumsum(exact_counts(self.weights, self.n_samples))

    def _ends(self, key: tuple[int | str, ...]) -> NDArray[np.int64]:
        """Return where each class ends in the line."""
        if self.exact:
            return self._exact_ends
        # NumPy promises that RandomState's numbers never change.
        rng = np.random.RandomState(digest(*key, "counts") % 2**32)
        return rng.multinomial(self.n_samples, np.divide(self.weights, sum(self.weights))).cumsum()
