"""What the metrics need from a dataset: masks, twins and a layout."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, Subset

from xts_torch.support.indexing import Indices
from xts_torch.support.layout import TensorLike, standard


@runtime_checkable
class GroundTruth(Protocol):
    """A dataset that knows where its features are."""

    @property
    def data_format(self) -> str: ...
    def __len__(self) -> int: ...
    def masks(self, index: Any) -> Tensor: ...
    def background(self, index: Any) -> Tensor: ...


MaskLike = TensorLike | GroundTruth | Subset[Any]


@dataclass(frozen=True)
class _Part:
    """The ground truth of a `Subset`."""

    whole: GroundTruth
    rows: Any

    @property
    def data_format(self) -> str:
        return self.whole.data_format

    def __len__(self) -> int:
        return len(self.rows)

    def masks(self, index: Indices) -> Tensor:
        return self.whole.masks(self.rows[index])

    def background(self, index: Indices) -> Tensor:
        return self.whole.background(self.rows[index])


def ground_truth(source: object) -> GroundTruth | None:
    """Return the ground truth of a dataset or of a `Subset` of one; otherwise None."""
    if isinstance(source, Tensor | np.ndarray):
        return None
    if isinstance(source, Subset) and (whole := ground_truth(source.dataset)) is not None:
        return _Part(whole, np.asarray(source.indices))
    return source if isinstance(source, GroundTruth) else None


def agreed_format(truth: GroundTruth | None, data_format: str | None) -> str | None:
    """Return the layout: a dataset brings its own, and `data_format` may not contradict it."""
    if truth is None:
        return data_format
    if data_format is not None and data_format.casefold() != truth.data_format:
        raise ValueError(f"data_format is {data_format!r}, but the dataset is {truth.data_format}")
    return truth.data_format


class Masks:
    """A user's `mask` argument, read by rows as `(N, C, T)` whether it is a tensor or a dataset."""

    def __init__(self, mask: MaskLike, data_format: str | None) -> None:
        self.truth = ground_truth(mask)
        if self.truth is None and isinstance(mask, Dataset):
            raise TypeError(
                "mask: expected a tensor, a SyntheticTSDataset or a Subset of one, "
                f"got {type(mask).__name__}"
            )
        self.data_format = agreed_format(self.truth, data_format)
        self._source = standard(mask, data_format, "mask") if self.truth is None else self.truth

    def __len__(self) -> int:
        return len(self._source)

    def __getitem__(self, rows: Any) -> Tensor:
        if isinstance(self._source, Tensor):
            return self._source[rows]
        return standard(self._source.masks(rows), self.data_format, "mask")


def require_match(name: str, shape: tuple[int, ...], other: str, expected: tuple[int, ...]) -> None:
    """Raise unless two `(N, C, T)` shapes are equal."""
    if shape != expected:
        swapped = shape == (expected[0], expected[2], expected[1])
        raise ValueError(
            f"{name} and {other} must have the same (samples, channels, steps), got "
            f"{tuple(shape)} and {tuple(expected)}" + "; give both the same layout" * swapped
        )
