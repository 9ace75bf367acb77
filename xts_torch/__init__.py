"""Test time-series explanations against planted ground truth.

Metrics are in `xts_torch.metrics` and networks in `xts_torch.models`.
"""

import lazy_loader

__version__ = "0.2.0"

# Names load on first use, so that making data never imports Captum, Lightning or pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
