"""Series that are generated from a definition, with their masks."""

from xts_torch.data.synthetic import components  # noqa: F401  (it registers them)
