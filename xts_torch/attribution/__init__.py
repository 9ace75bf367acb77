"""A model and a batch in, maps out. Importing this package declares the built-in methods."""

from xts_torch.attribution import (  # noqa: F401
    grad_cam,
    gradients,
    halving,
    learned_masks,
    perturbations,
    references,
    surrogates,
    temporal,
)
