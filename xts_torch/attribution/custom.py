"""Methods that users bring: Captum-style classes and objects, and plain functions.

They work in the model's layout, so series and maps are converted on the way.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from xts_torch.attribution.inputs import AttributionInput
from xts_torch.attribution.registry import Method
from xts_torch.batch import Layout
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.prepared import BatchModel
from xts_torch.predict.probes import is_same_model
from xts_torch.support.devices import send
from xts_torch.support.entries import name_of
from xts_torch.support.errors import NotApplicableError
from xts_torch.support.tensors import as_tensor
from xts_torch.support.validity import warn


def as_method(given: Any) -> Method:
    """Declare a user's class, object or function."""
    if not hasattr(given, "attribute"):
        return Method(partial(_from_function, given), custom=given)
    gradients = any(base.__name__ == "GradientAttribution" for base in _classes(given))
    run = _from_class if isinstance(given, type) else _from_object
    return Method(partial(run, given), gradients=gradients, custom=given)


def _classes(given: Any) -> tuple[type, ...]:
    return (given if isinstance(given, type) else type(given)).__mro__


class _InOwnLayout(nn.Module):
    """The outputs for series in the model's layout: a column for each class, or its `raw` ones."""

    def __init__(self, outputs: BatchModel, raw: bool) -> None:
        super().__init__()
        self.outputs, self.raw = outputs, raw

    def forward(self, x: Tensor) -> Tensor:
        series = self.outputs.model.layout.to_standard(x)
        return self.outputs.raw(series) if self.raw else self.outputs.forward(series)


def _from_class(explainer: type, inputs: AttributionInput, /, **options: Any) -> Tensor:
    """Build a Captum-style class on the model; each option goes where its name is taken."""
    accepted = inspect.signature(explainer).parameters
    for_init = {name: options.pop(name) for name in list(options) if name in accepted}
    built, layout = (
        explainer(_InOwnLayout(inputs.outputs, raw=False), **for_init),
        inputs.model.layout,
    )
    x, baseline = (layout.from_standard(series).clone() for series in (inputs.x, inputs.baseline))
    return _standard(
        _call(built, inputs, x, baseline, inputs.target, options), x, layout, explainer
    )


def _from_object(explainer: Any, inputs: AttributionInput, /, **options: Any) -> Tensor:
    """Call an object that is already bound to the model, and so needs the series whole."""
    model, batch = inputs.model, inputs.outputs.batch
    if batch.output is not None or batch.signal is not None:
        raise NotApplicableError(
            f"{name_of(explainer)} is bound to the model already, so it cannot follow outputs= or "
            "domain=. Pass its class or its name in its place"
        )
    bound = getattr(explainer, "forward_func", None) or getattr(explainer, "model", None)
    if callable(bound) and not is_same_model(inputs.outputs, bound):
        warn_other_model(name_of(explainer))
    elif model.extras and not options.get("additional_forward_args"):
        warn(
            "extras",
            f"{name_of(explainer)} is bound to the model already, so it runs without "
            f"{', '.join(model.extras)}. Pass its class or its name in its place",
            name_of(explainer),
        )
    x, baseline = (batch.padded(series, batch.x) for series in (inputs.x, inputs.baseline))
    layout = Layout() if isinstance(bound, Predictor) else model.layout
    if isinstance(bound, Predictor) and not bound.data_format:
        layout = model.layout  # called directly, it hands on what it is given
    x, baseline = (layout.from_standard(s).to(model.dtype, copy=True) for s in (x, baseline))
    target = inputs.target if model.n_outputs > 1 else None
    maps = _standard(_call(explainer, inputs, x, baseline, target, options), x, layout, explainer)
    if model.n_targets > model.n_outputs:
        # What speaks for class 1 of a single output speaks against class 0.
        maps = maps * (2 * inputs.target - 1).view(-1, 1, 1)
    return maps[..., : inputs.n_steps]


def warn_other_model(name: str) -> None:
    """Warn of an explainer that holds a model of its own."""
    warn(
        "other_model",
        f"{name} is bound to another model than the one that is scored, so its maps explain that "
        "other model. Pass the method's name or class, or build it on this model",
        name,
    )


def _from_function(
    function: Callable[..., Any], inputs: AttributionInput, /, **options: Any
) -> Tensor:
    """Call a function `(model, x, target)`."""
    model = inputs.outputs.bare
    x, accepted = inputs.model.native(inputs.x), _accepted(function)
    if "baseline" in accepted or (
        "baselines" in accepted.keys() - options and inputs.has_own_baseline
    ):
        options["baseline" if "baseline" in accepted else "baselines"] = inputs.model.native(
            inputs.baseline
        )
    else:
        _warn_unused_baseline(inputs, function)
    model = _InOwnLayout(inputs.outputs, raw=True) if model is None else model
    maps = function(model, x, inputs.target.clone(), **options)
    return _standard(maps, x, inputs.model.layout, function)


def _call(
    explainer: Any,
    inputs: AttributionInput,
    x: Tensor,
    baseline: Tensor,
    target: Tensor | None,
    options: Any,
) -> Any:
    accepted = _accepted(explainer.attribute)
    offered = {
        "abs": False,
        "baselines": baseline,
        "baseline": baseline,
        "internal_batch_size": inputs.rows,
        "perturbations_per_eval": inputs.copies,
        "nt_samples_batch_size": inputs.copies,
    }
    arguments = {name: value for name, value in offered.items() if name in accepted}
    open_ended = any(p.kind is p.VAR_KEYWORD for p in accepted.values())
    if "target" in accepted or open_ended:
        arguments["target"] = target
    if not arguments.keys() & {"baseline", "baselines"}:
        _warn_unused_baseline(inputs, explainer)
    return explainer.attribute(x.requires_grad_(), **arguments | options)


def _accepted(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        return {}


def _warn_unused_baseline(inputs: AttributionInput, given: Any) -> None:
    if inputs.has_own_baseline:
        warn(
            "unused_baseline",
            f"{name_of(given)} has no parameter `baseline`, so the one that was chosen has no "
            "effect. Add that parameter, or leave baseline= out",
            name_of(given),
        )


def _standard(maps: Any, x: Tensor, layout: Layout, given: Any) -> Tensor:
    attributions = as_tensor(maps) if maps is not None else x.new_empty(0)
    if attributions.shape != x.shape:
        raise ValueError(
            f"the method {name_of(given)} must return attributions shaped like x, "
            f"{tuple(x.shape)}, got {tuple(attributions.shape)}"
        )
    return layout.to_standard(send(attributions, x.device))
