"""Explain and score a dataset, with intervals. The names import from `xts_torch`."""
