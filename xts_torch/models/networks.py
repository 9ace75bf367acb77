"""Three standard architectures for time-series classification."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from xts_torch.core.schema import Count
from xts_torch.models.blocks import Inception, PooledClassifier, Residual, three_convolutions
from xts_torch.models.memory import channels_last


class FCN(PooledClassifier):
    """A small fully convolutional network, after Wang, Yan and Oates (2017).

    Args:
        n_filters: The filters in each of its three convolutions.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 32) -> None:
        super().__init__(
            [*three_convolutions(n_channels, n_filters), nn.ReLU()], n_filters, n_classes
        )


class ResNet(PooledClassifier):
    """Three residual blocks of 64, 128 and 128 filters (Wang, Yan and Oates, 2017).

    Args:
        n_filters: The filters in the first block. The other two have twice as many.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 64) -> None:
        widths = (n_channels, n_filters, 2 * n_filters, 2 * n_filters)
        blocks: list[nn.Module] = [
            Residual(three_convolutions(n_in, n_out), n_in, n_out, bias=True)
            for n_in, n_out in pairwise(widths)
        ]
        super().__init__(blocks, widths[-1], n_classes)

    def _maps(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            maps: Tensor = self.features(x)
        else:
            with channels_last(self.features):
                maps = self.features(x)
        return maps


class InceptionTime(PooledClassifier):
    """Six Inception modules, with a shortcut round every three (Fawaz et al., 2020).

    Args:
        n_filters: The filters in each of a module's four branches.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 32) -> None:
        width = 4 * n_filters
        blocks: list[nn.Module] = [
            Residual(
                [Inception(n, n_filters) for n in (n_in, width, width)], n_in, width, bias=False
            )
            for n_in in (n_channels, width)
        ]
        super().__init__(blocks, width, n_classes)
