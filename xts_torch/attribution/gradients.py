"""Methods that differentiate the model."""

from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import captum.attr
import torch
from captum.attr._utils.approximation_methods import approximation_parameters
from torch import Tensor, nn

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, warn
from xts_torch.core.schema import Count, NonNegative, any_case
from xts_torch.core.tensors import HOST, require_memory

_Rule = Literal[
    "gausslegendre", "riemann_left", "riemann_right", "riemann_middle", "riemann_trapezoid"
]
_Statistic = Literal["smoothgrad", "smoothgrad_sq", "vargrad"]

_SENSITIVITY: dict[str, Any] = {"baseline": False, "signed": False, "per_unit": True}
_N_STEPS = 50
_MOST_CUTS = 40  # of a path, until its integral adds up
_CLOSE, _FAR = 0.05, 0.25  # shares of the change in output that a map may miss


def detached(result: object) -> Tensor:
    assert isinstance(result, Tensor)
    return result.detach()


def _gradient(inputs: AttributionInput, points: Tensor) -> Tensor:
    """Return the gradient of the target's output, at one or more copies of the samples."""
    points = points.detach().requires_grad_()
    outputs = inputs.outputs(points)
    targets = inputs.target.expand(len(points) // len(inputs.x), -1).reshape(-1, 1)
    chosen = torch.zeros_like(outputs).scatter_(1, targets, 1)
    return torch.autograd.grad(outputs, points, chosen)[0]


def baselines_of(inputs: AttributionInput, given: Tensor | None, n: int) -> Tensor:
    """Return `(B, N or 1, C, T)`: those that were given, or `n` draws of the input's fill."""
    if given is None:
        return inputs.draw_baselines(n)
    return given[:, None, :, : inputs.n_steps].to(inputs.x.dtype).to(inputs.x.device, copy=True)


@method(captum.attr.Saliency, gradients=True, **_SENSITIVITY)
def saliency(inputs: AttributionInput) -> Tensor:
    """The gradient."""
    return _gradient(inputs, inputs.x)


@method(captum.attr.InputXGradient, gradients=True, baseline=False)
def input_x_gradient(inputs: AttributionInput) -> Tensor:
    """The gradient times the input."""
    return inputs.x * _gradient(inputs, inputs.x)


def _check_steps(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    n = options["n_steps"] or _N_STEPS
    gauss = options["rule"] == "gausslegendre"
    # Gauss-Legendre points are the eigenvalues of an n x n matrix, which is copied once.
    cure = "Choose fewer" + (", or rule='riemann_middle'" if gauss else "")
    require_memory(16 * n * n if gauss else 128 * n, HOST, f"n_steps={n:,}", cure)


def _why_incomplete(inputs: AttributionInput) -> str:
    return (
        "integrated gradients do not add up to the change in the output, however fine the steps. "
        "The output may jump between the baseline and the series. Try another baseline, or use "
        "occlusion"
    )


@method(
    captum.attr.IntegratedGradients, check=_check_steps, gradients=True, why_nan=_why_incomplete
)
def integrated_gradients(
    inputs: AttributionInput,
    *,
    n_steps: Count | None = None,
    rule: Annotated[_Rule, any_case("rule", _Rule)] = "gausslegendre",
    multiply_by_inputs: bool = True,
) -> Tensor:
    """The gradient, integrated from the baseline to the input.

    By default that takes 50 steps, and more for a sample whose map does not yet add up to the
    change in the output. If it never does, that sample's map is NaN.
    """
    with torch.no_grad():
        ends = inputs.outputs.in_passes(torch.cat([inputs.x, inputs.baseline]), inputs.rows)
    after, before = ends.gather(1, inputs.target.repeat(2)[:, None]).view(2, -1)
    difference = inputs.x - inputs.baseline
    change: Tensor = after - before
    total = _integral(inputs, rule, n_steps or _N_STEPS)
    # The path may step round a baseline at which the model is undefined, and still be wrong.
    total = total.where(change.isfinite().view(-1, 1, 1), torch.nan)

    def misses(rows: slice, share: float) -> Tensor:
        maps = total[rows] * difference[rows]
        # A small change may be the sum of large ones, and the outputs are rounded.
        slack = 0.02 * maps.abs().sum((1, 2)) + 1e-5 * after[rows].abs() + 1e-6
        missing = (maps.sum((1, 2)) - change[rows]).abs()
        excess: Tensor = missing - share * change[rows].abs() - slack
        return excess

    must_add_up = not n_steps and inputs.model.predictor.check_gradient
    unfinished = (misses(slice(None), _CLOSE) > 0).nonzero()[:, 0].tolist() if must_add_up else []
    if n_steps and misses(slice(None), _FAR).nansum() > 0:
        warn(
            "incomplete",
            f"the n_steps={n_steps} that you chose miss the change in the output by over a "
            "quarter. Leave n_steps out, and integrated gradients take as many as the model needs",
        )
    for k in unfinished:
        row = slice(k, k + 1)
        for better in _refinements(inputs.select(row), rule):
            total[row] = better
            if misses(row, _CLOSE) <= 0:
                break
        if misses(row, _FAR) > 0:
            total[row] = torch.nan
    return total * difference if multiply_by_inputs else total


@method(gradients=True, fill="typical", why_nan=_why_incomplete)
def integrated_gradients_typical(inputs: AttributionInput) -> Tensor:
    """Integrated gradients from the baseline `typical`."""
    return integrated_gradients(inputs)


def _integral(
    inputs: AttributionInput, rule: str, n_steps: int, start: float = 0, stop: float = 1
) -> Tensor:
    """Integrate the gradient over a piece of the path, which runs from the baseline at 0 to 1."""
    weights, shares = (
        torch.tensor(find(n_steps), dtype=inputs.x.dtype, device="cpu").to(inputs.x.device)
        for find in approximation_parameters(rule)
    )
    weights = weights * (stop - start)
    shares = start + shares * (stop - start)
    difference = inputs.x - inputs.baseline
    total = torch.zeros_like(inputs.x)
    copies = max(1, inputs.model.widened(inputs.rows) // len(inputs.x))
    for weight, share in zip(weights.split(copies), shares.split(copies), strict=True):
        points = torch.addcmul(inputs.baseline, share.view(-1, 1, 1, 1), difference)
        gradients = _gradient(inputs, points.flatten(0, 1)).view_as(points)
        total += (weight.view(-1, 1, 1, 1) * gradients).sum(0)
    return total


def _refinements(inputs: AttributionInput, rule: str) -> Iterator[Tensor]:
    """Yield ever better integrals for one sample, by halving the piece that adds up worst.

    A recurrent network may change its answer within a thousandth of the path.
    """
    difference = inputs.x - inputs.baseline
    worst = (0.0, 1.0)
    integrals = {}
    errors = {}
    for _ in range(_MOST_CUTS):
        ends = worst[0], sum(worst) / 2, worst[1]
        with torch.no_grad():
            points = torch.cat([inputs.baseline + end * difference for end in ends])
            changes = inputs.outputs.in_passes(points, inputs.rows)[:, inputs.target[0]].diff()
        for piece, change in zip(pairwise(ends), changes, strict=True):
            integrals[piece] = _integral(inputs, rule, _N_STEPS, *piece)
            errors[piece] = float(((integrals[piece] * difference).sum() - change).abs())
        yield torch.stack(list(integrals.values())).sum(0)
        worst = max(errors, key=errors.__getitem__)
        del integrals[worst], errors[worst]


@method(captum.attr.GradientShap, batching="alone", gradients=True)
def gradient_shap(
    inputs: AttributionInput,
    *,
    n_samples: Count = 50,
    stdevs: NonNegative = 0.0,
    baselines: Tensor | None = None,
) -> Tensor:
    """Expected gradients at random points between the baselines and the input."""
    pool = baselines_of(inputs, baselines, min(n_samples, 10))[:, 0]
    explainer = captum.attr.GradientShap(inputs.outputs)
    total = torch.zeros_like(inputs.x)
    for done in range(0, n_samples, inputs.rows):  # Captum would put all draws in one pass
        count = min(inputs.rows, n_samples - done)
        total += count * detached(
            explainer.attribute(inputs.leaf(), pool, count, stdevs, inputs.target)
        )
    return total / n_samples


@method(captum.attr.NoiseTunnel, batching="alone", gradients=True, **_SENSITIVITY)
def smoothgrad(
    inputs: AttributionInput,
    *,
    nt_samples: Count = 25,
    stdevs: NonNegative | None = None,
    nt_type: Annotated[_Statistic, any_case("nt_type", _Statistic)] = "smoothgrad",
) -> Tensor:
    """The gradient, averaged over noisy copies; the noise defaults to 0.2 of the series' own."""
    noise = 0.2 * float(inputs.x.std(correction=0)) if stdevs is None else stdevs
    tunnel = captum.attr.NoiseTunnel(captum.attr.Saliency(inputs.outputs))
    return detached(
        tunnel.attribute(
            inputs.leaf(), nt_type, nt_samples, inputs.rows, noise, target=inputs.target, abs=False
        )
    )


def _through_relus(inputs: AttributionInput, explainer: type, name: str) -> Tensor:
    if not any(isinstance(module, nn.ReLU) for module in inputs.outputs.modules()):
        raise NotApplicableError(
            f"{name} needs nn.ReLU modules, and this model has none. Use saliency"
        )
    return detached(explainer(inputs.outputs).attribute(inputs.leaf(), inputs.target))


@method(captum.attr.GuidedBackprop, gradients=True, **_SENSITIVITY)
def guided_backprop(inputs: AttributionInput) -> Tensor:
    """The gradient, keeping only positive signals through active ReLUs."""
    return _through_relus(inputs, captum.attr.GuidedBackprop, "guided_backprop")


@method(captum.attr.Deconvolution, gradients=True, **_SENSITIVITY)
def deconvolution(inputs: AttributionInput) -> Tensor:
    """The gradient, keeping only positive signals through all ReLUs."""
    return _through_relus(inputs, captum.attr.Deconvolution, "deconvolution")
