"""From a user's arguments to blocks of samples, for the functions that run a model."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypedDict

import torch
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.core.batch import Batch, require_match, standard
from xts_torch.core.errors import DefinitionError, collect_warnings
from xts_torch.core.fills import FROM_POOL, broadcast_fill, is_named
from xts_torch.core.schema import parse_options
from xts_torch.core.tensors import TensorLike, as_mask, send, whole_numbers
from xts_torch.data.reading import GivenMasks, MaskLike
from xts_torch.metrics.context import MetricContext
from xts_torch.metrics.explained import explained, per_length, with_donors
from xts_torch.metrics.scoring import Mean, averaged, require_keywords
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model
from xts_torch.predict.preparing import prepared


class ModelOptions(TypedDict, total=False):
    """The keywords of every function that runs a model. `compare` describes the last six.

    Attributes:
        average: `"macro"` (the default) gives the mean. `"per_sample"` or None gives `(N,)`.
        target: The class to follow for each sample. By default it is the predicted class.
        lengths: Each series' own number of steps. The padding after them is left alone.
        sample_ids: A number for each sample, by default 0..N-1. With the seed, it decides the
            sample's random numbers, so that they do not depend on the rest of the batch.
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
    options, own = Options(**shared), parse_options(formula, own)
    masks = None if mask is None else GivenMasks(mask, options.data_format)
    data_format, lengths = options.data_format, keywords.get("lengths")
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
        whole, fill = dataclasses.replace(whole, twin=broadcast_fill(fill, whole.x)), "background"
    target = keywords.get("target")
    targets = None if target is None else whole_numbers(target, len(whole), "target")

    score = partial(per_length, metric=partial(formula, **own | {"perturbation": fill}))
    with collect_warnings(), prepared(given, whole, options) as model:
        if model.kind.has_positions:
            raise ValueError(
                f"output={model.kind.name!r} has a map for each horizon or step. Score those with "
                "compare, which takes arrays of maps, or pick one with a Predictor's forward="
            )
        pool, scores = DonorPool(model, whole, whole) if is_named(fill, *FROM_POOL) else None, []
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
