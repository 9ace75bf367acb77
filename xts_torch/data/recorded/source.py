"""Recorded series in memory: checked, completed and normalised."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from xts_torch.batch import MASKS, Batch, Layout, require_match
from xts_torch.data.normalization import normalize
from xts_torch.data.recorded.raw import RawSeries, fill_in
from xts_torch.data.recorded.splits import divide
from xts_torch.support.errors import DefinitionError
from xts_torch.support.names import Names
from xts_torch.support.tensors import as_mask

Missing = Literal["error", "interpolate", "zero"]

_BLOCK = 2**20  # points looked at at once, so that checking takes little memory


@dataclass
class RecordedSource:
    """`y` holds positions in `names.classes`, or real targets if there are no classes."""

    tensors: dict[str, Tensor]
    layout: Layout
    names: Names
    n_dropped: int = 0

    def __post_init__(self) -> None:
        self.fields = frozenset(self.tensors)

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        return {name: self.tensors[name][rows] for name in names}

    @classmethod
    def of(
        cls,
        raw: RawSeries,
        y: Tensor | None,
        layout: Layout,
        normalization: str,
        missing: str,
    ) -> "RecordedSource":
        """Complete and normalise series whose labels `y` are encoded already."""
        batch = completed(raw, missing)
        for rows, length in batch.by_length() if normalization != "none" else ():
            normalize_recorded(normalization, series := batch.x[rows, :, :length])
            batch.x[rows, :, :length] = series
        found = {"x": batch.x, "y": y, **{name: getattr(batch, name) for name in MASKS}}
        tensors = {name: column for name, column in found.items() if column is not None}
        return cls(tensors | dict(batch.extras), layout, names=raw.names)

    @property
    def shape(self) -> tuple[int, int]:
        """The channels and the steps of a sample."""
        return self.tensors["x"].shape[1], self.tensors["x"].shape[2]

    @property
    def lengths(self) -> Tensor:
        """Each series' own number of steps."""
        return self.tensors.get("length", torch.full((len(self),), self.shape[1], device="cpu"))

    def sha256(self) -> str:
        return content_hash(self.tensors)

    def padded_to(self, n_steps: int) -> "RecordedSource":
        """Return the same samples with `length`, padded to `n_steps`."""
        series = {
            name: torch.nn.functional.pad(column, (0, n_steps - column.shape[-1]))
            for name, column in self.tensors.items()
            if column.ndim > 1 and column.shape[-1] == self.shape[1]
        }
        return dataclasses.replace(self, tensors=self.tensors | series | {"length": self.lengths})

    def split(self, shares: Sequence[float]) -> list["RecordedSource"]:
        """Give each split whole series or, if there are too few, a block of every series."""
        y, (_, n_steps), found = self.tensors.get("y"), self.shape, []
        labels = y.numpy() if y is not None and y.ndim == 1 else None
        for firsts, lengths in divide(
            np.arange(len(self)) * n_steps, self.lengths.numpy(), shares, labels
        ):
            rows, begins = np.divmod(firsts[lengths > 0], n_steps)
            tensors = {name: column[rows] for name, column in self.tensors.items()}
            if len(self) < len(shares) and len(rows):
                tensors = _blocks(tensors, begins, lengths[lengths > 0])
            found.append(dataclasses.replace(self, tensors=tensors))
        return found


def _blocks(tensors: dict[str, Tensor], begins: Any, lengths: Any) -> dict[str, Tensor]:
    """Cut one block of steps out of each sample."""
    if any(
        column.shape[-1] != tensors["x"].shape[-1] for column in tensors.values() if column.ndim > 1
    ):
        raise DefinitionError("expected at least one series for each split")
    found = {name: column for name, column in tensors.items() if name != "length"}
    for name, column in ((name, column) for name, column in tensors.items() if column.ndim > 1):
        found[name] = column.new_zeros(*column.shape[:-1], lengths.max())
        for out, one, begin, length in zip(found[name], column, begins, lengths, strict=True):
            out[..., :length] = one[..., begin : begin + length]
    return found | ({"length": torch.from_numpy(lengths)} if lengths.min() < lengths.max() else {})


def normalize_recorded(kind: str, series: Tensor) -> None:
    """Normalise `(N, C, T)` in place, however small its units are."""
    if kind != "none":
        # By a power of two, which is exact, so that the squares do not vanish.
        tiny = series.abs().amax(-1, keepdim=True) < 1e-6
        normalize(kind, series.mul_(torch.where(tiny, 2.0**60, 1.0)), epsilon=0)


def content_hash(tensors: Mapping[str, Tensor], note: str = "") -> str:
    """Return the SHA-256 of samples, whatever file they came from. Result folders store it."""
    digest = hashlib.sha256((repr(tuple(tensors["x"].shape)) + note).encode())
    for name in ("x", "y", *MASKS, "length", "frequency_mask"):
        digest.update(tensors[name].contiguous().numpy().data if name in tensors else b"")
    return digest.hexdigest()


def completed(raw: RawSeries, missing: str) -> Batch:
    """Return the series in float32, with zeros in the padding and no missing value."""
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
            series = part.x[row, :, :length].numpy()
            if problem := fill_in(series[channel], missing):
                step, text = problem
                padded = missing == "error" and np.isnan(series[:, step:]).all()
                raise DefinitionError(
                    f"{raw.where(first + row)}, channel {channel}: {text.format(f'step {step}')}"
                    + ". If NaN is padding, pass each series' own steps as lengths=" * bool(padded)
                )
    return batch
