"""Metrics that hold a map against the mask.

Each formula works on rows of n points, of which P are masked.
"""

import math
from typing import Annotated, Literal, get_args

import torch
from torch import Tensor
from torch.utils.data import Dataset
from typing_extensions import Unpack

from xts_torch.core.errors import choose, warn
from xts_torch.core.schema import any_case
from xts_torch.core.tensors import TensorLike, cumulative
from xts_torch.data.reading import MaskLike
from xts_torch.metrics.maps import Maps, MaskOptions, Ranking, against_mask, shows_mask_options

Ties = Literal["interpolated", "linear"]


def _group_precision(ranks: Ranking) -> Tensor:
    """Return the precision of calling each group, and all above it, relevant."""
    return (ranks.masked_before + ranks.masked) / (ranks.size_before + ranks.size)


def _interpolated_area(maps: Maps, start_at_one: bool) -> Tensor:
    """Within a tie, false positives grow in step with true ones (Davis and Goadrich, 2006)."""
    ranks = maps.ranking
    found = cumulative(ranks.hits, 1)
    points_per_hit = (ranks.size / ranks.masked.clamp(min=1)).gather(1, ranks.group)
    into_group = found - ranks.masked_before.gather(1, ranks.group)
    retrieved = ranks.size_before.gather(1, ranks.group).addcmul_(into_group, points_per_hit)
    precision = found.div(retrieved.clamp_(min=1)).mul_(ranks.hits)
    # The ends of the curve count half: they are where `found` is P, and where it is 1.
    last = (precision * (found - maps.n_masked[:, None] + 1).clamp_(min=0)).sum(1)
    first = 1 if start_at_one else (precision * found.neg_().add_(2).relu_()).sum(1)
    return (precision.sum(1) + (first - last) / 2) / maps.n_masked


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


@shows_mask_options
def auc_pr_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    ties: Annotated[Ties, any_case("ties", Ties)] = "interpolated",
    start_at_one: bool = False,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """How well the map ranks the masked points first: the area under the precision-recall curve.

    It is found by trapezoids. The curve starts level with its first point.

    Args:
        normalize: Give (AUC - p) / (1 - p), where p is the share of points that are masked.
        ties: How equal values count. `"interpolated"` follows Davis and Goadrich (2006), so a
            constant map scores chance. `"linear"` is xaitimesynth's rule. Its curve starts at a
            precision of 1, so a constant map scores 0.5 when normalised.
        start_at_one: Give the interpolated curve that start too, as in results of version 0.1.

    Examples:
        >>> auc_pr_score([[0.9, 0.1, 0.8, 0.2]], [[1, 0, 1, 0]], normalize=True).item()
        1.0
    """
    rule = choose("ties", ties, get_args(Ties))

    def formula(maps: Maps) -> Tensor:
        area = _linear_area(maps) if rule == "linear" else _interpolated_area(maps, start_at_one)
        return maps.above_chance(area) if normalize else area

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def average_precision_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """The mean precision at the masked points, as in scikit-learn.

    Args:
        normalize: Give (AP - p) / (1 - p), where p is the share of points that are masked.
    """

    def formula(maps: Maps) -> Tensor:
        score = (maps.ranking.masked * _group_precision(maps.ranking)).sum(1) / maps.n_masked
        return maps.above_chance(score) if normalize else score

    return against_mask(formula, attributions, mask, **options)


auprc = average_precision_score  # as papers on time series call it


@shows_mask_options
def auc_roc_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """The chance that a masked point outranks an unmasked one. A tie counts half.

    Args:
        normalize: Give 2 AUC - 1, so that chance is 0.
    """

    def formula(maps: Maps) -> Tensor:
        ranks = maps.ranking
        outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
        area = ((ranks.size - ranks.masked) * outranked_by).sum(1) / (
            maps.n_masked * maps.n_unmasked
        )
        return 2 * area - 1 if normalize else area

    return against_mask(formula, attributions, mask, **options)


def _over_thresholds(ranks: Ranking, by_group: Tensor) -> Tensor:
    """Integrate by trapezoids over the distinct scores, scaled to [0, 1]. One score has no area."""
    scores = ranks.scores()
    heights = by_group.gather(1, ranks.group)
    span = scores[:, :1] - scores[:, -1:]
    return torch.trapezoid(heights, (scores[:, :1] - scores) / span.where(span > 0, 1))


@shows_mask_options
def aup(attributions: TensorLike, mask: MaskLike, **options: Unpack[MaskOptions]) -> Tensor:
    """The area under the precision, against a threshold on the map scaled to [0, 1].

    From Crabbé and van der Schaar (2021), by trapezoids. A constant map has no area.
    """

    def formula(maps: Maps) -> Tensor:
        return _over_thresholds(maps.ranking, _group_precision(maps.ranking))

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def aur(attributions: TensorLike, mask: MaskLike, **options: Unpack[MaskOptions]) -> Tensor:
    """The area under the recall, against a threshold on the map scaled to [0, 1].

    From Crabbé and van der Schaar (2021), by trapezoids. A constant map has no area.
    """

    def formula(maps: Maps) -> Tensor:
        ranks = maps.ranking
        return _over_thresholds(ranks, ranks.masked_before + ranks.masked) / maps.n_masked

    return against_mask(formula, attributions, mask, **options)


