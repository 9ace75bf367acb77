"""Normalise each series and channel."""

import math

import torch
from torch import Tensor

EPSILON = 1e-10


def normalize(
    kind: str,
    reference: Tensor,
    *others: Tensor,
    epsilon: float = EPSILON,
    feature_range: tuple[float, float] = (0, 1),
) -> None:
    """Normalise `reference` `(B, C, T)` in place, and `others` by the same shift and scale."""
    everything = (reference, *others)

    def shift(by: Tensor) -> None:
        for series in everything:
            series.sub_(by)

    def divide(scale: Tensor) -> None:
        scale = scale.where(scale > epsilon, 1)
        for series in everything:
            series.div_(scale)

    if kind == "minmax":
        shift(reference.amin(-1, keepdim=True))
        divide(reference.amax(-1, keepdim=True))
        low, high = feature_range
        for series in everything:
            series.mul_(high - low).add_(low)
    elif kind != "none":
        # Measured from its first value, a constant series is exactly zero, not rounding noise.
        shift(reference[..., :1].clone())
        shift(reference.mean(-1, keepdim=True))
        norm = torch.linalg.vector_norm(reference, dim=-1, keepdim=True)
        divide(norm / math.sqrt(reference.shape[-1]))
