"""Captum's methods behind one call."""

from xts_torch.attribution.adapter import CaptumAdapter

__all__ = ["CaptumAdapter"]
