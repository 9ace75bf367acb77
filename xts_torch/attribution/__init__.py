"""A model and a batch in, maps out. Importing this package declares the built-in methods."""

from xts_torch.attribution import (  # noqa: F401
    deep_lift,
    grad_cam,
    gradients,
    halving,
    perturbations,
    references,
    surrogates,
    temporal,
)
