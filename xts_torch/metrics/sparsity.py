"""Metrics of how concentrated a map is. They need neither a mask nor the model."""

import math

import torch
from torch import Tensor

from xts_torch.metrics.explained import Explained
from xts_torch.metrics.registry import register_metric
from xts_torch.support.tensors import as_float


def _shares(attributions: Tensor) -> Tensor:
    """Return `(N, n)` shares of the absolute attribution. Zeros are as even as any constant."""
    mass = as_float(attributions).abs().flatten(1)
    total = mass.sum(1, keepdim=True)
    return (mass / total).where(total > 0, 1 / mass.shape[1])


@register_metric(bounds=(0, 1), cropped=True)
def sparseness(e: Explained) -> Tensor:
    """The Gini index of the absolute map."""
    shares = _shares(e.attributions).sort().values
    n = shares.shape[1]
    return shares @ torch.arange(1 - n, n, 2, device=shares.device).to(shares) / n


@register_metric(higher_is_better=False, bounds=(0, math.inf), cropped=True)
def complexity(e: Explained) -> Tensor:
    """The entropy of the absolute map's shares, in nats."""
    shares = _shares(e.attributions)
    return -shares.xlogy(shares).sum(1)
