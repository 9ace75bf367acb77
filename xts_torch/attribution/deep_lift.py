"""DeepLift, wherever Captum's hooks can follow a model."""

from collections.abc import Mapping
from typing import Any

import captum.attr
import torch
from captum.attr._core.deep_lift import SUPPORTED_NON_LINEAR
from torch import Tensor

from xts_torch.attribution.gradients import baselines_of, detached
from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, warn
from xts_torch.core.fills import is_named
from xts_torch.core.schema import Count
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.predict.isolation import calls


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
    return detached(attributions)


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
    draws = baselines_of(inputs, baselines, n_baselines)
    if len(draws) == 1 and not is_named(inputs.fill, "donor"):
        warn(
            "deep_lift_shap",
            "with one fixed baseline, deep_lift_shap is deep_lift. "
            "Give baseline='gaussian', or baselines= with several series",
        )
    return torch.stack(
        [_deep_lift(inputs, draw.expand_as(inputs.x).clone()) for draw in draws]
    ).mean(0)
