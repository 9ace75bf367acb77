"""Donors: real series that the model answers differently, to take the place of removed points."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xts_torch.batch import Batch, Layout
from xts_torch.data.adapter import as_source
from xts_torch.data.source import Source, TensorSource
from xts_torch.predict.prepared import AtPositions, PreparedModel
from xts_torch.predict.seeding import private_generators
from xts_torch.predict.spectra import amplitudes
from xts_torch.streams import Stream, digest
from xts_torch.support.errors import DefinitionError, located
from xts_torch.support.tensors import as_float, as_tensor
from xts_torch.support.validity import warn

N_DONORS = 4
_LARGEST_POOL = 1024


def pool_source(given: Any, layout: Layout) -> Source:
    """Return the source of an argument `donors`, which is a dataset or an array."""
    with located("donors"):
        if not hasattr(given, "shape"):
            source = as_source(given)
            return source if source.is_ours else as_source(given, layout.data_format)
        series = as_float(as_tensor(given))
        own = Layout.of(series, layout.data_format, "donors")
        if not len(series):
            raise DefinitionError("expected at least one series")
        return TensorSource({"x": own.to_standard(series)}, own)


def read_pool(source: Source, seed: int, eligible: Sequence[int] | None = None) -> list[Batch]:
    """Read the pool's series; of a large one, a seeded choice."""
    eligible = range(len(source)) if eligible is None else eligible
    rng = np.random.default_rng(digest(seed, "donors") % 2**64)
    chosen = np.sort(rng.choice(len(eligible), min(len(eligible), _LARGEST_POOL), replace=False))
    with private_generators(seed, torch.device("cpu")):  # a user's dataset may draw from them
        return source.read([eligible[k] for k in chosen], None)


class DonorPool:
    """The series that may serve as donors, with the model's outputs for them.

    Args:
        like: Some of the samples, whose channels and steps the pool must fit.
    """

    def __init__(
        self, model: PreparedModel, parts: list[Batch], like: Batch, seed: int, n_donors: int
    ) -> None:
        self.model, self.seed, self.n_donors = model, seed, n_donors
        if (found := parts[0].x.shape[1]) != like.x.shape[1]:
            raise ValueError(f"donors: expected {like.x.shape[1]} channel(s), got {found}")
        self._hashes = torch.cat([_hashes(part) for part in parts]).to(model.device)
        self.series = Batch.join([_fitted(part.to(model.device), like, model) for part in parts])
        every = torch.arange(model.n_positions, device=model.device)
        outputs = AtPositions(model, self.series, every) if model.kind.has_positions else None
        flat = outputs.in_passes(self.series.x) if outputs else model.predict(self.series)
        self._outputs = flat.reshape(len(flat), -1, len(every)).permute(
            2, 0, 1
        )  # (positions, P, K)

    @classmethod
    def for_batch(
        cls,
        model: PreparedModel,
        given: Any,
        batch: Batch,
        layout: Layout,
        seed: int,
        n_donors: int,
    ) -> "DonorPool":
        """Return the pool that was `given`, or else the batch's own series."""
        if given is None and len(batch) <= _LARGEST_POOL:
            return cls(model, [batch], batch, seed, n_donors)
        own = TensorSource({"x": batch.x, **batch.extras}, layout)
        source = own if given is None else pool_source(given, layout)
        return cls(model, read_pool(source, seed), batch, seed, n_donors)

    def attach(self, batch: Batch, clean: Tensor, target: Tensor) -> Batch:
        """Return the batch with its donors. Each sample's depend only on its id and the seed."""
        in_time = batch if batch.signal is None else Batch(batch.signal, batch.ids)
        position = torch.zeros_like(batch.ids) if batch.output is None else batch.output
        outputs = self._outputs[position.clamp(max=len(self._outputs) - 1)]
        allowed = self.model.kind.can_donate(outputs, clean, target)
        allowed &= self._hashes != _hashes(in_time).to(allowed.device)[:, None]
        count = allowed.sum(1, keepdim=True)
        # The first of a random order; with too few donors, they repeat.
        turns = torch.arange(self.n_donors, device=count.device) % count.clamp(min=1)
        drawn = []
        for use in ("method", "metric"):
            keys = Stream.for_rows(batch.ids, self.seed).fork("donors", use).bits(allowed.shape[1])
            order = (keys >> 1).where(allowed, 2**62).argsort(1)
            drawn.append(order.gather(1, turns))
        chosen = self.series[torch.stack(drawn, 1).flatten()]
        lengths = lengths_of(in_time).repeat_interleave(2 * self.n_donors)
        donors = _stretched(chosen, lengths, in_time.x.shape[-1]).to(batch.x)
        donors = donors if batch.signal is None else amplitudes(donors)
        donors = donors.view(len(batch), 2, self.n_donors, *batch.x.shape[1:])
        if not (has_donor := count[:, 0] > 0).all():
            warn(
                "no_donor",
                f"sample {int(batch.ids[~has_donor][0])}, and perhaps others, have no donor: the "
                "model gives every other series of the pool the answer that is being explained. "
                "Their scores are NaN. Pass donors= with series of all classes, or check the model",
            )
            donors = donors.where(has_donor.view(-1, 1, 1, 1, 1), batch.x[:, None, None])
        return dataclasses.replace(batch, donors=donors, has_donor=has_donor)


def lengths_of(batch: Batch) -> Tensor:
    """Return each series' own number of steps."""
    if batch.valid is None:
        return torch.full_like(batch.ids, batch.x.shape[-1])
    return batch.valid.sum((1, 2))


def _hashes(batch: Batch) -> Tensor:
    """Number the series by their values, so that a sample is known in any pool."""
    pairs = zip(batch.x.float().cpu().numpy(), lengths_of(batch).tolist(), strict=True)
    return torch.tensor([hash(x[:, :length].tobytes()) for x, length in pairs], device="cpu")


def _fitted(pool: Batch, like: Batch, model: PreparedModel) -> Batch:
    """Give the pool's series the samples' T, so that the model can read them."""
    n_steps, lengths = like.x.shape[-1], lengths_of(pool)
    lengths = (
        torch.full_like(lengths, n_steps) if like.valid is None else lengths.clamp(max=n_steps)
    )
    others = [name for name in model.extras if name in like.extras and name != "length"]
    if missing := [name for name in others if name not in pool.extras]:
        raise ValueError(f"donors: the model needs {missing[0]}, so pass a dataset that has it")
    extras = {name: pool.extras[name] for name in others}
    x = _stretched(pool, lengths, n_steps)
    return Batch.of(x, pool.ids, None if like.valid is None else lengths, extras=extras)


def _stretched(batch: Batch, lengths: Tensor, n_steps: int) -> Tensor:
    """Stretch each series linearly to its new length, and pad it with zeros to `n_steps`."""
    own, steps = lengths_of(batch)[:, None], torch.arange(n_steps, device=lengths.device)
    spans = (lengths[:, None] - 1).clamp(min=1)
    places = (steps * (own - 1)).minimum(spans * (own - 1))
    left = places.div(spans, rounding_mode="floor")
    before, after = (
        batch.x.take_along_dim(k[:, None], 2) for k in (left, (left + 1).minimum(own - 1))
    )
    between = ((places - left * spans) / spans)[:, None].to(batch.x)
    return before.lerp(after, between).where((steps < lengths[:, None])[:, None], 0)
