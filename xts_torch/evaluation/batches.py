"""Read batches from any map-style dataset of `(x, y, mask)` or `(x, y)`."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset, default_collate

from xts_torch.data.dataset import SyntheticTSDataset
from xts_torch.metrics.truth import agreed_format, ground_truth, require_match
from xts_torch.support.inputs import as_float, as_mask, whole_numbers
from xts_torch.support.layout import Layout, as_tensor, standard


@dataclass(frozen=True)
class Batch:
    """Samples in the dataset's own layout."""

    x: Tensor
    y: Tensor
    mask: Tensor | None
    layout: Layout


class Source:
    """A user's dataset, with its ground truth if it has one."""

    def __init__(self, dataset: Any, data_format: str | None) -> None:
        indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if not indexable or isinstance(dataset, IterableDataset | Tensor | str):
            raise TypeError(
                "dataset: expected a map-style dataset of (x, y, mask) or (x, y), such as "
                f"TensorDataset(x, y, mask), got {type(dataset).__name__}"
            )
        if not len(dataset):
            raise ValueError("dataset: expected at least one sample")
        self.dataset = dataset
        self.truth = ground_truth(dataset)
        self.data_format = agreed_format(self.truth, data_format)

    def read(self, rows: list[int], device: torch.device | None) -> Batch:
        """Return those samples on `device`."""
        fetch = getattr(self.dataset, "__getitems__", None)
        columns = default_collate(fetch(rows) if fetch else [self.dataset[row] for row in rows])
        if not isinstance(columns, tuple | list) or len(columns) not in (2, 3):
            raise ValueError("dataset: expected each sample to be (x, y, mask) or (x, y)")
        x = as_float(as_tensor(columns[0])).to(device)
        y = whole_numbers(columns[1], len(x), "y")
        layout = Layout.of(x, self.data_format, "x")
        if len(columns) == 2 and self.truth is None:
            return Batch(x, y, None, layout)
        given = self.truth.masks(rows) if self.truth and len(columns) == 2 else columns[2]
        mask = as_mask(standard(given, self.data_format, "mask")).to(x.device)
        require_match("mask", mask.shape, "x", layout.to_standard(x).shape)
        return Batch(x, y, layout.from_standard(mask), layout)

    def describe(self) -> dict[str, Any]:
        """Return what identifies the data."""
        if not isinstance(self.dataset, SyntheticTSDataset):
            return {"type": type(self.dataset).__name__, "n_samples": len(self.dataset)}
        where = {"split": self.dataset.split, "epoch": self.dataset.epoch}
        try:
            return self.dataset.to_config() | where
        except ValueError:  # it holds a function
            return {"repr": repr(self.dataset)} | where
