"""Figures of attributions and of perturbation curves."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from xts_torch.core.batch import require_match, standard
from xts_torch.core.names import Names
from xts_torch.core.tensors import TensorLike, as_tensor
from xts_torch.data.reading import GivenMasks, MaskLike
from xts_torch.metrics.perturbation import PerturbationCurves
from xts_torch.plots.canvas import (
    MAX_LINES,
    add_channel_legend,
    draw_heat_map,
    draw_series,
    grid,
    hatch_decoys,
    label_time,
    shade_mask,
    text,
)


def plot_attributions(
    x: TensorLike,
    attributions: TensorLike | Mapping[str, TensorLike],
    mask: MaskLike | None = None,
    *,
    decoy_mask: TensorLike | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Sequence[int] | None = None,
    titles: Sequence[str] | None = None,
    data_format: str | None = None,
    channel_names: Sequence[str] | None = None,
    sampling_rate: float | None = None,
) -> Figure:
    """Plot series and their attributions over the mask: a column per sample, a row per method.

    Attributions of several channels are heat maps, with the mask outlined.

    Args:
        x: The series, `(N, C, T)` or `(N, T)`.
        attributions: A batch like `x`, or one for each method's name.
        mask: True or 1 on the features, shaped like `x`; or a dataset that has masks.
        decoy_mask: It is hatched. A dataset as `mask` brings its own.
        lengths: Each series' own number of steps; the padding is not drawn.
        sample_indices: The samples to show; by default the first four.
        data_format: `channels_last` for `(N, T, C)`. A dataset brings its own.
        channel_names: A name for each channel. A dataset brings its own.
        sampling_rate: The steps in a second, to show time. A dataset brings its own.
    """
    masks = None if mask is None else GivenMasks(mask, data_format)
    data_format = data_format if masks is None else masks.data_format
    series = standard(x, data_format, "x")
    lengths = masks.field("length") if masks and lengths is None else lengths
    named = attributions if isinstance(attributions, Mapping) else {"attribution": attributions}
    maps = {name: standard(values, data_format, name) for name, values in named.items()}
    for name, values in maps.items():
        require_match(name, values.shape, "x", series.shape)
    rows = list(range(min(4, len(series))) if sample_indices is None else sample_indices)

    names = (masks.names if masks else Names()).replaced(
        series.shape[1], None, channel_names, sampling_rate
    )
    height = 2.0 if series.shape[1] > MAX_LINES else 1.2
    figure, axes = grid(1 + len(maps), len(rows), (3.8, height), sharex="col")
    for column, row in enumerate(rows):
        marks: list[Any] = (
            [masks[[row]], masks.field("decoy_mask", [row])] if masks else [None, None]
        )
        if decoy_mask is not None:
            marks[1] = standard(decoy_mask, data_format, "decoy_mask")[[row]]
        end = None if lengths is None else int(as_tensor(lengths)[row])
        line, marked, decoys = (m if m is None else m[0, :, :end] for m in (series[[row]], *marks))
        assert line is not None
        draw_series(axes[0, column], line, marked, decoys, names)
        axes[0, column].set_title(text(titles[column]) if titles else f"sample {row}")
        for ax, values in zip(axes[1:, column], maps.values(), strict=True):
            _draw_attribution(ax, values[row, :, :end], marked, decoys, names)
        label_time(axes[-1, column], names)
    for ax in axes[0, 1:] if series.shape[1] <= MAX_LINES else ():  # so that an offset shows
        ax.sharey(axes[0, 0])
        ax.autoscale(axis="y")
    add_channel_legend(figure, axes[0, 0])
    for ax, name in zip(axes[:, 0], ["series", *maps], strict=True):
        ax.set_ylabel(text(name), rotation=0, ha="right", va="center")
    return figure


def _draw_attribution(
    ax: Axes,
    values: Tensor,
    mask: Tensor | None,
    decoys: Tensor | None,
    names: Names,
) -> None:
    if len(values) > 1:
        draw_heat_map(ax, values, mask, decoys, names)
        return
    heights = values[0].cpu().double().numpy()
    ax.stairs(heights, np.arange(len(heights) + 1) - 0.5, fill=True, color="C0", zorder=2)
    if mask is not None:
        shade_mask(ax, mask[0])
    if decoys is not None:
        hatch_decoys(ax, decoys[0])


def plot_curves(curves: PerturbationCurves | Mapping[str, PerturbationCurves]) -> Figure:
    """Plot the mean MoRF and LeRF curves.

    The axis is the share of each sample's own number of replaced points, so that those may differ.
    The area between the two curves is close to the degradation score.

    Args:
        curves: What `perturbation_curves` gave, or a dict of those by method.
    """
    named = curves if isinstance(curves, Mapping) else {"": curves}
    figure, axes = grid(1, len(named), (3.4, 2.6), sharey=True)
    shares = np.linspace(0, 1, 101)
    for ax, (name, pair) in zip(axes[0], named.items(), strict=True):
        morf, lerf, counts = (column.cpu().numpy() for column in pair)
        means = []
        for label, curve in (("MoRF", morf), ("LeRF", lerf)):
            lines = [
                np.interp(shares * n[-1], n[~np.isnan(line)], line[~np.isnan(line)])
                for line, n in zip(curve, counts, strict=True)
                if n[-1]
            ]
            if not lines:
                raise ValueError("no sample has any replaced point")
            means.append(np.mean(lines, axis=0))
            ax.plot(shares, means[-1], label=label)
        ax.fill_between(shares, means[0], means[1], color="0.9")
        ax.set(title=text(name), xlabel="share of the budget replaced")
    if any(pair.morf[:, 0].any() for pair in named.values()):
        axes[0, 0].set(ylabel="probability of the target", ylim=(-0.02, 1.02))
    else:  # a regression's curves start at 0
        axes[0, 0].set_ylabel("change in the output")
    axes[0, 0].legend(frameon=False)
    return figure
