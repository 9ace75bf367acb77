"""Read a `Batch` from any dataset of `(x, y)`, `(x, y, mask)` or dicts."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, default_collate

from xts_torch.batch import Batch, Layout, require_match, standard
from xts_torch.data.recorded.dataset import RecordedTSDataset, batch_of, content_hash
from xts_torch.data.synthetic.dataset import SyntheticTSDataset, labels_at
from xts_torch.data.truth import Origin
from xts_torch.predict.outputs import OutputKind
from xts_torch.support.tensors import as_float, as_mask, as_tensor, require_finite

_FORMS = "(x, y), (x, y, mask) or a dict with the keys 'x' and 'y'"
_MASKS = ("mask", "decoy_mask")


class Reader:
    """A user's map-style dataset, with what it knows beside its samples.

    Attributes:
        rows: The dataset's rows that may be explained; methods count positions among them.
        layout: The samples' own; known once some have been read.
    """

    def __init__(
        self,
        dataset: Any,
        data_format: str | None,
        kind: OutputKind,
        rows: Sequence[int] | None = None,
        labelled: bool = True,
    ) -> None:
        _require_map_style(dataset)
        self.dataset, self.origin, self.kind = dataset, Origin.of(dataset), kind
        self.rows = range(len(dataset)) if rows is None else rows
        self._labelled = labelled
        self.data_format = self.origin.agreed_format(data_format)
        self.layout = Layout.named(self.data_format)

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_recorded(self) -> bool:
        return isinstance(self.origin.whole, RecordedTSDataset)

    def read(self, positions: Sequence[int], twin: bool = False) -> list[Batch]:
        """Return those samples, with their twins if asked, as one batch for each run of a shape."""
        rows = [self.rows[position] for position in positions]
        columns = named_columns(self._collate(rows))
        columns |= {} if self._labelled else {"y": 0}  # whatever they are
        batch, self.layout = as_batch(columns, rows, self.data_format, self.kind)
        return [self.with_truth(batch, rows, twin)]

    def with_truth(self, batch: Batch, rows: list[int], twin: bool) -> Batch:
        """Add what the dataset knows of `rows`, and their samples left out."""
        methods = {"mask": "masks", "decoy_mask": "decoy_masks"} | (
            {"twin": "background"} if twin else {}
        )
        known: Any = {
            name: self.origin.series(method, rows)
            for name, method in methods.items()
            if getattr(batch, name) is None
        }
        return dataclasses.replace(batch, **known)

    def labels(self, positions: Sequence[int]) -> Tensor:
        """Return `y` alone, as cheaply as the dataset allows."""
        rows = [self.rows[position] for position in positions]
        if isinstance(self.origin.whole, SyntheticTSDataset):
            return labels_at(self.origin.whole, self.origin.place(rows)).cpu()
        if isinstance(self.origin.whole, RecordedTSDataset):
            return as_labels(self.origin.whole["y"][self.origin.place(rows)], len(rows), self.kind)
        blocks = [rows[first : first + 256] for first in range(0, len(rows), 256)]
        columns = ((named_columns(self._collate(block))["y"], len(block)) for block in blocks)
        return torch.cat([as_labels(y, n, self.kind) for y, n in columns])

    def make_on(self, device: torch.device) -> None:
        """From now on, make synthetic samples where they are needed."""
        if isinstance(self.dataset, SyntheticTSDataset):
            self.dataset = self.dataset.to(device)
            self.origin = Origin.of(self.dataset)

    def fetch(self, rows: list[int]) -> Any:
        """Return the dataset's samples, as a DataLoader hands them to `collate_fn`."""
        many = getattr(self.dataset, "__getitems__", None)
        return many(rows) if many else [self.dataset[row] for row in rows]

    def describe(self) -> dict[str, Any]:
        """Return what identifies the data."""
        if not isinstance(self.dataset, SyntheticTSDataset):
            facts = {"type": type(self.dataset).__name__, "n_samples": len(self.dataset)}
            if isinstance(whole := self.origin.whole, RecordedTSDataset):
                return facts | {"classes": whole.classes, "sha256": content_hash(batch_of(whole))}
            return facts
        where = {"split": self.dataset.split, "epoch": self.dataset.epoch}
        try:
            return self.dataset.to_config() | where
        except ValueError:  # it holds a function
            return {"repr": repr(self.dataset)} | where

    def _collate(self, rows: list[int]) -> Any:
        samples = self.fetch(rows)
        try:
            return default_collate(samples)
        except RuntimeError as error:
            raise ValueError(
                f"dataset: its samples do not stack ({error}). Pad series of unequal length to "
                "one T, and make each sample a dict with 'x', 'y' and its 'length'"
            ) from None
        except TypeError as error:
            raise ValueError(
                f"dataset: expected each sample to be {_FORMS}, with numbers as labels ({error})"
            ) from None


