"""Metrics of how concentrated a map is. They need neither a mask nor the model."""

import math

import torch
from torch import Tensor

from xts_torch.metrics.explained import Explained
from xts_torch.metrics.exporting import metric
from xts_torch.metrics.scoring import without_mask
from xts_torch.support.tensors import as_float


def _shares(attributions: Tensor) -> Tensor:
    """Return `(N, n)` shares of the absolute attribution. Zeros are as even as any constant."""
    mass = as_float(attributions).abs().flatten(1)
    total = mass.sum(1, keepdim=True)
    return (mass / total).where(total > 0, 1 / mass.shape[1])


@metric(without_mask, bounds=(0, 1))
def sparseness(e: Explained) -> Tensor:
    """The Gini index of the absolute map: 0 if it is even, and near 1 if it is one point.

    Examples:
        >>> sparseness([[0.0, 0.0, 0.0, -2.0]]).item()
        0.75
    """
    shares = _shares(e.attributions).sort().values
    n = shares.shape[1]
    return shares @ torch.arange(1 - n, n, 2, device=shares.device).to(shares) / n


@metric(without_mask, higher_is_better=False, bounds=(0, math.inf))
def complexity(e: Explained) -> Tensor:
    """The entropy of the absolute map's shares, in nats.

    It is log n for an even map of n points. Lower is better.
    """
    shares = _shares(e.attributions)
    return -shares.xlogy(shares).sum(1)
