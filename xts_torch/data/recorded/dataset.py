"""A dataset of users' own series, held in memory."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from xts_torch.data.recorded.formats import read_series
from xts_torch.data.recorded.raw import RawSeries, raw_series_of
from xts_torch.data.recorded.source import Missing, RecordedSource
from xts_torch.data.samples import Pair, Sample, SampleList
from xts_torch.support.docstrings import shares_arguments
from xts_torch.support.errors import located
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.tensors import TensorLike


class RecordedTSDataset(Dataset[Any]):
    """Recorded series with labels or real targets. It indexes like `SyntheticTSDataset`.

    Samples are `(x, y)`, or `(x, y, mask)`. Series of unequal length are padded with zeros, and
    samples are then dicts with `x`, `y`, `length` and any `mask`.

    Args:
        X: `(N, C, T)`, `(N, T)`, or a list of series `(C, T)` or `(T,)` of any lengths.
        y: Labels of any kind, which become positions in `classes`. Real targets stay floats.
        mask: Where the features are, if that is known; given like `X`.
        lengths: Each series' own number of steps, if `X` is padded already.
        classes: By default the sorted labels. Give a test set those of the training set, and `[]`
            to take whole numbers as targets.
        data_format: `channels_last` if the series are, and are to be, `(T, C)`.
        normalization: Per series and channel: `zscore`, `minmax` or `none`.
        missing: What NaN is: an `error`, filled by linear `interpolate`, or `zero`.

    Examples:
        >>> data = RecordedTSDataset([[1, 2, 3], [4, 5]], ["walk", "run"])
        >>> data.classes, data["y"].tolist(), data[1]["x"], data["length"].tolist()
        (['run', 'walk'], [1, 0], tensor([[4., 5., 0.]]), [3, 2])
    """

    def __init__(
        self,
        X: TensorLike | Sequence[TensorLike] | RawSeries | RecordedSource,
        y: Any,
        *,
        mask: TensorLike | Sequence[TensorLike] | None = None,
        lengths: TensorLike | None = None,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
    ) -> None:
        if not isinstance(X, RecordedSource):
            raw = X if isinstance(X, RawSeries) else raw_series_of(X, y, data_format)
            if mask is not None:
                raw = dataclasses.replace(
                    raw, mask=raw_series_of(mask, None, data_format, "mask").x
                )
            if lengths is not None:
                raw = dataclasses.replace(raw, lengths=lengths)
            X = RecordedSource.of(raw, classes, data_format, normalization, missing)
        self._source, self.classes = X, X.classes
        turned = X.layout.channels_last
        self._columns = {k: v.mT if turned and v.ndim == 3 else v for k, v in X.tensors.items()}

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        mask: TensorLike | Sequence[TensorLike] | None = None,
        lengths: TensorLike | None = None,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
    ) -> "RecordedTSDataset":
        """Read recorded series from a file.

        Args:
            path: A `.ts` file, a UCR table (`.tsv`, `.txt`, `.csv`), or an `.npz` with `X` and `y`.

        Returns:
            The dataset.
        """
        options = {k: v for k, v in locals().items() if k not in ("cls", "path")}
        raw = read_series(Path(path), data_format)
        with located(file=path):
            return cls(raw, None, **options)

    @property
    def n_channels(self) -> int:
        """C."""
        return self._source.tensors["x"].shape[1]

    @property
    def n_timesteps(self) -> int:
        """T, the longest series' length."""
        return self._source.tensors["x"].shape[2]

    @property
    def data_format(self) -> str:
        """`channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`."""
        return self._source.layout.data_format

    def __len__(self) -> int:
        return len(self._source)

    def __contains__(self, key: object) -> bool:
        """Tell whether `ds[key]` is a column."""
        return isinstance(key, str) and (key in ("X", "length") or key in self._columns)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: str | Indices) -> Any:
        if isinstance(index, str):
            if index not in self:
                raise KeyError(f"unknown column {index!r}; this set has {', '.join(self._columns)}")
            return (self._columns | {"length": self._source.lengths})[index.lower()].clone()
        rows = torch.from_numpy(resolve_indices(index, len(self)))
        sample = {name: _rows(column, rows) for name, column in self._columns.items()}
        if "length" in sample:
            return sample
        x, y = sample["x"], sample["y"]
        return Sample(x, y, sample["mask"]) if "mask" in sample else Pair(x, y)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        batch = self[list(indices)]
        if not isinstance(batch, dict):
            return SampleList(batch)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def masks(self, index: Indices) -> Tensor:
        """Read the masks alone.

        Args:
            index: A sample's number, a slice, or a list or tensor of numbers.

        Returns:
            Booleans shaped like `x`: True on the features.
        """
        return self._marked("mask", index)

    def decoy_masks(self, index: Indices) -> Tensor:
        """Read the decoys' masks, which a file from `xts generate` may hold.

        Args:
            index: A sample's number, a slice, or a list or tensor of numbers.

        Returns:
            Booleans shaped like `x`: True on the decoys.
        """
        return self._marked("decoy_mask", index)

    def as_source(self) -> RecordedSource:
        """Internal: return what the rest of the package reads."""
        return self._source

    def __repr__(self) -> str:
        kind = f"classes={self.classes}" if self.classes else "real targets"
        steps = f"{'up to ' * ('length' in self._columns)}{self.n_timesteps} steps"
        size = f"{len(self):,} samples of {self.n_channels} channel(s) x {steps}"
        return f"RecordedTSDataset({size}, {kind})"

    def _marked(self, name: str, index: Indices) -> Tensor:
        if name not in self._columns:
            raise ValueError(f"this RecordedTSDataset has no {name}")
        return _rows(self._columns[name], torch.from_numpy(resolve_indices(index, len(self))))


shares_arguments(RecordedTSDataset)(vars(RecordedTSDataset)["from_file"].__func__)


def _rows(column: Tensor, rows: Tensor) -> Tensor:
    """Return a copy, so that editing a sample leaves the dataset as it is."""
    return column.index_select(0, rows.view(-1)).view(rows.shape + column.shape[1:])
