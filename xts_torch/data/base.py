"""What our two datasets have in common."""

from collections.abc import Sequence
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.data import Dataset

from xts_torch.core.batch import Layout

Item = TypeVar("Item")


class TSDataset(Dataset[Item]):
    """A dataset that knows its layout, and can give one field without the others.

    Attributes:
        fields: Internal: what `columns` can give, such as `x`, `y`, `mask` and `twin`.
    """

    layout: Layout
    fields: frozenset[str]

    @property
    def data_format(self) -> str:
        """`channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`."""
        return self.layout.data_format

    def __len__(self) -> int:
        raise NotImplementedError

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        """Internal: return some of the `fields` for some rows. Series are `(n, C, T)`."""
        raise NotImplementedError

    def describe(self) -> dict[str, Any]:
        """Internal: return what identifies the data, for the record of a run."""
        raise NotImplementedError
