"""Metrics that hold a map against the mask, on rows of n points of which P are masked."""

import inspect
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar

import torch
from torch import Tensor

from xts_torch.metrics.explained import Explained
from xts_torch.metrics.maps import Maps, Scope
from xts_torch.metrics.ranking import Ranking
from xts_torch.metrics.registry import register_metric
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import any_case

Formula = TypeVar("Formula", bound=Callable[..., Tensor])
Ties = Literal["interpolated", "linear"]

_SCOPE = inspect.Parameter("scope", inspect.Parameter.KEYWORD_ONLY, default="sample")
_UNBOUNDED = (-math.inf, math.inf)


def _localisation(
    name: str | None = None,
    *,
    bounds: tuple[float, float] = (0, 1),
    normalised: bool = False,
    error: bool = False,
) -> Callable[[Formula], Formula]:
    """Declare a formula on rows as a metric, with `scope` among its options.

    Args:
        normalised: The name fixes `normalize=True`.
        error: It is a distance from the mask, taken after scaling each map to [0, 1].
    """

    def declare(formula: Formula) -> Formula:
        def metric(e: Explained, *, scope: str, **options: Any) -> Tensor:
            mask = e.mask
            assert mask is not None
            maps = e._context.once(
                scope, lambda: Maps.of(e.attributions, mask, e.decoy_mask, scope)
            )
            scores = formula(maps.in_unit_range() if error else maps, **options)
            return maps.defined(scores).view(len(e.x), -1).nanmean(1)

        def check(options: Any, _: int) -> None:
            if normalised and not options["normalize"]:
                raise DefinitionError(f"{name} is always normalised", ("normalize",))

        first, *own = inspect.signature(formula).parameters.values()
        own = [p.replace(default=True) if normalised and p.name == "normalize" else p for p in own]
        metric.__signature__ = inspect.Signature([first, _SCOPE, *own])  # type: ignore[attr-defined]
        hints = {"scope": Annotated[Scope, any_case("scope", Scope)]}
        metric.__annotations__ = formula.__annotations__ | hints
        metric.__doc__ = f"{formula.__doc__}{' Chance is 0.' * normalised}"
        register_metric(
            name=name or formula.__name__,
            needs=("mask",),
            higher_is_better=not error,
            bounds=bounds,
            cropped=True,
            check=check,
        )(metric)
        return formula

    return declare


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


@_localisation("auc_pr_norm", bounds=(-math.inf, 1), normalised=True)
@_localisation()
def auc_pr(
    maps: Maps,
    *,
    normalize: bool = False,
    ties: Annotated[Ties, any_case("ties", Ties)] = "interpolated",
) -> Tensor:
    """The area under the precision-recall curve, by trapezoids."""
    area = _linear_area(maps) if ties == "linear" else _interpolated_area(maps)
    return maps.above_chance(area) if normalize else area


@_localisation("auprc")
@_localisation()
def average_precision(maps: Maps, *, normalize: bool = False) -> Tensor:
    """The mean precision at the masked points."""
    score = (maps.ranking.masked * _group_precision(maps.ranking)).sum(1) / maps.n_masked
    return maps.above_chance(score) if normalize else score


@_localisation("auc_roc_norm", bounds=(-1, 1), normalised=True)
@_localisation()
def auc_roc(maps: Maps, *, normalize: bool = False) -> Tensor:
    """The chance that a masked point outranks another."""
    ranks = maps.ranking
    outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
    area = ((ranks.size - ranks.masked) * outranked_by).sum(1) / (maps.n_masked * maps.n_unmasked)
    return 2 * area - 1 if normalize else area


def _over_thresholds(ranks: Ranking, by_group: Tensor) -> Tensor:
    """Integrate by trapezoids over the distinct scores, scaled to [0, 1]. One score has no area."""
    scores, heights = ranks.scores(), by_group.gather(1, ranks.group)
    span = scores[:, :1] - scores[:, -1:]
    return torch.trapezoid(heights, (scores[:, :1] - scores) / span.where(span > 0, 1))


@_localisation()
def aup(maps: Maps) -> Tensor:
    """The area under the precision, against a threshold on the map scaled to [0, 1]."""
    return _over_thresholds(maps.ranking, _group_precision(maps.ranking))


@_localisation()
def aur(maps: Maps) -> Tensor:
    """The area under the recall, against a threshold on the map scaled to [0, 1]."""
    ranks = maps.ranking
    return _over_thresholds(ranks, ranks.masked_before + ranks.masked) / maps.n_masked


@_localisation(bounds=(-1, 1))
def selectivity(maps: Maps) -> Tensor:
    """2 AUC - 1 of the feature's points against the decoy's."""
    if maps.decoys is None:
        return maps.n_masked * math.nan
    # The same scores fall into the same groups, whichever mask is counted.
    ranks, decoys = maps.ranking, Ranking.of(maps.raw, maps.decoys & ~maps.mask, maps.values.dtype)
    outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
    return 2 * (decoys.masked * outranked_by).sum(1) / (maps.n_masked * decoys.masked.sum(1)) - 1


@_localisation()
def rma(maps: Maps) -> Tensor:
    """The share of the absolute attribution inside the mask."""
    mass = maps.values.abs()
    total = mass.sum(1)
    return (mass.mul_(maps.inside).sum(1) / total).where(total > 0, maps.prevalence)


@_localisation()
def rra(maps: Maps) -> Tensor:
    """The share of the top P points inside the mask."""
    ranks = maps.ranking
    share_in_top = (maps.n_masked[:, None] - ranks.size_before) / ranks.size.clamp(min=1)
    return (ranks.masked * share_in_top.clamp_(0, 1)).sum(1) / maps.n_masked


@_localisation()
def pointing_game(maps: Maps) -> Tensor:
    """The share of the maxima inside the mask."""
    maxima = maps.raw == maps.raw.amax(1, keepdim=True)
    return (maps.inside * maxima).sum(1) / maxima.sum(1)


@_localisation(bounds=_UNBOUNDED)
def nac(maps: Maps, *, ground_truth_only: bool = True) -> Tensor:
    """The mean z-score inside the mask."""
    # In the unit range a constant map is exactly zero, and no square overflows or vanishes.
    values = maps.in_unit_range().values
    centred = values - values.mean(1, keepdim=True)
    deviation = centred.square().mean(1).sqrt()
    region = maps.inside if ground_truth_only else 1 - maps.inside
    return (centred * region).sum(1) / region.sum(1) / deviation.where(deviation > 0, 1)


@_localisation(error=True)
def mae(maps: Maps) -> Tensor:
    """The mean absolute difference from the mask."""
    return (maps.values - maps.inside).abs().mean(1)


@_localisation(error=True)
def mse(maps: Maps) -> Tensor:
    """The mean squared difference from the mask."""
    return (maps.values - maps.inside).square().mean(1)
