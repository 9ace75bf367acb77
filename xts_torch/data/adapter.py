"""Turn whatever a user passes as a dataset or as masks into a `Source`."""

import dataclasses
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, default_collate
from typing_extensions import TypeAliasType

from xts_torch.batch import Batch, Layout, require_match, standard
from xts_torch.data.recorded.dataset import RecordedTSDataset
from xts_torch.data.source import (
    MASKS,
    TWINS,
    Source,
    SubsetSource,
    TensorSource,
    as_labels,
    checked_batch,
)
from xts_torch.data.synthetic.dataset import SyntheticTSDataset
from xts_torch.predict.outputs import OutputKind
from xts_torch.support.indexing import resolve_indices
from xts_torch.support.names import Names
from xts_torch.support.tensors import TensorLike, as_mask, as_tensor
from xts_torch.support.validity import warn

_OURS = (SyntheticTSDataset, RecordedTSDataset)
_FORMS = "(x, y), (x, y, mask) or a dict with the keys 'x' and 'y'"
_METHODS = {"mask": "masks", "decoy_mask": "decoy_masks", "twin": "background"}  # by field


@runtime_checkable
class GroundTruth(Protocol):
    """A dataset that knows where its features are."""

    @property
    def data_format(self) -> str: ...
    def __len__(self) -> int: ...
    def masks(self, index: Any) -> Tensor: ...
    def background(self, index: Any) -> Tensor: ...


MaskLike = TypeAliasType("MaskLike", TensorLike | GroundTruth | Dataset[Any])


def as_source(dataset: Any, data_format: str | None = None) -> Source:
    """Return the source of a map-style dataset."""
    _require_map_style(dataset)
    return _source(dataset, data_format)


def mask_source(mask: MaskLike, data_format: str | None) -> Source:
    """Return the source of an argument `mask`, which is an array or a dataset."""
    if not is_dataset(mask):
        masks = {"mask": standard(mask, data_format, "mask")}
        return TensorSource(masks, Layout.named(data_format), is_ours=False)
    source = _source(mask, data_format)
    if not source.is_ours:
        raise TypeError(
            "mask: expected a tensor, one of our datasets or a Subset of one, "
            f"got {type(mask).__name__}"
        )
    if "mask" not in source.fields:
        raise ValueError("mask: the dataset has no masks")
    return source


def is_dataset(mask: MaskLike) -> bool:
    """Tell a dataset from an array of masks."""
    # Arrays come first, since the test for a protocol is slow.
    return not isinstance(mask, Tensor | np.ndarray) and isinstance(mask, Dataset | GroundTruth)


def _source(dataset: Any, data_format: str | None) -> Source:
    known: Source | None = None
    if isinstance(dataset, _OURS):
        known = dataset.as_source()
    elif isinstance(dataset, Subset):
        whole, given = _source(dataset.dataset, data_format), dataset.indices
        rows = resolve_indices(list(given) if isinstance(given, tuple) else given, len(whole))
        known = SubsetSource(whole, rows)
    # A subclass may change the samples, so it is read as anybody's dataset is.
    direct = known is not None and type(dataset) in (*_OURS, Subset) and "x" in known.fields
    source = known if direct and known is not None else DatasetSource(dataset, data_format, known)
    own = source.layout.data_format
    if data_format is not None and data_format.strip().casefold() != own:
        raise ValueError(
            f"data_format is {data_format!r}, but the dataset is {own}. "
            "The model's layout goes in Predictor(model, data_format=...)"
        )
    return source


