"""Metrics that need no truth: how concentrated a map is, and how its method reacts to changes."""

from collections.abc import Callable

import torch
from torch import Tensor

from xts_torch.core.batch import Batch, RowIndex
from xts_torch.core.schema import Count, Positive
from xts_torch.core.tensors import TensorLike
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.maps import Mean, averaged


def sparseness(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The Gini index of the absolute map: 0 if it is even, and near 1 if it is one point.

    `MaskOptions` describes the keywords.

    Examples:
        >>> sparseness([[0.0, 0.0, 0.0, -2.0]]).item()
        0.75
    """

    def gini(shares: Tensor) -> Tensor:
        n = shares.shape[1]
        return shares.sort().values @ torch.arange(1 - n, n, 2, device=shares.device).to(shares) / n

    return averaged(_of_shares(gini, attributions, lengths, data_format), average)


def complexity(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The entropy of the absolute map's shares, in nats.

    It is log n for an even map of n points. Lower is better. `MaskOptions` describes the keywords.
    """

    def entropy(shares: Tensor) -> Tensor:
        return -shares.xlogy(shares).sum(1)

    return averaged(_of_shares(entropy, attributions, lengths, data_format), average)


def _of_shares(
    formula: Callable[[Tensor], Tensor],
    attributions: TensorLike,
    lengths: TensorLike | None,
    data_format: str | None,
) -> Tensor:
    """Apply a formula to `(N, n)` shares of the absolute map. Zeros are as even as any constant."""
    maps = Batch.given(attributions, data_format, "attributions", None, lengths)

    def of_one_length(rows: RowIndex, length: int) -> Tensor:
        mass = maps.x[rows, :, :length].abs().flatten(1)
        total = mass.sum(1, keepdim=True)
        return formula((mass / total).where(total > 0, 1 / mass.shape[1]))

    return maps.per_length(of_one_length)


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
    a = _centred_ranks(e.attributions)
    b = _centred_ranks(blind)
    correlation: Tensor = ((a * b).sum(1) / (a.norm(dim=1) * b.norm(dim=1))).clamp(-1, 1)
    return correlation.where(blind.isfinite().flatten(1).all(1), torch.nan)


def runtime(e: Explained) -> Tensor:
    """The method's seconds for a sample, as a mean over its batch. It does not repeat."""
    return e.x.new_full((len(e.x),), e.seconds)
