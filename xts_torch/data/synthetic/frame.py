"""A dataset as a long table."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from xts_torch.core.errors import choose
from xts_torch.core.tensors import resolve_indices
from xts_torch.data.synthetic.dataset import SyntheticTSDataset

if TYPE_CHECKING:
    import pandas as pd


def stages(source: SyntheticTSDataset, rows: Sequence[int]) -> dict[str, torch.Tensor]:
    """Return `background`, `features`, `aggregated` and `mask`, and any `decoys` and `decoy_mask`.

    Each is `(N, C, T)` on the CPU.
    """
    decoys = ["decoys", "decoy_mask"] if source.definition.has_decoys else []
    columns = source.columns(["background", "features", "x", "mask", *decoys], rows)
    return {"aggregated" if k == "x" else k: v.cpu().double() for k, v in columns.items()}


def long_frame(
    source: SyntheticTSDataset,
    samples: Sequence[int] | None,
    classes: Sequence[int] | None,
    components: Sequence[str] | None,
    dimensions: Sequence[int] | None,
    format_classes: bool,
) -> "pd.DataFrame":
    """See `TimeSeriesBuilder.to_df`."""
    import pandas as pd

    task = source.definition
    rows = resolve_indices(slice(None) if samples is None else list(samples), len(source))
    ids = np.array([spec.id for spec in task.classes])[source.draw(rows, ())[0].kinds]
    if classes is not None:
        rows, ids = rows[np.isin(ids, classes)], ids[np.isin(ids, classes)]
    dims = resolve_indices(
        slice(None) if dimensions is None else list(dimensions), task.n_dimensions
    )

    values = stages(source, rows.tolist())
    for name, mask in (("features", "mask"), ("decoys", "decoy_mask")):
        if name in values:
            values[name] = values[name].where(values.pop(mask) > 0, torch.nan)
    names = [choose("component", name, values) for name in components or sorted(values)]
    axes: list[Any] = [names, rows, dims, range(task.n_timesteps)]
    index = pd.MultiIndex.from_product(axes, names=["component", "sample", "dim", "time"])
    frame: pd.DataFrame = index.to_frame(index=False)
    frame["value"] = torch.stack([values[name][:, dims] for name in names]).flatten().numpy()
    labels = [f"Class {label}" for label in ids] if format_classes else ids
    frame["class"] = frame["sample"].map(dict(zip(rows, labels, strict=True)))
    return frame[["time", "value", "class", "sample", "component", "dim"]]
