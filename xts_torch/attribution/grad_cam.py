"""Grad-CAM, and the search for the features that a model's head gets."""

from collections import Counter
from typing import Any

import captum.attr
import torch
from torch import Tensor, nn

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, choose

_RESIZING = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)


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
