"""What a dataset returns, and how a whole batch passes through a stock DataLoader."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data._utils.collate import collate, default_collate_fn_map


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
