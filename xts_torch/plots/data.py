"""Figures of components and datasets."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from matplotlib.figure import Figure

from xts_torch.core.batch import MASKS, standard
from xts_torch.core.errors import choose
from xts_torch.core.names import Names
from xts_torch.core.tensors import TensorLike, as_tensor
from xts_torch.data.reading import own_field
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.plots.canvas import (
    MAX_LINES,
    add_channel_legend,
    draw_series,
    grid,
    label_time,
    text,
)
from xts_torch.synthetic.builder import TimeSeriesBuilder, stages
from xts_torch.synthetic.dataset import SyntheticTSDataset
from xts_torch.synthetic.registry import Component, component_from_dict, find_component_type

_TITLES = {"background": "Background", "features": "Features", "aggregated": "Sum"}
_MAX_ROWS = 60


def plot_component(
    signal: Component | Mapping[str, Any] | TensorLike | None = None,
    component_type: str | None = None,
    n_timesteps: int = 100,
    *,
    normalization: str = "none",
    seed: int = 0,
    title: str | None = None,
    **params: Any,
) -> Figure:
    """Plot one draw of a component.

    Args:
        signal: A component such as `peak()`, its name, or values to plot as they are.
        component_type: The component's name, in place of `signal`.
        normalization: `zscore`, `minmax` or `none`.
        title: By default the component's name.
        **params: The parameters of a component that is given by name.
    """
    name = signal if isinstance(signal, str) else component_type
    if name is not None:
        signal = find_component_type(name).configure(params)
    elif signal is None or params:
        raise ValueError("expected a component, or the name of one with its parameters")
    if isinstance(signal, Mapping):
        signal = component_from_dict(signal)
    if isinstance(signal, Component):
        title = signal.kind.name if title is None else title
        task = TimeSeriesBuilder(n_timesteps, normalization=normalization, random_state=seed)
        signal = task.for_class(0).add_signal(signal).build()[0].x
    figure, axes = grid(1, 1, (6, 2.2))
    draw_series(axes[0, 0], torch.atleast_2d(as_tensor(signal)), None)
    axes[0, 0].set(title=text(title or ""), xlabel="step")
    return figure


def _first_of_each(y: torch.Tensor) -> list[int]:
    """Return the first row of each class; of real targets, the lowest, middle and highest."""
    if y.is_floating_point():
        return list(dict.fromkeys(y.cpu().argsort()[[0, len(y) // 2, -1]].tolist()))
    return [int((y == label).nonzero()[0]) for label in y.unique()[:_MAX_ROWS]]


def _named(label: Any, classes: Sequence[Any]) -> str:
    return (
        f"target {label:.3g}" if isinstance(label, float) else text(Names(classes).of_class(label))
    )


def plot_recorded(dataset: RecordedTSDataset, rows: Sequence[int] | None = None) -> Figure:
    """Plot recorded series without their padding; by default the first of each class."""
    one_label = "y" in dataset and dataset.columns(["y"], [0])["y"].ndim == 1
    y = dataset["y"] if one_label else None
    first = range(min(3, len(dataset))) if y is None else _first_of_each(y)
    chosen = list(first if rows is None else rows)
    names = Names.of(dataset)
    lengths = dataset["length"][chosen]
    series = [own_field(dataset, name, chosen) for name in ("x", *MASKS)]
    height = 2.2 if dataset.n_channels > MAX_LINES else 1.4
    figure, axes = grid(len(chosen), 1, (6, height), sharex=True)
    for row, (ax, sample) in enumerate(zip(axes[:, 0], chosen, strict=True)):
        x, mask, decoys = (s if s is None else s[row, :, : lengths[row]] for s in series)
        assert x is not None
        draw_series(ax, x, mask, decoys, names)
        title = f"sample {sample}" if y is None else _named(y[sample].item(), dataset.classes)
        ax.set(ylabel=title, xlim=(-0.5, int(lengths.max()) - 0.5))
    label_time(axes[-1, 0], names)
    add_channel_legend(figure, axes[0, 0])
    return figure


def plot_components(
    dataset: SyntheticTSDataset,
    sample_indices: int | Sequence[int] | Mapping[int, int] | None = None,
    components: Sequence[str] | None = None,
    dimensions: Sequence[int] | None = None,
    show_indicators: bool = True,
) -> Figure:
    """Plot background, features and their normalised sum, with the mask shaded.

    Args:
        sample_indices: One row for each; by default the first sample of each class.
        components: Any of `background`, `features` and `aggregated`.
        dimensions: The channels to show. More than four are drawn as heat maps.
    """
    if not isinstance(dataset, SyntheticTSDataset):
        raise TypeError("only a SyntheticTSDataset has components; use plot_sample for other data")
    if sample_indices is None:
        sample_indices = _first_of_each(dataset.columns(["y"], slice(100_000))["y"])
    if isinstance(sample_indices, Mapping):
        sample_indices = list(sample_indices.values())
    rows: list[int] = as_tensor(sample_indices).reshape(-1).tolist()
    channels = list(range(dataset.n_channels) if dimensions is None else dimensions)
    values = {name: stage[:, channels] for name, stage in stages(dataset, rows).items()}
    titles = dict(_TITLES)
    if "decoys" in values:
        values["features"] = values["features"] + values["decoys"].where(
            values["decoy_mask"] > 0, 0
        )
        titles["features"] = "Features, and decoys (hatched)"
    names = [choose("component", name, _TITLES) for name in components or _TITLES]

    numbered = Names(channels=[f"channel {k}" for k in channels])
    height = 2.2 if len(channels) > MAX_LINES else 1.6
    figure, axes = grid(len(rows), len(names), (3.2, height), sharex=True, sharey=True)
    for row, label in enumerate(dataset[rows].y.tolist()):
        for ax, name in zip(axes[row], names, strict=True):
            marked = show_indicators and name != "background"
            mask, decoys = (values[k][row] if marked and k in values else None for k in MASKS)
            draw_series(ax, values[name][row], mask, decoys, numbered)
            ax.set_title(titles[name] if row == 0 else "")
        axes[row, 0].set_ylabel(_named(label, dataset.classes))
    add_channel_legend(figure, axes[0, 0])
    figure.supxlabel("step", fontsize="medium")
    return figure


def plot_sample(
    X: SyntheticTSDataset | RecordedTSDataset | TensorLike,
    y: TensorLike | None = None,
    feature_masks: TensorLike | None = None,
    *,
    sample_idx: int = 0,
    data_format: str | None = None,
) -> Figure:
    """Plot one sample with its mask.

    Call it as `plot_sample(dataset, 3)`, as `plot_sample(*dataset[3])`, or with whole columns and
    `sample_idx`.

    Args:
        X: One of our datasets, one series, or a batch of series.
        y: The class or classes. After a dataset, the sample's number.
        feature_masks: The mask or masks, shaped like `X`.
        data_format: `channels_last` for series `(T, C)`.
    """
    if isinstance(X, SyntheticTSDataset):
        return plot_components(X, sample_idx if y is None else int(as_tensor(y)))
    if isinstance(X, RecordedTSDataset):
        return plot_recorded(X, [sample_idx if y is None else int(as_tensor(y))])
    single = y is not None and as_tensor(y).ndim == 0

    def pick(values: TensorLike, name: str) -> torch.Tensor:
        batch = as_tensor(values)[None] if single else values
        return standard(batch, data_format, name)[sample_idx]

    figure, axes = grid(1, 1, (6, 2.2))
    mask = None if feature_masks is None else pick(feature_masks, "feature_masks")
    draw_series(axes[0, 0], pick(X, "X"), mask)
    title = "" if y is None else f"class {as_tensor(y).reshape(-1)[sample_idx].item()}"
    axes[0, 0].set(title=title, xlabel="step")
    return figure
