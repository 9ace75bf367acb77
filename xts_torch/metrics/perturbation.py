"""Metrics that replace points and watch the model.

The public functions come first. Their formulas, such as `cpd_of`, also serve `compare`.
"""

import math
from typing import Annotated, NamedTuple

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.core.fills import Fill, is_named, parse_fill
from xts_torch.core.schema import Count, Index, NonNegative, validated_by
from xts_torch.core.tensors import TensorLike, to_steps
from xts_torch.data.reading import MaskLike
from xts_torch.metrics.explained import (
    Explained,
    ModelOptions,
    shows_model_options,
    target_scores,
    with_model,
)
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.predictor import Model

Fraction = Annotated[NonNegative, Field(le=1)]
Perturbation = Annotated[Fill, validated_by(parse_fill)]
_N_SIZES = 10


class PerturbationCurves(NamedTuple):
    """The target's probability as points are replaced. Fields are `(N, S)`; column 0 is clean.

    In a regression the curves are |f(x) - f(perturbed x)|.

    Attributes:
        morf: Most relevant points first. NaN past a sample's own last step.
        lerf: Least relevant points first.
        n_points: How many points are replaced at each step.
    """

    morf: Tensor
    lerf: Tensor
    n_points: Tensor


@shows_model_options
def degradation_score(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    **options: Unpack[ModelOptions],
) -> Tensor:
    """How much more the model suffers when the most relevant points go first (Schulz et al., 2020).

    MoRF_i is the target's probability with the i most relevant points replaced, and LeRF_i with the
    i least relevant. The score is the mean of LeRF_i - MoRF_i over i = 1..m. It runs from -1 to 1,
    and is NaN for m = 0. In a regression the curves are |f(x) - f(perturbed x)|, and the score is
    the mean of MoRF_i - LeRF_i, in the output's units.

    Args:
        perturbation: The baseline that replaces a point: a name, a number, a tensor or a function
            of x.
        n_points: m, the number of points to replace. By default it is the size of each sample's
            mask, or half of its points if that is empty or there is none.
        fraction: m as a share of a sample's points.
        step_size: Run the model after every so many points, and after the last one.

    Examples:
        >>> first_step = lambda x: x[:, 0, 0]
        >>> x, attributions = torch.tensor([[[9.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])
        >>> round(degradation_score(first_step, x, attributions).item(), 3)
        0.5
    """
    budget = {"n_points": n_points, "fraction": fraction, "step_size": step_size}
    own = {"perturbation": perturbation, **budget}
    return with_model(degradation_of, own, model, x, attributions, mask, **options)


@shows_model_options
def perturbation_curves(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    **options: Unpack[ModelOptions],
) -> PerturbationCurves:
    """Compute the two curves behind `degradation_score`, which describes the arguments."""
    budget = {"n_points": n_points, "fraction": fraction, "step_size": step_size}
    own = {"perturbation": perturbation, **budget}
    options["average"] = None
    stacked = with_model(_padded_curves, own, model, x, attributions, mask, **options)
    width = int(stacked[:, 2].isfinite().sum(1).max())
    morf, lerf, counts = stacked[..., :width].unbind(1)
    return PerturbationCurves(morf, lerf, counts.nan_to_num().round().long().cummax(1).values)


