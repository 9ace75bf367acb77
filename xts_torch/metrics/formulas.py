"""The mathematics of each localisation metric, on rows of n points of which P are masked."""

from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import torch
from torch import Tensor

from xts_torch.metrics.ranking import Ranking
from xts_torch.support.inputs import as_float
from xts_torch.support.schema import any_case

Ties = Literal["interpolated", "linear"]


@dataclass
class Maps:
    """Attributions and masks `(R, n)`, with what several metrics share."""

    raw: Tensor
    mask: Tensor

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
        """Rescale so that the prevalence becomes 0 and 1 stays 1; undefined for a full mask."""
        rescaled = (score - self.prevalence) / (1 - self.prevalence)
        return rescaled.where(self.n_unmasked > 0, torch.nan)

    def in_unit_range(self) -> "Maps":
        """Scale each row to [0, 1]; a constant one becomes zeros."""
        low, high = self.values.aminmax(dim=1, keepdim=True)
        return Maps((self.values - low) / (high - low).where(high > low, 1), self.mask)


def _group_precision(ranks: Ranking) -> Tensor:
    """Return the precision of calling each group, and all above it, relevant."""
    return (ranks.masked_before + ranks.masked) / (ranks.size_before + ranks.size)


def _interpolated_area(maps: Maps) -> Tensor:
    """Within a tie, false positives grow in step with true ones (Davis and Goadrich, 2006)."""
    ranks = maps.ranking
    found = ranks.hits.cumsum(1)
    points_per_hit = (ranks.size / ranks.masked.clamp(min=1)).gather(1, ranks.group)
    into_group = found - ranks.masked_before.gather(1, ranks.group)
    retrieved = ranks.size_before.gather(1, ranks.group).addcmul_(into_group, points_per_hit)
    precision = found.div(retrieved.clamp_(min=1)).mul_(ranks.hits)
    last = (precision * (found - maps.n_masked[:, None] + 1).clamp_(min=0)).sum(
        1
    )  # where found = P
    return (precision.sum(1) + (1 - last) / 2) / maps.n_masked


def _linear_area(maps: Maps) -> Tensor:
    """Join the best precision at each distinct recall by straight lines."""
    ranks = maps.ranking
    precision = _group_precision(ranks)
    found = (ranks.masked_before + ranks.masked).long()
    best = precision.new_zeros(len(precision), precision.shape[1] + 1)
    best.scatter_reduce_(1, found, precision, "amax")
    best[:, 0] = 1
    previous = best.gather(1, ranks.masked_before.long())
    return (ranks.masked * (previous + precision)).sum(1) / (2 * maps.n_masked)


def auc_pr(
    maps: Maps,
    *,
    normalize: bool = False,
    ties: Annotated[Ties, any_case("ties", Ties)] = "interpolated",
) -> Tensor:
    area = _linear_area(maps) if ties == "linear" else _interpolated_area(maps)
    return maps.above_chance(area) if normalize else area


def average_precision(maps: Maps, *, normalize: bool = False) -> Tensor:
    score = (maps.ranking.masked * _group_precision(maps.ranking)).sum(1) / maps.n_masked
    return maps.above_chance(score) if normalize else score


def auc_roc(maps: Maps, *, normalize: bool = False) -> Tensor:
    ranks = maps.ranking
    outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
    area = ((ranks.size - ranks.masked) * outranked_by).sum(1) / (maps.n_masked * maps.n_unmasked)
    return 2 * area - 1 if normalize else area


def rma(maps: Maps) -> Tensor:
    mass = maps.values.abs()
    total = mass.sum(1)
    return (mass.mul_(maps.inside).sum(1) / total).where(total > 0, maps.prevalence)


def rra(maps: Maps) -> Tensor:
    ranks = maps.ranking
    share_in_top = (maps.n_masked[:, None] - ranks.size_before) / ranks.size.clamp(min=1)
    return (ranks.masked * share_in_top.clamp_(0, 1)).sum(1) / maps.n_masked


def pointing_game(maps: Maps) -> Tensor:
    maxima = maps.raw == maps.raw.amax(1, keepdim=True)
    return (maps.inside * maxima).sum(1) / maxima.sum(1)


def nac(maps: Maps, *, ground_truth_only: bool = True) -> Tensor:
    # In the unit range a constant map is exactly zero, and no square overflows or vanishes.
    values = maps.in_unit_range().values
    centred = values - values.mean(1, keepdim=True)
    deviation = centred.square().mean(1).sqrt()
    region = maps.inside if ground_truth_only else 1 - maps.inside
    return (centred * region).sum(1) / region.sum(1) / deviation.where(deviation > 0, 1)


def mae(maps: Maps) -> Tensor:
    return (maps.values - maps.inside).abs().mean(1)


def mse(maps: Maps) -> Tensor:
    return (maps.values - maps.inside).square().mean(1)
