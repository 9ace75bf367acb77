"""Training data in which a region says nothing of the class."""

import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from xts_torch.core.regions import Region
from xts_torch.core.tensors import as_tensor
from xts_torch.data.reading import layout_of, require_dataset


class Shuffled(Dataset[Any]):
    """A dataset whose samples take each region from a random series, anew at each read.

    A model that is trained on it cannot use those regions. The series may be of any class, since
    other classes alone would teach the reversed shortcut. It is drawn with torch's generator, so
    `torch.manual_seed` repeats it, and a DataLoader's workers draw differently.

    Args:
        dataset: Any dataset that `compare` takes. Labels, masks and attributes stay its own.
        data_format: `channels_last` for samples `(T, C)`. Our datasets bring their own.

    Examples:
        >>> series = torch.utils.data.TensorDataset(torch.randn(8, 1, 50), torch.arange(8) % 2)
        >>> x, y = Shuffled(series, Region(frequencies=(0, 0)))[0]
        >>> torch.allclose(x.diff(), series[0][0].diff(), atol=1e-5)
        True
    """

    def __init__(self, dataset: Any, *regions: Region, data_format: str | None = None) -> None:
        require_dataset(dataset)
        if not regions or not all(isinstance(region, Region) for region in regions):
            raise TypeError("expected one or more Regions, such as diagnosis.findings[0].region")
        self.dataset, self.regions = dataset, regions
        self._channels_last = layout_of(dataset, data_format).channels_last
        x = self._series(dataset[0])[0]
        for region in regions:
            region.swap(x, x)  # a region that cannot be swapped is refused now, not in a worker

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "splits"):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __getitem__(self, index: int) -> Any:
        sample = self.dataset[operator.index(index)]
        x, length = self._series(sample)
        for region in self.regions:
            other, own = self._series(self.dataset[int(torch.randint(len(self), (), device="cpu"))])
            if length > (region.steps or (0,))[0]:
                repeated = other[..., torch.arange(length, device=other.device) % own]
                x = torch.cat([region.swap(x[..., :length], repeated), x[..., length:]], -1)
        x = x.mT if self._channels_last and x.ndim > 1 else x
        if isinstance(sample, Mapping):
            return {**sample, "x": x}
        return getattr(sample, "_make", tuple)([x, *sample[1:]])

    def _series(self, sample: Any) -> tuple[Tensor, int]:
        """Return a sample's series as `(C, T)` or `(T,)`, and its own number of steps."""
        named: Any = sample if isinstance(sample, Mapping) else {"x": sample[0]}
        x = as_tensor(named["x"])
        x = x.mT if self._channels_last and x.ndim > 1 else x
        return x, int(named.get("length", named.get("lengths", x.shape[-1])))
