"""Metrics that hold a map against the mask, on rows of n points of which P are masked."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import wraps
from typing import Annotated, Any, Literal

import torch
from torch import Tensor

from xts_torch.metrics.explained import Explained
from xts_torch.metrics.exporting import Apply, Formula, Shared, export, with_options
from xts_torch.metrics.maps import Maps, Scope
from xts_torch.metrics.ranking import Ranking
from xts_torch.metrics.registry import METRICS, UNBOUNDED, Bounds, Declaration
from xts_torch.metrics.scoring import against_decoys, against_mask
from xts_torch.support.docstrings import summary_of
from xts_torch.support.errors import DefinitionError
from xts_torch.support.schema import any_case
from xts_torch.support.validity import warn

Ties = Literal["interpolated", "linear"]

_SCOPE = inspect.Parameter("scope", inspect.Parameter.KEYWORD_ONLY, default="sample")


def _localisation(
    apply: Apply[Shared, Tensor],
    name: str,
    *,
    bounds: Bounds = (0, 1),
    normalised_bounds: Bounds | None = None,
    is_error: bool = False,
) -> Callable[[Formula], Callable[Shared, Tensor]]:
    """Declare a formula on rows under its `name` in lists, and replace it with its public function.

    An error is a distance from the mask. In a list, each map is first scaled to [0, 1], so that
    methods with different units can be compared.
    """

    def declare(formula: Formula) -> Callable[Shared, Tensor]:
        @wraps(formula)
        def metric(e: Explained, *, scope: str, **options: Any) -> Tensor:
            mask = e.mask
            assert mask is not None
            maps = e.cached(scope, lambda: Maps.of(e.attributions, mask, e.decoy_mask, scope))
            scores = formula(maps.in_unit_range() if is_error else maps, **options)
            return maps.defined(scores).view(len(e.x), -1).nanmean(1)

        first, *own = inspect.signature(formula).parameters.values()
        vars(metric)["__signature__"] = inspect.Signature([first, _SCOPE, *own])
        hints = {"scope": Annotated[Scope, any_case("scope", Scope)]}
        metric.__annotations__ = formula.__annotations__ | hints
        METRICS[name] = Declaration(
            name,
            metric,
            frozenset(["mask"]),
            higher_is_better=not is_error,
            bounds=bounds,
            normalised_bounds=normalised_bounds,
        )
        return export(apply, formula, METRICS[name])

    return declare


def _list_normalised(plain: str) -> None:
    """List a metric a second time, with `normalize=True`."""
    name, summary = (
        f"{plain}_norm",
        f"{summary_of(METRICS[plain].function)} Rescaled so that chance is 0.",
    )

    def check(options: Mapping[str, Any], _: int) -> None:
        if not options["normalize"]:
            raise DefinitionError(f"{name} is always normalised", ("normalize",))

    variant = with_options(METRICS[plain], name, summary, normalize=True)
    METRICS[name] = replace(variant, bounds=variant.normalised_bounds or UNBOUNDED, check=check)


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


@_localisation(against_mask, "auc_pr", normalised_bounds=(-math.inf, 1))
def auc_pr_score(
    maps: Maps,
    *,
    normalize: bool = False,
    ties: Annotated[Ties, any_case("ties", Ties)] = "interpolated",
) -> Tensor:
    """How well the map ranks the masked points first: the area under the precision-recall curve.

    It is found by trapezoids from the point (0, 1). That point raises the score of masks with few
    points. `average_precision_score` does without it.

    Args:
        normalize: Give (AUC - p) / (1 - p), where p is the share of points that are masked.
        ties: How equal values count. `"interpolated"` follows Davis and Goadrich (2006), so a
            constant map scores near chance. `"linear"` is xaitimesynth's rule, under which a
            constant map scores 0.5 when normalised.

    Examples:
        >>> auc_pr_score([[0.9, 0.1, 0.8, 0.2]], [[1, 0, 1, 0]], normalize=True).item()
        1.0
    """
    area = _linear_area(maps) if ties == "linear" else _interpolated_area(maps)
    return maps.above_chance(area) if normalize else area


_list_normalised("auc_pr")


@_localisation(against_mask, "average_precision", normalised_bounds=(-math.inf, 1))
def average_precision_score(maps: Maps, *, normalize: bool = False) -> Tensor:
    """The mean precision at the masked points, as in scikit-learn.

    Args:
        normalize: Give (AP - p) / (1 - p), where p is the share of points that are masked.
    """
    score = (maps.ranking.masked * _group_precision(maps.ranking)).sum(1) / maps.n_masked
    return maps.above_chance(score) if normalize else score


auprc = average_precision_score  # as papers on time series call it
METRICS["auprc"] = replace(METRICS["average_precision"], name="auprc")


@_localisation(against_mask, "auc_roc", normalised_bounds=(-1, 1))
def auc_roc_score(maps: Maps, *, normalize: bool = False) -> Tensor:
    """The chance that a masked point outranks an unmasked one. A tie counts half.

    Args:
        normalize: Give 2 AUC - 1, so that chance is 0.
    """
    ranks = maps.ranking
    outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
    area = ((ranks.size - ranks.masked) * outranked_by).sum(1) / (maps.n_masked * maps.n_unmasked)
    return 2 * area - 1 if normalize else area


_list_normalised("auc_roc")


def _over_thresholds(ranks: Ranking, by_group: Tensor) -> Tensor:
    """Integrate by trapezoids over the distinct scores, scaled to [0, 1]. One score has no area."""
    scores, heights = ranks.scores(), by_group.gather(1, ranks.group)
    span = scores[:, :1] - scores[:, -1:]
    return torch.trapezoid(heights, (scores[:, :1] - scores) / span.where(span > 0, 1))


@_localisation(against_mask, "aup")
def aup(maps: Maps) -> Tensor:
    """The area under the precision, against a threshold on the map scaled to [0, 1].

    From Crabbé and van der Schaar (2021), by trapezoids. A constant map has no area.
    """
    return _over_thresholds(maps.ranking, _group_precision(maps.ranking))


@_localisation(against_mask, "aur")
def aur(maps: Maps) -> Tensor:
    """The area under the recall, against a threshold on the map scaled to [0, 1].

    From Crabbé and van der Schaar (2021), by trapezoids. A constant map has no area.
    """
    ranks = maps.ranking
    return _over_thresholds(ranks, ranks.masked_before + ranks.masked) / maps.n_masked


@_localisation(against_decoys, "selectivity", bounds=(-1, 1))
def selectivity(maps: Maps) -> Tensor:
    """How far the map ranks the feature above the decoy, which is as striking but means nothing.

    It is 2 AUC - 1 of the feature's points against the decoy's, and a tie counts half. It is 1 if
    the feature outranks the decoy throughout, 0 for a map that cannot tell them apart, and NaN for
    a sample without a decoy.

    Examples:
        >>> selectivity([[0.9, 0.1, 0.5, 1.0]], [[1, 1, 0, 0]], [[0, 0, 1, 0]]).item()
        0.0
    """
    if maps.decoys is None:
        warn(
            "no_decoy",
            "selectivity compares the feature with a decoy, and this data has none, so its scores "
            "are NaN. Plant one with add_decoy, or give the samples a decoy_mask",
        )
        return maps.n_masked * math.nan
    # The same scores fall into the same groups, whichever mask is counted.
    ranks, decoys = maps.ranking, Ranking.of(maps.raw, maps.decoys & ~maps.mask, maps.values.dtype)
    outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
    return 2 * (decoys.masked * outranked_by).sum(1) / (maps.n_masked * decoys.masked.sum(1)) - 1


@_localisation(against_mask, "rma")
def relevance_mass_accuracy(maps: Maps) -> Tensor:
    """The share of the absolute attribution inside the mask.

    From Arras et al. (2022). A map of zeros scores the share of points that are masked.

    Examples:
        >>> relevance_mass_accuracy([[3.0, -1.0]], [[1, 0]]).item()
        0.75
    """
    mass = maps.values.abs()
    total = mass.sum(1)
    return (mass.mul_(maps.inside).sum(1) / total).where(total > 0, maps.prevalence)


@_localisation(against_mask, "rra")
def relevance_rank_accuracy(maps: Maps) -> Tensor:
    """The share of the top P points inside the mask, where P is the size of the mask.

    From Arras et al. (2022). Ties are averaged over all of their orders.
    """
    ranks = maps.ranking
    share_in_top = (maps.n_masked[:, None] - ranks.size_before) / ranks.size.clamp(min=1)
    return (ranks.masked * share_in_top.clamp_(0, 1)).sum(1) / maps.n_masked


@_localisation(against_mask, "pointing_game")
def pointing_game(maps: Maps) -> Tensor:
    """The share of the maxima inside the mask (Zhang et al., 2018)."""
    maxima = maps.raw == maps.raw.amax(1, keepdim=True)
    return (maps.inside * maxima).sum(1) / maxima.sum(1)


@_localisation(against_mask, "nac", bounds=UNBOUNDED)
def nac_score(maps: Maps, *, ground_truth_only: bool = True) -> Tensor:
    """The mean z-score of the map inside the mask.

    Args:
        ground_truth_only: If False, take the mean outside the mask instead.
    """
    # In the unit range a constant map is exactly zero, and no square overflows or vanishes.
    values = maps.in_unit_range().values
    centred = values - values.mean(1, keepdim=True)
    deviation = centred.square().mean(1).sqrt()
    region = maps.inside if ground_truth_only else 1 - maps.inside
    return (centred * region).sum(1) / region.sum(1) / deviation.where(deviation > 0, 1)


@_localisation(against_mask, "mae", is_error=True)
def mean_absolute_error(maps: Maps) -> Tensor:
    """The mean absolute difference between the map and the mask of zeros and ones.

    Lower is better. A direct call takes the map as it is. In a list of metrics, each map is first
    scaled to [0, 1], unless the entry sets `average`.
    """
    return (maps.values - maps.inside).abs().mean(1)


@_localisation(against_mask, "mse", is_error=True)
def mean_squared_error(maps: Maps) -> Tensor:
    """The mean squared difference between the map and the mask of zeros and ones.

    Lower is better. A direct call takes the map as it is. In a list of metrics, each map is first
    scaled to [0, 1], unless the entry sets `average`.
    """
    return (maps.values - maps.inside).square().mean(1)
