"""Synthetic series with ground-truth masks. The public names import from `xts_torch`."""

from xts_torch.data import components  # noqa: F401  (it registers them)
