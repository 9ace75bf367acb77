"""Metrics that replace points and watch the model: the degradation score (Schulz et al., 2020)."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import torch
from pydantic import Field
from torch import Tensor

from xts_torch.data.truth import MaskLike
from xts_torch.fills import FILLS, Fill
from xts_torch.metrics.curves import LEAST_FIRST, MOST_FIRST, scores_along, steps_to
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.registry import register_metric
from xts_torch.metrics.with_model import for_each_block, in_order
from xts_torch.predict.predictor import Model, Output
from xts_torch.support.errors import DefinitionError, choose
from xts_torch.support.indexing import to_steps
from xts_torch.support.schema import Count, Index, NonNegative, parse_options
from xts_torch.support.tensors import TensorLike

Fraction = Annotated[NonNegative, Field(le=1)]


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


def _check_budget(options: Mapping[str, Any], total: int) -> None:
    n_points = options["n_points"]
    if n_points is not None and options["fraction"] is not None:
        raise DefinitionError("expected n_points or fraction, got both")
    if n_points is not None and n_points > total:
        raise DefinitionError(f"expected at most the {total} points, got {n_points}", ("n_points",))


def _curves(
    e: Explained,
    fill: Fill,
    *,
    n_points: Index | None = None,
    fraction: Fraction | None = None,
    step_size: Count = 1,
) -> PerturbationCurves:
    total = e.x[0].numel()
    chosen = n_points if fraction is None else to_steps(fraction, total)
    if chosen is None and e.mask is not None:
        budgets = e.mask.sum((1, 2))
    else:  # a padded series may have fewer points than were asked for
        budgets = torch.full_like(e.target, total // 2 if chosen is None else min(chosen, total))
    counts = steps_to(budgets, step_size)
    scores = scores_along(e, fill, counts, MOST_FIRST, LEAST_FIRST)
    own = scores.take_along_dim(e.target.view(1, -1, 1, 1), -1).squeeze(-1)
    if e._context.outputs.model.regression:
        own = (own - own[..., :1]).abs()
    own[..., 1:] = own[..., 1:].where(counts.diff(dim=1) > 0, torch.nan)  # past a sample's budget
    return PerturbationCurves(own[0], own[1], counts)


def _degradation(e: Explained, fill: Fill, **options: Any) -> Tensor:
    morf, lerf, n_points = _curves(e, fill, **options)
    gaps = morf - lerf if e._context.outputs.model.regression else lerf - morf
    return (gaps[:, 1:].nan_to_num() * n_points.diff(dim=1)).sum(1) / n_points[:, -1]


def _declare(fill: str) -> None:
    def metric(
        e: Explained,
        *,
        n_points: Index | None = None,
        fraction: Fraction | None = None,
        step_size: Count = 1,
    ) -> Tensor:
        return _degradation(e, fill, n_points=n_points, fraction=fraction, step_size=step_size)

    metric.__doc__ = f"The degradation score under the fill `{fill}`."
    register_metric(
        name=f"ds_{fill}",
        needs=("model", "twin") if fill == "background" else ("model",),
        bounds=(-1, 1),
        cropped=True,
        check=_check_budget,
    )(metric)


for _fill in FILLS:
    _declare(_fill)


def _at_the_door(work: Callable[..., Any], arguments: dict[str, Any]) -> list[tuple[Tensor, Any]]:
    budget = {name: arguments.pop(name) for name in ("n_points", "fraction", "step_size")}
    options = parse_options(_curves, budget)
    return for_each_block(
        lambda e, fill: work(e, fill, **options),
        lambda total: _check_budget(options, total),
        **arguments,
    )


def degradation_score(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    average: Literal["macro", "per_sample"] | None = "macro",
    target: TensorLike | None = None,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    lengths: TensorLike | None = None,
    output: Output = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Mean over i = 1..m of LeRF_i - MoRF_i; from -1 to 1, and NaN for m = 0.

    LeRF_i is the target's probability with the i least relevant points replaced, MoRF_i with the
    i most relevant. In a regression they are |f(x) - f(perturbed x)|, and the score is MoRF less
    LeRF, in the output's units.

    Args:
        target: The class to follow; by default the one predicted on the clean input.
        perturbation: A fill's name, a number, a tensor or a function of x.
        n_points: m. By default each sample's mask size, or half its points without a mask.
        fraction: m as a share of a sample's points.
        step_size: Evaluate every so many points, and m itself.
        lengths: Each series' own number of steps; the padding after them is left alone.
        output: `probabilities` or `regression`, if the model does not return logits.
        seed: With `sample_ids` (by default 0..N-1), it keys the order of ties and the random fills.
        batch_size: The cap on rows in one forward pass. Scores do not depend on it.
        data_format: `channels_last` for `(N, T, C)`. A dataset brings its own.

    >>> first_step = lambda x: x[:, 0, 0]
    >>> x, attributions = torch.tensor([[[9.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])
    >>> round(degradation_score(first_step, x, attributions).item(), 3)
    0.5
    """
    arguments = dict(locals())
    if arguments.pop("average") is not None:
        average = choose("average", average, ("macro", "per_sample"))  # type: ignore[assignment]
    scores = in_order(_at_the_door(_degradation, arguments))
    return scores.nanmean() if average == "macro" else scores


def perturbation_curves(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    target: TensorLike | None = None,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    lengths: TensorLike | None = None,
    output: Output = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> PerturbationCurves:
    """Return the MoRF and LeRF curves behind `degradation_score`, step 0 included."""
    parts = _at_the_door(_curves, dict(locals()))
    width = max(curves.n_points.shape[1] for _, curves in parts)

    def widen(curve: Tensor) -> Tensor:
        last = curve[:, -1:].expand(-1, width - curve.shape[1])
        return torch.cat([curve, last * torch.nan if curve.is_floating_point() else last], 1)

    fields = ([(rows, widen(curves[k])) for rows, curves in parts] for k in range(3))
    return PerturbationCurves(*map(in_order, fields))
