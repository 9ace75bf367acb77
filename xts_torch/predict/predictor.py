"""How to call a user's model."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor, nn

from xts_torch.core.batch import Layout
from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import parse
from xts_torch.core.tensors import as_float, as_tensor, send
from xts_torch.data.reading import PRECISE
from xts_torch.predict.outputs import OutputKind, output_kind


class Estimator(Protocol):
    """A fitted model in the manner of scikit-learn."""

    def fit(self, X: Any, y: Any) -> Any: ...


Model = nn.Module | Callable[..., Any] | Estimator

# Under any of these names, a model is given the steps before the padding.
LENGTHS = ("length", "lengths", "lens", "seq_len", "seq_lens", "seq_lengths", "input_lengths")
# By an estimator's method, in the order of preference: the kinds of output that it may give.
_ANSWERS = {
    "predict_proba": ("probabilities",),
    "decision_function": ("logits",),
    "predict": ("regression", "forecast", "anomaly"),
}


class Predictor(nn.Module):
    """Says how to call a model. It is accepted wherever a model is, and takes `(N, C, T)`.

    Args:
        model: A module, a function, a bound method, or a fitted estimator of scikit-learn, sktime
            or aeon. An estimator gets NumPy arrays, so it has no gradients.
        forward: `(model, x, **extras) -> (N, classes) or (N,)` picks what to explain. The other
            keys of dict samples reach it, or else the model, if it names them.
        output: What the model returns: `logits`, `probabilities`, `regression` for one number a
            sample, `forecast` for `(N, horizons)`, `per_step` for logits `(N, classes, T)` or
            `(N, T)`, or `anomaly` for a score that is higher for stranger series. By default
            it is logits, unless the model is seen to return probabilities or is a regressor.
        data_format: The model's layout, if it is not the data's.
        incremental: Whether occlusion and perturbation curves may recompute only what an edit
            changes. They fall back on whole passes by themselves.
        check_gradient: By default a gradient has to say how the output really changes. It then
            also follows `detach` and `no_grad`, and one that is still wrong is refused. False takes
            it as the model defines it, as a spiking network with a surrogate gradient needs.

    Examples:
        >>> import torch
        >>> lstm = torch.nn.LSTM(3, 2, batch_first=True)
        >>> last = Predictor(lstm, forward=lambda m, x: m(x)[0][:, -1], data_format="channels_last")
        >>> last(torch.ones(5, 3, 20)).shape
        torch.Size([5, 2])
    """

    def __init__(
        self,
        model: Model,
        *,
        forward: Callable[..., Any] | None = None,
        output: str | None = None,
        data_format: str | None = None,
        incremental: bool = True,
        check_gradient: bool = True,
    ) -> None:
        super().__init__()
        if forward is not None and not callable(forward):
            raise TypeError(f"forward: expected a function (model, x), got {forward!r}")
        # DDP's forward is collective, and would hang on shards of unequal size.
        wrapped = isinstance(model, nn.parallel.DistributedDataParallel)
        self.model: Any = model.module if wrapped else model  # type: ignore[union-attr]
        self.data_format = data_format and Layout.named(data_format).data_format
        self.incremental: bool = parse(bool, incremental, "incremental")
        self.check_gradient: bool = parse(bool, check_gradient, "check_gradient")
        self._pick = forward
        self.declared = output and output_kind(output).name
        self.output = self.declared or "logits"
        self._estimator: Any
        self._estimator, self._method = (None, "") if forward else _estimator(self.model)
        if self._method:
            kinds = _ANSWERS[self._method]
            if self.output not in ("logits", *kinds):
                raise DefinitionError(f"{self._method} gives {' or '.join(kinds)}", ("output",))
            self.output = self.output if self.output in kinds else kinds[0]

    def forward(self, x: Tensor, **extras: Any) -> Tensor:
        """Call the model as it is: in its present mode, and with gradients."""
        out = call(self, Layout.named(self.data_format).from_standard(x), extras)
        return as_outputs(out, x, output_kind(self.output))


def _estimator(model: Any) -> tuple[Any, str]:
    """Return the estimator that a model is, or is a method of, and the method to call."""
    if (name := getattr(model, "__name__", "")) in _ANSWERS and hasattr(model, "__self__"):
        is_estimator = not isinstance(model.__self__, nn.Module) and hasattr(model.__self__, "fit")
        model, names = (model.__self__, [name]) if is_estimator else (model, [])
    else:
        names = [name for name in _ANSWERS if hasattr(model, name)]
    if callable(model):
        return None, ""
    if not names:
        raise TypeError(
            "model: expected a torch.nn.Module, a function or an object with predict_proba or "
            f"predict, got {type(model).__name__}"
        )
    if names[0] == "predict" and hasattr(model, "classes_"):
        raise TypeError(
            "model: this classifier's predict gives only labels. Pass one that has predict_proba "
            "or decision_function"
        )
    if names[0] == "decision_function" and not hasattr(model, "classes_"):
        raise TypeError(
            "model: the scores of an outlier detector may rise or fall with strangeness. Pass a "
            "function whose score is higher for stranger series, with output='anomaly'"
        )
    return model, names[0]


def as_predictor(model: Model, output: str | None = None) -> Predictor:
    """Wrap a bare model. `output` is a public function's keyword."""
    if not isinstance(model, Predictor):
        return Predictor(model, output=output)
    if output is None or (kind := output_kind(output).name) in ("logits", model.output):
        return model
    if model.declared not in (None, "logits"):
        raise ValueError(f"output is {kind!r}, but the Predictor's is {model.output!r}")
    return Predictor(
        model.model,
        forward=model._pick,
        output=kind,
        data_format=model.data_format,
        incremental=model.incremental,
        check_gradient=model.check_gradient,
    )


