"""The metrics that need no model, as functions.

A localisation metric takes attributions `(N, C, T)` or `(N, T)`, a mask of that shape or a dataset,
and the keywords that `auc_pr_score` describes. P of a row's n points are masked, and p = P / n. An
empty mask gives NaN. Position breaks no tie.
"""

from typing import get_args

from torch import Tensor

from xts_torch.data.adapter import MaskLike, is_dataset
from xts_torch.metrics import localisation, sparsity
from xts_torch.metrics.localisation import Ties
from xts_torch.metrics.maps import Scope
from xts_torch.metrics.scoring import Average, Mean, score, score_alone
from xts_torch.support.errors import choose
from xts_torch.support.indexing import Indices
from xts_torch.support.tensors import TensorLike


def auc_pr_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    ties: Ties = "interpolated",
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Area under the precision-recall curve, by trapezoids from the point (0, 1).

    That point flatters masks of a few points; `average_precision_score` does without it.

    Args:
        normalize: Give (AUC - p) / (1 - p).
        ties: `interpolated` follows Davis and Goadrich, so a constant map scores near chance.
            `linear` is xaitimesynth's rule, under which it scores 0.5 normalised.
        average: `macro`, a scalar; `per_sample`, `(N,)`; `per_dimension`, `(C,)`, which implies
            channel scope; None, `(N,)` or `(N, C)` by scope. Means leave out NaN.
        scope: `sample` (default) scores all channels together; `channel` scores each alone.
        lengths: Each of the mask's series' own number of steps; what follows is not counted.
        sample_indices: Select from the mask, and from the attributions unless those already have
            the selection's size.
        dim_indices: The same for channels.
        data_format: `channels_last` for `(N, T, C)`. A dataset brings its own.
        validate: If False, values go unchecked and the call never waits for the device.

    Examples:
        >>> auc_pr_score([[0.9, 0.1, 0.8, 0.2]], [[1, 0, 1, 0]], normalize=True).item()
        1.0
    """
    ties = choose("ties", ties, get_args(Ties))  # type: ignore[assignment]
    return score(localisation.auc_pr, **locals())


def average_precision_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Mean precision at the masked points, as in scikit-learn. Normalised: (AP - p) / (1 - p)."""
    return score(localisation.average_precision, **locals())


auprc = average_precision_score  # as papers on time series call it


def aup(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Area under the precision of s >= v against v, for the map s scaled to [0, 1].

    It is Crabbe and van der Schaar's (2021), by trapezoids. A constant map has no area.
    """
    return score(localisation.aup, **locals())


def aur(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Area under the recall of s >= v against v, for the map s scaled to [0, 1].

    It is Crabbe and van der Schaar's (2021), by trapezoids. A constant map has no area.
    """
    return score(localisation.aur, **locals())


def auc_roc_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    normalize: bool = False,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Chance that a masked point outranks an unmasked one, ties half. Normalised: 2 AUC - 1."""
    return score(localisation.auc_roc, **locals())


def selectivity(
    attributions: TensorLike,
    mask: MaskLike,
    decoy_mask: MaskLike | None = None,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """2 AUC - 1 of the feature's points against the decoy's, ties half. NaN without a decoy.

    It is 1 if the feature outranks the decoy throughout, and 0 for a map that cannot tell them
    apart. A dataset as `mask` brings its own decoys.

    Examples:
        >>> selectivity([[0.9, 0.1, 0.5, 1.0]], [[1, 1, 0, 0]], [[0, 0, 1, 0]]).item()
        0.0
    """
    if decoy_mask is None:
        if not is_dataset(mask):
            raise TypeError("decoy_mask: expected the decoys' mask, or a dataset as `mask`")
        decoy_mask = mask
    return score(localisation.selectivity, **locals())


def relevance_mass_accuracy(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Share of the absolute attribution inside the mask (Arras et al., 2022). Zeros score p.

    Examples:
        >>> relevance_mass_accuracy([[3.0, -1.0]], [[1, 0]]).item()
        0.75
    """
    return score(localisation.rma, **locals())


def relevance_rank_accuracy(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Share of the top P points inside the mask, averaged over tie orders (Arras et al., 2022)."""
    return score(localisation.rra, **locals())


def pointing_game(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Share of the maxima inside the mask (Zhang et al., 2018)."""
    return score(localisation.pointing_game, **locals())


def nac_score(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    ground_truth_only: bool = True,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Mean z-score inside the mask, or outside it with `ground_truth_only=False`."""
    return score(localisation.nac, **locals())


def mean_absolute_error(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Mean absolute difference between the map, taken as given, and the 0/1 mask."""
    return score(localisation.mae, **locals())


def mean_squared_error(
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Mean squared difference between the map, taken as given, and the 0/1 mask."""
    return score(localisation.mse, **locals())


def sparseness(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Gini index of the absolute map: 0 if it is even, and near 1 if it is one point.

    Examples:
        >>> sparseness([[0.0, 0.0, 0.0, -2.0]]).item()
        0.75
    """
    return score_alone(sparsity.sparseness, attributions, average, lengths, data_format)


def complexity(
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Entropy of the absolute map's shares, in nats: log n if it is even. Lower is better."""
    return score_alone(sparsity.complexity, attributions, average, lengths, data_format)
