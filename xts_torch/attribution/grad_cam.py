"""Grad-CAM for time series: find a layer whose last axis is time, and stretch its map to T."""

from collections import Counter
from typing import Any

import captum.attr
import torch
from torch import Tensor, nn

from xts_torch.attribution.inputs import AttributionInput
from xts_torch.attribution.registry import method
from xts_torch.attribution.time_axes import TimeAxes
from xts_torch.support.errors import NotApplicableError, choose


def _feature_maps(inputs: AttributionInput) -> dict[nn.Module, int]:
    """Return the modules that run once and give `(N, filters, time)`, with their lengths."""
    axes, calls, lengths = TimeAxes(), Counter[nn.Module](), {}
    own = {module for _, module in inputs.model.modules()}

    def record(module: nn.Module, _: Any, out: Any) -> None:
        calls[module] += 1
        if module in own and isinstance(out, Tensor) and out.ndim == 3 and axes.is_last(out):
            lengths[module] = out.shape[-1]

    # Marked on the way in, and followed through the change to the model's layout.
    x = axes.mark(inputs.x[:2].clone(), -1)
    with nn.modules.module.register_module_forward_hook(record), torch.no_grad(), axes:
        inputs.outputs(x)
    return {module: length for module, length in lengths.items() if calls[module] == 1}


def _layer(inputs: AttributionInput, layer: Any) -> nn.Module:
    maps = _feature_maps(inputs)
    if layer is None:
        convolved = {length for module, length in maps.items() if isinstance(module, nn.Conv1d)}
        chosen = [module for module, length in maps.items() if length in convolved][-1:]
    else:
        paths = dict(inputs.model.modules())
        named = paths[choose("layer", layer, paths)] if isinstance(layer, str) else layer
        chosen = [module for module in maps if module is named]
    if not chosen:
        raise NotApplicableError(
            "grad_cam needs a layer that runs once and gives (N, filters, time) as a Conv1d does; "
            + ("this model has none" if layer is None else "the chosen layer does not")
        )
    return chosen[0]


@method(captum.attr.LayerGradCam, gradients=True, baseline=False, in_time=True)
def grad_cam(
    inputs: AttributionInput, *, layer: Any = None, relu_attributions: bool = False
) -> Tensor:
    """Grad-CAM, alike in all channels, at `layer` or else at the last convolutional feature map."""
    explainer = captum.attr.LayerGradCam(inputs.outputs, _layer(inputs, layer))
    coarse = explainer.attribute(inputs.leaf(), inputs.target, relu_attributions=relu_attributions)
    # The layer spans the padding too, and the mean gradient that weighs its filters counts it.
    n_steps = inputs.outputs.batch.x.shape[-1]
    stretched = nn.functional.interpolate(coarse.detach().to(inputs.x), n_steps, mode="linear")
    return (stretched[..., : inputs.n_steps] * (n_steps / inputs.n_steps)).expand_as(inputs.x)
