"""Series from a user's data, with the model's answers for them."""

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from xts_torch.core.batch import Batch, Layout, take
from xts_torch.core.errors import is_out_of_memory
from xts_torch.core.names import Names
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import rows_apart
from xts_torch.parts.series import Series
from xts_torch.predict.donors import LARGEST_POOL, median_boundary, pool_blocks
from xts_torch.predict.predictor import precision_for
from xts_torch.predict.prepared import PreparedModel

FEWEST = 6  # series with an answer, to say anything about it
_ENOUGH = 32  # likewise, to stop looking for more
_MOST_BLOCKS = 10  # to read for a rare answer, unless all series so far have one answer


class NotMeasuredError(Exception):
    """The model gave no answer for some changed series. The message completes "the model ..."."""


@dataclass(frozen=True)
class Answered:
    """Series, each with what the model needs beside it and what it answers.

    Attributes:
        widths: The T to which each series is padded in its own dataset, and so for the model.
        outputs: `(N, K)`. Like the `widths`, the `labels` and `is_fair`, they are on the host.
        labels: The model's column or the real target; NaN where it is not known.
        is_fair: False for a series that was drawn only because its answer is rare.
    """

    model: PreparedModel
    series: Series
    extras: Mapping[str, Any]
    widths: Tensor
    outputs: Tensor
    labels: Tensor
    is_fair: Tensor

    @classmethod
    def of(cls, model: PreparedModel, batch: Batch, names: Names) -> "Answered":
        """Ask the model about the samples that have an answer at the chosen horizon or step."""
        position = model.view.position
        batch = dataclasses.replace(batch, y=_labels(model, batch, position)).to(model.device)
        if model.view.outputs:
            batch = dataclasses.replace(batch, output=torch.full_like(batch.ids, position))
            batch = batch[model.is_defined(batch).nonzero()[:, 0]]
        assert batch.y is not None
        return cls(
            model,
            Series(batch.x, None if batch.valid is None else batch.lengths, names),
            {k: v for k, v in batch.extras.items() if k in model.traits.extras and k != "length"},
            torch.full((len(batch),), batch.x.shape[-1], device=HOST),
            model.predict(batch).cpu()
            if len(batch)
            else torch.empty(0, model.n_targets, device=HOST),
            batch.y,
            torch.ones(len(batch), dtype=torch.bool, device=HOST),
        )

    @classmethod
    def join(cls, groups: Sequence["Answered"]) -> "Answered":
        def joined(columns: list[Any]) -> Any:
            is_tensor = isinstance(columns[0], Tensor)
            return torch.cat(columns) if is_tensor else [v for column in columns for v in column]

        first = groups[0]
        if missing := [name for name in first.extras if any(name not in g.extras for g in groups)]:
            raise ValueError(f"the model needs {missing[0]}, so pass datasets that both have it")
        return cls(
            first.model,
            Series.join([group.series for group in groups]),
            {name: joined([group.extras[name] for group in groups]) for name in first.extras},
            *(
                torch.cat([getattr(group, name) for group in groups])
                for name in ("widths", "outputs", "labels", "is_fair")
            ),
        )

    def __len__(self) -> int:
        return len(self.series)

    def __getitem__(self, rows: Tensor) -> "Answered":
        return Answered(
            self.model,
            self.series[rows],
            {name: take(column, rows) for name, column in self.extras.items()},
            *(column[rows] for column in (self.widths, self.outputs, self.labels, self.is_fair)),
        )

    def boundary(self) -> Tensor:
        """Return the value that divides real outputs into two answers; infinite if all agree."""
        values = self.outputs[self.is_fair, 0]
        rounding = 30 * torch.finfo(values.dtype).eps * values.abs().max()
        return median_boundary(values).where(values.max() - values.min() > rounding, torch.inf)

    def counts(self, boundary: Tensor) -> Tensor:
        """Count the series that get each answer."""
        classes = self.model.kind.classes(self.outputs, boundary)
        return torch.bincount(classes, minlength=max(2, self.model.n_targets))

    def rerun(self, changed: Series, sources: "Answered") -> Tensor:
        """Return the outputs with `changed` in place of the series, which took from `sources`."""
        widths = self.widths
        if changed.lengths is not None:  # a series with another's length gets its padding too
            is_resized = (changed.lengths != self.series.own_lengths).cpu()
            widths = sources.widths.where(is_resized, widths)
        outputs = torch.empty_like(self.outputs)
        for width in widths.unique().tolist():
            rows = (widths == width).nonzero()[:, 0]
            is_all = len(rows) == len(self)
            extras = {name: take(column, rows) for name, column in self.extras.items()}
            outputs[rows] = self._run(changed if is_all else changed[rows], width, extras)
        if not outputs.isfinite().all():
            raise NotMeasuredError("returned NaN or infinity")
        return outputs

    def _run(self, series: Series, width: int, extras: Mapping[str, Any]) -> Tensor:
        model = self.model
        batch = Batch.of(series.x[..., :width], None, series.lengths, extras=extras)
        if model.view.outputs:
            batch = dataclasses.replace(
                batch, output=torch.full_like(batch.ids, model.view.position)
            )
        try:
            return model.outputs(batch, model.widened(model.rows)).cpu().to(self.outputs.dtype)
        except Exception as error:  # a model may refuse series that nobody gave it before
            if is_out_of_memory(error):
                raise
            raise NotMeasuredError(f"raised {type(error).__name__} ({error})") from error

    def merits(self, outputs: Tensor, rows: Tensor | slice = slice(None)) -> Tensor:
        """Return a number for each of those rows, whose mean is the accuracy, or else R²."""
        labels = self.labels[rows]
        said = self.model.kind.predictions(outputs).double()
        if self.model.kind.has_classes:
            return (said == labels).double().where(~labels.isnan(), math.nan)
        known = self.labels[self.is_fair & ~self.labels.isnan()]
        variance = float(known.var(correction=0)) if len(known) else 0
        return 1 - (said - labels).square() / (variance or math.nan)

    def performance(self) -> float:
        """Return the model's accuracy, or its R²; NaN without labels."""
        return float(self.merits(self.outputs)[self.is_fair].nanmean())


