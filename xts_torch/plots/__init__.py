"""Matplotlib figures. They are returned, and touch pyplot only when their `show()` is called."""

from xts_torch.plots.attributions import plot_attributions, plot_curves
from xts_torch.plots.data import plot_component, plot_components, plot_sample
from xts_torch.plots.scores import plot_intervals

__all__ = [
    "plot_attributions",
    "plot_component",
    "plot_components",
    "plot_curves",
    "plot_intervals",
    "plot_sample",
]
