"""The built-in components. Importing this package registers them."""

from xts_torch.data.synthetic.components import ecg, manual, processes, recordings, shapes  # noqa: F401
