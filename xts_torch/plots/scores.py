"""Figures of score tables."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from xts_torch.plots.canvas import grid, text

_MARKERS = "osD^v<>"


def plot_intervals(table: pd.DataFrame, rows: list[str], value: str = "mean") -> Figure:
    """Plot `value` by true class, with a bar from `low` to `high` if given; a panel per metric."""
    names = table[rows].astype(str).agg(" / ".join, axis=1)
    order = {name: position for position, name in enumerate(names.unique())}
    classes = sorted(table["true_class"].unique())
    metrics = table["metric"].unique()
    height = max(1.6, len(order) * (0.14 + 0.1 * len(classes)))
    figure, axes = grid(1, len(metrics), (3.2, height), sharey=True)
    figure.set_figwidth(figure.get_figwidth() + 0.07 * min(60, max(map(len, order))))
    for ax, metric in zip(axes[0], metrics, strict=True):
        for k, label in enumerate(classes):
            part = table[(table["metric"] == metric) & (table["true_class"] == label)]
            y = names[part.index].map(order) + 0.6 * ((k + 0.5) / len(classes) - 0.5)
            marker = _MARKERS[k % len(_MARKERS)]
            ax.plot(part[value], y, marker, color=f"C{k}", markersize=4.5, label=f"class {label}")
            if "low" in part:
                ax.hlines(y, part["low"], part["high"], color=f"C{k}")
        ax.axvline(0, color="0.6", linewidth=0.8, zorder=0)
        ax.hlines(np.arange(len(order) - 1) + 0.5, 0, 1, "0.92", transform=ax.get_yaxis_transform())
        ax.set_title(text(metric))
        ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes[0, 0].set_yticks(range(len(order)), map(text, order))
    axes[0, 0].set_ylim(len(order) - 0.5, -0.5)
    legend = axes[0, 0].get_legend_handles_labels()
    figure.legend(*legend, loc="outside lower center", ncols=min(len(classes), 6), frameon=False)
    return figure


def plot_history(history: pd.DataFrame) -> Figure:
    """Plot each method's mean score against the epoch; a panel per metric."""
    means = history.groupby(["metric", "method", "epoch"], sort=False)["value"].mean().reset_index()
    figure, axes = grid(1, means["metric"].nunique(), (3.4, 2.6))
    for ax, (metric, scores) in zip(axes[0], means.groupby("metric", sort=False), strict=True):
        for method, line in scores.groupby("method", sort=False):
            ax.plot(line["epoch"], line["value"], marker="o", markersize=3, label=text(method))
        ax.set(title=text(metric), xlabel="epoch")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes[0, 0].legend(frameon=False)
    return figure
