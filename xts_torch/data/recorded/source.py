"""Recorded series in memory: checked, completed and normalised."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from xts_torch.batch import Batch, Layout, require_match
from xts_torch.data.normalization import normalize
from xts_torch.data.recorded.classes import encode
from xts_torch.data.recorded.raw import RawSeries
from xts_torch.data.source import MASKS, TensorSource
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.tensors import as_mask

Missing = Literal["error", "interpolate", "zero"]

_BLOCK = 2**20  # points looked at at once, so that checking takes little memory


@dataclass
class RecordedSource(TensorSource):
    """`y` holds positions in `classes`, or real targets if there are no classes."""

    classes: list[Any] = field(default_factory=list)
    is_recorded: bool = True

    @classmethod
    def of(
        cls,
        raw: RawSeries,
        classes: Sequence[Any] | None,
        data_format: str | None,
        normalization: str,
        missing: str,
    ) -> "RecordedSource":
        """See `RecordedTSDataset` for the arguments."""
        if raw.labels is None:
            raise DefinitionError(
                "there are no labels; such series can still serve in recordings()"
            )
        layout = Layout(channels_last=Layout.named(data_format).channels_last)
        y, classes = encode(raw, classes)
        batch = completed(raw, missing)
        with located("normalization"):
            kind = choose("normalization", normalization, ("zscore", "minmax", "none"))
        for rows, length in batch.by_length() if kind != "none" else ():
            normalize(kind, series := batch.x[rows, :, :length])
            batch.x[rows, :, :length] = series
        found = {"x": batch.x, "y": y, **{name: getattr(batch, name) for name in MASKS}}
        tensors = {name: column for name, column in found.items() if column is not None}
        return cls(tensors | dict(batch.extras), layout, classes=classes)

    @property
    def lengths(self) -> Tensor:
        """Each series' own number of steps."""
        whole = torch.full((len(self),), self.tensors["x"].shape[-1], device="cpu")
        return self.tensors.get("length", whole)

    def describe(self) -> dict[str, Any]:
        identity = {"classes": self.classes, "sha256": content_hash(self.tensors)}
        return {"type": "RecordedTSDataset", "n_samples": len(self), **identity}

    def padded_to(self, n_steps: int) -> "RecordedSource":
        """Return the same samples with `length`, padded to `n_steps`."""
        series = {
            name: torch.nn.functional.pad(column, (0, n_steps - column.shape[-1]))
            for name, column in self.tensors.items()
            if column.ndim == 3
        }
        return dataclasses.replace(self, tensors=self.tensors | series | {"length": self.lengths})


def content_hash(tensors: Mapping[str, Tensor]) -> str:
    """Return the SHA-256 of samples, whatever file they came from. Result folders store it."""
    digest = hashlib.sha256(repr(tuple(tensors["x"].shape)).encode())
    for name in ("x", "y", *MASKS, "length"):
        digest.update(tensors[name].contiguous().numpy().data if name in tensors else b"")
    return digest.hexdigest()


def completed(raw: RawSeries, missing: str) -> Batch:
    """Return the series in float32, with zeros in the padding and no missing value."""
    with located("missing"):
        missing = choose("treatment", missing, get_args(Missing))
    masks = {
        name: as_mask(torch.from_numpy(given), name)
        for name in MASKS
        if (given := getattr(raw, name)) is not None
    }
    for name, marked in masks.items():
        require_match(name, marked.shape, "X", raw.x.shape)
    batch = Batch.of(torch.from_numpy(raw.x).float(), None, raw.lengths, **masks)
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
