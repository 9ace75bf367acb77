"""Scores for attributions, batched on the input's device.

Series, maps and masks are tensors or arrays, `(N, C, T)` or `(N, T)`. A mask is True or 1 on the
features, and may also be one of our datasets. A score is on the device of the input. An undefined
score is NaN, and means leave it out.
"""

import lazy_loader

# The torchmetrics classes load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