def _labels(model: PreparedModel, batch: Batch, position: int) -> Tensor:
    if batch.y is None or model.kind.name == "anomaly":  # whose scores predict no label
        return torch.full((len(batch),), math.nan, dtype=torch.float64, device=HOST)
    labels = model.labels(batch.y, len(batch), batch.names).view(len(batch), -1)
    labels = labels[:, min(position, labels.shape[1] - 1)].double()
    return labels.where(labels >= 0, math.nan) if model.kind.has_classes else labels


def independent(data: Any) -> Any:
    """Return the data; of windows that overlap, as many as share no point."""
    rows = rows_apart(data)
    return data if rows is None else Subset(data, rows)


def blocks(
    model: PreparedModel, data: Any, layout: Layout, labelled: bool = True, size: int = LARGEST_POOL
) -> Iterator[Answered]:
    """Read the data in seeded blocks, with the channels in the order that the model gets."""
    wanted = (*(["y"] if labelled else []), *precision_for(model.predictor))
    for number, batches in enumerate(pool_blocks(data, layout, model.options.seed, wanted, size)):
        labels = [batch.y for batch in batches if batch.y is not None]
        if number == 0 and labels and not model.kind.has_positions:
            model.match_classes(torch.cat(labels), batches[0].names)
        batches = [batch.with_channels_of(model.names, "compared_with") for batch in batches]
        names = dataclasses.replace(model.user_names(), spectrum_of=None)
        yield Answered.join([Answered.of(model, batch, names) for batch in batches])


def with_rare_answers(remaining: Iterator[Answered]) -> Answered:
    """Return the first block, with further series of each answer that it has few of."""
    found = next(remaining)
    model = found.model
    for n_read in range(1, 10 * _MOST_BLOCKS if model.kind.has_classes else 0):
        counts = np.bincount(found.outputs.argmax(1).numpy(), minlength=model.n_targets)
        has_two = (counts >= FEWEST).sum() > 1
        if counts.min() >= _ENOUGH or (has_two and n_read >= _MOST_BLOCKS):
            break
        if (block := next(remaining, None)) is None:
            break
        answers = block.outputs.argmax(1)
        rows = [(answers == k).nonzero()[: max(0, _ENOUGH - n), 0] for k, n in enumerate(counts)]
        rare = block[torch.cat(rows)]
        found = Answered.join([found, dataclasses.replace(rare, is_fair=~rare.is_fair)])
    return found
