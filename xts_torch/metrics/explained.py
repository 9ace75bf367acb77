"""What a metric is given."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.batch import RowIndex
from xts_torch.core.errors import choose
from xts_torch.core.fills import Fill, parse_fill
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import require_finite
from xts_torch.metrics.context import MetricContext, Value
from xts_torch.metrics.curves import ORDERS, scores_along
from xts_torch.predict.preparing import reinitialised


@dataclass(frozen=True)
class Explained:
    """What a metric is given: one batch under one method. The library builds it.

    Series, maps and masks are `(N, C, T)`, whatever the data's layout.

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

    @property
    def seconds(self) -> float:
        """The time that the method took for a sample, as a mean over the batch."""
        return self._context.seconds

    def score(self, x: Tensor) -> Tensor:
        """Run the model on other series.

        Args:
            x: Series shaped like `self.x`, or several such batches joined along the first axis.
                Their padding is ignored.

        Returns:
            For each series, the target's probability, or the output of a regression.
        """
        outputs, series = self._context.outputs, self._checked(x)
        scores = outputs.model.scores(outputs.in_passes(series))
        return scores.gather(1, self.target.repeat(len(x) // len(self.x))[:, None]).squeeze(1)

    def scores_after(
        self,
        counts: Tensor,
        fill: Fill = "zero",
        orders: Sequence[str] = ORDERS,
        *,
        absolute: bool = False,
    ) -> Tensor:
        """Replace points in the order of their relevance, and run the model.

        Ties take a seeded order. All metrics share these passes, so none is made twice. A metric
        that calls this must be declared with `cropped=True` if the series are padded.

        Args:
            counts: `(S,)` or `(N, S)`: the numbers of replaced points at which to run the model.
            fill: What replaces a point: a fill's name, a number, a tensor or a function of x.
            orders: `"morf"` replaces the most relevant points first, `"lerf"` the least relevant.
            absolute: Order the points by the absolute value of the map.

        Returns:
            `(orders, N, S, K)`: the probability of every class, or the output of a regression.
        """
        self._require_cropped()
        counts = counts.to(self.x.device).expand(len(self.x), -1)
        if counts.min() < 0 or counts.max() > self.x[0].numel():
            raise ValueError(f"counts: expected 0 to {self.x[0].numel()} points")
        differs = absolute and bool((self.attributions < 0).any())
        relevance = self.attributions.abs() if differs else self.attributions
        chosen = [choose("order", order, ORDERS) for order in orders]
        values = fill if isinstance(fill, Tensor) else parse_fill(fill)
        return scores_along(self._context, self.x, relevance, differs, values, counts, chosen)

    def scores_without(self, segments: Tensor, replaced: Tensor, fill: Fill = "zero") -> Tensor:
        """Replace sets of segments, and run the model.

        In a convolutional network, a few passes serve all sets, and all methods. A metric that
        calls this must be declared with `cropped=True` if the series are padded.

        Args:
            segments: `(C, T)`: the number of each point's segment, from 0.
            replaced: `(N, M, segments)`: for each sample M sets, which are True where replaced.
            fill: What replaces a point: a fill's name, a number, a tensor or a function of x.

        Returns:
            `(N, M)`: the target's probability, or the output of a regression.
        """
        self._require_cropped()
        values = fill if isinstance(fill, Tensor) else parse_fill(fill)
        sets = self._context.sets(self.x, values, segments.to(self.x.device), replaced.shape[1])
        return target_scores(self, sets.of(replaced.to(self.x.device)))

    def change(self, before: Tensor, after: Tensor) -> Tensor:
        """Measure how much an edit of the series harmed the model's answer.

        Args:
            before: Scores of the series as they are, such as `e.score(e.x)`.
            after: Scores of the edited series.

        Returns:
            The drop in probability. In a regression, the absolute change of the output.
        """
        return self._context.outputs.model.kind.change(before, after)

    def explain(self, x: Tensor, *, draw: int = 0, untrained: bool = False) -> Tensor:
        """Run the same method on other series, with the same targets and baselines.

        Args:
            x: Series shaped like `self.x`, or several such batches joined along the first axis.
            draw: With 0, a random method gets the random numbers that it had the first time.
                Each other number gives it new ones.
            untrained: Give the model newly initialised weights for this call.
        """
        context, batch = self._context, self._context.batch
        if context.explain is None:
            raise ValueError("this metric runs the method again, and these maps were given")
        parts = (batch.padded(part, batch.x) for part in self._checked(x).split(len(self.x)))
        with reinitialised(context.outputs.model, context.seed) if untrained else nullcontext():
            maps = [context.explain(batch, part, draw) for part in parts]
        return torch.cat(maps)[..., : self.x.shape[-1]]

    def noise(self, *key: str | int) -> Tensor:
        """Draw random numbers that depend only on the seed, the sample and the key.

        Args:
            *key: Any names and numbers. Another key gives independent noise.

        Returns:
            Values from [0, 1), uniformly distributed and shaped like `self.x`.
        """
        stream = Stream.for_rows(self._context.batch.ids, self._context.seed).fork(*key)
        return stream.uniform(self.x[0].numel()).to(self.x).reshape(self.x.shape)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Return `compute()`, which runs only for the first metric that asks for `key`."""
        return self._context.cached(("of a metric", key), compute)

    def _require_cropped(self) -> None:
        if self._context.batch.valid is not None and not self.valid.all():
            raise ValueError("this cannot skip the padding; declare the metric with cropped=True")

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[1:] != self.x.shape[1:] or not len(x) or len(x) % len(self.x):
            raise ValueError(
                f"expected series like e.x, {tuple(self.x.shape)}, got {tuple(x.shape)}"
            )
        return x.to(self.x)


def explained(attributions: Tensor, context: MetricContext) -> Explained:
    """Return a batch's maps, ready for the metrics."""
    batch = context.batch
    valid = batch.x.new_ones((), dtype=torch.bool) if batch.valid is None else batch.valid
    mask, decoys = (
        marked if marked is None or batch.valid is None else marked & valid
        for marked in (batch.mask, batch.decoy_mask)
    )
    target = torch.zeros_like(batch.ids) if batch.target is None else batch.target
    return Explained(batch.x, attributions, mask, decoys, valid.expand_as(batch.x), target, context)


def cropped(e: Explained, rows: RowIndex, length: int) -> Explained:
    """Return the samples of one length without their padding. All metrics share the result."""
    context = e._context
    if context.batch.valid is None:
        return e

    def crop() -> Explained:
        part = context.part(length, context.batch[rows])
        series = {k: v for k, v in vars(e).items() if isinstance(v, Tensor) and v.ndim == 3}
        cut: Any = {name: v[rows][..., :length].contiguous() for name, v in series.items()}
        return dataclasses.replace(e, **cut, target=e.target[rows], _context=part)

    return context.cached(length, crop)


def per_length(e: Explained, metric: Callable[[Explained], Tensor]) -> Tensor:
    """Score the samples of each length apart, without their padding."""
    return e._context.batch.per_length(lambda *group: metric(cropped(e, *group)))


def with_donors(e: Explained, metric: Callable[[Explained], Tensor], each: bool) -> Tensor:
    """Return a metric, or its mean over `each` donor. It is NaN for a sample that has none."""
    context = e._context
    assert context.batch.has_donor is not None

    def split() -> list[Explained]:
        parts = (context.part(("donor", k), one) for k, one in enumerate(context.batch.per_donor()))
        return [dataclasses.replace(e, _context=part) for part in parts]

    parts = context.cached("donors", split) if each else [e]
    mean = torch.stack([metric(part) for part in parts]).mean(0)
    return mean.where(context.batch.has_donor.view(-1, *[1] * (mean.ndim - 1)), torch.nan)


def target_scores(e: Explained, outputs: Tensor) -> Tensor:
    """Turn the model's outputs `(N, M, K)` into each target's `(N, M)` scores."""
    require_finite(outputs, "the model's output", e._context.batch.ids)
    scores = e._context.outputs.model.scores(outputs)
    return scores.take_along_dim(e.target.view(-1, 1, 1), 2)[..., 0]


def private_copy(e: Explained) -> Explained:
    """Return a copy for a user's metric, whose edits and cache cannot reach the built-in ones."""
    copies: Any = {name: v.clone() for name, v in vars(e).items() if isinstance(v, Tensor)}
    caches: Any = {
        k: getattr(e._context, k).setdefault("of users", {}) for k in ("cache", "shared")
    }
    context = dataclasses.replace(e._context, **caches)
    return dataclasses.replace(e, **copies, _context=context)