def is_bare(predictor: Predictor) -> bool:
    """Tell whether calling `predictor.model` is all there is to it."""
    return predictor._pick is None and predictor._estimator is None


def precision_for(model: Model | None) -> tuple[str, ...]:
    """Return what to ask of a dataset, so that an estimator gets the user's own precision."""
    is_estimator = model is not None and as_predictor(model)._estimator is not None
    return (PRECISE,) if is_estimator else ()


def estimator_classes(predictor: Predictor) -> list[Any]:
    """Return the labels of an estimator's columns; none for any other model."""
    return list(getattr(predictor._estimator, "classes_", ()))


def unwrapped(model: Any) -> Any:
    """Return the model inside any nesting of DataParallel, DDP and `torch.compile`."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    compiled = isinstance(model, nn.Module) and "_orig_mod" in model._modules
    return unwrapped(model._orig_mod) if compiled else model


def further_parameters(predictor: Predictor) -> list[inspect.Parameter]:
    """Return the parameters that follow the series, of the model or of its `forward=`."""
    function = predictor._pick
    n_fixed = 2
    if function is None:
        model = unwrapped(predictor.model)
        function = model.forward if isinstance(model, nn.Module) else model
        n_fixed = 1
    if schema := getattr(function, "schema", None):  # TorchScript
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        empty = inspect.Parameter.empty
        return [
            inspect.Parameter(a.name, kind, default=None if a.has_default_value() else empty)
            for a in schema.arguments
            if a.name != "self"
        ][n_fixed:]
    try:
        return list(inspect.signature(function).parameters.values())[n_fixed:]
    except (TypeError, ValueError):  # an estimator, or a built-in function
        return []


def wanted_extras(predictor: Predictor, offered: Mapping[str, Any]) -> list[str]:
    """Return the further inputs that the model takes: those offered, and the series' lengths."""
    parameters = further_parameters(predictor)
    # A model's own **kwargs is no promise that it understands a key.
    takes_all = predictor._pick and any(p.kind is p.VAR_KEYWORD for p in parameters)
    named = [
        p.name
        for p in parameters
        if p.name in offered
        or (p.name in LENGTHS and ("length" in offered or p.default is p.empty))
    ]
    return [*dict.fromkeys([*named, *offered])] if takes_all else named


def was_trained_without_length(predictor: Predictor) -> bool:
    """Tell whether one of our networks learned from the padding, so that it has to see it."""
    is_module = isinstance(predictor.model, nn.Module) and predictor._pick is None
    modules = predictor.model.modules() if is_module else ()
    return any(getattr(module, "trained_without_length", False) for module in modules)


def call(predictor: Predictor, x: Tensor, extras: Mapping[str, Any]) -> Any:
    """Return whatever the model returns for `x` in its own layout."""
    if predictor._pick is not None:
        return predictor._pick(predictor.model, x, **extras)
    if (estimator := predictor._estimator) is None:
        return unwrapped(predictor.model)(x, **extras)
    answer = getattr(estimator, predictor._method)
    series = x.detach().cpu().numpy()
    if hasattr(estimator, "forecast"):  # aeon's forecasters take one series at a time
        return np.array([answer(one.astype(np.float64)) for one in series])
    is_table = x.shape[1:] == (1, getattr(estimator, "n_features_in_", None))
    return np.asarray(answer(series[:, 0] if is_table else series))


def as_outputs(out: Any, x: Tensor, kind: OutputKind) -> Tensor:
    """Check a model's answer to `x`; return it beside `x`, in float32 or wider."""
    if isinstance(out, np.ndarray):
        out = as_tensor(out)
    if isinstance(out, Tensor) and len(x) == 1 and out.ndim < 2 and out.shape != (1,):
        out = out[None]  # a `.squeeze()` took the only row's axis too
    most_axes = 3 if kind.has_positions else 2
    if isinstance(out, Tensor) and 0 < out.ndim <= most_axes and len(out) == len(x):
        return send(as_float(out), x.device)
    got = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
    cure = "Pick what to explain with Predictor(model, forward=lambda model, x: ...)"
    if len(got) == 3 and kind.name == "logits":
        cure += ". For logits at each step, pass output='per_step'"
    raise ValueError(
        f"the model must return one tensor (N, classes) or (N,); for N = {len(x)} it returned "
        f"{got}. {cure}"
    )
