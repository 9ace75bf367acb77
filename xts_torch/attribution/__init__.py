"""A model and a batch in, maps out. Importing this package declares the built-in methods."""

from xts_torch.attribution import gradients, perturbations, references, temporal  # noqa: F401
