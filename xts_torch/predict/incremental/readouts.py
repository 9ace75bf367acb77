"""What the head takes of a layer, as windows of that layer change.

No sum is found by subtraction. If an edit removes most of a sum, as it does with an outlier, the
old sum less the old window would be rounding noise, and could be negative under a root.
"""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad


class Whole:
    """A layer `(N, L, channels)`, of which an edit changes `width` steps in a row."""

    def __init__(self, values: Tensor, width: int) -> None:
        self.values, self.width = values, width

    def clean(self) -> Tensor:
        """Return what is taken of the layer as it was given."""
        return self.values

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        """Return what is taken of each sample with `window` from step `first` on."""
        return self._write(self._own.index_select(0, sample), first, window)

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        """Write a window into every sample for good. The result is valid until the next call."""
        return self._write(self._own, first, window)

    @cached_property
    def _own(self) -> Tensor:
        """A copy `(N, channels, L)`, which is how most heads want it."""
        return self.values.mT.clone(memory_format=torch.contiguous_format)

    def _write(self, values: Tensor, first: Tensor, window: Tensor) -> Tensor:
        steps = first.view(-1, 1, 1) + torch.arange(self.width, device=first.device)
        return values.scatter_(2, steps.expand(-1, values.shape[1], -1), window.mT).mT


class Step(Whole):
    """A layer that has only one step."""

    def clean(self) -> Tensor:
        return self.values[:, 0]

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        return window[:, 0]

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        return window[:, 0]


class Sum(Whole):
    """A layer's sum over its steps."""

    def __init__(self, values: Tensor, width: int) -> None:
        super().__init__(values, width)
        length = values.shape[1]
        self._size = min(length, max(math.isqrt(length // 2), width // 2, 1))  # of a block
        self._n_blocks = -(-length // self._size)
        self._reach = min(self._n_blocks, -(-(width - 1) // self._size) + 1)  # a window's blocks

    def clean(self) -> Tensor:
        return self.values.sum(1)

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        outside, steps, totals = self._outside
        old = steps.index_select(0, sample * self.values.shape[1] + first)
        new = outside.index_select(0, sample * (self.values.shape[1] - self.width + 1) + first)
        # An edit without any effect must tie with the clean series, whatever the rounding.
        unchanged = old.sub_(window).sum(1) == 0
        return torch.where(unchanged, totals.index_select(0, sample), new.add_(window.sum(1)))

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        blocks, sums, steps, nearby = self._blocks
        channels = window.shape[-1]
        put_rows(
            blocks.view(-1, channels), (steps + first[:, None]).flatten(), window.flatten(0, 1)
        )
        block = first.div(self._size, rounding_mode="floor").clamp_(
            max=self._n_blocks - self._reach
        )
        touched = (nearby + block[:, None]).flatten()
        put_rows(sums, touched, blocks.index_select(0, touched).sum(1))
        return sums.view(len(window), -1, channels).sum(1)

    @cached_property
    def _outside(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each place of the window, the sum round it and the steps in it; and the totals."""
        before = pad(self.values[:, : -self.width], (0, 0, 1, 0)).cumsum(1)
        after = pad(self.values[:, self.width :], (0, 0, 0, 1)).flip(1).cumsum(1).flip(1)
        windows = self.values.flatten(0, 1).unfold(0, self.width, 1).mT
        return before.add_(after).flatten(0, 1), windows, self.clean()

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The steps in blocks, their sums, and each sample's first steps and first blocks."""
        n, length, channels = self.values.shape
        blocks = self.values.new_zeros(n, self._n_blocks * self._size, channels)
        blocks[:, :length] = self.values
        blocks = blocks.view(-1, self._size, channels)
        rows, steps, nearby = (
            torch.arange(k, device=blocks.device) for k in (n, self.width, self._reach)
        )
        firsts = rows[:, None] * self._n_blocks
        return blocks, blocks.sum(1), firsts * self._size + steps, firsts + nearby


KINDS = {"whole": Whole, "step": Step, "sum": Sum}


def put_rows(store: Tensor, rows: Tensor, values: Tensor) -> None:
    """Overwrite rows of a matrix."""
    # A CPU copies element by element, so 16 bytes at a time is up to three times as fast.
    packed = values.stride() == store.stride() and not values.storage_offset()
    if packed and store.is_cpu and store.stride(0) * store.itemsize % 16 == 0:
        store, values = store.view(torch.complex128), values.view(torch.complex128)
    store.index_copy_(0, rows, values)
