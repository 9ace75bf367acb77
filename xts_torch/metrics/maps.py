"""Maps as rows of points, with what several metrics share."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from xts_torch.core.tensors import as_float
from xts_torch.metrics.ranking import Ranking

Scope = Literal["sample", "channel"]


@dataclass
class Maps:
    """Attributions and masks `(R, n)`, with what several metrics share."""

    raw: Tensor
    mask: Tensor
    decoys: Tensor | None = None

    @classmethod
    def of(cls, attributions: Tensor, mask: Tensor, decoys: Tensor | None, scope: str) -> "Maps":
        """Flatten `(N, C, T)` to the rows that `scope` scores."""
        dims = (1, 2) if scope == "sample" else (0, 1)
        flat = None if decoys is None else decoys.flatten(*dims)
        return cls(attributions.flatten(*dims), mask.flatten(*dims), flat)

    @cached_property
    def values(self) -> Tensor:
        return as_float(self.raw)

    @cached_property
    def inside(self) -> Tensor:
        """The mask as floats."""
        return self.mask.view(torch.uint8).to(self.values.dtype)  # bytes convert faster than bools

    @cached_property
    def n_masked(self) -> Tensor:
        return self.inside.sum(1)

    @property
    def n_unmasked(self) -> Tensor:
        return self.raw.shape[1] - self.n_masked

    @property
    def prevalence(self) -> Tensor:
        return self.n_masked / self.raw.shape[1]

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.of(self.raw, self.mask, self.values.dtype)

    def above_chance(self, score: Tensor) -> Tensor:
        """Rescale so that the prevalence becomes 0 and 1 stays 1."""
        return (score - self.prevalence) / (1 - self.prevalence)

    def in_unit_range(self) -> "Maps":
        """Scale each row to [0, 1]; a constant one becomes zeros."""
        low, high = self.values.aminmax(dim=1, keepdim=True)
        return Maps((self.values - low) / (high - low).where(high > low, 1), self.mask)

    def defined(self, scores: Tensor) -> Tensor:
        """Give NaN where the mask is empty or full, since any map is then as good as another."""
        return scores.where((self.n_masked > 0) & (self.n_unmasked > 0), torch.nan)
