"""A figure of what a model looks at."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from xts_torch.core.names import Names
from xts_torch.plots.canvas import grid, label_lags, label_time, text

_MOST_CHANNELS = 12


def plot_shares(
    panels: Mapping[str, tuple[NDArray[Any], NDArray[Any]]], names: Names, lags: bool
) -> Figure:
    """Plot each panel's shares `(C, T)`. One channel is drawn over an example of its series."""
    n_channels = len(next(iter(panels.values()))[0])
    n_columns = 1 if len(panels) < 3 else 2
    height = 1.3 if n_channels == 1 else 0.55 + 0.15 * min(_MOST_CHANNELS, max(4, n_channels))
    figure, axes = grid(
        math.ceil(len(panels) / n_columns), n_columns, (5 / n_columns**0.8, height), sharex=True
    )
    top = max(shares.max() for shares, _ in panels.values())
    every = [series for _, series in panels.values()]
    for ax, (title, (shares, series)) in zip(axes.flat, panels.items(), strict=False):
        ax.set_title(text(title), fontsize="medium", loc="left")
        if n_channels == 1:
            _draw_one_channel(ax, shares[0], series[0], top, (np.nanmin(every), np.nanmax(every)))
            continue
        # Of many channels, only the heaviest get a row, so that each can be read.
        rows = sorted(np.argsort(-shares.sum(1), kind="stable")[:_MOST_CHANNELS].tolist())
        image = ax.imshow(
            shares[rows], "Blues", aspect="auto", interpolation="nearest", vmin=0, vmax=top
        )
        labels = [f"{text(names.of_channel(k))} {shares[k].sum():4.0%}" for k in rows]
        ax.set_yticks(range(len(rows)), labels, fontsize="x-small")
    for ax in axes.flat[len(panels) :]:
        ax.set_visible(False)
    for ax in axes.flat[max(0, len(panels) - n_columns) : len(panels)]:
        ax.xaxis.set_tick_params(labelbottom=True)
        if lags:
            label_lags(ax, next(iter(panels.values()))[0].shape[1])
        else:
            label_time(ax, names)
    if n_channels > 1:
        bar = figure.colorbar(image, ax=axes, location="bottom", aspect=50, ticks=MaxNLocator(4))
        bar.ax.xaxis.set_major_formatter(PercentFormatter(1))
        bar.set_label(
            "a point's share of the map; each channel's total is beside its name", size="small"
        )
    else:
        figure.supylabel("share of the map", fontsize="medium")
    return figure


def _draw_one_channel(
    ax: Axes, shares: NDArray[Any], series: NDArray[Any], top: float, ends: tuple[float, float]
) -> None:
    ax.stairs(shares, np.arange(len(shares) + 1) - 0.5, fill=True, color="C0", alpha=0.8)
    values = ax.twinx()
    values.plot(series, color="0.35", linewidth=0.8)
    values.update_datalim([(0, end) for end in ends])
    values.tick_params(labelsize="x-small", colors="0.35")
    values.spines["top"].set_visible(False)
    ax.set(xlim=(-0.5, len(shares) - 0.5), ylim=(0, 1.05 * top))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
