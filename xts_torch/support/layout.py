"""Series come as `(N, C, T)`, `(N, T, C)` or `(N, T)`; the library works in `(N, C, T)`."""

from dataclasses import dataclass
from typing import Any, Literal, get_args

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from xts_torch.support.errors import choose

DataFormat = Literal["channels_first", "channels_last"]
TensorLike = Tensor | ArrayLike


def as_tensor(values: Any) -> Tensor:
    """Return a tensor without a graph. Arrays are copied: they may be read-only or reversed."""
    return values.detach() if isinstance(values, Tensor) else torch.from_numpy(np.array(values))


@dataclass(frozen=True)
class Layout:
    """How a user's batch arranges its axes."""

    channels_last: bool
    flat: bool

    @classmethod
    def of(cls, series: Tensor, data_format: str | None, name: str) -> "Layout":
        """Return the layout of `series`, which errors call `name`."""
        if series.ndim not in (2, 3) or 0 in series.shape[1:]:
            raise ValueError(f"{name}: expected (N, C, T) or (N, T), got {tuple(series.shape)}")
        chosen = choose("data_format", data_format or "channels_first", get_args(DataFormat))
        return cls(chosen == "channels_last", series.ndim == 2)

    def to_standard(self, series: Tensor) -> Tensor:
        """View `series` as `(N, C, T)`."""
        if self.flat:
            return series.unsqueeze(1)
        return series.mT if self.channels_last else series

    def from_standard(self, series: Tensor) -> Tensor:
        """Give `(N, C, T)` the user's axes."""
        if self.flat:
            return series.squeeze(1)
        return (series.mT if self.channels_last else series).contiguous()

    def arrange(self, channels: int, steps: int) -> tuple[int, ...]:
        """Order a size per axis as in one of the user's samples."""
        if self.flat:
            return (steps,)
        return (steps, channels) if self.channels_last else (channels, steps)


def standard(values: Any, data_format: str | None, name: str) -> Tensor:
    """Return a user's batch as an `(N, C, T)` tensor."""
    series = as_tensor(values)
    return Layout.of(series, data_format, name).to_standard(series)
