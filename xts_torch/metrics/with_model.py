"""From a user's arguments to blocks of samples, for the metrics that run a model."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from xts_torch.batch import Batch, Layout, require_match, standard
from xts_torch.data.adapter import MaskLike, mask_source
from xts_torch.fills import broadcast_fill, is_named
from xts_torch.metrics.context import MetricContext
from xts_torch.metrics.explained import cropped, explained, per_donor
from xts_torch.metrics.scoring import Mean, averaged
from xts_torch.predict.donors import N_DONORS, DonorPool
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Model, as_predictor
from xts_torch.predict.prepared import prepare_model
from xts_torch.predict.probes import probe
from xts_torch.support.devices import send
from xts_torch.support.docstrings import forwards_to
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import Count, Integer, parse
from xts_torch.support.tensors import TensorLike, as_float, as_mask, as_tensor
from xts_torch.support.validity import collect_warnings


def for_each_block(
    formula: "partial[Tensor]",
    /,
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    target: TensorLike | None = None,
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
    donors: Any = None,
    n_donors: int = N_DONORS,
) -> list[tuple[Tensor, Tensor]]:
    """Check the arguments, and apply `formula` to a few samples of one length at a time.

    Args:
        model: A `Predictor`, or anything that one takes.
        x: The series, as a tensor or an array `(N, C, T)` or `(N, T)`.
        attributions: Their maps, in the same shape.
        target: The class to follow for each sample. By default it is the predicted class.
        lengths: Each series' own number of steps. The padding after them is left alone.
        output: `"probabilities"` or `"regression"`, if the model does not return logits.
        seed: The seed for the order of ties and for the random fills.
        sample_ids: A number for each sample, by default 0..N-1. With the seed, it decides the
            sample's random numbers, so that they do not depend on the rest of the batch.
        batch_size: The most rows in one forward pass. It bounds memory and changes no score.
        data_format: `"channels_last"` for `(N, T, C)`. A dataset brings its own.
        donors: The pool for the fill `donor`: a dataset or an array of series. A donor is a series
            that the model puts in another class than the target; in a regression, one on the other
            side of the median. By default the pool is the data that is being explained. Of a large
            pool, a seeded 1024 are used.
        n_donors: How many donors each sample gets. A map or a score is the mean over them.

    Returns:
        The rows of each block, on the device of `x`, with what the formula gave.
    """
    masks = None if mask is None else mask_source(mask, data_format)
    data_format = data_format if masks is None else masks.layout.given_format
    given = as_float(as_tensor(x))
    layout = Layout.of(given, data_format, "x")
    series, maps = layout.to_standard(given), standard(attributions, data_format, "attributions")
    require_match("attributions", maps.shape, "x", series.shape)
    if masks is not None:
        first_mask = masks.columns(["mask"], slice(1))["mask"]
        require_match("mask", (len(masks), *first_mask.shape[1:]), "x", series.shape)
        lengths = masks.column("length") if lengths is None else lengths
    if not len(series):
        raise ValueError("x: expected at least one sample")
    whole, maps = Batch.of(series, sample_ids, lengths), send(maps, series.device)
    whole.require_finite(series, "x")
    whole.require_finite(maps, "attributions")
    check_budget(formula.keywords, series[0].numel())
    seed, batch_size = parse(Integer, seed, "seed"), parse(Count | None, batch_size, "batch_size")
    fill = layout.standard_fill(formula.keywords["perturbation"])
    per_sample = broadcast_fill(fill, series) if isinstance(fill, Tensor) else None
    wants_twin = is_named(fill, "background")

    parts, places = [], torch.arange(len(whole), device=series.device)
    predictor = as_predictor(model, output)
    if output_kind(predictor.output).has_positions:
        raise ValueError(
            f"output={predictor.output!r} has a map for each horizon or step. Score those with "
            "compare, which takes arrays of maps, or pick one with a Predictor's forward="
        )
    with collect_warnings(), prepare_model(predictor, layout, whole, seed, batch_size) as runner:
        probe(runner, whole)
        pool = None
        if is_named(fill, "donor"):
            pool = DonorPool.for_batch(
                runner, donors, whole, layout, seed, parse(Count, n_donors, "n_donors")
            )
        targets = None if target is None else runner.targets(target, len(whole))
        for first in range(0, len(whole), runner.rows):
            rows = slice(first, first + runner.rows)
            batch = whole[rows]
            if masks is not None:
                twin = masks.column("twin", rows) if wants_twin else None
                marked = as_mask(masks.columns(["mask"], rows)["mask"])
                batch = dataclasses.replace(batch, mask=marked, twin=twin)
            batch = batch.to(runner.device)
            clean = runner.predict(batch)
            followed = runner.kind.default_target(clean) if targets is None else targets[rows]
            batch = pool.attach(batch, clean, followed) if pool else batch
            e = explained(
                send(maps[rows], runner.device), followed, MetricContext(batch, seed, runner, clean)
            )
            for group, length in batch.by_length():
                own = places[rows][group if isinstance(group, slice) else group.to(places.device)]
                values = fill if per_sample is None else per_sample[own]
                part, work = cropped(e, group, length), partial(formula, perturbation=values)
                parts.append((own, per_donor(part, work) if pool else work(part)))
    return parts


def check_budget(options: Mapping[str, Any], total: int) -> None:
    """Refuse a number of points that cannot be replaced."""
    n_points = options.get("n_points")
    if n_points is not None and options["fraction"] is not None:
        raise DefinitionError("expected n_points or fraction, got both")
    if n_points is not None and n_points > total:
        raise DefinitionError(f"expected at most the {total} points, got {n_points}", ("n_points",))


@forwards_to(for_each_block)
def with_model(
    formula: "partial[Tensor]",
    /,
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    **keywords: Any,
) -> Tensor:
    """Apply a metric that runs the model.

    Args:
        average: `"macro"` gives the mean over the samples, without NaN. `"per_sample"` or None
            gives each score.

    Returns:
        One number or `(N,)`, as `average` says, on the device of `x`.
    """
    return averaged(in_order(for_each_block(formula, model, x, attributions, **keywords)), average)


@forwards_to(with_model)
def with_model_and_mask(
    formula: "partial[Tensor]",
    /,
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    **keywords: Any,
) -> Tensor:
    """Apply a metric that runs the model, and reads the masks if there are any.

    Args:
        mask: True or 1 on the features, shaped like `x`; or a dataset that has masks.
    """
    return with_model(formula, model, x, attributions, mask=mask, **keywords)


def in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Join what `for_each_block` gave, in the samples' order and on their device."""
    rows, values = (torch.cat(column) for column in zip(*parts, strict=True))
    return values.to(rows.device)[rows.argsort()]
