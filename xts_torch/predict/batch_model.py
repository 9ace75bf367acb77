"""A prepared model as a function of one batch's series."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from xts_torch.core.batch import Batch, RowIndex
from xts_torch.predict.predictor import (
    is_bare,
)
from xts_torch.predict.prepared import PreparedModel


class BatchModel(nn.Module):
    """The model as a function of a batch's series, `(N, C, T) -> (N, K)`.

    Series may be cut to their length: the model still gets each sample's own padding and further
    inputs. The model's modules are children, so that Captum can hook those behind a function too.
    """

    def __init__(self, model: PreparedModel, batch: Batch) -> None:
        super().__init__()
        self.model = model
        self.batch = batch
        for position, part in enumerate(model.traits.parts):
            self.add_module(str(position), part)
        # Of a sample, the model may need more than the series that it is handed.
        names = ("valid", "output", "signal", "lender")
        context: Any = {name: getattr(batch, name) for name in names}
        self.per_sample = bool(model.traits.extras) or any(v is not None for v in context.values())
        self._context = Batch(batch.x, batch.ids, extras=batch.extras, **context)

    @property
    def bare(self) -> Any:
        """The user's own model if nothing stands between it and the series; otherwise None."""
        predictor = self.model.predictor
        is_plain = not (self.per_sample or self.model.traits.mixes_rows or self.model.reattaches)
        return predictor.model if is_bare(predictor) and is_plain else None

    def raw(self, x: Tensor, samples: RowIndex | None = None) -> Tensor:
        """Return the model's own columns. By default `x` is one or more copies of the batch."""
        if not self.per_sample:
            return self._whole(x, self.batch)
        if samples is None:
            samples = torch.arange(len(x), device=self.batch.x.device) % len(self.batch)
        context = self._context[samples]
        return self._whole(context.padded(x, context.x), context)

    def _whole(self, x: Tensor, batch: Batch) -> Tensor:
        return self.model.raw(x, batch)

    def forward(self, x: Tensor, samples: RowIndex | None = None) -> Tensor:
        return self.model.kind.as_columns(self.raw(x, samples))

    def in_passes(self, x: Tensor, rows: int | None = None) -> Tensor:
        """Return the outputs for any number of copies of the batch, within the cap on rows."""
        samples = torch.arange(len(x), device=x.device) % len(self.batch)
        parts = zip(*(t.split(rows or self.model.rows) for t in (x, samples)), strict=True)
        return torch.cat([self.forward(*part) for part in parts])

    @torch.no_grad()
    def swapped(self, x: Tensor, other: Tensor, sets: Iterable[Tensor], rows: int) -> Tensor:
        """Run the model as each set of points, a mask like `x`, is swapped between two series.

        Returns:
            `(2, sets, N, K)`: first for `x` with the set from `other`, then for the reverse.
        """
        found = []
        remaining = iter(sets)
        rows = self.model.widened(rows)
        while some := list(itertools.islice(remaining, max(1, rows // (2 * len(x))))):
            marked = torch.stack(some)
            series = torch.stack([other.where(marked, x), x.where(marked, other)])
            found.append(self.in_passes(series.flatten(0, 2), rows).view(2, len(some), len(x), -1))
        return torch.cat(found, 1)

    def select(self, rows: RowIndex) -> "BatchModel":
        """Return the same for some of the samples."""
        return BatchModel(self.model, self.batch[rows])


class AtPositions(BatchModel):
    """The same for several horizons or steps at once, as `(N, K * positions)`."""

    def __init__(self, model: PreparedModel, batch: Batch, positions: Tensor) -> None:
        super().__init__(model, batch)
        self.positions = positions

    def forward(self, x: Tensor, samples: RowIndex | None = None) -> Tensor:
        return super().forward(x, samples).flatten(1)

    def _whole(self, x: Tensor, batch: Batch) -> Tensor:
        outputs = self.model.at_every_position(x, batch)
        return outputs.index_select(2, self.positions.clamp(max=outputs.shape[2] - 1))


def sharing_passes(
    outputs: BatchModel, work: Callable[[BatchModel, RowIndex], Tensor], *inputs: Tensor
) -> Tensor:
    """Return `work(outputs, rows)`, `(N, ..., K)`, with one run for all outputs of a sample.

    Neighbouring rows share a run if each of the `inputs`, which are `(N, ...)`, is equal in them.
    """
    batch = outputs.batch
    if batch.output is None or isinstance(outputs, AtPositions):
        return work(outputs, slice(None))
    is_first = torch.ones_like(batch.ids, dtype=torch.bool)
    is_first[1:] = (batch.ids.diff() != 0) | (batch.output[1:] == batch.output[0])
    for column in inputs:
        is_first[1:] |= (column[1:] != column[:-1]).flatten(1).any(1)
    rows = is_first.nonzero()[:, 0]
    positions, places = batch.output.unique(return_inverse=True)
    found = work(AtPositions(outputs.model, batch[rows], positions), rows)
    return found.reshape(*found.shape[:-1], -1, len(positions))[is_first.cumsum(0) - 1, ..., places]
