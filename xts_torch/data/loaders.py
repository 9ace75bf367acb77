"""Read samples as a DataLoader gives them: through its sampler and its `collate_fn`."""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from xts_torch.batch import Batch
from xts_torch.data.reading import Reader, as_batch, named_columns


def has_rows(loader: object) -> bool:
    """Tell whether a loader batches the rows of a dataset, so that any can be fetched again."""
    if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is not None


def sampled_rows(loader: DataLoader[Any]) -> set[int] | None:
    """Return the rows that a loader's sampler gives, or None for all. It is left as it was."""
    batches: Any = loader.batch_sampler
    sampler: Any = batches.sampler if type(batches) is BatchSampler else batches
    if _reach(sampler) == len(loader.dataset):  # type: ignore[arg-type]
        return None
    generators = [(generator, generator.get_state()) for generator in _generators(sampler)]
    try:
        drawn = list(copy.copy(sampler))
    finally:
        for generator, state in generators:
            generator.set_state(state)
    return set(map(int, itertools.chain(*drawn) if sampler is batches else drawn))


def _reach(sampler: Any) -> int | None:
    """Return n for a sampler that is known to give the rows 0..n-1, without running it."""
    if type(sampler) is DistributedSampler:
        return len(sampler.dataset)  # type: ignore[arg-type]
    shuffles = type(sampler) is RandomSampler and not sampler.replacement
    return len(sampler) if shuffles or type(sampler) is SequentialSampler else None


def _generators(sampler: object, depth: int = 3) -> Iterator[torch.Generator]:
    """Yield a sampler's generators, which the training loader may share; also through wrappers."""
    for value in getattr(sampler, "__dict__", {}).values():
        if isinstance(value, torch.Generator):
            yield value
        elif depth:
            yield from _generators(value, depth - 1)


def _joined(parts: Sequence[Batch]) -> list[Batch]:
    runs = itertools.groupby(parts, _shapes)
    return [Batch.join(list(run)) for _, run in runs]


def _shapes(batch: Batch) -> list[Any]:
    columns = (*vars(batch).values(), *batch.extras.values())
    return [column.shape[1:] if isinstance(column, Tensor) else None for column in columns]


class CollatingReader(Reader):
    """Collates `size` rows at a time, always the same ones together, and changes each batch."""

    def __init__(self, plain: Reader, size: int, prepare: Callable[[Any], Any]) -> None:
        super().__init__(plain.dataset, plain.data_format, plain.kind, plain.rows)
        self._size, self._prepare = size, prepare

    def read(self, positions: Sequence[int], twin: bool = False) -> list[Batch]:
        parts = []
        for number, run in itertools.groupby(positions, lambda position: position // self._size):
            first = number * self._size
            whole = self._whole(list(self.rows[first : first + self._size]), twin)
            parts.append(whole[torch.tensor(list(run)) - first])
        return _joined(parts)

    def labels(self, positions: Sequence[int]) -> Tensor:
        blocks = (positions[first : first + 256] for first in range(0, len(positions), 256))
        return torch.cat([b.y for block in blocks for b in self.read(block) if b.y is not None])

    def make_on(self, device: torch.device) -> None:
        """Leave the samples where `collate_fn` expects them."""

    def _whole(self, rows: list[int], twin: bool) -> Batch:
        columns = named_columns(self._prepare(self.fetch(rows)))
        batch, self.layout = as_batch(columns, rows, self.data_format, self.kind)
        if not self.origin.has_truth:
            return batch
        # The dataset's masks fit while the samples keep their shape and order, and its twins
        # while they keep their values too.
        plain = Reader(self.dataset, self.data_format, self.kind).read(rows)[0]
        if plain.x.shape != batch.x.shape or plain.y.tolist() != batch.y.tolist():  # type: ignore[union-attr]
            return batch
        unchanged = torch.allclose(plain.x.cpu(), batch.x.cpu().to(plain.x.dtype), rtol=1e-2)
        return self.with_truth(batch, rows, twin and unchanged)


class HeldReader(Reader):
    """Samples that were kept as they went by, each a batch of one."""

    def read(self, positions: Sequence[int], twin: bool = False) -> list[Batch]:
        return _joined([self.dataset[position] for position in positions])

    def labels(self, positions: Sequence[int]) -> Tensor:
        return torch.cat([self.dataset[position].y for position in positions])