def _require_map_style(dataset: Any) -> None:
    expected = f"dataset: expected a map-style dataset of {_FORMS}"
    if isinstance(dataset, str | PurePath):
        raise TypeError(
            f"{expected}, got the name {str(dataset)!r}. Open a data file with "
            "RecordedTSDataset.from_file(path), a definition with "
            "SyntheticTSDataset.from_yaml(path), and a preset with SyntheticTSDataset(name)"
        )
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    columns = isinstance(dataset, tuple) and all(hasattr(item, "shape") for item in dataset)
    named = isinstance(dataset, Mapping) and 0 not in dataset
    if not indexable or columns or named or isinstance(dataset, IterableDataset | Tensor):
        cure = "its .dataset" if isinstance(dataset, DataLoader) else "TensorDataset(x, y, mask)"
        raise TypeError(f"{expected}, such as {cure}; got {type(dataset).__name__}")
    if not len(dataset):
        raise ValueError("dataset: expected at least one sample")


def named_columns(columns: Any) -> dict[str, Any]:
    """Name the columns of collated samples."""
    if isinstance(columns, Mapping):
        if missing := [key for key in ("x", "y") if key not in columns]:
            raise ValueError(
                f"dataset: a dict sample needs the key {missing[0]!r}, and has "
                f"{reprlib.repr(list(columns))}"
            )
        return dict(columns)
    if not isinstance(columns, tuple | list) or len(columns) not in (2, 3):
        raise ValueError(f"dataset: expected each sample to be {_FORMS}")
    named = dict(zip(("x", "y", "mask"), columns, strict=False))
    if getattr(named.get("mask", named["x"]), "ndim", 1) == 1 and len(columns) == 3:
        raise ValueError(
            "dataset: the third item of a sample is its mask, shaped like x, and here it is one "
            "value, such as an index or a length. Leave it out, or make each sample a dict with "
            "'x', 'y' and, for padded series, 'length'"
        )
    return named


def as_batch(
    columns: Mapping[str, Any], ids: Sequence[int], data_format: str | None, kind: OutputKind
) -> tuple[Batch, Layout]:
    """Check named columns; return them as a batch, and the layout that they had."""
    extras = dict(columns)
    given = as_float(as_tensor(extras.pop("x")))
    layout = Layout.of(given, data_format, "x")
    x, y = layout.to_standard(given), as_labels(extras.pop("y"), len(given), kind)
    masks = {}
    for name in _MASKS:
        if (mask := extras.pop(name, None)) is not None:
            masks[name] = as_mask(standard(mask, data_format, name), name).to(x.device)
            require_match(name, masks[name].shape, "x", x.shape)
    batch = Batch.of(x, list(ids), extras.pop("length", None), y=y, extras=extras, **masks)
    batch.require_finite(x, "x")
    return batch, layout


def as_labels(values: Any, n: int, kind: OutputKind) -> Tensor:
    """Return `(n,)` classes, or real targets, on the host."""
    if isinstance(values, list | tuple) and isinstance(values[0], str):
        raise ValueError(
            f"y: the labels are text, such as {values[0]!r}. Give each class the number of its "
            "column in the model's output, 0..K-1"
        )
    if isinstance(values, list) and isinstance(values[0], Tensor) and values[0].shape == (n,):
        values = torch.stack(values, 1)  # a list for each sample, as torch collates it
    y = as_tensor(values).cpu()
    y = y.reshape(n, -1) if y.ndim else y.expand(n, 1)
    require_finite(y, "y")
    return kind.read_labels(y)
