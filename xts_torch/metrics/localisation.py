"""Metrics that hold attributions against the ground-truth mask.

Each takes attributions `(N, C, T)` or `(N, T)`, a mask of that shape or a dataset, and the keywords
`average`, `scope`, `sample_indices`, `dim_indices`, `data_format` and `validate` (see `Options`).
P of a row's n points are masked, and p = P / n. An empty mask gives NaN. Position breaks no tie.
"""

from functools import partial
from typing import get_args

from torch import Tensor
from typing_extensions import Unpack

from xts_torch.metrics import formulas
from xts_torch.metrics.scoring import Options, score
from xts_torch.metrics.truth import MaskLike
from xts_torch.support.errors import choose
from xts_torch.support.layout import TensorLike


def auc_pr_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    ties: formulas.Ties = "interpolated",
    **options: Unpack[Options],
) -> Tensor:
    """Area under the precision-recall curve, by trapezoids from the point (0, 1).

    That point flatters masks of a few points; `average_precision_score` does without it.

    Args:
        normalize: Give (AUC - p) / (1 - p).
        ties: `interpolated` follows Davis and Goadrich, so a constant map scores near chance.
            `linear` is xaitimesynth's rule, under which it scores 0.5 normalised.

    >>> auc_pr_score([[0.9, 0.1, 0.8, 0.2]], [[1, 0, 1, 0]], normalize=True).item()
    1.0
    """
    rule = choose("ties", ties, get_args(formulas.Ties))
    formula = partial(formulas.auc_pr, normalize=normalize, ties=rule)  # type: ignore[arg-type]
    return score(formula, attributions, mask, **options)


def average_precision_score(
    attributions: TensorLike, mask: MaskLike, *, normalize: bool = False, **options: Unpack[Options]
) -> Tensor:
    """Mean precision at the masked points, as in scikit-learn. Normalised: (AP - p) / (1 - p)."""
    formula = partial(formulas.average_precision, normalize=normalize)
    return score(formula, attributions, mask, **options)


def auc_roc_score(
    attributions: TensorLike, mask: MaskLike, *, normalize: bool = False, **options: Unpack[Options]
) -> Tensor:
    """Chance that a masked point outranks an unmasked one, ties half. Normalised: 2 AUC - 1."""
    return score(partial(formulas.auc_roc, normalize=normalize), attributions, mask, **options)


def relevance_mass_accuracy(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[Options]
) -> Tensor:
    """Share of the absolute attribution inside the mask (Arras et al., 2022). Zeros score p.

    >>> relevance_mass_accuracy([[3.0, -1.0]], [[1, 0]]).item()
    0.75
    """
    return score(formulas.rma, attributions, mask, **options)


def relevance_rank_accuracy(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[Options]
) -> Tensor:
    """Share of the top P points inside the mask, averaged over tie orders (Arras et al., 2022)."""
    return score(formulas.rra, attributions, mask, **options)


def pointing_game(attributions: TensorLike, mask: MaskLike, **options: Unpack[Options]) -> Tensor:
    """Share of the maxima inside the mask (Zhang et al., 2018)."""
    return score(formulas.pointing_game, attributions, mask, **options)


def nac_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    ground_truth_only: bool = True,
    **options: Unpack[Options],
) -> Tensor:
    """Mean z-score inside the mask, or outside it with `ground_truth_only=False`."""
    formula = partial(formulas.nac, ground_truth_only=ground_truth_only)
    return score(formula, attributions, mask, **options)


def mean_absolute_error(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[Options]
) -> Tensor:
    """Mean absolute difference between the map, taken as given, and the 0/1 mask."""
    return score(formulas.mae, attributions, mask, **options)


def mean_squared_error(
    attributions: TensorLike, mask: MaskLike, **options: Unpack[Options]
) -> Tensor:
    """Mean squared difference between the map, taken as given, and the 0/1 mask."""
    return score(formulas.mse, attributions, mask, **options)
