"""The argument `mask` of metrics and plots, which is an array or one of our datasets."""

from typing import Any

from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import TypeAliasType

from xts_torch.core.batch import Layout, standard
from xts_torch.core.names import Names
from xts_torch.core.tensors import TensorLike
from xts_torch.data.reading import is_ours, layout_of, own_field, underlying

MaskLike = TypeAliasType("MaskLike", TensorLike | Dataset[Any])


class GivenMasks:
    """Masks that can be read by row, as `(n, C, T)`. A dataset may bring further fields."""

    def __init__(self, mask: MaskLike, data_format: str | None) -> None:
        self.is_dataset, self.names = isinstance(mask, Dataset), Names()
        if not self.is_dataset:
            self._given: Any = standard(mask, data_format, "mask")
            self.data_format = data_format and Layout.named(data_format).data_format
            return
        if not is_ours(mask):
            raise TypeError(
                "mask: expected a tensor, one of our datasets or a Subset of one, "
                f"got {type(mask).__name__}"
            )
        whole, layout = underlying(mask)[0], layout_of(mask, data_format)
        if "mask" not in whole.fields:
            raise ValueError("mask: the dataset has no masks")
        self._given, self.names = mask, Names.of(whole)
        self.data_format = layout.data_format if layout.declared else None

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, rows: Any) -> Tensor:
        masks = own_field(self._given, "mask", rows) if self.is_dataset else self._given[rows]
        assert masks is not None
        return masks

    def field(self, name: str, rows: Any = slice(None)) -> Tensor | None:
        """Return another field of a dataset, such as `length`, or None."""
        return own_field(self._given, name, rows) if self.is_dataset else None
