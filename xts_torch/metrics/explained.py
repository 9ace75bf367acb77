"""What a metric is given."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from xts_torch.batch import Batch, RowIndex
from xts_torch.predict.runner import BatchModel, ModelRunner
from xts_torch.support.devices import send
from xts_torch.support.tensors import as_float, as_tensor

Value = TypeVar("Value")
Explain = Callable[[ModelRunner, Batch, Tensor, Tensor, int], Tensor]


@dataclass(frozen=True)
class MetricContext:
    """What lies behind an `Explained`. `clean` holds the `(N, K)` outputs for the batch."""

    batch: Batch
    seed: int = 0
    model: ModelRunner | None = None
    clean: Tensor | None = None
    explain: Explain | None = None
    seconds: float = 0.0  # that the method took for a sample
    shared: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> BatchModel:
        if self.model is None:
            raise ValueError("this metric needs the model, and there is none")
        return BatchModel(self.model, self.batch)

    def once(self, key: Hashable, work: Callable[[], Value]) -> Value:
        """Do what several metrics need, such as a sort, for the first that asks."""
        if key not in self.shared:
            self.shared[key] = work()
        return self.shared[key]  # type: ignore[no-any-return]


@dataclass(frozen=True)
class Explained:
    """One batch under one method. Series and masks are `(N, C, T)`, whatever the data's layout.

    Attributes:
        x: The series.
        attributions: The method's maps; 0 in the padding.
        mask: True on the features, or None if the data has no masks.
        decoy_mask: True on the decoys, or None.
        valid: False in the padding.
        target: `(N,)`, the classes that were explained; 0 in a regression.
    """

    x: Tensor
    attributions: Tensor
    mask: Tensor | None
    decoy_mask: Tensor | None
    valid: Tensor
    target: Tensor
    _context: MetricContext = field(repr=False)

    def score(self, x: Tensor) -> Tensor:
        """Return `(N,)`: the target's probability, or the regression output, for other series.

        `x` is shaped like `self.x`, or is several such batches on end. Its padding is ignored.
        """
        outputs, series = self._context.outputs, self._checked(x)
        scores = outputs.model.scores(outputs.in_passes(series))
        return scores.gather(1, self.target.repeat(len(x) // len(self.x))[:, None]).squeeze(1)

    def explain(self, x: Tensor) -> Tensor:
        """Return the same method's maps of other series, for the same target and baseline."""
        return torch.cat(
            [explain_again(self, part, 0) for part in self._checked(x).split(len(self.x))]
        )

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.x.shape[1:] or not len(x) or len(x) % len(self.x):
            raise ValueError(
                f"expected series like e.x, {tuple(self.x.shape)}, got {tuple(x.shape)}"
            )
        return x.to(self.x)


def explain_again(e: Explained, x: Tensor, draw: int) -> Tensor:
    """Return the method's maps of `x`. Draw 0 has the noise of the first time."""
    context, batch = e._context, e._context.batch
    if context.explain is None or context.model is None:
        raise ValueError("this metric runs the method again, and these maps were given")
    maps = context.explain(context.model, batch, e.target, batch.padded(x, batch.x), draw)
    return maps[..., : e.x.shape[-1]]


def absolute(e: Explained) -> Explained:
    """Return the same with absolute maps. If they are already, it shares all work."""
    if not (e.attributions < 0).any():
        return e
    fresh = dataclasses.replace(e._context, shared={})
    return e._context.once(
        "absolute",
        lambda: dataclasses.replace(e, attributions=e.attributions.abs(), _context=fresh),
    )


def explained(attributions: Tensor, target: Tensor, context: MetricContext) -> Explained:
    """Return a batch's maps, ready for the metrics."""
    batch = context.batch
    valid = batch.x.new_ones((), dtype=torch.bool) if batch.valid is None else batch.valid
    mask, decoys = (
        marked if marked is None or batch.valid is None else marked & valid
        for marked in (batch.mask, batch.decoy_mask)
    )
    return Explained(batch.x, attributions, mask, decoys, valid.expand_as(batch.x), target, context)


def cropped(e: Explained, rows: RowIndex, length: int) -> Explained:
    """Return the samples of one length without their padding. All metrics share the result."""
    context = e._context
    if context.batch.valid is None:
        return e

    def crop() -> Explained:
        clean = None if context.clean is None else context.clean[rows]
        part = dataclasses.replace(context, batch=context.batch[rows], clean=clean, shared={})
        series = {k: v for k, v in vars(e).items() if isinstance(v, Tensor) and v.ndim == 3}
        cut: Any = {name: v[rows][..., :length].contiguous() for name, v in series.items()}
        return dataclasses.replace(e, **cut, target=e.target[rows], _context=part)

    return context.once(length, crop)


def private_copy(e: Explained) -> Explained:
    """Return tensors that a user's own metric may edit."""
    copies = {name: v.clone() for name, v in vars(e).items() if isinstance(v, Tensor)}
    return dataclasses.replace(e, **copies)  # type: ignore[arg-type]


def one_per_sample(values: Any, e: Explained, name: str) -> Tensor:
    """Check what a metric returned."""
    scores = as_tensor(values)
    if scores.shape != (len(e.x),):
        raise ValueError(
            f"the metric {name} must return one value per sample, ({len(e.x)},), "
            f"got {tuple(scores.shape)}. The library's functions do so with average='per_sample'"
        )
    return send(as_float(scores), e.x.device)
