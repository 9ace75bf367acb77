"""Keep a bounded choice of the samples that a loader gives, on one rank or on several."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from xts_torch.core.batch import MASKS, TWINS, Batch
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import KeptSamples, is_ours, names_of, read
from xts_torch.predict.donors import LARGEST_POOL
from xts_torch.predict.options import Options

MOST_SEEN = 100_000  # samples to choose from


class Keeper:
    """Holds enough samples to explain and to serve as donors, with one of every class."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self._room = max(options.n_samples or MOST_SEEN, LARGEST_POOL)
        self.batches: list[Batch] = []
        self.n_seen = 0

    def add(self, batch: Batch) -> None:
        self.batches.append(batch)
        self.n_seen += len(batch)
        if sum(map(len, self.batches)) > 2 * self._room:
            self.batches = self.chosen(self.batches)

    def chosen(self, batches: list[Batch]) -> list[Batch]:
        """Return the samples that there is room for. The choice depends only on their numbers."""
        if sum(map(len, batches)) <= self._room:
            return batches
        ids = torch.cat([batch.ids for batch in batches])
        keys = Stream.for_rows(ids, self._options.seed).bits(1)[:, 0]
        order = (ids if self._options.select == "first" else keys).argsort()
        is_kept = torch.zeros_like(ids, dtype=torch.bool)
        is_kept[order[: self._room]] = True
        labels = [b.y for b in batches if b.y is not None and b.y.shape[1] == 1]
        if len(labels) == len(batches) and not labels[0].is_floating_point():
            _, firsts = np.unique(torch.cat(labels)[order].numpy(), return_index=True)
            is_kept[order[firsts[: self._room // 2]]] = True
        return _where(batches, is_kept.split([*map(len, batches)]))


def _where(batches: Sequence[Batch], flags: Sequence[Any]) -> list[Batch]:
    pairs = zip(batches, map(torch.as_tensor, flags), strict=True)
    return [batch[own.nonzero()[:, 0]] for batch, own in pairs if own.any()]


def interleaved(shards: list[list[Batch]], loader: Any) -> list[Batch]:
    """Number the ranks' samples in turn. One that several ranks have seen counts once."""
    if len(shards) == 1:
        return shards[0]
    owners: dict[bytes, int] = {}

    def own(rank: int, batch: Batch) -> list[bool]:
        return [owners.setdefault(x.tobytes(), rank) == rank for x in batch.x.numpy()]

    shards = [_where(shard, [own(k, batch) for batch in shard]) for k, shard in enumerate(shards)]
    shards = [shard for shard in shards if shard]
    batches = [
        dataclasses.replace(batch, ids=batch.ids * len(shards) + rank)
        for rank, shard in enumerate(shards)
        for batch in shard
    ]
    # A sampler repeats some samples, to even out the ranks.
    sampler: Any = getattr(loader, "sampler", None)
    is_padded = isinstance(sampler, DistributedSampler)
    n_real = len(sampler.dataset) if is_padded else math.inf
    return _where(batches, [batch.ids < n_real for batch in batches])


def kept_samples(batches: list[Batch], loader: Any) -> KeptSamples:
    """Return the samples in order, with whatever else the loader's dataset knows of them."""
    dataset = getattr(loader, "dataset", None)
    names = names_of(dataset)
    kept = KeptSamples(
        [dataclasses.replace(batch, names=names.replaced(batch.x.shape[1])) for batch in batches]
    )
    if len(kept.parts) == 1 and is_ours(dataset) and _keeps_the_order(loader):
        return KeptSamples([_with_truth(kept.parts[0], dataset)])
    return kept


def _keeps_the_order(loader: Any) -> bool:
    batches = getattr(loader, "batch_sampler", None)
    sampler: Any = batches.sampler if type(batches) is BatchSampler else None
    is_plain = type(sampler) in (SequentialSampler, DistributedSampler)
    return is_plain and not getattr(sampler, "shuffle", False)


def _with_truth(seen: Batch, dataset: Any) -> Batch:
    """Masks fit while a sample keeps its shape and label, and twins while it keeps its values."""
    rows = (seen.ids % len(dataset)).tolist()
    own = read(dataset, rows, wanted=("y", *MASKS, "frequency_mask", *TWINS)).to(HOST)
    if own.x.shape != seen.x.shape:
        return seen
    if own.y is not None and (seen.y is None or not seen.y.double().equal(own.y.double())):
        return seen
    has_values = torch.allclose(seen.x, own.x.to(seen.x), rtol=1e-2)
    names = (*MASKS, *(("frequency_mask", *TWINS) if has_values else ()))
    truth = {name: getattr(own, name) for name in names if getattr(seen, name) is None}
    return dataclasses.replace(seen, **truth)
