"""What our two datasets have in common: their samples, their normalisation and their base class."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils.data import Dataset
from torch.utils.data._utils.collate import collate, default_collate_fn_map

from xts_torch.core.batch import Layout
from xts_torch.data.recording import Recording

EPSILON = 1e-10
Item = TypeVar("Item")


class Sample(NamedTuple):
    """One sample, or a batch of them with a further first axis.

    Args:
        x: The series, `(C, T)`.
        y: Its class, or its real target.
        mask: Booleans shaped like `x`: True on the features.
    """

    x: Tensor
    y: Tensor
    mask: Tensor


class Pair(NamedTuple):
    """A sample without its mask."""

    x: Tensor
    y: Tensor


class Components(NamedTuple):
    """What samples were made of. Parts go by role and position: `signal_0`, `decoy_1`.

    Attributes:
        background: The sum of the signals, before normalisation.
        features: The features alone, before normalisation; zero elsewhere.
        windows: By part, `(C, 2)` per sample: first step and length. Length 0 means absent.
        params: By names such as `feature_0.amplitude`, `(C,)` per sample: what was drawn.
            NaN means absent.
    """

    background: Tensor
    features: Tensor
    windows: dict[str, Tensor]
    params: dict[str, Tensor]


class SampleList(Sequence[Any]):
    """A batch that acts as a list of samples for a user's own `collate_fn`."""

    def __init__(self, batch: Sample | Pair) -> None:
        self.batch = batch

    def __len__(self) -> int:
        return len(self.batch.y)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        return type(self.batch)(*(column[index] for column in self.batch))


def _collate_samples(samples: Sequence[Any], *, collate_fn_map: Any = None) -> Any:
    # Splitting a batch into rows and stacking them again would cost more than making it.
    if isinstance(samples, SampleList):
        return samples.batch
    columns = zip(*samples, strict=True)
    return samples[0]._make(collate(column, collate_fn_map=collate_fn_map) for column in columns)


default_collate_fn_map.update({Sample: _collate_samples, Pair: _collate_samples})


def normalize(
    kind: str,
    reference: Tensor,
    *others: Tensor,
    epsilon: float = EPSILON,
    feature_range: tuple[float, float] = (0, 1),
) -> None:
    """Normalise `reference` `(B, C, T)` in place, and `others` by the same shift and scale."""
    everything = (reference, *others)

    def shift(by: Tensor) -> None:
        for series in everything:
            series.sub_(by)

    def divide(scale: Tensor) -> None:
        scale = scale.where(scale > epsilon, 1)
        for series in everything:
            series.div_(scale)

    if kind == "minmax":
        shift(reference.amin(-1, keepdim=True))
        divide(reference.amax(-1, keepdim=True))
        low, high = feature_range
        for series in everything:
            series.mul_(high - low).add_(low)
    elif kind != "none":
        # Measured from its first value, a constant series is exactly zero, not rounding noise.
        shift(reference[..., :1].clone())
        shift(reference.mean(-1, keepdim=True))
        norm = torch.linalg.vector_norm(reference, dim=-1, keepdim=True)
        divide(norm / math.sqrt(reference.shape[-1]))


class TSDataset(Dataset[Item]):
    """A dataset that knows its layout, and can give one field without the others.

    Attributes:
        fields: Internal: what `columns` can give, such as `x`, `y`, `mask` and `twin`.
        keeps_precision: Internal: whether it can also give `precise`, the user's own values of x.
    """

    layout: Layout
    fields: frozenset[str]
    keeps_precision = False

    @property
    def data_format(self) -> str:
        """`channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`."""
        return self.layout.data_format

    def __len__(self) -> int:
        raise NotImplementedError

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        """Internal: return some of the `fields` for some rows. Series are `(n, C, T)`."""
        raise NotImplementedError

    def windows(self, rows: Any) -> Recording | None:
        """Internal: return where some samples lie, if they are windows of a recording."""
        return None

    def describe(self) -> dict[str, Any]:
        """Internal: return what identifies the data, for the record of a run."""
        raise NotImplementedError
