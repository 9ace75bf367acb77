"""Metrics of how concentrated a map is. They need neither a mask nor the model."""

from collections.abc import Callable

import torch
from torch import Tensor

from xts_torch.core.batch import Batch, RowIndex
from xts_torch.core.tensors import TensorLike
from xts_torch.metrics.scoring import Mean, averaged


def sparseness(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The Gini index of the absolute map: 0 if it is even, and near 1 if it is one point.

    `MaskOptions` describes the keywords.

    Examples:
        >>> sparseness([[0.0, 0.0, 0.0, -2.0]]).item()
        0.75
    """

    def gini(shares: Tensor) -> Tensor:
        n = shares.shape[1]
        return shares.sort().values @ torch.arange(1 - n, n, 2, device=shares.device).to(shares) / n

    return averaged(_of_shares(gini, attributions, lengths, data_format), average)


def complexity(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """The entropy of the absolute map's shares, in nats.

    It is log n for an even map of n points. Lower is better. `MaskOptions` describes the keywords.
    """

    def entropy(shares: Tensor) -> Tensor:
        return -shares.xlogy(shares).sum(1)

    return averaged(_of_shares(entropy, attributions, lengths, data_format), average)


def _of_shares(
    formula: Callable[[Tensor], Tensor],
    attributions: TensorLike,
    lengths: TensorLike | None,
    data_format: str | None,
) -> Tensor:
    """Apply a formula to `(N, n)` shares of the absolute map. Zeros are as even as any constant."""
    maps = Batch.given(attributions, data_format, "attributions", None, lengths)

    def of_one_length(rows: RowIndex, length: int) -> Tensor:
        mass = maps.x[rows, :, :length].abs().flatten(1)
        total = mass.sum(1, keepdim=True)
        return formula((mass / total).where(total > 0, 1 / mass.shape[1]))

    return maps.per_length(of_one_length)
