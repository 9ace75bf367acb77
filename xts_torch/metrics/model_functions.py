"""The metrics that run a model, as functions."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from xts_torch.data.adapter import MaskLike
from xts_torch.fills import Fill
from xts_torch.metrics import perturbation as family
from xts_torch.metrics.perturbation import PerturbationCurves
from xts_torch.metrics.scoring import Mean, averaged
from xts_torch.metrics.with_model import for_each_block, in_order
from xts_torch.predict.predictor import Model
from xts_torch.support.schema import parse, parse_options
from xts_torch.support.tensors import TensorLike


def _validate_inputs(
    work: Callable[..., Any], arguments: dict[str, Any]
) -> list[tuple[Tensor, Any]]:
    budget = {name: arguments.pop(name) for name in ("n_points", "fraction", "step_size")}
    options = parse_options(family.degradation_curves, budget)
    return for_each_block(
        lambda e, fill: work(e, fill, **options),
        lambda total: family.check_budget(options, total),
        **arguments,
    )


def degradation_score(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    mask: MaskLike | None = None,
    *,
    average: Mean = "macro",
    target: TensorLike | None = None,
    perturbation: Fill = "zero",
    n_points: int | None = None,
    fraction: float | None = None,
    step_size: int = 1,
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Mean over i = 1..m of LeRF_i - MoRF_i (Schulz et al., 2020); from -1 to 1, NaN for m = 0.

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

    Examples:
        >>> first_step = lambda x: x[:, 0, 0]
        >>> x, attributions = torch.tensor([[[9.0, 1.0]]]), torch.tensor([[[1.0, 0.0]]])
        >>> round(degradation_score(first_step, x, attributions).item(), 3)
        0.5
    """
    arguments = dict(locals())
    del arguments["average"]
    return averaged(in_order(_validate_inputs(family.degradation, arguments)), average)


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
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> PerturbationCurves:
    """Return the MoRF and LeRF curves behind `degradation_score`, step 0 included."""
    parts = _validate_inputs(family.degradation_curves, dict(locals()))
    width = max(curves.n_points.shape[1] for _, curves in parts)

    def widen(curve: Tensor) -> Tensor:
        last = curve[:, -1:].expand(-1, width - curve.shape[1])
        return torch.cat([curve, last * torch.nan if curve.is_floating_point() else last], 1)

    fields = ([(rows, widen(curves[k])) for rows, curves in parts] for k in range(3))
    return PerturbationCurves(*map(in_order, fields))


def _at_one_share(
    metric: Callable[..., Tensor], average: Mean, fraction: float, **arguments: Any
) -> Tensor:
    share = parse(family.Fraction, fraction, "fraction")
    parts = for_each_block(
        lambda e, fill: metric(e, fraction=share, perturbation=fill), lambda _: None, **arguments
    )
    return averaged(in_order(parts), average)


def comprehensiveness(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    target: TensorLike | None = None,
    fraction: float = 0.2,
    perturbation: Fill = "zero",
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """p(x) - p(x with the top floor(`fraction` n) points replaced) (DeYoung et al., 2020).

    In a regression it is the distance between the two outputs.
    The keywords are those of `degradation_score`.
    """
    return _at_one_share(family.comprehensiveness, **locals())


def sufficiency(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    target: TensorLike | None = None,
    fraction: float = 0.2,
    perturbation: Fill = "zero",
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """p(x) - p(x with the bottom floor((1 - `fraction`) n) points replaced). Lower is better.

    In a regression it is the distance between the two outputs.
    The keywords are those of `degradation_score`.
    """
    return _at_one_share(family.sufficiency, **locals())


def cpd(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    target: TensorLike | None = None,
    fraction: float = 0.1,
    perturbation: Fill = "zero",
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Cumulative prediction difference (Jang, Kim and Yang, 2025).

    The floor(`fraction` n) points of largest absolute attribution are replaced one by one, and the
    mean absolute change in the classes' probabilities is summed.
    The keywords are those of `degradation_score`.
    """
    return _at_one_share(family.cpd, **locals())


def cpp(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    target: TensorLike | None = None,
    fraction: float = 0.1,
    perturbation: Fill = "zero",
    lengths: TensorLike | None = None,
    output: str = "logits",
    seed: int = 0,
    sample_ids: TensorLike | None = None,
    batch_size: int | None = None,
    data_format: str | None = None,
) -> Tensor:
    """Cumulative prediction preservation: `cpd` with the smallest first. Lower is better.

    The keywords are those of `degradation_score`.
    """
    return _at_one_share(family.cpp, **locals())
