"""Scores for attributions, batched on the input's device."""

import lazy_loader

# Importing these modules declares the built-in metrics.
from xts_torch.metrics import localisation, perturbation, robustness, sparsity, stretches  # noqa: F401

# The torchmetrics classes load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
