"""The door of the metric functions that run a model."""

import dataclasses
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from xts_torch.batch import Batch, Layout, require_match, standard
from xts_torch.data.adapter import MaskLike, mask_source
from xts_torch.fills import Fill, broadcast_fill, parse_fill
from xts_torch.metrics.explained import Explained, MetricContext, cropped, explained
from xts_torch.predict.predictor import Model, as_predictor
from xts_torch.predict.probes import probe
from xts_torch.predict.runner import prepare_model
from xts_torch.support.devices import send
from xts_torch.support.errors import located
from xts_torch.support.schema import Count, Integer, parse
from xts_torch.support.tensors import TensorLike, as_float, as_mask, as_tensor
from xts_torch.support.validity import collect_warnings

Value = TypeVar("Value")


def for_each_block(
    work: Callable[[Explained, Fill], Value],
    check: Callable[[int], None],
    /,
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    target: TensorLike | None,
    perturbation: Fill,
    lengths: TensorLike | None,
    output: str,
    seed: int,
    sample_ids: TensorLike | None,
    batch_size: int | None,
    data_format: str | None,
) -> list[tuple[Tensor, Value]]:
    """Check the arguments, and run `work` on a few samples of one length at a time.

    Return each part's rows, on the device of `x`, with what `work` gave. `check` sees the number of
    points in a sample.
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
    check(series[0].numel())
    seed, batch_size = parse(Integer, seed, "seed"), parse(Count | None, batch_size, "batch_size")
    with located("perturbation"):
        fill = layout.standard_fill(parse_fill(perturbation))
    per_sample = broadcast_fill(fill, series) if isinstance(fill, Tensor) else None
    wants_twin = isinstance(fill, str) and fill == "background"

    parts, places = [], torch.arange(len(whole), device=series.device)
    predictor = as_predictor(model, output)
    with collect_warnings(), prepare_model(predictor, layout, whole, seed, batch_size) as runner:
        probe(runner, whole)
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
            e = explained(
                send(maps[rows], runner.device), followed, MetricContext(batch, seed, runner, clean)
            )
            for group, length in batch.by_length():
                own = places[rows][group if isinstance(group, slice) else group.to(places.device)]
                values = fill if per_sample is None else per_sample[own]
                parts.append((own, work(cropped(e, group, length), values)))
    return parts


def in_order(parts: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Join what `for_each_block` gave, in the samples' order and on their device."""
    rows, values = (torch.cat(column) for column in zip(*parts, strict=True))
    return values.to(rows.device)[rows.argsort()]
