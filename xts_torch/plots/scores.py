"""Figures of tables: scores, and what a model looks at."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import NDArray

from xts_torch.core.columns import choose_columns, choose_numbers, interval_columns, label_in
from xts_torch.core.names import Names
from xts_torch.metrics.registry import title_of
from xts_torch.plots.canvas import grid, label_lags, label_time, text

_MARKERS = "osD^v<>"
_MOST_CHANNELS = 12


def plot_intervals(
    table: pd.DataFrame,
    rows: str | Sequence[str],
    value: str = "mean",
    *,
    panels: str | Sequence[str] = (),
    marks: str | Sequence[str] = (),
) -> Figure:
    """Plot estimates as points, with a bar for each interval.

    Args:
        table: A table of results, such as `leaderboard()` or the outcome of `over_seeds`.
        rows: The columns whose values run down the side.
        value: The column to show. Its interval is the `low` and `high` that follow it, if any do.
        panels: The columns whose values get a panel each.
        marks: The columns whose values get a colour each. With `rows` and `panels`, they must tell
            all rows of the table apart.
    """
    value = choose_numbers(value, table)
    points = table.reset_index(drop=True)
    if "metric" in points:
        points["metric"] = points["metric"].map(title_of, na_action="ignore")
    names, titles, kinds = (
        _labels(points, choose_columns(keys, table)) for keys in (rows, panels, marks)
    )
    if points.empty or pd.concat([names, titles, kinds], axis=1).duplicated().any():
        raise ValueError(
            "expected one row of the table for each point; name what tells its rows apart in "
            "rows, panels or marks"
        )
    order = {name: place for place, name in enumerate(names.unique())}
    legend = kinds.unique()
    height = max(1.6, len(order) * (0.14 + 0.1 * len(legend)))
    figure, axes = grid(1, titles.nunique(), (3.2, height), sharey=True)
    figure.set_figwidth(figure.get_figwidth() + 0.07 * min(60, max(map(len, order))))
    for ax, title in zip(axes[0], titles.unique(), strict=True):
        for k, kind in enumerate(legend):
            part = points[(titles == title) & (kinds == kind)]
            y = names[part.index].map(order) + 0.6 * ((k + 0.5) / len(legend) - 0.5)
            marker = _MARKERS[k % len(_MARKERS)]
            ax.plot(part[value], y, marker, color=f"C{k}", markersize=4.5, label=text(kind))
            if ends := interval_columns(value, part):
                ax.hlines(y, part[ends[0]], part[ends[1]], color=f"C{k}")
        ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
        ax.hlines(np.arange(len(order) - 1) + 0.5, 0, 1, "0.92", transform=ax.get_yaxis_transform())
        ax.set_title(text(title))
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes[0, 0].set_yticks(range(len(order)), map(text, order))
    axes[0, 0].set_ylim(len(order) - 0.5, -0.5)
    if marks:
        shown = axes[0, 0].lines[: len(legend)], [*map(text, legend)]
        figure.legend(*shown, loc="outside lower center", ncols=min(len(legend), 6), frameon=False)
    return figure


def _labels(table: pd.DataFrame, keys: list[str]) -> "pd.Series[str]":
    """Join each row's values of `keys`, less the missing ones."""
    words = [[label_in(row, key) for key in keys] for row in table.to_dict("records")]
    return pd.Series([" / ".join(filter(None, row)) for row in words], table.index, dtype=str)


def plot_history(history: pd.DataFrame) -> Figure:
    """Plot each method's mean score against the epoch; a panel per metric."""
    means = history.groupby(["metric", "method", "epoch"], sort=False)["value"].mean().reset_index()
    figure, axes = grid(1, means["metric"].nunique(), (3.4, 2.6))
    for ax, (metric, scores) in zip(axes[0], means.groupby("metric", sort=False), strict=True):
        for method, line in scores.groupby("method", sort=False):
            ax.plot(line["epoch"], line["value"], marker="o", markersize=3, label=text(method))
        ax.set(title=text(title_of(str(metric))), xlabel="epoch")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0, 0].legend(frameon=False)
    return figure


def plot_reliance(history: pd.DataFrame) -> Figure:
    """Plot each part's share against the epoch."""
    figure, axes = grid(1, 1, (4.6, 2.8))
    ax = axes[0, 0]
    for part, rows in history.groupby("part", sort=False):
        line = rows.groupby("epoch")["share"].mean()
        ax.plot(line.index, line, marker="o", markersize=3, label=text(part))
    ax.set(xlabel="epoch", ylabel="share in the answer")
    ax.update_datalim([(history["epoch"].min(), 0), (history["epoch"].min(), 1)])
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def plot_ranks(ranks: Mapping[str, float], groups: Sequence[tuple[int, int]], title: str) -> Figure:
    """Plot sorted mean ranks on an axis, with a bar from the first to the last of each group."""
    names = list(ranks)
    places = list(ranks.values())
    n = len(ranks)
    bars = [(first, last) for first, last in groups if last > first]
    half = math.ceil(n / 2)
    top = 0.5 * len(bars) + 1
    width = 3.5 + 0.17 * min(60, max(map(len, names)))
    figure, axes = grid(1, 1, (width, 0.5 + 0.26 * (top + half)))
    ax = axes[0, 0]
    left, right = (1 - 0.05 * n, 1.05 * n)
    for k, (name, place) in enumerate(zip(names, places, strict=True)):
        y, end, side = (top + k, left, "right") if k < half else (top + n - 1 - k, right, "left")
        ax.plot([place, place, end], [0, y, y], color="0.3", linewidth=0.9)
        ax.text(end, y, f"\xa0{text(name)} {place:.2f}\xa0", ha=side, va="center")
    for k, (first, last) in enumerate(bars):
        ax.plot([places[first], places[last]], [0.5 * k + 0.5] * 2, "C0", linewidth=4)
    ax.set(xlim=(left, right), ylim=(top + half - 0.5, 0), xticks=range(1, n + 1), yticks=[])
    ax.set_title(text(title), fontsize="medium")
    ax.xaxis.tick_top()
    ax.spines[["left", "bottom"]].set_visible(False)
    ax.spines["top"].set(visible=True, bounds=(1, n))
    return figure


def plot_sweep(table: pd.DataFrame, parameter: str) -> Figure:
    """Plot each method's `mean`, `low` and `high` against `at`; a panel per metric.

    The lines of a `reference` are dashed.
    """
    figure, axes = _panels(table["metric"].nunique(), (3.6, 2.6))
    colors = {name: f"C{k}" for k, name in enumerate(table["method"].unique())}
    lines = {}
    for ax, (metric, scores) in zip(axes, table.groupby("metric", sort=False), strict=True):
        for method, line in scores.groupby("method", sort=False):
            style = ".--" if line["reference"].any() else "o-"
            color = colors[method]
            [lines[text(method)]] = ax.plot(
                line["at"], line["mean"], style, color=color, markersize=4
            )
            ax.fill_between(
                line["at"], line["low"], line["high"], color=color, alpha=0.15, linewidth=0
            )
        ax.set(title=text(metric), xlabel=text(parameter))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=2, frameon=False)
    figure.set_figheight(figure.get_figheight() + 0.11 * len(lines))
    return figure


def _panels(n: int, size: tuple[float, float]) -> tuple[Figure, list[Any]]:
    figure, axes = grid(math.ceil(n / 3), min(n, 3), size)
    for ax in axes.flat[n:]:
        ax.remove()
    return figure, list(axes.flat[:n])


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
