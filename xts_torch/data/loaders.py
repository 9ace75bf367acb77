"""Read samples as a DataLoader gives them: through its sampler and its `collate_fn`."""

import bisect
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

from xts_torch.batch import Batch, Layout
from xts_torch.data.adapter import DatasetSource, as_batch, fetch, named_columns
from xts_torch.data.source import Source
from xts_torch.predict.outputs import OutputKind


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


class LoaderSource(DatasetSource):
    """A loader's samples. Its `rows` are collated `size` at a time, always the same ones together.

    `prepare` turns a list of samples into the batch that the model would get.
    """

    def __init__(
        self,
        dataset: Any,
        plain: Source,
        rows: Sequence[int],
        size: int,
        prepare: Callable[[Any], Any],
    ) -> None:
        super().__init__(dataset, None, plain)
        self._plain, self._rows, self._size, self._prepare = plain, rows, size, prepare

    def describe(self) -> dict[str, Any]:
        return self._plain.describe()

    def read(self, rows: list[int], kind: OutputKind | None, twin: bool = False) -> list[Batch]:
        parts, positions = [], (bisect.bisect_left(self._rows, row) for row in rows)
        for number, run in itertools.groupby(positions, lambda position: position // self._size):
            first = number * self._size
            whole = self._whole(list(self._rows[first : first + self._size]), kind, twin)
            parts.append(whole[torch.tensor(list(run)) - first])
        return _joined(parts)

    def _labels(self, rows: list[int], kind: OutputKind) -> Tensor:
        return torch.cat([batch.y for batch in self.read(rows, kind) if batch.y is not None])

    def _whole(self, rows: list[int], kind: OutputKind | None, twin: bool) -> Batch:
        columns = named_columns(self._prepare(fetch(self.dataset, rows)), kind)
        batch, self.layout = as_batch(columns, rows, self.layout.given_format, kind)
        if not self.is_ours:
            return batch
        # The dataset's masks fit while the samples keep their shape and order, and its twins
        # while they keep their values too.
        [plain] = self._plain.read(rows, kind)
        labels = [None if b.y is None else b.y.nan_to_num().tolist() for b in (plain, batch)]
        if plain.x.shape != batch.x.shape or labels[0] != labels[1]:
            return batch
        unchanged = torch.allclose(plain.x.cpu(), batch.x.cpu().to(plain.x.dtype), rtol=1e-2)
        return self._with_truth(batch, rows, twin and unchanged)


class StreamSource(DatasetSource):
    """The samples of a stream, which were kept as they went by. Each is a batch of one."""

    def __init__(self, samples: list[Batch], layout: Layout) -> None:
        super().__init__(samples, None, None)
        self.layout = layout

    def read(self, rows: list[int], kind: OutputKind | None, twin: bool = False) -> list[Batch]:
        return _joined([self.dataset[row] for row in rows])

    def _labels(self, rows: list[int], kind: OutputKind) -> Tensor:
        return torch.cat([self.dataset[row].y for row in rows])
