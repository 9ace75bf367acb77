"""Test time-series explanations against planted ground truth, and find out what a model relies on.

Metrics are in `xts_torch.metrics`, networks in `xts_torch.models`, and the parts of a series in
`xts_torch.parts`.
"""

import lazy_loader

__version__ = "0.3.0"

# Names load on first use, so that making data never imports Captum, Lightning or pandas.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
