"""Metrics that replace points and watch the model."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from xts_torch.fills import FILLS, Fill, parse_fill
from xts_torch.metrics.curves import LEAST_FIRST, MOST_FIRST, scores_along, steps_to
from xts_torch.metrics.explained import Explained, absolute
from xts_torch.metrics.registry import register_metric
from xts_torch.support.errors import DefinitionError
from xts_torch.support.indexing import to_steps
from xts_torch.support.schema import Count, Index, NonNegative, validated_by

Fraction = Annotated[NonNegative, Field(le=1)]
Perturbation = Annotated[Any, validated_by(parse_fill)]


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


def check_budget(options: Mapping[str, Any], total: int) -> None:
    """Refuse a number of points that cannot be replaced."""
    n_points = options["n_points"]
    if n_points is not None and options["fraction"] is not None:
        raise DefinitionError("expected n_points or fraction, got both")
    if n_points is not None and n_points > total:
        raise DefinitionError(f"expected at most the {total} points, got {n_points}", ("n_points",))


def degradation_curves(
    e: Explained,
    fill: Fill,
    *,
    n_points: Index | None = None,
    fraction: Fraction | None = None,
    step_size: Count = 1,
) -> PerturbationCurves:
    """Return both curves, as far as each sample's budget."""
    total = e.x[0].numel()
    chosen = n_points if fraction is None else to_steps(fraction, total)
    if chosen is None and e.mask is not None:
        budgets = e.mask.sum((1, 2))
    else:  # a padded series may have fewer points than were asked for
        budgets = torch.full_like(e.target, total // 2 if chosen is None else min(chosen, total))
    counts = steps_to(budgets, step_size)
    scores = scores_along(e, fill, counts, MOST_FIRST, LEAST_FIRST)
    own = scores.take_along_dim(e.target.view(1, -1, 1, 1), -1).squeeze(-1)
    own = e._context.outputs.model.kind.curve(own)
    own[..., 1:] = own[..., 1:].where(counts.diff(dim=1) > 0, torch.nan)  # past a sample's budget
    return PerturbationCurves(own[0], own[1], counts)


def degradation(e: Explained, fill: Fill, **options: Any) -> Tensor:
    """Return the mean gap between the curves, each step weighted by the points it adds."""
    morf, lerf, n_points = degradation_curves(e, fill, **options)
    gaps = lerf - morf if e._context.outputs.model.kind.has_classes else morf - lerf
    return (gaps[:, 1:].nan_to_num() * n_points.diff(dim=1)).sum(1) / n_points[:, -1]


def _declare(fill: str) -> None:
    def metric(
        e: Explained,
        *,
        n_points: Index | None = None,
        fraction: Fraction | None = None,
        step_size: Count = 1,
    ) -> Tensor:
        return degradation(e, fill, n_points=n_points, fraction=fraction, step_size=step_size)

    metric.__doc__ = f"The degradation score under the fill `{fill}`."
    register_metric(
        name=f"ds_{fill}",
        needs=("model", "twin") if fill == "background" else ("model",),
        bounds=(-1, 1),
        cropped=True,
        check=check_budget,
    )(metric)


for _fill in FILLS:
    _declare(_fill)


def _drop(e: Explained, fill: Fill, share: float, order: bool) -> Tensor:
    """Return p(x) less p(x with that share replaced); in a regression, their distance."""
    counts = torch.arange(2, device=e.x.device).expand(len(e.x), 2) * to_steps(
        share, e.x[0].numel()
    )
    before, after = (
        scores_along(e, fill, counts, order)[0]
        .take_along_dim(e.target.view(-1, 1, 1), -1)[..., 0]
        .T
    )
    return e._context.outputs.model.kind.change(before, after)


@register_metric(needs=("model",), bounds=(-1, 1), cropped=True)
def comprehensiveness(
    e: Explained, *, fraction: Fraction = 0.2, perturbation: Perturbation = "zero"
) -> Tensor:
    """The drop in probability as the top `fraction` of the points is replaced."""
    return _drop(e, perturbation, fraction, MOST_FIRST)


@register_metric(needs=("model",), higher_is_better=False, bounds=(-1, 1), cropped=True)
def sufficiency(
    e: Explained, *, fraction: Fraction = 0.2, perturbation: Perturbation = "zero"
) -> Tensor:
    """The drop in probability as all but the top `fraction` of the points is replaced."""
    return _drop(e, perturbation, 1 - fraction, LEAST_FIRST)


def _path_length(e: Explained, fill: Fill, share: float, order: bool) -> Tensor:
    counts = torch.arange(to_steps(share, e.x[0].numel()) + 1, device=e.x.device)
    [scores] = scores_along(absolute(e), fill, counts.expand(len(e.x), -1), order)
    length: Tensor = scores.diff(dim=1).abs().mean(-1).sum(1)
    return length


@register_metric(needs=("model",), bounds=(0, math.inf), cropped=True)
def cpd(e: Explained, *, fraction: Fraction = 0.1, perturbation: Perturbation = "zero") -> Tensor:
    """The summed change in the probabilities, as the largest points are replaced one by one."""
    return _path_length(e, perturbation, fraction, MOST_FIRST)


@register_metric(needs=("model",), higher_is_better=False, bounds=(0, math.inf), cropped=True)
def cpp(e: Explained, *, fraction: Fraction = 0.1, perturbation: Perturbation = "zero") -> Tensor:
    """The summed change in the probabilities, as the smallest points are replaced one by one."""
    return _path_length(e, perturbation, fraction, LEAST_FIRST)
