"""What all figures share: their style, their axes and the drawing of a series."""

import io
import math
import warnings
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from xts_torch.core.names import TIME_UNITS, Names, time_unit

MASK_COLOR, DECOY_COLOR = "#e69f00", "0.45"
UNNAMED = Names()
MAX_LINES = 4  # more channels than this become a heat map


def _show(figure: Figure) -> None:
    import matplotlib.pyplot as plt

    host = plt.figure(figsize=tuple(figure.get_size_inches()))
    host.canvas.figure = figure
    figure.set_canvas(host.canvas)
    plt.show()
    if not plt.isinteractive():
        plt.close(figure)


def blank(width: float, height: float) -> Figure:
    """Return a figure of so many inches, without axes."""
    figure = Figure(figsize=(width, height), layout="constrained")
    # So that it shows itself without pyplot. Not in a subclass: wandb would not know that one.
    vars(figure).update(_repr_png_=partial(render, figure, "png"), show=partial(_show, figure))
    return figure


def grid(
    n_rows: int, n_columns: int, size: tuple[float, float], **share: Any
) -> tuple[Figure, Any]:
    """Return a figure and its `(n_rows, n_columns)` axes, each `size` inches."""
    figure = blank(size[0] * n_columns + 0.8, size[1] * n_rows + 0.6)
    axes: Any = figure.subplots(n_rows, n_columns, squeeze=False, **share)
    for ax in axes.flat:
        ax.spines[["top", "right"]].set_visible(False)
    return figure, axes


def render(figure: Figure, kind: str) -> bytes:
    """Return the figure as a file's bytes."""
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(buffer, format=kind, dpi=110)
    return buffer.getvalue()


def text(label: object) -> str:
    """Keep a user's name from being read as mathematics."""
    return str(label).replace("$", r"\$")


def draw_series(
    ax: Axes,
    series: Tensor,
    mask: Tensor | None,
    decoys: Tensor | None = None,
    names: Names = UNNAMED,
) -> None:
    """Draw `(C, T)` as lines over the shaded mask, or as a heat map with the mask outlined."""
    if len(series) > MAX_LINES:
        draw_heat_map(ax, series, mask, decoys, names)
        return
    for channel, values in enumerate(series.cpu().double().numpy()):
        color = "0.15" if len(series) == 1 else f"C{channel}"
        ax.plot(values, color=color, linewidth=1, label=text(names.of_channel(channel)))
        if mask is not None:
            shade_mask(ax, mask[channel], MASK_COLOR if len(series) == 1 else color)
        if decoys is not None:
            hatch_decoys(ax, decoys[channel], DECOY_COLOR if len(series) == 1 else color)
    ax.set_xlim(-0.5, series.shape[1] - 0.5)


def label_time(ax: Axes, names: Names) -> None:
    """Label an axis of steps: in units of time, if the sampling rate is known."""
    if names.spectrum_of:
        _label_in_units(ax, 1 / names.bin_width)
        ax.set_xlabel(f"frequency ({'Hz' if names.sampling_rate else 'cycles per series'})")
        return
    if not names.sampling_rate:
        ax.set_xlabel("step")
        return
    unit = time_unit(ax.get_xlim()[1] / names.sampling_rate)
    _label_in_units(ax, names.sampling_rate * TIME_UNITS[unit])
    ax.set_xlabel(f"time ({unit})")


def label_lags(ax: Axes, n_steps: int) -> None:
    """Label the steps by how long before the forecast they lie. The last one has lag 1."""
    lags = [int(lag) for lag in MaxNLocator(6, integer=True).tick_values(1, n_steps)]
    shown = [1, *(lag for lag in lags if 1 < lag <= n_steps)]
    ax.set_xticks([n_steps - lag for lag in shown], map(str, shown))
    ax.set_xlabel("lag: steps before the forecast begins")


def _label_in_units(ax: Axes, per_unit: float) -> None:
    end = ax.get_xlim()[1] / per_unit
    ticks = [tick for tick in MaxNLocator(6).tick_values(0, end) if tick <= end]
    ax.set_xticks([tick * per_unit for tick in ticks], [f"{tick:g}" for tick in ticks])


def add_channel_legend(figure: Figure, ax: Axes) -> None:
    """Name the lines of `draw_series`, if there are several."""
    if len(ax.lines) > 1:
        labels = [str(line.get_label()) for line in ax.lines]
        figure.legend(ax.lines, labels, loc="outside upper right", ncols=4, frameon=False)


def runs_of(mask: Tensor) -> Any:
    """Return the two edges of each run of marked steps in `(T,)`."""
    edges = np.flatnonzero(np.diff(np.pad(mask.cpu().bool().numpy(), 1))) - 0.5
    return edges.reshape(-1, 2)


def shade_mask(ax: Axes, mask: Tensor, color: str = MASK_COLOR) -> None:
    """Shade each run of masked steps in `(T,)`."""
    for start, end in runs_of(mask):
        ax.axvspan(start, end, color=color, alpha=0.22, linewidth=0)


def hatch_decoys(ax: Axes, decoys: Tensor, color: str = DECOY_COLOR) -> None:
    """Hatch each run of a decoy's steps in `(T,)`."""
    for start, end in runs_of(decoys):
        ax.axvspan(start, end, fill=False, edgecolor=color, hatch="///", alpha=0.35, linewidth=0)


def draw_heat_map(
    ax: Axes,
    values: Tensor,
    mask: Tensor | None,
    decoys: Tensor | None = None,
    names: Names = UNNAMED,
) -> None:
    """Draw `(C, T)` in colour, with the mask outlined, and the decoys in dots."""
    image = values.cpu().double().numpy()
    reach = np.abs(image).max() or 1
    signed = image.min() < 0
    colors, low = ("RdBu_r", -reach) if signed else ("Blues", 0)
    shown = ax.imshow(image, colors, aspect="auto", interpolation="nearest", vmin=low, vmax=reach)
    # In an inset, so that the time axis stays aligned with those above and below.
    bar = ax.figure.colorbar(shown, cax=ax.inset_axes((1.015, 0, 0.025, 1)), ticks=MaxNLocator(3))
    bar.ax.tick_params(labelsize="x-small")
    bar.ax.yaxis.get_offset_text().set_fontsize("x-small")
    rows = labelled_channels(np.abs(image).sum(1))
    labels = [text(names.channels[k]) if names.channels else str(k) for k in rows]
    ax.set_yticks(rows, labels, fontsize="small" if len(rows) < 8 else "x-small")
    for marked, color, style in ((decoys, "0.15", "dotted"), (mask, MASK_COLOR, "solid")):
        if marked is not None:
            ax.add_collection(
                LineCollection(_outline(marked), colors=color, linestyles=style, linewidths=1.8)
            )


def labelled_channels(weights: Any) -> list[int]:
    """Return the rows of a heat map that get a label: the heaviest, as far as there is room."""
    room = math.ceil(len(weights) / 12)
    rows: list[int] = []
    for row in np.argsort(-weights, kind="stable").tolist():
        if all(abs(row - other) >= room for other in rows):
            rows.append(row)
    return sorted(rows)


def _outline(mask: Tensor) -> list[Any]:
    padded = np.pad(mask.cpu().bool().numpy(), 1)
    tops = [[(t, c), (t + 1, c)] for c, t in np.argwhere(np.diff(padded[:, 1:-1], axis=0)) - 0.5]
    sides = [[(t, c), (t, c + 1)] for c, t in np.argwhere(np.diff(padded[1:-1], axis=1)) - 0.5]
    return tops + sides
