"""Methods that differentiate the model."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal

import captum.attr
import torch
from captum.attr._core.deep_lift import SUPPORTED_NON_LINEAR
from captum.attr._utils.approximation_methods import approximation_parameters
from torch import Tensor, nn

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, choose, warn
from xts_torch.core.fills import is_named
from xts_torch.core.schema import Count, NonNegative, any_case
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.predict.isolation import calls

_Rule = Literal[
    "gausslegendre", "riemann_left", "riemann_right", "riemann_middle", "riemann_trapezoid"
]
_Statistic = Literal["smoothgrad", "smoothgrad_sq", "vargrad"]

_SENSITIVITY: dict[str, Any] = {"baseline": False, "signed": False, "per_unit": True}
_N_STEPS = 50
_MOST_CUTS = 40  # of a path, until its integral adds up
_CLOSE, _FAR = 0.05, 0.25  # shares of the change in output that a map may miss
_RESIZING = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)


def _tensor(result: object) -> Tensor:
    assert isinstance(result, Tensor)
    return result.detach()


def _gradient(inputs: AttributionInput, points: Tensor) -> Tensor:
    """Return the gradient of the target's output, at one or more copies of the samples."""
    points = points.detach().requires_grad_()
    own = inputs.outputs(points).gather(
        1, inputs.target.repeat(len(points) // len(inputs.x))[:, None]
    )
    return torch.autograd.grad(own.sum(), points)[0]


def _baselines(inputs: AttributionInput, given: Tensor | None, n: int) -> Tensor:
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
    n, gauss = options["n_steps"] or _N_STEPS, options["rule"] == "gausslegendre"
    # Gauss-Legendre points are the eigenvalues of an n x n matrix, which is copied once.
    cure = "Choose fewer" + (", or rule='riemann_middle'" if gauss else "")
    require_memory(16 * n * n if gauss else 128 * n, HOST, f"n_steps={n:,}", cure)


@method(captum.attr.IntegratedGradients, check=_check_steps, gradients=True)
def integrated_gradients(
    inputs: AttributionInput,
    *,
    n_steps: Count | None = None,
    rule: Annotated[_Rule, any_case("rule", _Rule)] = "gausslegendre",
    multiply_by_inputs: bool = True,
) -> Tensor:
    """The gradient, integrated from the baseline to the input.

    By default that takes 50 steps, and more for a sample whose map does not yet add up to the
    change in the output.
    """
    with torch.no_grad():
        ends = inputs.outputs.in_passes(torch.cat([inputs.x, inputs.baseline]), inputs.rows)
    if not ends.isfinite().all():  # the path may step round it, and still be wrong
        raise NotApplicableError(inputs.undefined_baseline())
    after, before = ends.gather(1, inputs.target.repeat(2)[:, None]).view(2, -1)
    difference = inputs.x - inputs.baseline
    change: Tensor = after - before
    total = _integral(inputs, rule, n_steps or _N_STEPS)

    def misses(rows: slice, share: float) -> Tensor:
        maps = total[rows] * difference[rows]
        # A small change may be the sum of large ones, and the outputs are rounded.
        slack = 0.02 * maps.abs().sum((1, 2)) + 1e-5 * after[rows].abs() + 1e-6
        missing = (maps.sum((1, 2)) - change[rows]).abs()
        excess: Tensor = missing - share * change[rows].abs() - slack
        return excess

    unfinished = [] if n_steps else (misses(slice(None), _CLOSE) > 0).nonzero()[:, 0].tolist()
    if n_steps and misses(slice(None), _FAR).sum() > 0:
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
            raise NotApplicableError(
                "integrated gradients do not add up to the change in the output, however fine the "
                "steps. The model may jump, or hide a path from the "
                "gradient as a detached mean does. Try another baseline, or use occlusion"
            )
    return total * difference if multiply_by_inputs else total


@method(gradients=True, fill="typical")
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
    weights, shares = weights * (stop - start), start + shares * (stop - start)
    difference, total = inputs.x - inputs.baseline, torch.zeros_like(inputs.x)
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
    difference, worst = inputs.x - inputs.baseline, (0.0, 1.0)
    integrals, errors = {}, {}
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


def _reused_module(inputs: AttributionInput) -> str:
    """Return the path and the class of an activation that runs twice in one pass."""
    with calls() as counts, torch.no_grad():
        inputs.outputs(inputs.x)
    reused = (
        f"{path!r} ({type(module).__name__})"
        for path, module in inputs.model.modules()
        if counts[module] > 1 and type(module) in SUPPORTED_NON_LINEAR
    )
    return next(reused, "")


def _deep_lift(inputs: AttributionInput, baseline: Tensor) -> Tensor:
    try:
        attributions, delta = captum.attr.DeepLift(inputs.outputs).attribute(
            inputs.leaf(), baseline, inputs.target, return_convergence_delta=True
        )
    except RuntimeError as error:
        if "more than once" in str(error) and (path := _reused_module(inputs)):
            raise NotApplicableError(
                f"DeepLift cannot follow the module {path}, which runs more than once in a pass. "
                "Give each use a module of its own, or use integrated_gradients"
            ) from error
        raise
    if (delta.abs() > 1e-3 * attributions.abs().flatten(1).sum(1) + 1e-5).any():
        raise NotApplicableError(
            "DeepLift's attributions do not add up to the change in output: the model has "
            "overlapping max-pooling, or non-linearities that it cannot hook (F.relu, GELU, LSTM, "
            "attention). Use integrated_gradients"
        )
    return _tensor(attributions)


@method(captum.attr.DeepLift, batching="pairs", gradients=True)
def deep_lift(inputs: AttributionInput) -> Tensor:
    """DeepLift's rescale rule against the baseline."""
    return _deep_lift(inputs, inputs.baseline)


def _check_draws(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    n = options["n_baselines"]
    held = 16 * n * n_channels * n_steps  # a draw and a map for each, stacked once
    require_memory(held, HOST, f"n_baselines={n:,}", "Choose fewer")


@method(captum.attr.DeepLiftShap, batching="pairs", check=_check_draws, gradients=True)
def deep_lift_shap(
    inputs: AttributionInput, *, n_baselines: Count = 10, baselines: Tensor | None = None
) -> Tensor:
    """DeepLift, averaged over draws of a random baseline or over the rows of `baselines`."""
    draws = _baselines(inputs, baselines, n_baselines)
    if len(draws) == 1 and not is_named(inputs.fill, "donor"):
        warn(
            "deep_lift_shap",
            "with one fixed baseline, deep_lift_shap is deep_lift. "
            "Give baseline='gaussian', or baselines= with several series",
        )
    return torch.stack(
        [_deep_lift(inputs, draw.expand_as(inputs.x).clone()) for draw in draws]
    ).mean(0)


@method(captum.attr.GradientShap, batching="alone", gradients=True)
def gradient_shap(
    inputs: AttributionInput,
    *,
    n_samples: Count = 50,
    stdevs: NonNegative = 0.0,
    baselines: Tensor | None = None,
) -> Tensor:
    """Expected gradients at random points between the baselines and the input."""
    pool = _baselines(inputs, baselines, min(n_samples, 10))[:, 0]
    explainer = captum.attr.GradientShap(inputs.outputs)
    total = torch.zeros_like(inputs.x)
    for done in range(0, n_samples, inputs.rows):  # Captum would put all draws in one pass
        count = min(inputs.rows, n_samples - done)
        total += count * _tensor(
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
    return _tensor(
        tunnel.attribute(
            inputs.leaf(), nt_type, nt_samples, inputs.rows, noise, target=inputs.target, abs=False
        )
    )


def _through_relus(inputs: AttributionInput, explainer: type, name: str) -> Tensor:
    if not any(isinstance(module, nn.ReLU) for module in inputs.outputs.modules()):
        raise NotApplicableError(
            f"{name} needs nn.ReLU modules, and this model has none. Use saliency"
        )
    return _tensor(explainer(inputs.outputs).attribute(inputs.leaf(), inputs.target))


@method(captum.attr.GuidedBackprop, gradients=True, **_SENSITIVITY)
def guided_backprop(inputs: AttributionInput) -> Tensor:
    """The gradient, keeping only positive signals through active ReLUs."""
    return _through_relus(inputs, captum.attr.GuidedBackprop, "guided_backprop")


@method(captum.attr.Deconvolution, gradients=True, **_SENSITIVITY)
def deconvolution(inputs: AttributionInput) -> Tensor:
    """The gradient, keeping only positive signals through all ReLUs."""
    return _through_relus(inputs, captum.attr.Deconvolution, "deconvolution")


def _reach(inputs: AttributionInput) -> dict[nn.Module, Tensor]:
    """Return the modules that run once and give `(N, filters, time)`.

    Sizes cannot tell which axis is time, since a width may equal T by chance. So an early step of
    one series is NaN, and a late step of another. Each module has `(2, time)`: where those arrive.
    """
    own = {module for _, module in inputs.model.modules()}
    calls, found = Counter[nn.Module](), {}
    lengths = {inputs.outputs.batch.x.shape[-1]}  # of the time axis, so far

    def is_time_last(values: Any) -> bool:
        if not (isinstance(values, Tensor) and values.ndim == 3 and values.shape[-1] > 1):
            return False
        by_filter, by_step = values.isnan().any(2), values.isnan().any(1)
        if by_step.all() or not by_step.any():  # as after attention, or a normalisation over time
            return values.shape[-1] in lengths and bool(by_filter.all() or not by_filter.any())
        return True

    def record(module: nn.Module, given: Any, out: Any) -> None:
        calls[module] += 1
        if isinstance(module, nn.Linear) and is_time_last(given[0]) and not given[0].isnan().all():
            lengths.clear()  # it mixes the steps, whatever size comes out
        if isinstance(module, _RESIZING):
            if not is_time_last(given[0]):
                return
            lengths.add(out[0].shape[-1])
        if module in own and is_time_last(out):
            found[module] = out.isnan().any(1)
            lengths.add(out.shape[-1])

    x = inputs.x[:1].repeat(2, 1, 1)
    x[0, :, inputs.n_steps // 3] = x[1, :, 2 * inputs.n_steps // 3] = torch.nan
    with nn.modules.module.register_module_forward_hook(record), torch.no_grad():
        inputs.outputs(x, torch.zeros(2, dtype=torch.long, device=x.device))
    return {module: reached for module, reached in found.items() if calls[module] == 1}


def _layer(inputs: AttributionInput, layer: Any) -> tuple[nn.Module, Tensor]:
    maps = _reach(inputs)
    if layer is None:
        # What follows the last convolution counts until a pooling makes the map coarser.
        convolved = [m.shape[1] for module, m in maps.items() if isinstance(module, nn.Conv1d)]
        chosen = [module for module, m in maps.items() if m.shape[1] in convolved][-1:]
    else:
        paths = dict(inputs.model.modules())
        named = paths[choose("layer", layer, paths)] if isinstance(layer, str) else layer
        chosen = [module for module in maps if module is named]
    if not chosen:
        raise NotApplicableError(
            "grad_cam needs a layer that runs once and gives (N, filters, time) as a Conv1d does; "
            + ("this model has none" if layer is None else "the chosen layer does not")
        )
    return chosen[0], maps[chosen[0]]


def _stride(reached: Tensor, n_steps: int, usual: float) -> float:
    """Return the steps from one of a layer's positions to the next; `usual` if nothing shows it."""
    steps_apart = 2 * n_steps // 3 - n_steps // 3
    for marks in (reached, reached.flip(1)):
        early, late = marks.int().argmax(1).tolist()
        if min(early, late) > 0 and early != late:  # neither is cut off by the series' end
            apart, whole = abs(late - early), round(usual)
            fits = abs(steps_apart / whole - apart) < 1
            return whole if fits else max(1, round(steps_apart / apart))
    return usual


@method(captum.attr.LayerGradCam, gradients=True, baseline=False, in_time=True)
def grad_cam(
    inputs: AttributionInput, *, layer: Any = None, relu_attributions: bool = False
) -> Tensor:
    """Grad-CAM, alike in all channels, at `layer` or else at the last convolutional feature map."""
    module, reached = _layer(inputs, layer)
    seen: list[Tensor] = []

    def keep(_: nn.Module, __: Any, out: Tensor) -> Tensor:
        seen.append(out)
        return out.clone()  # which a later layer may change in place

    with module.register_forward_hook(keep):
        own = inputs.outputs(inputs.leaf()).gather(1, inputs.target[:, None])
    [gradient] = torch.autograd.grad(own.sum(), seen)
    coarse = (gradient.mean(2, keepdim=True) * seen[0].detach()).sum(1, keepdim=True).to(inputs.x)
    coarse = coarse.relu() if relu_attributions else coarse

    # The layer spans the padding too, and the mean gradient that weighs its filters counts it.
    n_steps, length = inputs.outputs.batch.x.shape[-1], coarse.shape[-1]
    stride = _stride(reached, inputs.n_steps, max(1, n_steps / length))
    spare = int(round(length - n_steps / stride, 6))  # positions beyond the steps, or lacking
    if spare:
        # A causal network cuts them from the end. Otherwise both ends have half of them.
        is_cut = spare > 0 and not gradient[..., -spare:].any()
        first = 0 if is_cut else spare // 2
        places = torch.arange(first, first + length - spare, device=coarse.device)
        coarse = coarse[..., places.clamp(0, length - 1)]
    stretched = nn.functional.interpolate(coarse, n_steps, mode="linear")
    return (stretched[..., : inputs.n_steps] * (n_steps / inputs.n_steps)).expand_as(inputs.x)
