"""Metrics that replace points and watch the model."""

import dataclasses
import math
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from xts_torch.data.adapter import MaskLike
from xts_torch.fills import FILLS, Fill, parse_fill
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.exporting import export, metric, with_options
from xts_torch.metrics.registry import EXPORTED, FILL_NEEDS, METRICS
from xts_torch.metrics.with_model import (
    check_budget,
    for_each_block,
    in_order,
    with_model,
    with_model_and_mask,
)
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.predictor import Model, as_predictor
from xts_torch.support.docstrings import forwards_to, shares_arguments
from xts_torch.support.indexing import to_steps
from xts_torch.support.schema import Count, Index, NonNegative, validated_by
from xts_torch.support.tensors import TensorLike

Fraction = Annotated[NonNegative, Field(le=1)]
Perturbation = Annotated[Fill, validated_by(parse_fill)]

MODEL = frozenset(["model"])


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


def _of_target(e: Explained, scores: Tensor) -> Tensor:
    """Pick the target's column of `(orders, N, S, K)`."""
    return scores.take_along_dim(e.target.view(1, -1, 1, 1), -1).squeeze(-1)


def _curves(
    e: Explained,
    *,
    perturbation: Perturbation = "zero",
    n_points: Index | None = None,
    fraction: Fraction | None = None,
    step_size: Count = 1,
) -> PerturbationCurves:
    """Compute the two curves behind `degradation_score`, from the clean series on.

    Args:
        perturbation: What replaces a point: a fill's name, a number, a tensor or a function of x.
        n_points: m, the number of points to replace. By default it is the size of each sample's
            mask, or half of its points if there is no mask.
        fraction: m as a share of a sample's points.
        step_size: Run the model after every so many points, and after the last one.

    Returns:
        The curves `morf` and `lerf`, and `n_points` at each of their steps; all are `(N, S)`.
        A curve holds the target's probability, or in a regression |f(x) - f(perturbed x)|.
    """
    total = e.x[0].numel()
    chosen = n_points if fraction is None else to_steps(fraction, total)
    if chosen is None and e.mask is not None:
        budgets = e.mask.sum((1, 2))
    else:  # a padded series may have fewer points than were asked for
        budgets = torch.full_like(e.target, total // 2 if chosen is None else min(chosen, total))
    steps = torch.arange(math.ceil(int(budgets.max()) / step_size) + 1, device=budgets.device)
    counts = torch.minimum(steps * step_size, budgets[:, None])
    own = _of_target(e, e.scores_after(counts, perturbation))
    own[..., 1:] = own[..., 1:].where(counts.diff(dim=1) > 0, torch.nan)  # past a sample's budget
    return PerturbationCurves(own[0], own[1], counts)


@shares_arguments(with_model_and_mask)
@forwards_to(for_each_block)
def _joined_curves(
    formula: "partial[Any]",
    /,
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    **keywords: Any,
) -> PerturbationCurves:
    """Join the curves of all blocks. A sample with fewer steps is continued with NaN."""
    kind = output_kind(as_predictor(model, keywords.get("output", "logits")).output)

    def stacked(e: Explained, **options: Any) -> Tensor:
        morf, lerf, n_points = formula.func(e, **options)
        return torch.stack([kind.curve(morf), kind.curve(lerf), n_points.to(morf)], 1)

    parts = for_each_block(
        partial(stacked, **formula.keywords), model, x, attributions, mask, **keywords
    )
    width = max(curves.shape[2] for _, curves in parts)
    pad = partial(torch.nn.functional.pad, value=torch.nan)
    morf, lerf, n_points = in_order(
        [(rows, pad(c, (0, width - c.shape[2]))) for rows, c in parts]
    ).unbind(1)
    return PerturbationCurves(morf, lerf, n_points.nan_to_num().round().long().cummax(1).values)


perturbation_curves = export(_joined_curves, _curves, name="perturbation_curves")


@metric(with_model_and_mask, needs=MODEL, bounds=(-1, 1), check=check_budget, listed=False)
@shares_arguments(_curves, result=False)
def degradation_score(
    e: Explained,
    *,
    perturbation: Perturbation = "zero",
    n_points: Index | None = None,
    fraction: Fraction | None = None,
    step_size: Count = 1,
) -> Tensor:
    """How much more the model suffers when the most relevant points go first (Schulz et al., 2020).

    MoRF_i is the target's probability with the i most relevant points replaced, and LeRF_i with the
    i least relevant. The score is the mean of LeRF_i - MoRF_i over i = 1..m. It runs from -1 to 1,
    and is NaN for m = 0. In a regression the curves are |f(x) - f(perturbed x)|, and the score is
    the mean of MoRF_i - LeRF_i, in the output's units.

    Examples:
        >>> first_step = lambda x: x[:, 0, 0]
        >>> x, attributions = torch.tensor([[[9.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])
        >>> round(degradation_score(first_step, x, attributions).item(), 3)
        0.5
    """
    morf, lerf, counts = _curves(
        e, perturbation=perturbation, n_points=n_points, fraction=fraction, step_size=step_size
    )
    gaps = e.change(morf[:, :1], morf[:, 1:]) - e.change(lerf[:, :1], lerf[:, 1:])
    return (gaps.nan_to_num() * counts.diff(dim=1)).sum(1) / counts[:, -1]


for _fill in FILLS:
    _summary = f"The degradation score, with points replaced by the fill `{_fill}`."
    (EXPORTED if _fill == "donor" else METRICS)[f"ds_{_fill}"] = dataclasses.replace(
        with_options(
            EXPORTED["degradation_score"], f"ds_{_fill}", _summary, hidden=True, perturbation=_fill
        ),
        needs=MODEL | {FILL_NEEDS.get(_fill, "model")},
        fill=_fill,
    )


def _drop(e: Explained, fill: Fill, share: float, order: str) -> Tensor:
    counts = torch.arange(2, device=e.x.device) * to_steps(share, e.x[0].numel())
    [scores] = _of_target(e, e.scores_after(counts, fill, [order]))
    return e.change(*scores.T)


@metric(with_model, needs=MODEL, bounds=(-1, 1))
@shares_arguments(_curves, result=False)
def comprehensiveness(
    e: Explained, *, fraction: Fraction = 0.2, perturbation: Perturbation = "zero"
) -> Tensor:
    """The drop in probability when the most relevant points are replaced.

    In a regression it is the absolute change of the output. From DeYoung et al. (2020).

    Args:
        fraction: The share of the points to replace. Their number is rounded down.
    """
    return _drop(e, perturbation, fraction, "morf")


@metric(with_model, needs=MODEL, higher_is_better=False, bounds=(-1, 1))
@shares_arguments(_curves, result=False)
def sufficiency(
    e: Explained, *, fraction: Fraction = 0.2, perturbation: Perturbation = "zero"
) -> Tensor:
    """The drop in probability when all but the most relevant points are replaced.

    Lower is better. In a regression it is the absolute change of the output. From DeYoung et al.
    (2020).

    Args:
        fraction: The share of the points to keep. The number that is replaced is rounded down.
    """
    return _drop(e, perturbation, 1 - fraction, "lerf")


def _path_length(e: Explained, fill: Fill, share: float, order: str) -> Tensor:
    counts = torch.arange(to_steps(share, e.x[0].numel()) + 1, device=e.x.device)
    [scores] = e.scores_after(counts, fill, [order], absolute=True)
    length: Tensor = scores.diff(dim=1).abs().mean(-1).sum(1)
    return length


@metric(with_model, needs=MODEL, bounds=(0, math.inf))
@shares_arguments(comprehensiveness, result=False)
def cpd(e: Explained, *, fraction: Fraction = 0.1, perturbation: Perturbation = "zero") -> Tensor:
    """The summed change in the probabilities, as the largest points are replaced one by one.

    This is the cumulative prediction difference of Jang, Kim and Yang (2025). Points are ordered by
    their absolute attribution, and each change is a mean over the classes.
    """
    return _path_length(e, perturbation, fraction, "morf")


@metric(with_model, needs=MODEL, higher_is_better=False, bounds=(0, math.inf))
@shares_arguments(comprehensiveness, result=False)
def cpp(e: Explained, *, fraction: Fraction = 0.1, perturbation: Perturbation = "zero") -> Tensor:
    """The summed change in the probabilities, as the smallest points are replaced one by one.

    This is the cumulative prediction preservation, the counterpart of `cpd`. Lower is better.
    """
    return _path_length(e, perturbation, fraction, "lerf")
