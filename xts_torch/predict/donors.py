"""Donors: real series that the model answers differently, to take the place of removed points."""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.batch import Batch, Layout
from xts_torch.core.errors import located, warn
from xts_torch.core.streams import Stream, digest
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import as_dataset, is_ours, read, runs_of_one_shape
from xts_torch.predict.batch_model import AtPositions, BatchModel
from xts_torch.predict.predictor import precision_for
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import private_generators

LARGEST_POOL = 1024
_MOST_BLOCKS = 100  # of that size, to search for a second class; for any further one, a tenth
_MOST_SEARCHED = 10**6  # series, for a class that the user has asked for
_FEW = 16  # series of a rare class that are enough


def pool_blocks(
    given: Any,
    layout: Layout,
    seed: int,
    wanted: Collection[str] = (),
    size: int = LARGEST_POOL,
    most: int = _MOST_BLOCKS * LARGEST_POOL,
) -> Iterator[list[Batch]]:
    """Read a dataset, an array in that layout or a batch, in seeded blocks of that `size`."""
    if not isinstance(given, Batch):
        given = as_dataset(given)
    data_format = None if is_ours(given) else layout.data_format
    rng = np.random.default_rng(digest(seed, "donors") % 2**64)
    first = rng.choice(len(given), min(len(given), size), replace=False)
    further = rng.choice(len(given), min(len(given), most), replace=False)
    order = np.concatenate([first, further[~np.isin(further, first)]])
    for rows in (np.sort(order[k : k + size]) for k in range(0, len(order), size)):
        if isinstance(given, Batch):
            yield [given[torch.from_numpy(rows)]]
            continue
        with private_generators(seed, HOST):  # a user's dataset may draw from them
            runs = runs_of_one_shape(given, rows.tolist())
            parts = [read(given, run, data_format, wanted) for run in runs]
        yield parts


