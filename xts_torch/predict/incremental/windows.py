"""Which steps of each layer an edit can change, for every place where it may start."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xts_torch.predict.incremental.graph import Graph, Layer, LayerInput, Steps


@dataclass(frozen=True)
class ChangedSteps:
    """`width` steps of a layer, from `starts[s]` for an edit that starts at step s."""

    starts: Steps
    width: int

    @property
    def steps(self) -> Steps:
        return self.starts[:, None] + np.arange(self.width)

    def reach(self, source: LayerInput) -> tuple[Steps, Steps]:
        """Return the first and the last of the source's places that lie in this window."""
        n, places = len(source.steps), np.flatnonzero(source.steps >= 0)
        first, last = np.full(source.layer.length, n), np.full(source.layer.length, -1)
        np.minimum.at(first, source.steps[places], places)
        np.maximum.at(last, source.steps[places], places)
        return (
            sliding_window_view(first, self.width).min(1)[self.starts],
            sliding_window_view(last, self.width).max(1)[self.starts],
        )


def windows_of(graph: Graph, width: int) -> dict[Layer, ChangedSteps]:
    """Return each layer's window. It is as wide everywhere, so near an end it moves inwards."""
    series, *layers = graph.layers
    windows = {series: ChangedSteps(np.arange(series.length - width + 1), width)}
    for layer in layers:
        firsts, lasts = zip(*(windows[s.layer].reach(s) for s in layer.sources), strict=True)
        first = (-((layer.span - 1 - np.min(firsts, 0)) // layer.stride)).clip(min=0)
        last = (np.max(lasts, 0) // layer.stride).clip(max=layer.length - 1)
        widest = max(1, int((last - first).max()) + 1)
        windows[layer] = ChangedSteps(first.clip(max=layer.length - widest), widest)
    return windows


def cost_of(windows: dict[Layer, ChangedSteps]) -> int:
    """Return the multiply-adds for one edit."""
    return sum(layer.cost * window.width for layer, window in windows.items())
