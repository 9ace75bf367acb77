"""What a metric is given: explained samples, from the loop or from a user's arguments."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypedDict, TypeVar

import torch
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.core.batch import Batch, RowIndex, require_match, standard
from xts_torch.core.errors import DefinitionError, choose, collect_warnings
from xts_torch.core.fills import FROM_POOL, Fill, broadcast_fill, is_named, parse_fill
from xts_torch.core.schema import parse_options
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import TensorLike, as_mask, require_finite, send, whole_numbers
from xts_torch.data.reading import GivenMasks, MaskLike
from xts_torch.engine.edited_outputs import SetOutputs, outputs_under
from xts_torch.engine.edits import Orderings, Segments
from xts_torch.metrics.keywords import showing
from xts_torch.metrics.maps import Mean, averaged, require_keywords
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.preparing import prepared
from xts_torch.predict.untrained import reinitialised

Value = TypeVar("Value")
ORDERS = ("morf", "lerf")  # the most, or the least, relevant first


@dataclass(frozen=True)
class MetricContext:
    """One batch under one method.

    Attributes:
        explain: `(batch, x, draw) -> maps` runs the method again.
        seconds: The time that the method took for a sample.
        cache: What this method's metrics share.
    """

    batch: Batch
    seed: int = 0
    model: PreparedModel | None = None
    explain: Callable[[Batch, Tensor, int], Tensor] | None = None
    seconds: float = 0.0
    cache: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> BatchModel:
        if self.model is None:
            raise ValueError("this metric needs the model, and there is none")
        return BatchModel(self.model, self.batch)

    def outputs_with(self, fill: Fill) -> BatchModel:
        """Return the model for series in which `fill` replaces points."""
        return BatchModel(self.outputs.model, self.batch.filled_by(fill, "fill"))

    def part(self, batch: Batch) -> "MetricContext":
        """Return the context of some samples, or of one donor, with a cache of its own."""
        return dataclasses.replace(self, batch=batch, cache={})

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]  # type: ignore[no-any-return]


def _ranks(relevance: Tensor, stream: Stream) -> Tensor:
    """Return each point's place from the most relevant down, with ties in a seeded order."""
    flat = relevance.flatten(1)
    shuffle = stream.bits(flat.shape[1]).argsort(dim=1)
    comparable = flat.to(torch.uint8) if flat.dtype == torch.bool else flat
    order = comparable.gather(1, shuffle).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(flat.shape[1], device=flat.device, dtype=torch.int32).expand_as(flat)
    ranks = torch.empty_like(places).scatter_(1, shuffle.gather(1, order), places)
    return ranks.reshape(relevance.shape)


