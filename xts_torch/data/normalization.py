"""Normalise each series and channel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from xts_torch.data.definition import Settings


def fit_normalization(
    series: Tensor, background: Tensor, settings: Settings
) -> Callable[[Tensor], Tensor]:
    """Return the map that normalises `series` `(B, C, T)`, so that its twin can share it."""
    options = settings.normalization_kwargs

    def usable(scale: Tensor) -> Tensor:
        return scale.where(scale > options.epsilon, 1)

    if settings.normalization == "none":
        return lambda values: values
    if settings.normalization == "minmax":
        lowest = series.amin(-1, keepdim=True)
        span = usable(series.amax(-1, keepdim=True) - lowest)
        low, high = options.feature_range
        return lambda values: (values - lowest).div_(span).mul_(high - low).add_(low)

    reference = background if settings.normalization == "background" else series
    # Measured from its first value, a constant series is exactly zero, not rounding noise.
    origin = reference[..., :1]
    centred = reference - origin
    mean = centred.mean(-1, keepdim=True)
    norm = torch.linalg.vector_norm(centred.sub_(mean), dim=-1, keepdim=True)
    deviation = usable(norm / math.sqrt(settings.n_timesteps))
    return lambda values: (values - origin).sub_(mean).div_(deviation)
