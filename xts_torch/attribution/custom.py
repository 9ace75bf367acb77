"""Methods that users bring: Captum-style classes and objects, and plain functions.

They work in the model's layout, so series and maps are converted on the way.
"""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from xts_torch.attribution.inputs import AttributionInput
from xts_torch.attribution.registry import METHODS, Method
from xts_torch.core.batch import Layout
from xts_torch.core.schema import name_of
from xts_torch.core.tensors import as_tensor, send
from xts_torch.predict.prepared import BatchModel

_BASELINES = {"baseline", "baselines"}


def as_method(given: Any) -> Method:
    """Declare a user's class, object or function."""
    if not hasattr(given, "attribute"):
        takes_baseline = bool(_BASELINES & _accepted(given).keys())
        return Method(partial(_from_function, given), custom=given, baseline=takes_baseline)
    inner = getattr(given, "attribution_method", given)  # of a NoiseTunnel
    classes = (inner if isinstance(inner, type) else type(inner)).__mro__
    return Method(
        partial(_from_explainer, given),
        custom=given,
        gradients=any(base.__name__ == "GradientAttribution" for base in classes),
        baseline=bool(_BASELINES & _accepted(inner.attribute).keys()),
        signed=all(known.signed for known in METHODS.values() if known.captum_class in classes),
    )


class _InOwnLayout(nn.Module):
    """The outputs for series in the model's layout: a column for each class, or its `raw` ones."""

    def __init__(self, outputs: BatchModel, raw: bool) -> None:
        super().__init__()
        self.outputs, self.raw = outputs, raw

    def forward(self, x: Tensor) -> Tensor:
        series = self.outputs.model.layout.to_standard(x)
        return self.outputs.raw(series) if self.raw else self.outputs.forward(series)


def _from_explainer(given: Any, inputs: AttributionInput, /, **options: Any) -> Tensor:
    """Build a Captum-style class on the model, or hand the model to a copy of such an object."""
    model, layout = _InOwnLayout(inputs.outputs, raw=False), inputs.model.layout
    if isinstance(given, type):  # each option goes where its name is taken
        for_init = {name: options.pop(name) for name in _accepted(given).keys() & options}
        explainer = given(model, **for_init)
    else:
        explainer = _handed(given, model)
    accepted = _accepted(explainer.attribute)
    if is_open := any(p.kind is p.VAR_KEYWORD for p in accepted.values()):
        accepted |= _accepted(getattr(explainer, "attribution_method", explainer).attribute)
    x, baseline = (layout.from_standard(series).clone() for series in (inputs.x, inputs.baseline))
    offered = {
        "abs": False,
        "baselines": baseline,
        "baseline": baseline,
        "internal_batch_size": inputs.rows,
        "perturbations_per_eval": inputs.copies,
        "nt_samples_batch_size": inputs.copies,
    }
    arguments: dict[str, Any] = {name: offered[name] for name in accepted.keys() & offered}
    if "target" in accepted or is_open:
        arguments["target"] = inputs.target
    return _standard(
        explainer.attribute(x.requires_grad_(), **arguments | options), x, layout, given
    )


def _handed(explainer: Any, model: _InOwnLayout) -> Any:
    """Return a copy of an explainer that holds `model` in place of whatever it was built on."""
    own, prepared = copy.copy(explainer), model.outputs.model
    # The user's own model keeps its attributes, so it stays wherever it answers in the same way.
    bare = model.outputs.bare if prepared.n_outputs == prepared.n_targets else None
    for name, value in getattr(explainer, "__dict__", {}).items():
        if name in ("forward_func", "model") and callable(value) and value is not bare:
            setattr(own, name, model)
        elif hasattr(value, "attribute") and not isinstance(value, type):
            setattr(own, name, _handed(value, model))
    return own


def _from_function(
    function: Callable[..., Any], inputs: AttributionInput, /, **options: Any
) -> Tensor:
    """Call a function `(model, x, target)`."""
    model = inputs.outputs.bare
    x, accepted = inputs.model.native(inputs.x), _accepted(function)
    if "baseline" in accepted:
        options["baseline"] = inputs.model.native(inputs.baseline)
    elif "baselines" in accepted.keys() - options and inputs.has_own_baseline:
        options["baselines"] = inputs.model.native(inputs.baseline)
    model = _InOwnLayout(inputs.outputs, raw=True) if model is None else model
    maps = function(model, x, inputs.target.clone(), **options)
    return _standard(maps, x, inputs.model.layout, function)


def _accepted(function: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:  # a built-in
        return {}


def _standard(maps: Any, x: Tensor, layout: Layout, given: Any) -> Tensor:
    attributions = as_tensor(maps) if maps is not None else x.new_empty(0)
    if attributions.shape != x.shape:
        raise ValueError(
            f"the method {name_of(given)} must return attributions shaped like x, "
            f"{tuple(x.shape)}, got {tuple(attributions.shape)}"
        )
    return layout.to_standard(send(attributions, x.device))
