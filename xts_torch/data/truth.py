"""What a dataset knows beside its samples: masks, twins, lengths and a layout."""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, Subset

from xts_torch.batch import standard
from xts_torch.data.recorded.dataset import RecordedTSDataset, batch_of
from xts_torch.data.synthetic.dataset import SyntheticTSDataset, definition_of
from xts_torch.support.indexing import resolve_indices
from xts_torch.support.tensors import TensorLike


@runtime_checkable
class GroundTruth(Protocol):
    """A dataset that knows where its features are."""

    @property
    def data_format(self) -> str: ...
    def __len__(self) -> int: ...
    def masks(self, index: Any) -> Tensor: ...
    def background(self, index: Any) -> Tensor: ...


MaskLike = TensorLike | GroundTruth | Dataset[Any]


@dataclass(frozen=True)
class Origin:
    """The dataset under any number of `Subset`s, and the `rows` of it that they leave."""

    whole: Any
    rows: NDArray[np.int64] | None = None

    @classmethod
    def of(cls, dataset: Any) -> "Origin":
        if not isinstance(dataset, Subset):
            return cls(dataset)
        inner, given = cls.of(dataset.dataset), dataset.indices
        rows = list(given) if isinstance(given, tuple) else given
        return cls(inner.whole, inner.place(resolve_indices(rows, len(inner))))

    def __len__(self) -> int:
        return len(self.whole if self.rows is None else self.rows)

    def place(self, index: Any) -> Any:
        """Return where rows of the subset stand in the whole."""
        if self.rows is None:
            return index
        return self.rows[index.cpu().numpy() if isinstance(index, Tensor) else index]

    @property
    def has_truth(self) -> bool:
        """Whether it is one of our datasets, or acts like one."""
        if isinstance(self.whole, Tensor | np.ndarray):
            return False
        return isinstance(self.whole, RecordedTSDataset | GroundTruth)

    def lengths(self) -> Tensor | None:
        """Return the lengths of recorded series, if they differ."""
        if not isinstance(self.whole, RecordedTSDataset) or batch_of(self.whole).valid is None:
            return None
        lengths: Tensor = self.whole["length"][self.place(slice(None))]
        return lengths

    def agreed_format(self, data_format: str | None) -> str | None:
        """Return the layout: our datasets bring their own, which may not be contradicted."""
        if not self.has_truth:
            return data_format
        own: str = self.whole.data_format
        if data_format is not None and data_format.casefold() != own:
            raise ValueError(
                f"data_format is {data_format!r}, but the dataset is {own}. "
                "The model's layout goes in Predictor(model, data_format=...)"
            )
        return own

    def series(self, method: str, index: Any) -> Tensor | None:
        """Return `masks`, `decoy_masks` or `background` as `(n, C, T)`, if the dataset has them."""
        if not self.has_truth or not hasattr(self.whole, method):
            return None
        if isinstance(self.whole, RecordedTSDataset) and method[:-1] not in self.whole:
            return None
        synthetic = isinstance(self.whole, SyntheticTSDataset)
        if method == "decoy_masks" and synthetic and not definition_of(self.whole).has_decoys:
            return None
        return standard(
            getattr(self.whole, method)(self.place(index)), self.whole.data_format, method
        )


class Masks:
    """A user's `mask` argument, read by rows as `(N, C, T)` whether it is a tensor or a dataset."""

    def __init__(self, mask: MaskLike, data_format: str | None) -> None:
        self.origin = Origin.of(mask)
        if isinstance(mask, Dataset) and not self.origin.has_truth:
            raise TypeError(
                "mask: expected a tensor, one of our datasets or a Subset of one, "
                f"got {type(mask).__name__}"
            )
        self.data_format = self.origin.agreed_format(data_format)
        self._given = None if self.origin.has_truth else standard(mask, data_format, "mask")

    def __len__(self) -> int:
        return len(self.origin if self._given is None else self._given)

    def __getitem__(self, rows: Any) -> Tensor:
        found = self.origin.series("masks", rows) if self._given is None else self._given[rows]
        if found is None:
            raise ValueError("mask: the dataset has no masks")
        return found

    def decoys(self, rows: Any) -> Tensor | None:
        """Return the masks of a dataset's decoys, if it has any."""
        return self.origin.series("decoy_masks", rows)