class DatasetSource(Source):
    """Any map-style dataset, read sample by sample and collated as a DataLoader does it.

    Its `fields` are those that it can give beside its samples: through methods such as `masks`, or
    through the `known` source that it is built on. Reading may show that its layout is flat.
    """

    def __init__(self, dataset: Any, data_format: str | None, known: Source | None) -> None:
        self.dataset, self.known = dataset, known
        if known is not None:
            self.layout, self.fields = known.layout, known.fields - {"x"}
            self.is_ours, self.is_recorded = known.is_ours, known.is_recorded
            self.names = known.names
            return
        self.is_ours, self.names = isinstance(dataset, GroundTruth), Names.of(dataset)
        self.layout = Layout.named(dataset.data_format if self.is_ours else data_format)
        self.fields = frozenset(
            name for name, method in _METHODS.items() if self.is_ours and hasattr(dataset, method)
        )

    def __len__(self) -> int:
        return len(self.dataset)

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        own = [name for name in names if hasattr(self.dataset, _METHODS.get(name, ""))]
        found = {name: getattr(self.dataset, _METHODS[name])(rows) for name in own}
        found = {k: standard(v, self.layout.data_format, k) for k, v in found.items()}
        others = [name for name in names if name not in own]
        return found | (self.known.columns(others, rows) if self.known and others else {})

    def describe(self) -> dict[str, Any]:
        own = {"type": type(self.dataset).__name__, "n_samples": len(self)}
        return ({} if self.known is None else self.known.describe()) | own

    def labels(self, rows: list[int], kind: OutputKind) -> Tensor:
        blocks = [rows[first : first + 256] for first in range(0, len(rows), 256)]
        return torch.cat([self._labels(block, kind) for block in blocks])

    def read(self, rows: list[int], kind: OutputKind | None, twin: bool = False) -> list[Batch]:
        columns = named_columns(self._collate(rows), kind)
        batch, self.layout = as_batch(columns, rows, self.layout.given_format, kind)
        return [self._with_truth(batch, rows, twin)]

    def _labels(self, rows: list[int], kind: OutputKind) -> Tensor:
        return as_labels(named_columns(self._collate(rows), kind).get("y"), len(rows), kind)

    def _with_truth(self, batch: Batch, rows: list[int], twin: bool) -> Batch:
        """Add what the dataset knows of `rows`, where their samples left it out."""
        wanted = self.fields & {*MASKS, *TWINS * twin}
        found: Any = self.columns([k for k in wanted if getattr(batch, k) is None], rows)
        return dataclasses.replace(batch, **found)

    def _collate(self, rows: list[int]) -> Any:
        samples = fetch(self.dataset, rows)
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


def fetch(dataset: Any, rows: list[int]) -> Any:
    """Return a dataset's samples, as a DataLoader hands them to `collate_fn`."""
    many = getattr(dataset, "__getitems__", None)
    return many(rows) if many else [dataset[row] for row in rows]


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


def named_columns(columns: Any, kind: OutputKind | None = None) -> dict[str, Any]:
    """Name the columns of collated samples."""
    needed = ("x", "y") if kind and kind.needs_labels else ("x",)
    if isinstance(columns, Mapping):
        if missing := [key for key in needed if key not in columns]:
            raise ValueError(
                f"dataset: a dict sample needs the key {missing[0]!r}, and has "
                f"{reprlib.repr(list(columns))}"
            )
        return dict(columns)
    if not isinstance(columns, tuple | list) or not len(needed) <= len(columns) <= 3:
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
    columns: Mapping[str, Any], ids: list[int], data_format: str | None, kind: OutputKind | None
) -> tuple[Batch, Layout]:
    """Check a user's named columns. Return them as a batch, and the layout that they had."""
    if "lengths" in columns and "length" not in columns:
        warn(
            "lengths",
            "the samples have the key `lengths`, so their padding is explained and scored like "
            "data. Call the key `length`; a model's argument `lengths` still gets it",
        )
    given = as_tensor(columns["x"])
    layout = Layout.of(given, data_format, "x")
    series = {"x": (x := layout.to_standard(given))}
    for name in (*MASKS, "frequency_mask"):
        if columns.get(name) is not None:
            marked = as_tensor(columns[name])
            by_output = (
                name in MASKS and marked.ndim > given.ndim and (not kind or kind.has_positions)
            )
            planes = standard(marked.flatten(0, 1) if by_output else marked, data_format, name)
            n_points = x.shape[2] if name in MASKS else x.shape[2] // 2 + 1
            other = "x" if name in MASKS else "the spectrum of x"
            require_match(name, (len(marked), *planes.shape[1:]), other, (*x.shape[:2], n_points))
            planes = as_mask(planes, name).to(x.device)
            series[name] = planes.unflatten(0, (len(x), -1)) if by_output else planes
    return checked_batch({**columns, **series}, ids, kind), layout
