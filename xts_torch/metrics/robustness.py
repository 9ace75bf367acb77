"""Metrics of the method itself: how it reacts to noise and to the model's weights, and its cost."""

import torch
from torch import Tensor

from xts_torch.core.schema import Count, Positive
from xts_torch.metrics.explained import Explained


def max_sensitivity(e: Explained, *, radius: Positive = 0.02, n_samples: Count = 10) -> Tensor:
    """The largest relative change in the map, as each point moves by up to `radius`."""
    size = e.attributions.flatten(1).norm(dim=1)
    # With new random numbers each time, so that a random method pays for its own noise.
    noises = (radius * (2 * e.noise("sensitivity", k) - 1) for k in range(n_samples))
    maps = (e.explain(e.x + noise, draw=k) for k, noise in enumerate(noises, 1))
    changes = torch.stack([(other - e.attributions).flatten(1).norm(dim=1) for other in maps])
    largest: Tensor = changes.amax(0) / size.where(size > 0, 1)
    return largest


def _centred_ranks(maps: Tensor) -> Tensor:
    """Rank each sample's absolute values; ties share the mean of their places."""
    values = maps.abs().flatten(1).contiguous()
    ordered = values.sort().values
    twice = sum(torch.searchsorted(ordered, values, right=right) for right in (False, True))
    return (twice - values.shape[1]).to(values)  # type: ignore[union-attr]


def randomisation(e: Explained) -> Tensor:
    """Spearman's correlation with the method's absolute map of a re-initialised model."""
    blind = e.explain(e.x, untrained=True)
    a, b = _centred_ranks(e.attributions), _centred_ranks(blind)
    correlation: Tensor = ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).clamp(-1, 1)
    return correlation.where(blind.isfinite().flatten(1).all(1), torch.nan)


def runtime(e: Explained) -> Tensor:
    """The method's seconds for a sample, as a mean over its batch. It does not repeat."""
    return e.x.new_full((len(e.x),), e.seconds)
