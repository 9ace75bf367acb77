"""The picture of a diagnosis: each part's share, and the found parts on both sides."""

import dataclasses
import io
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import imread

from xts_torch.core.names import Names
from xts_torch.parts.base import Drawing, Part, Sides
from xts_torch.parts.series import Series
from xts_torch.plots.canvas import MASK_COLOR, blank, label_time, shade_mask, text

_N_LINES = 6
_COLORS = ("C3", "C0")


@dataclass(frozen=True)
class Example:
    """A part in one channel of a few series from each side, on the host."""

    title: str
    side_titles: tuple[str, str]
    channel: str
    drawings: tuple[Drawing, ...]
    names: Names

    @classmethod
    def of(cls, part: Part, sides: Sides, side_titles: tuple[str, str]) -> "Example":
        """Take the channel in which the sides differ most."""
        names = sides.own.names
        places = part.places(sides.own)
        difference = part.difference(sides)
        channel = difference.channel if difference else places[0]
        drawings = tuple(
            _drawn(part, side, places.index(channel)) for side in (sides.own, sides.other)
        )
        label = names.of_channel(channel) if sides.own.n_channels > 1 or names.channels else ""
        spectrum_of = sides.own.n_steps if drawings[0].is_spectrum else None
        axis = dataclasses.replace(names, spectrum_of=spectrum_of)
        return cls(part.describe(names), side_titles, label, drawings, axis)


def _drawn(part: Part, side: Series, place: int) -> Drawing:
    side = side[: 4 * _N_LINES]
    curves, marked, fitted, is_spectrum = part.drawing(side)
    if (valid := side.valid) is not None and not is_spectrum:
        curves = curves.where(valid, torch.nan)
    marked, fitted = (
        None if values is None else values.expand_as(curves)[:, place].cpu().clone()
        for values in (marked, fitted)
    )
    return Drawing(curves[:, place].cpu().clone(), marked, fitted, is_spectrum)


def plot_diagnosis(shares: pd.DataFrame, examples: Sequence[Example], meaning: str) -> Figure:
    """Draw the rows of a diagnosis' table, which has a column `found`, and then the examples."""
    groups = [part for _, part in shares.groupby("class", sort=False)]
    heights = [0.5 + sum(0.45 + 0.27 * len(group) for group in groups), *[1.9] * len(examples)]
    figure = blank(8.4, sum(heights))
    top, *rest = figure.subfigures(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    axes = top.subplots(len(groups), sharex=True, squeeze=False, height_ratios=[*map(len, groups)])
    for ax, group in zip(axes[:, 0], groups, strict=True):
        _draw_shares(ax, group)
    axes[-1, 0].set_xlabel(f"{meaning}, with its 95% interval")
    for panel, example in zip(rest, examples, strict=True):
        _draw_example(panel, example)
    for ax in figure.axes:
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def _draw_shares(ax: Axes, rows: pd.DataFrame) -> None:
    places = np.arange(len(rows))
    ax.barh(
        places, rows["share"], 0.65, color=["C3" if found else "0.7" for found in rows["found"]]
    )
    ax.hlines(places, rows["share_low"], rows["share_high"], color="0.1", linewidth=1.2)
    for place in places[rows["share"].isna()]:
        ax.text(0.01, place, "not measured", va="center", color="0.35", fontsize="small")
    labels = [text(textwrap.fill(name, 48, max_lines=2)) for name in rows["part"]]
    ax.set_yticks(places, labels, fontsize="small")
    ax.axvline(0, color="0.1", linewidth=0.6)
    ax.set_xlim(min(-0.1, ax.get_xlim()[0]), 1.02)
    ax.set_ylim(len(rows) - 0.5, -0.5)
    ax.set_title(text(f"the answer {rows['class'].iloc[0]}"), loc="left", fontsize="medium")


def _draw_example(panel: SubFigure, example: Example) -> None:
    axes = panel.subplots(1, 2, sharex=True, sharey=True)
    panel.suptitle(text(example.title), x=0.01, ha="left", fontsize="medium", wrap=True)
    for ax, drawing, title, color in zip(
        axes, example.drawings, example.side_titles, _COLORS, strict=True
    ):
        _draw_side(ax, drawing, color)
        ax.set_title(text(title), loc="left", fontsize="small", color=color)
        ax.set_xlim(-0.5, drawing.curves.shape[1] - 0.5)
        label_time(ax, example.names)
    unit = "amplitude" if example.drawings[0].is_spectrum else ""
    axes[0].set_ylabel(text(f"{example.channel}\n{unit}".strip()), fontsize="small")


def _draw_side(ax: Axes, drawing: Drawing, color: str) -> None:
    curves = drawing.curves
    marked = drawing.marked
    has_one_place = marked is not None and bool((marked == marked[0]).all())
    n = _N_LINES if has_one_place or marked is None else _N_LINES // 2
    ax.plot(curves[:n].T.numpy(), color=color, linewidth=0.6, alpha=0.35)
    if drawing.is_spectrum:
        mean = curves.mean(0)
        ax.plot(mean.numpy(), color=color, linewidth=1.4)
        ax.set_yscale("symlog", linthresh=max(1e-12, float(mean.max()) / 100))
    if drawing.fitted is not None:
        ax.plot(drawing.fitted[:n].T.numpy(), color=color, linewidth=1.2)
    if marked is not None and has_one_place:
        shade_mask(ax, marked[0])
    elif marked is not None:
        ax.plot(curves.where(marked, torch.nan)[:n].T.numpy(), color=MASK_COLOR, linewidth=1.8)
    ax.tick_params(labelsize="x-small")


def plot_stored(pictures: Sequence[bytes]) -> Figure:
    """Show pictures that were drawn earlier, one below the other."""
    images = [imread(io.BytesIO(png)) for png in pictures]
    heights = [8.4 * image.shape[0] / image.shape[1] for image in images]
    figure = blank(8.4, sum(heights))
    axes = figure.subplots(len(images), squeeze=False, height_ratios=heights)
    for ax, image in zip(axes[:, 0], images, strict=True):
        ax.imshow(image)
        ax.set_axis_off()
    return figure
