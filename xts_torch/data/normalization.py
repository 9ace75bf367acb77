"""Normalise each series and channel."""

import math

import torch
from torch import Tensor

from xts_torch.data.definition import Settings


def normalize(settings: Settings, reference: Tensor, *others: Tensor) -> None:
    """Normalise `reference` `(B, C, T)` in place, and `others` by the same shift and scale."""
    options, everything = settings.normalization_kwargs, (reference, *others)

    def shift(by: Tensor) -> None:
        for series in everything:
            series.sub_(by)

    def divide(scale: Tensor) -> None:
        scale = scale.where(scale > options.epsilon, 1)
        for series in everything:
            series.div_(scale)

    if settings.normalization == "minmax":
        shift(reference.amin(-1, keepdim=True))
        divide(reference.amax(-1, keepdim=True))
        low, high = options.feature_range
        for series in everything:
            series.mul_(high - low).add_(low)
    elif settings.normalization != "none":
        # Measured from its first value, a constant series is exactly zero, not rounding noise.
        shift(reference[..., :1].clone())
        shift(reference.mean(-1, keepdim=True))
        norm = torch.linalg.vector_norm(reference, dim=-1, keepdim=True)
        divide(norm / math.sqrt(reference.shape[-1]))
