"""Figures of series with their maps and perturbation curves."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    MASK_COLOR,
    MAX_LINES,
    add_channel_legend,
    draw_heat_map,
    draw_series,
    grid,
    hatch_decoys,
    label_time,
    runs_of,
    shade_mask,
    text,
)

_CHANGED = "#008a45"


class Forecast(NamedTuple):
    """A series' forecast, and then any counterfactual's, as `(1 or 2, horizons)`."""

    values: Tensor
    horizon: int  # the one that is explained


@dataclass(frozen=True)
class Traces:
    """One series `(C, T)` with its map, and any counterfactual or true mask."""

    title: str
    x: Tensor
    attribution: Tensor
    counterfactual: Tensor | None = None
    mask: Tensor | None = None
    forecast: Forecast | None = None

    @property
    def shares(self) -> Tensor:
        sizes = self.attribution.nan_to_num().abs().sum(1)
        return sizes / sizes.sum().clamp(min=1e-30)

    def channels(self, most: int) -> list[int]:
        """Return those that matter: any that are changed, and those with most of the map."""
        shares = self.shares
        if len(shares) <= most:
            return list(range(len(shares)))
        weights = shares.clone()
        if self.counterfactual is not None:
            weights[(self.counterfactual != self.x).any(1)] += 1
        best = weights.argsort(descending=True, stable=True)[:most]
        return sorted(best[weights[best] >= shares.max() / 8].tolist())


def plot_traces(panels: Sequence[Traces], names: Names, most: int) -> Figure:
    """Draw each series below the last, with at `most` so many of its channels."""
    shown = [panel.channels(most) for panel in panels]
    # Of several channels, nothing says which one a forecast continues.
    apart = [panel for panel in panels if panel.forecast and len(panel.x) > 1]
    n_rows = sum(map(len, shown)) + len(apart)
    figure, axes = grid(
        n_rows, 1, (7.2, max(1.15, 2.2 / n_rows) + 0.25 * len(panels) / n_rows), sharex=True
    )
    rows = iter(axes[:, 0])
    for panel, channels in zip(panels, shown, strict=True):
        for channel, ax in zip(channels, rows, strict=False):
            _draw_channel(ax, panel, channel)
            if len(panel.x) > 1:
                name = f"{text(names.of_channel(channel))}\n{panel.shares[channel]:.0%} of the map"
                ax.set_ylabel(name, rotation=0, ha="right", va="center", fontsize="small")
            if channel == channels[0]:
                ax.set_title(text(panel.title), loc="left", fontsize="medium", wrap=True)
    for panel, ax in zip(apart, rows, strict=True):
        _draw_forecast(ax, panel)
        ax.set_ylabel("forecast", rotation=0, ha="right", va="center", fontsize="small")
    ends = (k.x.shape[1] + (k.forecast.values.shape[1] if k.forecast else 0) for k in panels)
    axes[-1, 0].set_xlim(-0.5, max(ends) - 0.5)
    label_time(axes[-1, 0], names)
    figure.align_ylabels()
    return figure


def _draw_forecast(ax: Axes, panel: Traces) -> None:
    if panel.forecast is None:
        return
    values, horizon = panel.forecast
    steps = panel.x.shape[1] + np.arange(values.shape[1])
    labels = ("forecast", "changed forecast")
    for line, color, label in zip(values.numpy(), ("0.1", _CHANGED), labels, strict=False):
        ax.plot(steps, line, "--o", color=color, markevery=[horizon], markersize=4, label=label)
    ax.axvline(steps[0] - 0.5, color="0.4", linewidth=0.7)
    ax.legend(fontsize="x-small", ncols=2)


def _draw_channel(ax: Axes, panel: Traces, channel: int) -> None:
    x, values = (series[channel].cpu().double().numpy() for series in (panel.x, panel.attribution))
    ax.plot(x, color="0.1", linewidth=0.9)
    if panel.counterfactual is not None:
        other = panel.counterfactual[channel].cpu().double().numpy()
        for start, stop in runs_of(panel.counterfactual[channel] != panel.x[channel]):
            steps = np.arange(max(0, int(start + 0.5) - 1), min(len(x), int(stop + 1.5)))
            ax.plot(steps, other[steps], color=_CHANGED, linewidth=1.3)
    if len(panel.x) == 1:
        _draw_forecast(ax, panel)
    ax.grid(color="0.88", linewidth=0.5)
    ax.tick_params(axis="y", labelsize="x-small")
    # One extreme point must not make the rest pale.
    sizes = panel.attribution.nan_to_num().abs().flatten().sort().values
    reach = float(sizes[-1])
    if reach < 0.15 * sizes.sum():
        reach = float(sizes[sizes.cumsum(0) <= 0.85 * sizes.sum()].max())
    shading: Any = {"cmap": "RdBu_r", "vmin": -1.7 * reach or -1, "vmax": 1.7 * reach or 1}
    extent = (-0.5, len(x) - 0.5, *ax.get_ylim())
    image = values.clip(-reach, reach)[None]
    ax.imshow(image, extent=extent, aspect="auto", zorder=0, alpha=0.8, **shading)
    if panel.mask is not None:
        for start, stop in runs_of(panel.mask[channel]):
            ax.axvspan(start, stop, 0, 0.07, color=MASK_COLOR, linewidth=0)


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
        if column and series.shape[1] <= MAX_LINES:  # so that an offset shows
            axes[0, column].sharey(axes[0, 0])
            axes[0, column].autoscale(axis="y")
    add_channel_legend(figure, axes[0, 0])
    for ax, name in zip(axes[:, 0], ["series", *maps], strict=True):
        ax.set_ylabel(text(name), rotation=0, ha="right", va="center")
    return figure


def _draw_attribution(
    ax: Axes, values: Tensor, mask: Tensor | None, decoys: Tensor | None, names: Names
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
