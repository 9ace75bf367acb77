"""A dataset as a long table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from xts_torch.batch import standard
from xts_torch.data.synthetic.dataset import SyntheticTSDataset, decoys_at, definition_of
from xts_torch.support.errors import choose
from xts_torch.support.indexing import resolve_indices

if TYPE_CHECKING:
    import pandas as pd


def stages(dataset: SyntheticTSDataset, rows: Sequence[int]) -> dict[str, torch.Tensor]:
    """Return `background`, `features`, `aggregated` and `mask`, and any `decoys` and `decoy_mask`.

    Each is `(N, C, T)` on the CPU.
    """
    parts = dataset.components(rows)
    columns = {
        "background": parts.background,
        "features": parts.features,
        "aggregated": dataset[rows].x,
        "mask": dataset.masks(rows),
    }
    if definition_of(dataset).has_decoys:
        columns |= {"decoys": decoys_at(dataset, rows), "decoy_mask": dataset.decoy_masks(rows)}
    return {k: standard(v, dataset.data_format, k).cpu().double() for k, v in columns.items()}


def long_frame(
    dataset: SyntheticTSDataset,
    samples: Sequence[int] | None,
    classes: Sequence[int] | None,
    components: Sequence[str] | None,
    dimensions: Sequence[int] | None,
    format_classes: bool,
) -> "pd.DataFrame":
    """See `TimeSeriesBuilder.to_df`."""
    import pandas as pd

    y = dataset["y"] if samples is None else dataset[list(samples)].y
    positions = y.cpu().long().numpy() * (not y.is_floating_point())  # a regression has one class
    ids = np.array(dataset.classes)[positions]
    rows = resolve_indices(slice(None) if samples is None else list(samples), len(dataset))
    if classes is not None:
        rows, ids = rows[np.isin(ids, classes)], ids[np.isin(ids, classes)]
    dims = resolve_indices(
        slice(None) if dimensions is None else list(dimensions), dataset.n_channels
    )

    values = stages(dataset, rows.tolist())
    for name, mask in (("features", "mask"), ("decoys", "decoy_mask")):
        if name in values:
            values[name] = values[name].where(values.pop(mask) > 0, torch.nan)
    names = [choose("component", name, values) for name in components or sorted(values)]
    axes: list[Any] = [names, rows, dims, range(dataset.n_timesteps)]
    index = pd.MultiIndex.from_product(axes, names=["component", "sample", "dim", "time"])
    frame: pd.DataFrame = index.to_frame(index=False)
    frame["value"] = torch.stack([values[name][:, dims] for name in names]).flatten().numpy()
    labels = [f"Class {label}" for label in ids] if format_classes else ids
    frame["class"] = frame["sample"].map(dict(zip(rows, labels, strict=True)))
    return frame[["time", "value", "class", "sample", "component", "dim"]]