def scores_along(
    context: MetricContext,
    x: Tensor,
    relevance: Tensor,
    is_absolute: bool,
    fill: Fill,
    counts: Tensor,
    orders: Sequence[str],
) -> Tensor:
    """See `Explained.scores_after`. Each fill has one table of outputs, which grows on demand."""
    outputs = context.outputs_with(fill)
    n = len(x)
    assert context.batch.clean is not None
    # (2 N, counts, K), for both orders. The fill is kept too, so that its id stays its own.
    key = ("curves", is_absolute, fill if isinstance(fill, str | float) else (id(fill),))
    table, _ = context.cache.get(key) or (context.batch.clean.repeat(2, 1)[:, None], fill)
    more = max(0, int(counts.max()) + 1 - table.shape[1])
    table = torch.nn.functional.pad(table, (0, 0, 0, more), value=torch.nan)
    context.cache[key] = table, fill
    rows = torch.arange(2 * n, device=x.device).view(2, n)
    rows = torch.cat([rows[ORDERS.index(order)] for order in orders])
    counts = counts.repeat(len(orders), 1)
    asked = torch.zeros_like(table[rows, :, 0], dtype=torch.bool).scatter_(1, counts, True)
    if (wanted := asked & table[rows, :, 0].isnan()).any():
        ties = Stream.for_rows(context.batch.ids, context.seed).fork("ties")
        down = context.cached(("ranks", is_absolute), lambda: _ranks(relevance, ties))
        edits = Orderings(rows % n, torch.cat([down, x[0].numel() - 1 - down])[rows], wanted)
        values = context.batch.fill(fill, context.seed, "fill")[..., : x.shape[-1]]
        found = outputs_under(outputs, x, values, edits, outputs.model.rows)
        found = found.to(table).where(wanted[..., None], table[rows])
        ids = context.batch.ids[edits.sample]
        require_finite(found.where(wanted[..., None], 0), "the model's output", ids)
        table[rows] = found
    scores = outputs.model.scores(table[rows[:, None], counts])
    return scores.view(len(orders), n, *scores.shape[1:])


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
        outputs = self._context.outputs
        series = self._checked(x)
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

        In a convolutional network, a few passes serve all sets. A metric that calls this
        must be declared with `cropped=True` if the series are padded.

        Args:
            segments: `(C, T)`: the number of each point's segment, from 0.
            replaced: `(N, M, segments)`: for each sample M sets, which are True where replaced.
            fill: What replaces a point: a fill's name, a number, a tensor or a function of x.

        Returns:
            `(N, M)`: the target's probability, or the output of a regression.
        """
        self._require_cropped()
        context = self._context
        fill = fill if isinstance(fill, Tensor) else parse_fill(fill)
        values = context.batch.fill(fill, context.seed, "fill")[..., : self.x.shape[-1]]
        outputs = context.outputs_with(fill)
        parts = Segments.of(segments.to(self.x.device))
        sets = SetOutputs(outputs, self.x, values, parts, outputs.model.rows, replaced.shape[1])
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
        context = self._context
        batch = self._context.batch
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
        part = context.part(context.batch[rows])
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
        parts = map(context.part, context.batch.per_donor())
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
    context = dataclasses.replace(e._context, cache=e._context.cached("of users", dict))
    return dataclasses.replace(e, **copies, _context=context)


class ModelOptions(TypedDict, total=False):
    """The keywords of every function that runs a model.

    Attributes:
        average: `"macro"` (the default) gives the mean. `"per_sample"` or None gives `(N,)`.
        target: The class to follow for each sample. By default it is the predicted class.
        lengths: Each series' own number of steps. The padding after them is left alone.
        sample_ids: A number for each sample, by default 0..N-1. With the seed, it decides the
            sample's random numbers, so that they do not depend on the rest of the batch.
        output: What the model returns, such as `logits` or `regression`; see `Predictor`.
        seed: The seed of random baselines, and of the order among equal values of a map.
        batch_size: The most rows in one forward pass; by default chosen for the device.
        data_format: `"channels_last"` for `(N, T, C)`.
        donors: The pool for the baselines `donor` and `typical`; by default `x`.
        n_donors: How many donors each sample gets.
    """

    average: Mean
    target: TensorLike | None
    lengths: TensorLike | None
    sample_ids: TensorLike | None
    output: str | None
    seed: int
    batch_size: int | None
    data_format: str | None
    donors: Any
    n_donors: int


shows_model_options = showing(
    ModelOptions, {"average": "macro", "seed": Options.seed, "n_donors": Options.n_donors}
)


def with_model(
    formula: Callable[..., Tensor],
    own: dict[str, Any],
    given: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    /,
    each_donor: bool = True,
    **keywords: Unpack[ModelOptions],
) -> Tensor:
    """Check the arguments, and apply `formula(e, **own)` to a few samples at a time."""
    require_keywords(keywords, ModelOptions.__annotations__)
    shared: Any = {k: v for k, v in keywords.items() if hasattr(Options, k) and k != "target"}
    options = Options(**shared)
    own = parse_options(formula, own)
    masks = None if mask is None else GivenMasks(mask, options.data_format)
    data_format = options.data_format
    lengths = keywords.get("lengths")
    if masks is not None:
        data_format = masks.data_format
        lengths = masks.field("length") if lengths is None else lengths
    whole = Batch.given(x, data_format, "x", keywords.get("sample_ids"), lengths)
    maps = send(standard(attributions, data_format, "attributions"), whole.x.device)
    require_match("attributions", maps.shape, "x", whole.x.shape)
    if not len(whole):
        raise ValueError("x: expected at least one sample")
    whole.require_finite(maps, "attributions")
    check_budget(own, whole.x[0].numel())
    fill = whole.layout.standard_fill(own["perturbation"])
    if masks is not None:
        require_match("mask", (len(masks), *masks[:1].shape[1:]), "x", whole.x.shape)
        twin = masks.field("twin") if is_named(fill, "background") else None
        whole = dataclasses.replace(whole, mask=as_mask(masks[:]), twin=twin)
    if isinstance(fill, Tensor):  # it has a row for each sample, as twins have
        whole = dataclasses.replace(whole, twin=broadcast_fill(fill, whole.x))
        fill = "background"
    target = keywords.get("target")
    targets = None if target is None else whole_numbers(target, len(whole), "target")

    score = partial(per_length, metric=partial(formula, **own | {"perturbation": fill}))
    with collect_warnings(), prepared(given, whole, options) as model:
        if model.kind.has_positions:
            raise ValueError(
                f"output={model.kind.name!r} has a map for each horizon or step. Score those with "
                "compare, which takes arrays of maps, or pick one with a Predictor's forward="
            )
        pool = DonorPool(model, whole, whole) if is_named(fill, *FROM_POOL) else None
        scores = []
        for rows in (slice(k, k + model.rows) for k in range(0, len(whole), model.rows)):
            batch = model.ask(whole[rows], None if targets is None else targets[rows])
            batch = pool.attach(batch, is_named(fill, "typical")) if pool else batch
            e = explained(send(maps[rows], model.device), MetricContext(batch, options.seed, model))
            each = each_donor and is_named(fill, "donor")
            scores.append(with_donors(e, score, each) if pool else score(e))
    return averaged(torch.cat(scores).to(whole.x.device), keywords.get("average", "macro"))


def check_budget(options: Mapping[str, Any], total: int) -> None:
    """Refuse a number of points that cannot be replaced."""
    n_points = options.get("n_points")
    if n_points is not None and options["fraction"] is not None:
        raise DefinitionError("expected n_points or fraction, got both")
    if n_points is not None and n_points > total:
        raise DefinitionError(f"expected at most the {total} points, got {n_points}", ("n_points",))
