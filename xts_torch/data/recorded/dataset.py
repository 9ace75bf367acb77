"""A dataset of users' own series, held in memory."""

import copy
import dataclasses
import hashlib
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from xts_torch.batch import Batch, Layout, require_match, standard
from xts_torch.data.normalization import normalize
from xts_torch.data.recorded.classes import encode
from xts_torch.data.recorded.formats import read_series
from xts_torch.data.recorded.raw import RawSeries, pad
from xts_torch.data.samples import Pair, Sample, SampleList
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.tensors import TensorLike, as_mask, as_tensor

Missing = Literal["error", "interpolate", "zero"]

_BLOCK = 2**20  # points looked at at once, so that checking takes little memory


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
        X: TensorLike | Sequence[TensorLike],
        y: Any,
        *,
        mask: TensorLike | Sequence[TensorLike] | None = None,
        lengths: TensorLike | None = None,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
    ) -> None:
        raw = X if isinstance(X, RawSeries) else raw_series_of(X, y, data_format)
        if mask is not None:
            raw = dataclasses.replace(raw, mask=raw_series_of(mask, None, data_format, "mask").x)
        if raw.labels is None:
            raise DefinitionError(
                "there are no labels; such series can still serve in recordings()"
            )
        self._layout = Layout.named(data_format)
        masks = {
            name: as_mask(torch.from_numpy(given), name)
            for name in ("mask", "decoy_mask")
            if (given := getattr(raw, name)) is not None
        }
        for name, marked in masks.items():
            require_match(name, marked.shape, "X", raw.x.shape)
        labels, self.classes = encode(raw, classes)
        lengths = raw.lengths if lengths is None else lengths
        self._batch = completed(raw, lengths, missing, y=labels, **masks)
        with located("normalization"):
            kind = choose("normalization", normalization, ("zscore", "minmax", "none"))
        for rows, length in self._batch.by_length() if kind != "none" else ():
            normalize(kind, series := self._batch.x[rows, :, :length])
            self._batch.x[rows, :, :length] = series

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
        """Read a `.ts` file, a UCR table (`.tsv`, `.txt`, `.csv`) or an `.npz` with `X` and `y`."""
        options = {k: v for k, v in locals().items() if k not in ("cls", "path")}
        raw: Any = read_series(Path(path), data_format)
        with located(file=path):
            return cls(raw, None, **options)

    @property
    def n_channels(self) -> int:
        """C."""
        return self._batch.x.shape[1]

    @property
    def n_timesteps(self) -> int:
        """T, the longest series' length."""
        return self._batch.x.shape[2]

    @property
    def data_format(self) -> str:
        """`channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`."""
        return self._layout.data_format

    def __len__(self) -> int:
        return len(self._batch)

    def __contains__(self, key: object) -> bool:
        """Tell whether `ds[key]` is a column."""
        return isinstance(key, str) and (key in ("X", "length") or key in self._columns)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: str | Indices) -> Any:
        if isinstance(index, str):
            if index not in self:
                raise KeyError(f"unknown column {index!r}; this set has {', '.join(self._columns)}")
            if index == "length" and index not in self._columns:
                return torch.full((len(self),), self.n_timesteps, device="cpu")
            return self._columns[index.lower()].clone()
        rows = torch.from_numpy(resolve_indices(index, len(self)))
        sample = {name: _rows(column, rows) for name, column in self._columns.items()}
        if "length" in sample:
            return sample
        return (
            Sample(sample["x"], sample["y"], sample["mask"]) if "mask" in sample else Pair(**sample)
        )

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        batch = self[list(indices)]
        if not isinstance(batch, dict):
            return SampleList(batch)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def masks(self, index: Indices) -> Tensor:
        """Return the masks alone."""
        return self._marked("mask", index)

    def decoy_masks(self, index: Indices) -> Tensor:
        """Return the decoys' masks, which a file from `xts generate` may hold."""
        return self._marked("decoy_mask", index)

    def __repr__(self) -> str:
        kind = f"classes={self.classes}" if self.classes else "real targets"
        steps = f"{'up to ' * ('length' in self._columns)}{self.n_timesteps} steps"
        size = f"{len(self):,} samples of {self.n_channels} channel(s) x {steps}"
        return f"RecordedTSDataset({size}, {kind})"

    def _marked(self, name: str, index: Indices) -> Tensor:
        if name not in self._columns:
            raise ValueError(f"this RecordedTSDataset has no {name}")
        return _rows(self._columns[name], torch.from_numpy(resolve_indices(index, len(self))))

    @cached_property
    def _columns(self) -> dict[str, Tensor]:
        batch = self._batch
        columns = {name: getattr(batch, name) for name in ("x", "y", "mask", "decoy_mask")}
        turned = {
            k: v.mT if self._layout.channels_last and k != "y" else v
            for k, v in columns.items()
            if v is not None
        }
        return turned | dict(batch.extras)


