"""A predictor and a batch in, maps out. Importing this package declares the built-in methods."""

from xts_torch.attribution import (
    grad_cam,
    gradients,
    masks,
    perturbations,
    references,
    surrogates,
    temporal,
)
from xts_torch.attribution.adapter import CaptumAdapter

__all__ = [
    "CaptumAdapter",
    "grad_cam",
    "gradients",
    "masks",
    "perturbations",
    "references",
    "surrogates",
    "temporal",
]
