"""Donors: real series that the model answers differently, to take the place of removed points."""

import dataclasses
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from xts_torch.batch import Batch, Layout
from xts_torch.data.reading import is_ours, read, require_dataset, runs_of_one_shape
from xts_torch.predict.batch_model import AtPositions
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.seeding import private_generators
from xts_torch.spectra import amplitudes
from xts_torch.streams import Stream, digest
from xts_torch.support.errors import located
from xts_torch.support.tensors import as_tensor
from xts_torch.support.validity import warn

LARGEST_POOL = 1024


def read_pool(given: Any, layout: Layout, seed: int, labelled: bool = False) -> list[Batch]:
    """Read a dataset, an array in that layout or a batch; of a large one, a seeded choice."""
    if hasattr(given, "shape"):
        given = TensorDataset(as_tensor(given))
    rng = np.random.default_rng(digest(seed, "donors") % 2**64)
    if not isinstance(given, Batch):
        require_dataset(given)
    rows = np.sort(rng.choice(len(given), min(len(given), LARGEST_POOL), replace=False))
    if isinstance(given, Batch):
        return [given[torch.from_numpy(rows)]]
    data_format = None if is_ours(given) else layout.data_format
    with private_generators(seed, torch.device("cpu")):  # a user's dataset may draw from them
        runs = runs_of_one_shape(given, rows.tolist())
        return [read(given, run, data_format, ["y"] if labelled else []) for run in runs]


class DonorPool:
    """The series that may serve as donors, with the model's outputs for them.

    Args:
        explained: The data that is being explained, which serves unless the options name a pool.
        like: Some of its samples, whose channels and steps the pool must fit.
        by_label: Where the model offers a sample no donor, take those with another label.
    """

    def __init__(
        self, model: PreparedModel, explained: Any, like: Batch, by_label: bool = False
    ) -> None:
        self.model, given = model, model.options.donors
        self.seed, self.n_donors = model.options.seed, model.options.n_donors
        with located("donors"):
            parts = read_pool(
                explained if given is None else given, like.layout, self.seed, by_label
            )
        if (found := parts[0].x.shape[1]) != like.x.shape[1]:
            raise ValueError(f"donors: expected {like.x.shape[1]} channel(s), got {found}")
        self._hashes = torch.cat([_hashes(part) for part in parts]).to(model.device)
        self.series = Batch.join([_fitted(part.to(model.device), like, model) for part in parts])
        every = torch.arange(model.n_positions, device=model.device)
        outputs = AtPositions(model, self.series, every) if model.kind.has_positions else None
        flat = outputs.in_passes(self.series.x) if outputs else model.predict(self.series)
        # (positions, P, K)
        self._outputs = flat.reshape(len(flat), -1, len(every)).permute(2, 0, 1)
        self._labels = None
        if by_label and parts[0].y is not None:
            labels = [model.labels(part.y, len(part)).view(len(part), -1) for part in parts]
            shortest = min(part.shape[1] for part in labels)
            self._labels = torch.cat([part[:, :shortest] for part in labels]).T.to(flat)

    def attach(self, batch: Batch) -> Batch:
        """Return the batch with its donors. Each sample's depend only on its id and the seed."""
        in_time = batch if batch.signal is None else Batch(batch.signal, batch.ids)
        allowed = self._allowed(batch, self._hashes != _hashes(in_time).to(batch.x.device)[:, None])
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

    def _allowed(self, batch: Batch, is_another: Tensor) -> Tensor:
        """Tell which series of the pool may serve each sample, as `(N, P)`."""
        assert batch.clean is not None
        assert batch.target is not None
        kind = self.model.kind
        position = torch.zeros_like(batch.ids) if batch.output is None else batch.output
        outputs = self._outputs[position.clamp(max=len(self._outputs) - 1)]
        allowed = kind.can_donate(outputs, batch.clean, batch.target) & is_another
        if self._labels is None or batch.y is None:
            return allowed
        labels = self._labels[position.clamp(max=len(self._labels) - 1)]
        if kind.has_classes:
            by_label = labels != batch.target[:, None]
        else:
            by_label = kind.can_donate(labels[..., None], batch.y[:, None].to(labels), batch.target)
        return allowed.where(allowed.any(1, keepdim=True), by_label & is_another)


def _hashes(batch: Batch) -> Tensor:
    """Number the series by their values, so that a sample is known in any pool."""
    pairs = zip(batch.x.float().cpu().numpy(), batch.lengths.tolist(), strict=True)
    return torch.tensor([hash(x[:, :length].tobytes()) for x, length in pairs], device="cpu")


def _fitted(pool: Batch, like: Batch, model: PreparedModel) -> Batch:
    """Give the pool's series the samples' T, so that the model can read them."""
    n_steps, lengths = like.x.shape[-1], pool.lengths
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
    own, steps = batch.lengths[:, None], torch.arange(n_steps, device=lengths.device)
    spans = (lengths[:, None] - 1).clamp(min=1)
    places = (steps * (own - 1)).minimum(spans * (own - 1))
    left = places.div(spans, rounding_mode="floor")
    before, after = (
        batch.x.take_along_dim(k[:, None], 2) for k in (left, (left + 1).minimum(own - 1))
    )
    between = ((places - left * spans) / spans)[:, None].to(batch.x)
    return before.lerp(after, between).where((steps < lengths[:, None])[:, None], 0)