def warn_no_decoy() -> None:
    """Say why selectivity is NaN."""
    warn(
        "no_decoy",
        "selectivity compares the feature with a decoy, and this data has none, so its scores "
        "are NaN. Plant one with add_decoy, or give the samples a decoy_mask",
    )


@shows_mask_options
def selectivity(
    attributions: TensorLike,
    mask: MaskLike,
    decoy_mask: MaskLike | None = None,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """How far the map ranks the feature above the decoy, which is as striking but means nothing.

    It is 2 AUC - 1 of the feature's points against the decoy's, and a tie counts half. It is 1 if
    the feature outranks the decoy throughout, 0 for a map that cannot tell them apart, and NaN for
    a sample without a decoy. A dataset as `mask` brings its own `decoy_mask`.

    Examples:
        >>> selectivity([[0.9, 0.1, 0.5, 1.0]], [[1, 1, 0, 0]], [[0, 0, 1, 0]]).item()
        0.0
    """
    if decoy_mask is None and not isinstance(mask, Dataset):
        raise TypeError("decoy_mask: expected the decoys' mask, or a dataset as `mask`")
    decoys = mask if decoy_mask is None else decoy_mask

    def formula(maps: Maps) -> Tensor:
        if maps.decoys is None:
            warn_no_decoy()
            return maps.n_masked * math.nan
        # The same scores fall into the same groups, whichever mask is counted.
        ranks = maps.ranking
        idle = Ranking.of(maps.raw, maps.decoys & ~maps.mask, maps.values.dtype)
        outranked_by = ranks.masked_before.add(ranks.masked, alpha=0.5)
        return 2 * (idle.masked * outranked_by).sum(1) / (maps.n_masked * idle.masked.sum(1)) - 1

    return against_mask(formula, attributions, mask, decoys, **options)


@shows_mask_options
def relevance_mass_accuracy(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[MaskOptions]
) -> Tensor:
    """The share of the absolute attribution inside the mask.

    From Arras et al. (2022). A map of zeros scores the share of points that are masked.

    Examples:
        >>> relevance_mass_accuracy([[3.0, -1.0]], [[1, 0]]).item()
        0.75
    """

    def formula(maps: Maps) -> Tensor:
        mass = maps.values.abs()
        total = mass.sum(1)
        return (mass.mul_(maps.inside).sum(1) / total).where(total > 0, maps.prevalence)

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def relevance_rank_accuracy(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[MaskOptions]
) -> Tensor:
    """The share of the top P points inside the mask, where P is the size of the mask.

    From Arras et al. (2022). Ties are averaged over all of their orders.
    """

    def formula(maps: Maps) -> Tensor:
        ranks = maps.ranking
        share_in_top = (maps.n_masked[:, None] - ranks.size_before) / ranks.size.clamp(min=1)
        return (ranks.masked * share_in_top.clamp_(0, 1)).sum(1) / maps.n_masked

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def pointing_game(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[MaskOptions]
) -> Tensor:
    """The share of the maxima inside the mask (Zhang et al., 2018)."""

    def formula(maps: Maps) -> Tensor:
        maxima = maps.raw == maps.raw.amax(1, keepdim=True)
        return (maps.inside * maxima).sum(1) / maxima.sum(1)

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def nac_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    ground_truth_only: bool = True,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """The mean z-score of the map inside the mask.

    Args:
        ground_truth_only: If False, take the mean outside the mask instead.
    """

    def formula(maps: Maps) -> Tensor:
        # In the unit range a constant map is exactly zero, and no square overflows or vanishes.
        values = maps.in_unit_range().values
        centred = values - values.mean(1, keepdim=True)
        deviation = centred.square().mean(1).sqrt()
        region = maps.inside if ground_truth_only else 1 - maps.inside
        return (centred * region).sum(1) / region.sum(1) / deviation.where(deviation > 0, 1)

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def mean_absolute_error(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """The mean absolute difference between the map and the mask of zeros and ones.

    Lower is better.

    Args:
        normalize: Scale each map to [0, 1] first, so that methods can be compared.
    """

    def formula(maps: Maps) -> Tensor:
        values = maps.in_unit_range().values if normalize else maps.values
        return (values - maps.inside).abs().mean(1)

    return against_mask(formula, attributions, mask, **options)


@shows_mask_options
def mean_squared_error(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """The mean squared difference between the map and the mask of zeros and ones.

    Lower is better.

    Args:
        normalize: Scale each map to [0, 1] first, so that methods can be compared.
    """

    def formula(maps: Maps) -> Tensor:
        values = maps.in_unit_range().values if normalize else maps.values
        return (values - maps.inside).square().mean(1)

    return against_mask(formula, attributions, mask, **options)
