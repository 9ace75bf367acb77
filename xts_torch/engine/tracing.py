"""Note the tensor operations of one forward pass.

Below Python, every spelling of a layer is the same few operations, whether it is a module, a
function or a method. What could take another course on other values is refused.
"""

from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

_READS_VALUES = ("tolist", "numpy", "__array__", "data_ptr", "untyped_storage", "__dlpack__")
_VARYING = {
    torch.Tag.nondeterministic_seeded,
    torch.Tag.data_dependent_output,
    torch.Tag.dynamic_output_shape,
}


class UnsupportedError(Exception):
    """The model needs whole passes."""


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor that depends on the series. Any other is a constant, and stands as itself."""

    shape: torch.Size
    dtype: torch.dtype


@dataclass(frozen=True)
class Operation:
    """An ATen call that changes none of its arguments, which go by their names in its schema."""

    function: Any
    arguments: dict[str, Any]
    results: list[Traced]

    @property
    def name(self) -> str:
        return str(self.function.overloadpacket.__name__)

    @cached_property
    def inputs(self) -> list[Traced]:
        return _among(self.arguments.values(), Traced)

    def run(self, known: Mapping[Traced, Tensor], **changes: Any) -> list[Tensor]:
        """Do it again on other tensors."""
        arguments = _replaced(self.arguments, Traced, known.__getitem__) | changes
        return _among([self.function(**arguments)], Tensor)


def _among(items: Iterable[Any], kind: type) -> list[Any]:
    """Return the items of that kind, from inside lists too."""
    flat = (one for item in items for one in (item if isinstance(item, list | tuple) else [item]))
    return [one for one in flat if isinstance(one, kind)]


def _replaced(arguments: dict[str, Any], kind: type, by: Callable[[Any], Any]) -> dict[str, Any]:
    def change(item: Any) -> Any:
        if isinstance(item, list):
            return [change(one) for one in item]
        return by(item) if isinstance(item, kind) else item

    return {name: change(item) for name, item in arguments.items()}


class _Recorder(TorchDispatchMode):
    def __init__(self, x: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[Operation] = []
        # By id. The tensors are held, so that no id comes twice.
        self.values: dict[int, Traced | None] = {id(x): Traced(x.shape, x.dtype)}
        self._views = {id(x): [x]}
        self.refusal = ""  # kept, since a model may catch what is raised

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # which would import it; nothing is compiled here

    def refuse(self, reason: str) -> UnsupportedError:
        self.refusal = reason
        return UnsupportedError(reason)

    def value_of(self, tensor: Tensor) -> Tensor | Traced:
        found = self.values.get(id(tensor), tensor)
        if found is None:
            raise self.refuse("a tensor was changed through a view of it")
        return found

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema = func._schema
        given = dict(zip((argument.name for argument in schema.arguments), args, strict=False))
        defaults = {a.name: a.default_value for a in schema.arguments if a.has_default_value()}
        arguments = _replaced(defaults | given | (kwargs or {}), Tensor, self.value_of)
        varies = _among(arguments.values(), Traced)
        if torch.Tag.nondeterministic_seeded in func.tags or (varies and _VARYING & {*func.tags}):
            raise self.refuse(f"{func} is random, or its result steers the model")
        result = func(*args, **(kwargs or {}))
        if not varies:
            return result
        if schema.is_mutable:
            if id(args[0]) not in self.values or not schema.name.endswith("_"):
                raise self.refuse(f"{func} writes to a tensor of the model's own")
            self.values.update(dict.fromkeys(map(id, self._views[id(args[0])])))
            func = getattr(getattr(torch.ops.aten, schema.name[6:-1]), func._overloadname)
        tensors = _among([result], Tensor)
        results = [Traced(tensor.shape, tensor.dtype) for tensor in tensors]
        for tensor, value in zip(tensors, results, strict=True):
            self.values[id(tensor)] = value
            shared = self._views[id(args[0])] if func.is_view else []
            self._views.setdefault(id(tensor), shared).append(tensor)
        self.operations.append(Operation(func, arguments, results))
        return result


class _Watcher(TorchFunctionMode):
    """Sees the ways to read a tensor that are no operation."""

    def __init__(self, recorder: _Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        is_data = getattr(getattr(func, "__self__", None), "__name__", "") == "data"
        if (is_data or name in _READS_VALUES) and id(args[0]) in self.recorder.values:
            raise self.recorder.refuse("the model reads values out of a tensor")
        return func(*args, **(kwargs or {}))


def _require_plain(module: nn.Module, undo: ExitStack) -> None:
    """Refuse a module whose user counts on its own code running for every row."""
    # The old `weight_norm` is a hook too, but it only computes a weight.
    own_hooks = [
        hook for hook in module._forward_pre_hooks.values() if not isinstance(hook, WeightNorm)
    ]
    if module._forward_hooks or own_hooks or "forward" in vars(module):
        raise UnsupportedError("a module has a hook")
    if isinstance(module, nn.RNNBase | nn.MultiheadAttention | torch.jit.ScriptModule):
        raise UnsupportedError(f"{type(module).__name__} is not local in time")
    layer = next(base for base in type(module).__mro__ if base.__module__.startswith("torch.nn."))
    containers = (nn.Module, nn.Sequential, nn.ModuleList, nn.ModuleDict)
    if layer in containers or type(module).forward is layer.forward:  # type: ignore[attr-defined]
        return
    if not vars(type(module)).get("computes_as_its_base"):
        raise UnsupportedError(f"{type(module).__name__} overrides {layer.__name__}.forward")
    vars(module)["forward"] = MethodType(layer.forward, module)  # type: ignore[attr-defined]
    undo.callback(vars(module).pop, "forward")


def record(
    run: Callable[[Tensor], Tensor], x: Tensor, modules: Iterable[nn.Module]
) -> tuple[Traced, list[Operation], Traced]:
    """Return the input, the operations that the output depends on, and the output."""
    hooks = nn.modules.module
    if hooks._global_forward_hooks or hooks._global_forward_pre_hooks:
        raise UnsupportedError("there is a global hook")
    recorder = _Recorder(x)
    first = recorder.value_of(x)
    with ExitStack() as undo:
        for module in modules:
            _require_plain(module, undo)
        with _Watcher(recorder), recorder:
            out = run(x)
    last = recorder.value_of(out)
    if recorder.refusal or not isinstance(last, Traced) or not isinstance(first, Traced):
        raise UnsupportedError(recorder.refusal or "the output does not follow from the series")
    needed = {last}
    kept = []
    for operation in reversed(recorder.operations):
        if needed.intersection(operation.results):
            needed.update(operation.inputs)
            kept.append(operation)
    return first, kept[::-1], last
