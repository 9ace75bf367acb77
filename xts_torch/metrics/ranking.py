"""Sort maps once, and describe the result by groups of tied scores."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Ranking:
    """Rows of n points from the most relevant down. Every tensor is `(R, n)`.

    Attributes:
        keys: By point: its score, or an integer that stands for it; see `scores`.
        hits: By point: 1 if it is masked.
        group: By point: the number of its group of equal scores.
        size, size_before: By group: its points, and the points ranked above it.
        masked, masked_before: The same for masked points. Groups past the last are empty.
    """

    keys: Tensor
    packed: bool
    hits: Tensor
    group: Tensor
    size: Tensor
    size_before: Tensor
    masked: Tensor
    masked_before: Tensor

    @classmethod
    def of(cls, values: Tensor, mask: Tensor, dtype: torch.dtype) -> "Ranking":
        """Rank `values` `(R, n)`, counting in `dtype`."""
        packable = values.is_cpu and values.is_floating_point() and values.itemsize <= 4
        ordered, hits = (_sort_packed if packable else _sort)(values, mask)
        hits = hits.to(dtype)
        group = torch.zeros_like(ordered, dtype=torch.long)
        group[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        group.cumsum_(1)
        size = torch.zeros_like(hits).scatter_add_(1, group, hits.new_ones(()).expand_as(hits))
        masked = torch.zeros_like(hits).scatter_add_(1, group, hits)
        return cls(
            ordered,
            packable,
            hits,
            group,
            size,
            size.cumsum(1).sub_(size),
            masked,
            masked.cumsum(1).sub_(masked),
        )

    def scores(self) -> Tensor:
        """Return the sorted scores."""
        if not self.packed:
            return self.keys.to(self.hits.dtype)
        return -(self.keys ^ ((self.keys >> 31) & 0x7FFFFFFF)).view(torch.float32)


def _sort(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    # Integers are sorted as they are: as floats, large ones would tie.
    comparable = values.to(torch.uint8) if values.dtype == torch.bool else values
    ordered, order = comparable.sort(dim=1, descending=True)
    return ordered, mask.gather(1, order)


def _sort_packed(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Sort integers that hold a score's order and its mask bit.

    NumPy sorts plain integers with vector instructions, several times faster than torch sorts
    values with their indices on a CPU.
    """
    bits = (0.0 - values.float()).view(torch.int32)  # negated to sort upwards, with one zero
    bits ^= (bits >> 31) & 0x7FFFFFFF  # now ordered as the floats are
    pairs = bits.new_empty(*bits.shape, 2)  # the low and the high half of an int64
    pairs[..., 0], pairs[..., 1] = mask, bits
    pairs.view(torch.int64).numpy().sort(axis=1)
    return pairs[..., 1], pairs[..., 0]
