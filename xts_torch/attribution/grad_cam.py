"""Grad-CAM, and the search for the features that a model's head gets."""

import re
from collections import Counter
from contextlib import nullcontext
from typing import Any

import captum.attr
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, choose

_RESIZING = (nn.Conv1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d, nn.AdaptiveMaxPool1d)
# After these, the last axis may have the length of the time axis only by chance.
_REARRANGING = re.compile(
    "__get__|transpose|permute|swap|movedim|view|reshape|einsum|mm|matmul|linear"
)


def _reach(inputs: AttributionInput) -> dict[nn.Module, Tensor]:
    """Return the modules that run once and give `(N, filters, time)`.

    Sizes cannot tell which axis is time, since a width may equal T by chance. So an early step of
    one series is NaN, and a late step of another. Each module has `(2, time)`: where those arrive.
    """
    own = {module for _, module in inputs.model.modules()}
    calls = Counter[nn.Module]()
    found = {}
    lengths = {inputs.outputs.batch.x.shape[-1]}  # of the time axis, so far

    def is_time_last(values: Any) -> bool:
        if not (isinstance(values, Tensor) and values.ndim == 3 and values.shape[-1] > 1):
            return False
        by_filter = values.isnan().any(2)
        by_step = values.isnan().any(1)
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
            apart = abs(late - early)
            whole = round(usual)
            fits = abs(steps_apart / whole - apart) < 1
            return whole if fits else max(1, round(steps_apart / apart))
    return usual


class _Descendants(TorchFunctionMode):
    """Lists a layer's output, and the feature maps that are made of it step by step.

    An activation or a residual sum often has no module of its own.
    """

    def __init__(self) -> None:
        super().__init__()
        self.maps: list[Tensor] = []

    def keep(self, _: nn.Module, __: Any, out: Tensor) -> Tensor:
        """Serve as the layer's forward hook."""
        self.maps.append(out)
        return out.clone()  # which a later layer may change in place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = func(*args, **(kwargs or {}))
        if not (self.maps and isinstance(out, Tensor) and out.ndim == 3 and out.requires_grad):
            return out
        is_alike = out.shape[::2] == self.maps[0].shape[::2]
        given = {id(one) for one in tree_leaves((args, kwargs))}
        is_derived = any(id(one) in given for one in self.maps)
        if is_alike and is_derived and not _REARRANGING.search(getattr(func, "__name__", "")):
            self.maps.append(out)
        return out


def _carries_all(features: Tensor, output: Tensor, x: Tensor) -> bool:
    """Tell whether every path from the series to the output leads through the features."""
    waiting: list[Any] = [output.grad_fn]
    seen = {features.grad_fn, None}
    while waiting:
        if (step := waiting.pop()) not in seen:
            if getattr(step, "variable", None) is x:
                return False
            seen.add(step)
            waiting += (source for source, _ in step.next_functions)
    return True


def _features(
    inputs: AttributionInput, module: nn.Module, is_chosen: bool
) -> tuple[Tensor, Tensor]:
    """Return the feature maps, and the gradient of the target's output by them."""
    x = inputs.leaf()
    found = _Descendants()
    with module.register_forward_hook(found.keep), nullcontext() if is_chosen else found:
        outputs = inputs.outputs(x)
    own = outputs.gather(1, inputs.target[:, None]).sum()
    fitting = [one for one in found.maps if is_chosen or _carries_all(one, own, x)]
    if not fitting:
        raise NotApplicableError(
            "grad_cam needs the feature maps that the model's head gets, and here the series also "
            "reach it by another path, as through a second branch. Choose a module with layer="
        )
    return fitting[-1].detach(), torch.autograd.grad(own, fitting[-1])[0]


@method(captum.attr.LayerGradCam, gradients=True, baseline=False, in_time=True)
def grad_cam(
    inputs: AttributionInput, *, layer: Any = None, relu_attributions: bool = False
) -> Tensor:
    """Grad-CAM, alike in all channels, at `layer` or else at the features that the head gets."""
    module, reached = _layer(inputs, layer)
    features, gradient = _features(inputs, module, is_chosen=layer is not None)
    if inputs.outputs.batch.valid is not None:  # padding that the model has blanked does not count
        is_blank = ~features.any(1, keepdim=True)
        own_end = inputs.n_steps * features.shape[-1] / inputs.outputs.batch.x.shape[-1]
        is_padding = torch.arange(features.shape[-1], device=features.device) >= own_end
        gradient = gradient.masked_fill(is_blank & is_padding, 0)
    coarse = (gradient.mean(2, keepdim=True) * features).sum(1, keepdim=True).to(inputs.x)
    coarse = coarse.relu() if relu_attributions else coarse

    # The layer spans the padding too, and the mean gradient that weighs its filters counts it.
    n_steps = inputs.outputs.batch.x.shape[-1]
    length = coarse.shape[-1]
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