def median_boundary(values: Tensor) -> Tensor:
    """Return the median along the last axis; if nothing lies above it, the next value below."""
    ordered = values.sort().values
    below_top = (ordered < ordered[..., -1:]).sum(-1, keepdim=True)
    return ordered.gather(-1, (below_top - 1).clamp(0, (values.shape[-1] - 1) // 2))[..., 0]


class DonorPool:
    """The series that may serve as donors, with the model's outputs for them.

    Args:
        explained: The data that is being explained, which serves unless the options name a pool.
        like: Some of its samples, whose channels and steps the pool must fit.
        by_label: Where the model offers a sample no donor, take those with another label.

    Attributes:
        outputs: `(positions, P, K)`. `classes` is `(positions, P)`; see `OutputKind.classes`.
        boundary: `(positions,)`: where real outputs divide into two classes.
    """

    def __init__(
        self, model: PreparedModel, explained: Any, like: Batch, by_label: bool = False
    ) -> None:
        self.model = model
        self.source = model.options.donors
        given = self.source
        self._form = _form(like)
        self.seed = model.options.seed
        self.n_donors = model.options.n_donors
        wanted = precision_for(model.predictor) + (("y",) if by_label else ())
        blocks = self._blocks(explained if given is None else given, like, wanted)
        with located("donors"):
            parts = next(blocks)
        if (found := parts[0].x.shape[1]) != like.x.shape[1]:
            raise ValueError(f"donors: expected {like.x.shape[1]} channel(s), got {found}")
        self.series, self._hashes, self.outputs = self._run(parts, like)
        self._labels = None
        if by_label and parts[0].y is not None:
            labels = [
                model.labels(part.y, len(part), part.names).view(len(part), -1) for part in parts
            ]
            shortest = min(part.shape[1] for part in labels)
            self._labels = torch.cat([part[:, :shortest] for part in labels]).T.to(self.outputs)
        elif model.kind.has_classes and not model.kind.has_positions:
            self._add_missing_classes(blocks, like)
        self.boundary = median_boundary(self.outputs[..., 0])
        if not model.kind.has_classes:
            self.boundary = self.boundary.where(self._varies(), torch.inf)
        self.classes = model.kind.classes(self.outputs, self.boundary[:, None])
        self._median = functools.lru_cache(maxsize=64)(self._median_and_nearest)

    def _blocks(
        self, given: Any, like: Batch, wanted: Collection[str], **sizes: int
    ) -> Iterator[list[Batch]]:
        for parts in pool_blocks(given, like.layout, self.seed, wanted, **sizes):
            yield [part.with_channels_of(like.names, "donors") for part in parts]

    def everything(self, like: Batch) -> Iterator[Batch]:
        """Read the whole pool again, in blocks. Of over a million series, that many are read."""
        wanted = precision_for(self.model.predictor)
        for parts in self._blocks(self.source, like, wanted, most=_MOST_SEARCHED):
            yield from (part.to(self.model.device) for part in parts)

    def reused(self, model: PreparedModel, like: Batch) -> "DonorPool | None":
        """Return the pool for another call, unless the series or the model's answers differ."""
        same = copy.copy(self)
        same.model = model
        same.seed = model.options.seed
        if _form(like) != self._form or model.device != self.model.device:
            return None
        now = same._outputs_for(self.series[:4])
        before = self.outputs[:, :4]
        return same if now.shape == before.shape and now.allclose(before, 1e-4, 1e-5) else None

    def _run(self, parts: list[Batch], like: Batch) -> tuple[Batch, Tensor, Tensor]:
        """Return the series as the model can read them, their hashes and their outputs."""
        device = self.model.device
        series = Batch.join([_fitted(part.to(device), like, self.model) for part in parts])
        hashes = torch.cat([_hashes(part) for part in parts]).to(device)
        return series, hashes, self._outputs_for(series)

    def _outputs_for(self, series: Batch) -> Tensor:
        model = self.model
        every = torch.arange(model.traits.n_positions, device=model.device)
        outputs = AtPositions(model, series, every) if model.kind.has_positions else None
        flat = outputs.in_passes(series.x) if outputs else model.predict(series)
        return flat.reshape(len(flat), -1, len(every)).permute(2, 0, 1)

    def _add_missing_classes(self, blocks: Iterator[list[Batch]], like: Batch) -> None:
        """Search the rest of a large pool for the classes that a blind draw has missed."""
        for n_read in itertools.count(1):
            known = self.outputs[0].argmax(1).unique()
            is_enough = len(known) > 1 and n_read >= _MOST_BLOCKS // 10
            if len(known) == self.model.n_targets or is_enough or not (parts := next(blocks, None)):
                return
            series, hashes, outputs = self._run(parts, like)
            new = (outputs[0].argmax(1)[:, None] != known).all(1).nonzero()[:_FEW, 0]
            self.series = Batch.join([self.series, series[new]])
            self._hashes = torch.cat([self._hashes, hashes[new]])
            self.outputs = torch.cat([self.outputs, outputs[:, new]], 1)

    def _varies(self) -> Tensor:
        """Tell at which positions real outputs differ by more than rounding makes them."""
        few = self.series[:8]
        nudged = dataclasses.replace(few, x=few.x * (1 + 2 * torch.finfo(few.x.dtype).eps))
        rounding = (self._outputs_for(nudged) - self.outputs[:, :8]).abs().mean((1, 2))
        low, high = self.outputs[..., 0].aminmax(dim=1)
        return high - low > 30 * rounding

    def attach(self, batch: Batch, typical: bool = False) -> Batch:
        """Return the batch with its donors. Each sample's depend only on its id and the seed."""
        in_time = batch if batch.signal is None else Batch(batch.signal, batch.ids)
        allowed = self.allowed(batch)
        count = allowed.sum(1, keepdim=True)
        # The first of a random order; with too few donors, they repeat.
        turns = torch.arange(self.n_donors, device=count.device) % count.clamp(min=1)
        drawn = []
        for use in ("method", "metric"):
            keys = Stream.for_rows(batch.ids, self.seed).fork("donors", use).bits(allowed.shape[1])
            order = (keys >> 1).where(allowed, 2**62).argsort(1)
            drawn.append(order.gather(1, turns))
        chosen = self.series[torch.stack(drawn, 1).flatten()]
        lengths = in_time.lengths.repeat_interleave(2 * self.n_donors)
        donors = stretched(chosen, lengths, in_time.x.shape[-1]).to(batch.x)
        donors = donors.view(len(batch), 2, self.n_donors, *in_time.x.shape[1:])
        if not (has_donor := count[:, 0] > 0).all():
            warn(
                "no_donor",
                f"sample {int(batch.ids[~has_donor][0])}, and perhaps others, have no donor: the "
                "model gives every other series of the pool the answer that is being explained. "
                "Their scores are NaN. Pass donors= with series of all classes, or check the model",
            )
            donors = donors.where(has_donor.view(-1, 1, 1, 1, 1), in_time.x[:, None, None])
        batch = dataclasses.replace(batch, donors=donors, has_donor=has_donor)
        return self._with_typical(batch, in_time, allowed) if typical else batch

    def allowed(self, batch: Batch) -> Tensor:
        """Tell which series of the pool may serve each sample, as `(N, P)`."""
        in_time = batch if batch.signal is None else Batch(batch.signal, batch.ids)
        is_another = self._hashes != _hashes(in_time).to(batch.x.device)[:, None]
        own = self._own_class(batch)[:, None]
        allowed = (_at_positions(self.classes, batch) != own) & is_another
        if self._labels is None or batch.y is None:
            return allowed
        labels = _at_positions(self._labels, batch)
        if not self.model.kind.has_classes:
            middle = median_boundary(labels)[:, None]
            own = batch.y[:, None].to(labels) > middle
            labels = labels > middle
        return allowed.where(allowed.any(1, keepdim=True), (labels != own) & is_another)

    def _own_class(self, batch: Batch) -> Tensor:
        assert batch.clean is not None
        assert batch.target is not None
        if self.model.kind.has_classes:
            return batch.target
        return self.model.kind.classes(batch.clean, _at_positions(self.boundary, batch))

    def _with_typical(self, batch: Batch, in_time: Batch, allowed: Tensor) -> Batch:
        """Add the donors' median; where the model gives it the sample's class, the nearest one."""
        pairs = [
            self._median(tuple(np.flatnonzero(rows).tolist()), length, x.shape[-1]).to(x)
            if rows.any()
            else x.expand(2, -1, -1)
            for rows, length, x in zip(
                allowed.cpu().numpy(), in_time.lengths.tolist(), in_time.x, strict=True
            )
        ]
        median, nearest = torch.stack(pairs, 1)
        plain = BatchModel(self.model, dataclasses.replace(batch, x=in_time.x, signal=None))
        outputs = plain.in_passes(in_time.padded(median, in_time.x))
        classes = self.model.kind.classes(outputs, _at_positions(self.boundary, batch))
        serves = (classes != self._own_class(batch)) & outputs.isfinite().all(1)
        return dataclasses.replace(batch, typical=median.where(serves.view(-1, 1, 1), nearest))

    def _median_and_nearest(self, rows: tuple[int, ...], length: int, n_steps: int) -> Tensor:
        chosen = self.series[torch.tensor(rows, device=self.model.device)]
        series = stretched(chosen, torch.full_like(chosen.ids, length), n_steps)
        ordered = series.sort(0).values
        median = (ordered[len(rows) // 2] + ordered[(len(rows) - 1) // 2]) / 2
        return torch.stack([median, series[distances(series, median).argmin()]])


def distances(series: Tensor, other: Tensor) -> Tensor:
    """Return the squared distance of each of `(P, C, T)` from `(C, T)`, in no channel's unit."""
    variance = series.var((0, 2), correction=0)
    return ((series - other).square().sum(2) / variance.where(variance > 0, 1)).sum(1)


def _form(like: Batch) -> tuple[Any, ...]:
    return like.x.shape[1:], like.valid is None, sorted(like.extras)


def _at_positions(table: Tensor, batch: Batch) -> Tensor:
    """Return each row's entry of a table that has one for each horizon or step."""
    position = torch.zeros_like(batch.ids) if batch.output is None else batch.output
    return table[position.clamp(max=len(table) - 1)]


def _hashes(batch: Batch) -> Tensor:
    """Number the series by their values, so that a sample is known in any pool."""
    pairs = zip(batch.x.float().cpu().numpy(), batch.lengths.tolist(), strict=True)
    return torch.tensor([hash(x[:, :length].tobytes()) for x, length in pairs], device="cpu")


def _fitted(pool: Batch, like: Batch, model: PreparedModel) -> Batch:
    """Give the pool's series the samples' T, so that the model can read them."""
    n_steps = like.x.shape[-1]
    lengths = pool.lengths
    lengths = (
        torch.full_like(lengths, n_steps) if like.valid is None else lengths.clamp(max=n_steps)
    )
    others = [name for name in model.traits.extras if name in like.extras and name != "length"]
    if missing := [name for name in others if name not in pool.extras]:
        raise ValueError(f"donors: the model needs {missing[0]}, so pass a dataset that has it")
    extras = {name: pool.extras[name] for name in others}
    x = stretched(pool, lengths, n_steps)
    return Batch.of(x, pool.ids, None if like.valid is None else lengths, extras=extras)


def stretched(batch: Batch, lengths: Tensor, n_steps: int) -> Tensor:
    """Stretch each series linearly to its new length, and pad it with zeros to `n_steps`."""
    if batch.valid is None and batch.x.shape[-1] == n_steps and (lengths == n_steps).all():
        return batch.x
    own = batch.lengths[:, None]
    steps = torch.arange(n_steps, device=lengths.device)
    spans = (lengths[:, None] - 1).clamp(min=1)
    places = (steps * (own - 1)).minimum(spans * (own - 1))
    left = places.div(spans, rounding_mode="floor")
    before, after = (
        batch.x.take_along_dim(k[:, None], 2) for k in (left, (left + 1).minimum(own - 1))
    )
    between = ((places - left * spans) / spans)[:, None].to(batch.x)
    return before.lerp(after, between).where((steps < lengths[:, None])[:, None], 0)