def _rows(column: Tensor, rows: Tensor) -> Tensor:
    """Return a copy, so that editing a sample leaves the dataset as it is."""
    return column.index_select(0, rows.view(-1)).view(rows.shape + column.shape[1:])


def raw_series_of(given: Any, labels: Any, data_format: str | None, name: str = "X") -> RawSeries:
    """Copy an array, or a list of series of any lengths."""
    if not len(given):
        raise DefinitionError("expected at least one series", (name,))
    if not isinstance(given, list | tuple) and getattr(given, "dtype", None) != np.dtype(object):
        return RawSeries(_floats(standard(given, data_format, name)), labels)
    series = [_floats(standard(as_tensor(one)[None], data_format, name))[0] for one in given]
    for row, one in enumerate(series):
        if len(one) != len(series[0]):
            raise DefinitionError(
                f"sample {row} has {len(one)} channel(s), and the first has {len(series[0])}. "
                "For series (T, C), pass data_format='channels_last'",
                (name,),
            )
    lengths = np.array([one.shape[1] for one in series])
    x = pad(np.concatenate([one.ravel() for one in series]), len(series[0]), lengths)
    return RawSeries(x, labels, lengths if lengths.min() < lengths.max() else None)


def _floats(series: Tensor) -> Any:
    return series.to("cpu", torch.float32, copy=True).numpy()


def completed(raw: RawSeries, lengths: Any, missing: str, **columns: Any) -> Batch:
    """Return the series in float32, with zeros in the padding and no missing value."""
    with located("missing"):
        missing = choose("treatment", missing, get_args(Missing))
    batch = Batch.of(torch.from_numpy(raw.x).float(), None, lengths, **columns)
    size = max(1, _BLOCK // batch.x[0].numel())
    for first in range(0, len(batch), size):
        part = batch[first : first + size]
        if part.valid is not None:
            for column in (part.x, part.mask, part.decoy_mask):
                if column is not None:
                    column.masked_fill_(~part.valid, 0)
        for row, channel in np.argwhere(~np.isfinite(part.x.numpy()).all(-1)):
            length = int(part.extras["length"][row]) if part.extras else None
            where = f"{raw.where(first + row)}, channel {channel}"
            _fill_in(part.x[row, channel, :length].numpy(), missing, where)
    return batch


def _fill_in(series: Any, missing: str, where: str) -> None:
    absent = np.isnan(series)
    if np.isinf(series).any():
        raise DefinitionError(f"{where}: a value is infinite, or too large for float32; correct it")
    if missing == "error":
        raise DefinitionError(
            f"{where}: step {absent.argmax()} is missing (NaN). Fill it in, or read the data with "
            "missing='interpolate' or 'zero'"
        )
    if missing == "interpolate" and absent.all():
        raise DefinitionError(f"{where}: there is no value to interpolate from; use missing='zero'")
    known = np.flatnonzero(~absent)
    series[absent] = (
        0 if missing == "zero" else np.interp(np.flatnonzero(absent), known, series[known])
    )


def batch_of(dataset: RecordedTSDataset) -> Batch:
    """Return all samples, without a copy."""
    return dataset._batch


def content_hash(batch: Batch) -> str:
    """Return the SHA-256 of the samples, whatever file they came from."""
    digest = hashlib.sha256(repr(tuple(batch.x.shape)).encode())
    for column in (batch.x, batch.y, batch.mask, batch.decoy_mask, batch.extras.get("length")):
        digest.update(b"" if column is None else column.contiguous().numpy().data)
    return digest.hexdigest()


def _with(dataset: RecordedTSDataset, **attributes: Any) -> RecordedTSDataset:
    other = copy.copy(dataset)
    vars(other).update(attributes)
    vars(other).pop("_columns", None)
    return other


def channels_first(dataset: RecordedTSDataset) -> RecordedTSDataset:
    """Return the same samples as `(C, T)`."""
    return _with(dataset, _layout=Layout())


def padded_to(dataset: RecordedTSDataset, n_steps: int) -> RecordedTSDataset:
    """Return the same samples with `length`, padded to `n_steps`."""
    batch, extra = dataset._batch, (0, n_steps - dataset.n_timesteps)
    series: Any = {
        name: torch.nn.functional.pad(column, extra)
        for name in ("x", "mask", "decoy_mask")
        if (column := getattr(batch, name)) is not None
    }
    return _with(dataset, _batch=Batch.of(**series, lengths=dataset["length"], y=batch.y))
