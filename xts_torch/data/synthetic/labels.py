"""Which class each index has, without a table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from xts_torch.core.streams import digest

_LOW_BITS = 20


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
        n, places = self.n_samples, indices
        if self.shuffle:
            stride, offset = golden_stride(n), digest(*key, "labels") % n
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
