"""DeepLift, wherever Captum's hooks can follow a model."""

import re
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import captum.attr
import torch
from captum.attr._core.deep_lift import SUPPORTED_NON_LINEAR
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xts_torch.attribution.gradients import baselines_of, detached
from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.errors import NotApplicableError, warn
from xts_torch.core.fills import is_named
from xts_torch.core.names import listed
from xts_torch.core.schema import Count
from xts_torch.core.tensors import HOST, require_memory
from xts_torch.predict.isolation import calls

_NON_LINEAR = re.compile(
    "relu|elu|tanh|sigmoid|silu|mish|softmax|softplus|lstm|gru|rnn|attention|layer_norm|"
    "group_norm|instance_norm|max|min|clamp|abs|exp$|log|sqrt|pow|square|std|var"
)


class _DeepLift(captum.attr.DeepLift):  # type: ignore[misc]
    """Captum's, with a rule for max-pooling that is right where the windows overlap."""

    def _backward_hook(self, module: Any, grad_input: Tensor, grad_output: Tensor) -> Any:
        if type(module) is not nn.MaxPool1d or not self.satisfies_attribute_criteria(module):
            return super()._backward_hook(module, grad_input, grad_output)
        both = vars(module).pop("input")
        own, base = vars(module).pop("output").chunk(2)
        sizes = module.kernel_size, module.stride, module.padding, module.dilation
        _, winners = torch.max_pool1d_with_indices(both, *sizes, module.ceil_mode)
        # A rise goes to the step that wins in the series, and a fall to that of the baseline.
        changes = torch.cat([(own - base).clamp(min=0), (own - base).clamp(max=0)])
        rises, falls = (
            torch.zeros_like(both).scatter_add(-1, winners, grad_output * changes).chunk(2)
        )
        moved = torch.sub(*both.chunk(2))
        multipliers = torch.cat([(rises + falls) / moved] * 2)
        return multipliers.where(torch.cat([moved.abs() >= self.eps] * 2), grad_input)


def _hooked(inputs: AttributionInput) -> dict[nn.Module, str]:
    modules = inputs.model.modules()
    return {module: path for path, module in modules if type(module) in SUPPORTED_NON_LINEAR}


def _deep_lift(inputs: AttributionInput, baseline: Tensor) -> Tensor:
    with ExitStack() as stack:
        # Captum hooks a module's input tensor, which a neighbour or a skip connection may share.
        for module in _hooked(inputs):
            stack.enter_context(module.register_forward_pre_hook(lambda _, x: x[0].clone()))
        try:
            maps, delta = _DeepLift(inputs.outputs).attribute(
                inputs.leaf(), baseline, inputs.target, return_convergence_delta=True
            )
        except RuntimeError as error:
            if "more than once" in str(error):
                raise NotApplicableError(_why_incomplete(inputs)) from error
            raise
    with torch.no_grad():
        size = inputs.outputs(inputs.x).abs().amax(1)
    rounding = torch.finfo(inputs.model.dtype or maps.dtype).eps
    slack = max(1e-3, 8 * rounding) * maps.abs().flatten(1).sum(1) + 8 * rounding * size + 1e-5
    return detached(maps).where((delta.abs() <= slack).view(-1, 1, 1), torch.nan)


class _OutsideOf(TorchFunctionMode):
    """Names the non-linear functions that run outside some modules."""

    def __init__(self, modules: Iterable[nn.Module], hooks: ExitStack) -> None:
        super().__init__()
        self.names: dict[str, None] = {}
        self._is_inside = False
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, True)))
            hooks.enter_context(module.register_forward_hook(partial(self._enter, False)))

    def _enter(self, is_inside: bool, *_: Any) -> None:
        self._is_inside = is_inside

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").strip("_")
        is_of_series = any(getattr(one, "grad_fn", None) for one in args)
        if is_of_series and not self._is_inside and _NON_LINEAR.search(name):
            self.names[name] = None
        return func(*args, **(kwargs or {}))


def _why_incomplete(inputs: AttributionInput) -> str:
    hooked = _hooked(inputs)
    with ExitStack() as hooks, calls() as counts, _OutsideOf(hooked, hooks) as outside:
        inputs.outputs(inputs.leaf())
    for module, path in hooked.items():
        if counts[module] > 1:
            return (
                f"DeepLift cannot follow the module {path!r} ({type(module).__name__}), which runs "
                "more than once in a pass. Give each use a module of its own, or use "
                "integrated_gradients"
            )
    cause = "the model does something that it cannot follow, such as multiplying two features"
    if outside.names:
        cause = f"the model calls {listed([*outside.names])} where it has no module to hook"
    return (
        f"DeepLift's attributions do not add up to the change in output: {cause}. It follows "
        "modules such as nn.ReLU, nn.Tanh and nn.MaxPool1d. Use integrated_gradients"
    )


@method(captum.attr.DeepLift, batching="pairs", gradients=True, why_nan=_why_incomplete)
def deep_lift(inputs: AttributionInput) -> Tensor:
    """DeepLift's rescale rule against the baseline."""
    return _deep_lift(inputs, inputs.baseline)


def _check_draws(options: Mapping[str, Any], n_channels: int, n_steps: int) -> None:
    n = options["n_baselines"]
    held = 16 * n * n_channels * n_steps  # a draw and a map for each, stacked once
    require_memory(held, HOST, f"n_baselines={n:,}", "Choose fewer")


@method(
    captum.attr.DeepLiftShap,
    batching="pairs",
    check=_check_draws,
    gradients=True,
    why_nan=_why_incomplete,
)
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
