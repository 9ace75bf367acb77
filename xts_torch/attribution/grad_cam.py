"""Grad-CAM for time series: find a layer whose last axis is time, and stretch its map to T."""

from collections import Counter
from typing import Any

import captum.attr
import torch
from torch import Tensor, nn

from xts_torch.attribution.job import Job
from xts_torch.support.errors import choose


def _feature_maps(job: Job) -> list[nn.Module]:
    """Return the modules that run once and give `(N, filters, time)`, in the order they finish."""
    outputs: list[tuple[nn.Module, int]] = []

    def record(module: nn.Module, _: Any, output: Any) -> None:
        if isinstance(output, Tensor) and output.ndim == 3:
            outputs.append((module, output.shape[-1]))

    hooks = [module.register_forward_hook(record) for module in job.network.modules()]
    with torch.no_grad():
        job.network(job.x[:1])
    for hook in hooks:
        hook.remove()
    lengths = {length for module, length in outputs if isinstance(module, nn.Conv1d)}
    calls = Counter(module for module, _ in outputs)
    return [module for module, length in outputs if length in lengths and calls[module] == 1]


def grad_cam(job: Job, *, layer: Any = None, relu_attributions: bool = False) -> Tensor:
    """Grad-CAM, alike in all channels, at `layer` or else at the last convolutional feature map."""
    candidates = _feature_maps(job)
    if isinstance(layer, str) and isinstance(job.network.model, nn.Module):
        model = getattr(job.network.model, "_orig_mod", job.network.model)  # under torch.compile
        layer = model.get_submodule(choose("layer", layer, dict(model.named_modules())))
    if not candidates or (layer is not None and layer not in candidates):
        raise ValueError(
            "grad_cam needs a layer that runs once and gives (N, filters, time) as a Conv1d does; "
            + ("the chosen layer does not" if candidates else "this model has none")
        )
    explainer = captum.attr.LayerGradCam(job.network, candidates[-1] if layer is None else layer)
    coarse = explainer.attribute(job.leaf(), job.target, relu_attributions=relu_attributions)
    stretched = nn.functional.interpolate(coarse.detach().to(job.x), job.n_steps, mode="linear")
    return job.layout.from_standard(stretched.expand(-1, job.n_channels, -1))