@shows_model_options
def comprehensiveness(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    fraction: float = 0.2,
    perturbation: Fill = "zero",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The drop in probability when the most relevant points are replaced.

    In a regression it is the absolute change of the output. From DeYoung et al. (2020).

    Args:
        fraction: The share of the points to replace. Their number is rounded down.
    """
    own = {"fraction": fraction, "perturbation": perturbation}
    return with_model(comprehensiveness_of, own, model, x, attributions, **options)


@shows_model_options
def sufficiency(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    fraction: float = 0.2,
    perturbation: Fill = "zero",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The drop in probability when all but the most relevant points are replaced.

    Lower is better. In a regression it is the absolute change of the output. From DeYoung et al.
    (2020).

    Args:
        fraction: The share of the points to keep. The number that is replaced is rounded down.
    """
    own = {"fraction": fraction, "perturbation": perturbation}
    return with_model(sufficiency_of, own, model, x, attributions, **options)


@shows_model_options
def cpd(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    fraction: float = 0.1,
    perturbation: Fill = "zero",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The summed change in the probabilities, as the largest points are replaced one by one.

    This is the cumulative prediction difference of Jang, Kim and Yang (2025). Points are ordered by
    their absolute attribution, and each change is a mean over the classes.
    """
    own = {"fraction": fraction, "perturbation": perturbation}
    return with_model(cpd_of, own, model, x, attributions, **options)


@shows_model_options
def cpp(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    fraction: float = 0.1,
    perturbation: Fill = "zero",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """The summed change in the probabilities, as the smallest points are replaced one by one.

    This is the cumulative prediction preservation, the counterpart of `cpd`. Lower is better.
    """
    own = {"fraction": fraction, "perturbation": perturbation}
    return with_model(cpp_of, own, model, x, attributions, **options)


def degradation_of(
    e: Explained,
    *,
    perturbation: Perturbation,
    n_points: Index | None,
    fraction: Fraction | None,
    step_size: Count,
) -> Tensor:
    morf, lerf, counts = _curves(e, perturbation, n_points, fraction, step_size)
    gaps = e.change(morf[:, :1], morf[:, 1:]) - e.change(lerf[:, :1], lerf[:, 1:])
    return (gaps.nan_to_num() * counts.diff(dim=1)).sum(1) / counts[:, -1]


def comprehensiveness_of(e: Explained, *, fraction: Fraction, perturbation: Perturbation) -> Tensor:
    return _drop(e, perturbation, fraction, "morf")


def sufficiency_of(e: Explained, *, fraction: Fraction, perturbation: Perturbation) -> Tensor:
    return _drop(e, perturbation, 1 - fraction, "lerf")


def cpd_of(e: Explained, *, fraction: Fraction, perturbation: Perturbation) -> Tensor:
    return _path_length(e, perturbation, fraction, "morf")


def cpp_of(e: Explained, *, fraction: Fraction, perturbation: Perturbation) -> Tensor:
    return _path_length(e, perturbation, fraction, "lerf")


def _of_target(e: Explained, scores: Tensor) -> Tensor:
    """Pick the target's column of `(orders, N, S, K)`."""
    return scores.take_along_dim(e.target.view(1, -1, 1, 1), -1).squeeze(-1)


def _curves(
    e: Explained, fill: Fill, n_points: int | None, fraction: float | None, step_size: int
) -> PerturbationCurves:
    total = e.x[0].numel()
    chosen = n_points if fraction is None else to_steps(fraction, total)
    # A padded series may have fewer points than were asked for.
    budgets = torch.full_like(e.target, total // 2 if chosen is None else min(chosen, total))
    if chosen is None and e.mask is not None:
        budgets = (sizes := e.mask.sum((1, 2))).where(sizes > 0, budgets)
    steps = torch.arange(math.ceil(int(budgets.max()) / step_size) + 1, device=budgets.device)
    counts = torch.minimum(steps * step_size, budgets[:, None])
    own = _of_target(e, e.scores_after(counts, fill))
    own[..., 1:] = own[..., 1:].where(counts.diff(dim=1) > 0, torch.nan)  # past a sample's budget
    return PerturbationCurves(own[0], own[1], counts)


def _padded_curves(
    e: Explained,
    *,
    perturbation: Perturbation,
    n_points: Index | None,
    fraction: Fraction | None,
    step_size: Count,
) -> Tensor:
    """Return `(N, 3, S)`, continued with NaN to the most steps that any sample can have."""
    morf, lerf, counts = _curves(e, perturbation, n_points, fraction, step_size)
    kind = e._context.outputs.model.kind
    n_points_at_most = e._context.batch.x[0].numel()
    stacked = torch.stack([kind.curve(morf), kind.curve(lerf), counts.to(morf)], 1)
    spare = math.ceil(n_points_at_most / step_size) + 1 - stacked.shape[2]
    return torch.nn.functional.pad(stacked, (0, spare), value=torch.nan)


def _drop(e: Explained, fill: Fill, share: float, order: str) -> Tensor:
    counts = torch.arange(2, device=e.x.device) * to_steps(share, e.x[0].numel())
    [scores] = _of_target(e, e.scores_after(counts, fill, [order]))
    return e.change(*scores.T)


def _path_length(e: Explained, fill: Fill, share: float, order: str) -> Tensor:
    counts = torch.arange(to_steps(share, e.x[0].numel()) + 1, device=e.x.device)
    [scores] = e.scores_after(counts, fill, [order], absolute=True)
    length: Tensor = scores.diff(dim=1).abs().mean(-1).sum(1)
    return length


@shows_model_options
def faithfulness(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    perturbation: Fill = "donor",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """How much more of the model's answer lies in a map's highest points than in its lowest.

    A set of points is swapped between the series and a donor. Its effect is the target's
    probability for the donor with the set, less that for the series without it, halved. The score
    is the effect of the highest points less that of the lowest, as a mean over ten sizes of set,
    from one point to half of them. Larger sets are made of short runs of steps, so that a smooth
    series stays smooth. A map that knows nothing scores 0 on average.

    A real-valued output takes the place of the probability, with the sign that puts the series
    above its donor.

    Args:
        perturbation: What the points are swapped with: `"donor"`, or any other baseline.

    Examples:
        >>> x = torch.tensor([[[9.0, 1.0]], [[-9.0, 2.0]]])
        >>> first_step = lambda x: x[:, 0, 0]
        >>> round(faithfulness(first_step, x, [[[1, 0]], [[1, 0]]]).item(), 2)
        1.0
    """
    own = {"perturbation": perturbation}
    return with_model(faithfulness_of, own, model, x, attributions, each_donor=False, **options)


def faithfulness_of(e: Explained, *, perturbation: Perturbation) -> Tensor:
    context = e._context
    model = e._context.outputs.model
    spaced = np.geomspace(1, max(1, e.x[0].numel() / 2), _N_SIZES)
    sizes = sorted({round(size) for size in spaced.tolist()})
    batches = context.batch.per_donor() if is_named(perturbation, "donor") else [context.batch]
    total = torch.zeros_like(e.x[:, 0, 0])
    for turn, batch in enumerate(batches[: len(sizes)]):
        other = batch.fill(perturbation, context.seed, "fill")[..., : e.x.shape[-1]]
        outputs = BatchModel(model, batch.filled_by(perturbation, "fill"))
        sets = (end for size in sizes[turn :: len(batches)] for end in _extremes(e, size))
        swapped = outputs.swapped(e.x, other, sets, model.rows)
        without, alone = (target_scores(e, part.transpose(0, 1)) for part in swapped)
        effects = (alone - without) / 2
        gaps = (effects[:, ::2] - effects[:, 1::2]).sum(1)
        if not model.kind.has_classes:
            assert batch.clean is not None
            gaps = gaps * (batch.clean - outputs.in_passes(other))[:, 0].sign()
        total = total + gaps
    return total / len(sizes)


def _extremes(e: Explained, size: int) -> tuple[Tensor, Tensor]:
    """Mark about `size` points in the segments where the map is highest, and likewise lowest."""
    n, n_channels, n_steps = e.x.shape
    n_segments = n_steps // max(1, min(size // 4, n_steps // 12))  # in a channel
    means = _segment_means(e.attributions.to(e.x), n_segments).flatten(1)
    shuffle = e.noise("cell ties", size).flatten(1)[:, : means.shape[1]].argsort(dim=1, stable=True)
    order = shuffle.gather(1, means.gather(1, shuffle).argsort(dim=1, descending=True, stable=True))
    segment = torch.arange(n_steps, device=e.x.device) * n_segments // n_steps
    ranks = order.argsort(dim=1).view(n, n_channels, n_segments)[..., segment]
    count = max(1, round(size * n_segments / n_steps))
    return ranks < count, ranks >= n_channels * n_segments - count


def _segment_means(maps: Tensor, n_segments: int) -> Tensor:
    """Return `(N, C, segments)`. Each mean starts from its first value, so equal ones tie."""
    n_steps = maps.shape[-1]
    edges = -(-torch.arange(n_segments + 1, device=maps.device) * n_steps // n_segments)
    steps = edges[:-1, None] + torch.arange(-(-n_steps // n_segments), device=maps.device)
    values = maps[..., steps.where(steps < edges[1:, None], edges[:-1, None])]
    return values[..., 0] + (values - values[..., :1]).sum(-1) / edges.diff()
