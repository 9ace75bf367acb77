"""Series that are generated from a definition, with their masks."""

from xts_torch.synthetic import components, user_components  # noqa: F401  (it registers them)
