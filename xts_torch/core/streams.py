"""Counter-based random numbers as tensor operations.

A number is a hash of (key, row id, stream name, counter), so it depends on nothing else: not on
the batch, the device or any generator's state. The mixer is SplitMix64's (Steele, Lea and Flood,
2014). What a key gives is a stored format, pinned by the tests. Uniform values have 24 bits, and
none of this is fit for cryptography.
"""

import hashlib
import json
import math
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch import Tensor

from xts_torch.core.tensors import NARROW


def _signed(value: int) -> int:
    return value - 2**64 if value >= 2**63 else value


def _constant(value: int) -> Tensor:
    return torch.tensor(_signed(value), device="cpu")


# Odd constants that spread consecutive integers over all 64 bits, one for each axis.
_COUNTER_STEP = _signed(0x9E3779B97F4A7C15)
_ROW_STEP = _signed(0xD1342543DE82EF95)
_SPLIT_STEP = _signed(0xDA942042E4DD58B5)
_MAX_CACHED = 2**14  # salts; for more, making them is a small part of the work
# As tensors, which spares every operation the conversion of its constant.
_ROUNDS = [
    (
        _constant(shift),
        _constant(2 ** (64 - shift) - 1),
        _constant(multiplier) if multiplier else None,
    )
    for shift, multiplier in [(30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, None)]
]


@lru_cache(maxsize=1024)
def digest(*parts: int | str) -> int:
    """Hash names and integers to a signed 64-bit integer, the same in every process."""
    hashed = hashlib.blake2b(json.dumps(parts).encode(), digest_size=8)
    return int.from_bytes(hashed.digest(), "little", signed=True)


def _mix(keys: Tensor, salts: Tensor) -> Tensor:
    """Return `(*keys.shape, n)` hashes: of each key with each of n salts."""
    # One block for both: glibc hands two freed halves back to the system, at a page fault per 4 kB.
    state, shifted = keys.new_empty(2, *keys.shape, len(salts)).unbind()
    torch.bitwise_xor(keys.unsqueeze(-1), salts, out=state)
    for shift, low_bits, multiplier in _ROUNDS:
        torch.bitwise_right_shift(state, shift, out=shifted)
        state.bitwise_xor_(shifted.bitwise_and_(low_bits))  # torch's shift copies the sign bit
        if multiplier is not None:
            state.mul_(multiplier)
    return state


@lru_cache(maxsize=256)
def _salts(name: tuple[int | str, ...], n: int, device: torch.device) -> Tensor:
    return torch.arange(n, device=device).mul_(_COUNTER_STEP).add_(digest(*name))


@dataclass(frozen=True)
class Stream:
    """One endless sequence of random numbers for each element of `keys`.

    Drawing changes nothing: the same stream gives the same numbers again. Fork it for others.

    Examples:
        >>> stream = Stream.for_rows(torch.tensor([7, 8, 7]), "example")
        >>> noise = stream.fork("noise").normal(5)
        >>> noise.shape, torch.equal(noise[0], noise[2]), torch.equal(noise[0], noise[1])
        (torch.Size([3, 5]), True, False)
    """

    keys: Tensor
    name: tuple[int | str, ...] = ()

    @classmethod
    def for_rows(cls, ids: Tensor, *key: int | str) -> "Stream":
        """Give each of the int64 `ids` its own sequence under `key`."""
        return cls(_mix(ids * _ROW_STEP, _salts(key, 1, ids.device)).squeeze(-1))

    def fork(self, *name: int | str) -> "Stream":
        """Return an independent stream for another purpose."""
        return Stream(self.keys, self.name + name)

    def split(self, ids: Tensor) -> "Stream":
        """Add an axis: an independent sequence for each of `ids`, such as channels."""
        return Stream(self.keys.unsqueeze(-1) + ids * _SPLIT_STEP, self.name)

    def bits(self, n: int) -> Tensor:
        """Draw `(*keys.shape, n)` random int64 values."""
        salts = _salts if n <= _MAX_CACHED else _salts.__wrapped__
        return _mix(self.keys, salts(self.name, n, self.keys.device))

    def below(self, bound: int | Tensor, n: int = 1) -> Tensor:
        """Draw `(*keys.shape, n)` integers from 0 to `bound - 1`, exactly alike on any device."""
        values = self.bits(n) & (2**63 - 1)
        if values.device.type in NARROW:
            return (values.cpu() % torch.as_tensor(bound).cpu()).to(values.device)
        return values % bound

    def uniform(self, n: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Draw `(*keys.shape, n)` values from [0, 1), in steps of 2^-24."""
        return (self._words(n) & (2**24 - 1)).to(dtype).mul_(2**-24)

    def normal(self, n: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Draw `(*keys.shape, n)` values from N(0, 1). They reach 5.42 on either side."""
        # The scale keeps the extremes inside (-1, 1), where the inverse error function is finite.
        centred = self._words(n).to(torch.float32).mul_((1 - 2**-24) * 2**-31)
        return centred.to(dtype).erfinv_().mul_(math.sqrt(2))

    def _words(self, n: int) -> Tensor:
        """Draw int32 values, two from each hash."""
        return self.bits((n + 1) // 2).view(torch.int32)[..., :n]
