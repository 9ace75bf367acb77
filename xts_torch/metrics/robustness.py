"""Metrics of the method itself: how it reacts to noise and to the model's weights, and its cost."""

import math

import torch
from torch import Tensor

from xts_torch.metrics.explained import Explained, explain_again
from xts_torch.metrics.registry import register_metric
from xts_torch.predict.untrained import reinitialised
from xts_torch.streams import Stream
from xts_torch.support.schema import Count, Positive

_POSITIVE = (0, math.inf)


def small_noise(e: Explained, radius: float, draw: int) -> Tensor:
    """Return noise like `e.x`, uniform within `radius`, keyed by the sample and the draw."""
    stream = Stream.for_rows(e._context.batch.ids, e._context.seed).fork("sensitivity", draw)
    return radius * (2 * stream.uniform(e.x[0].numel()).to(e.x).reshape(e.x.shape) - 1)


@register_metric(needs=("method",), higher_is_better=False, bounds=_POSITIVE, cropped=True)
def max_sensitivity(e: Explained, *, radius: Positive = 0.02, n_samples: Count = 10) -> Tensor:
    """The largest relative change in the map, as each point moves by up to `radius`."""
    size = e.attributions.flatten(1).norm(dim=1)
    # With new random numbers each time, so that a random method pays for its own noise.
    maps = (explain_again(e, e.x + small_noise(e, radius, k), 1 + k) for k in range(n_samples))
    changes = torch.stack([(other - e.attributions).flatten(1).norm(dim=1) for other in maps])
    largest: Tensor = changes.amax(0) / size.where(size > 0, 1)
    return largest


def _centred_ranks(maps: Tensor) -> Tensor:
    """Rank each sample's absolute values; ties share the mean of their places."""
    values = maps.abs().flatten(1).contiguous()
    ordered = values.sort().values
    twice = sum(torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (twice - values.shape[1]).to(values)  # type: ignore[union-attr]


@register_metric(needs=("model", "method"), higher_is_better=False, bounds=(-1, 1), cropped=True)
def randomisation(e: Explained) -> Tensor:
    """Spearman's correlation with the method's absolute map of a re-initialised model."""
    with reinitialised(e._context.outputs.model, e._context.seed):
        blind = e.explain(e.x)
    a, b = _centred_ranks(e.attributions), _centred_ranks(blind)
    correlation: Tensor = ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).clamp(-1, 1)
    return correlation.where(blind.isfinite().flatten(1).all(1), torch.nan)


@register_metric(needs=("method",), higher_is_better=False, bounds=_POSITIVE)
def runtime(e: Explained) -> Tensor:
    """The method's seconds for a sample, as a mean over its batch. It does not repeat."""
    return e.x.new_full((len(e.x),), e._context.seconds)
