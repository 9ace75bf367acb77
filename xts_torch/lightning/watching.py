"""See what the network is given while `validation_step` runs."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from xts_torch.core.batch import MASKS, Batch, Layout
from xts_torch.core.tensors import HOST, as_float
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import LENGTHS, Model, unwrapped
from xts_torch.predict.preparing import prepared


class UnmatchedError(ValueError):
    """What the step gives the network cannot be matched with the samples."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]}, so the callback cannot tell what the network gets for each sample. "
            "Name a module that the step calls once a batch with network=, or pass dataset= with "
            "the series as the network takes them"
        )


class Call(NamedTuple):
    """One call of a module. Its first argument is a copy, since the module may edit that."""

    module: nn.Module
    arguments: dict[str, Any]

    @classmethod
    def of(cls, module: nn.Module, forward: Any, args: Any, kwargs: Any) -> "Call":
        try:
            arguments = dict(inspect.signature(forward).bind(*args, **kwargs).arguments)
        except (TypeError, ValueError):  # a scripted module has no signature
            arguments = {f"argument {k}": value for k, value in enumerate(args)} | kwargs
        for name, value in list(arguments.items())[:1]:
            arguments[name] = value.detach().clone() if isinstance(value, Tensor) else value
        return cls(module, arguments)

    @property
    def x(self) -> Any:
        return next(iter(self.arguments.values()), None)


class _Noting:
    """Stands in for a module's `forward`, and tells its listeners of each call."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.__wrapped__ = module.forward
        self.replaced = {name: v for name, v in vars(module).items() if name == "forward"}
        self.listeners: list[Callable[[Call], None]] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for note in self.listeners:
            note(Call.of(self._module, self.__wrapped__, args, kwargs))
        return self.__wrapped__(*args, **kwargs)


@contextmanager
def calls_of(module: nn.Module, note: Callable[[Call], None]) -> Iterator[None]:
    """Note each call of a module. A hook would miss `self.forward(x)`."""
    if isinstance(module, torch.jit.ScriptModule):
        with first_calls(note, only=module):
            yield
        return
    if not isinstance(noting := vars(module).get("forward"), _Noting):
        noting = vars(module)["forward"] = _Noting(module)
    noting.listeners.append(note)
    try:
        yield
    finally:
        noting.listeners.remove(note)
        if not noting.listeners:  # several callbacks may watch, and end in any order
            del vars(module)["forward"]
            vars(module).update(noting.replaced)


@contextmanager
def first_calls(note: Callable[[Call], None], only: nn.Module | None = None) -> Iterator[None]:
    """Note the calls of one module, or else the first call of every module."""
    seen: set[nn.Module] = set()

    def notice(module: nn.Module, args: Any) -> None:
        if module is only or (only is None and module not in seen):
            seen.add(module)
            note(Call.of(module, module.forward, args, {}))

    with nn.modules.module.register_module_forward_pre_hook(notice):
        yield


class StepWatcher:
    """Finds the module that takes the network's input, and then what it gets in each step.

    Attributes:
        entry: That module. It is None if the network takes the batch's series as they are.
        is_settled: Whether a step has shown that.
    """

    def __init__(self, network: Model | None, options: Options) -> None:
        self._network = network
        self._options = options
        self.entry: nn.Module | None = None
        self.is_settled = False
        self._calls: list[Call] = []
        self._inner: list[Call] = []
        self._hooks = ExitStack()

    def start(self) -> None:
        """Begin to watch a step."""
        self.stop()
        self._calls = []
        self._inner = []
        watched = self.entry if self.is_settled else unwrapped(self._network)
        if isinstance(watched, nn.Module):
            self._hooks.enter_context(calls_of(watched, self._calls.append))
        if not self.is_settled:
            self._hooks.enter_context(first_calls(self._inner.append))

    def stop(self) -> None:
        self._hooks.close()

    def given(self, batch: Batch) -> Batch:
        """Return the samples of the step that has just ended, as the network was given them."""
        calls = self._calls
        inner = self._inner
        self._calls = []
        self._inner = []
        if not self.is_settled:
            calls = calls or self._through_a_part(batch, inner)
            self.entry = calls[0].module if calls else None
            self.is_settled = True
        return batch if self.entry is None else as_given(batch, calls)

    def _through_a_part(self, batch: Batch, in_step: list[Call]) -> list[Call]:
        """For a step that calls a part of the network, such as `self.net`, see how that is fed."""
        by_module = {call.module: call for call in in_step}

        def first_shared(samples: Batch) -> Call | None:
            calls: list[Call] = []
            with prepared(self._network, samples, self._options) as model:
                samples = samples.to(model.device)
                with first_calls(calls.append):
                    model.answer(samples.x, samples)
            return next((call for call in calls if call.module in by_module), None)

        if not in_step:
            return []
        with suppress(RuntimeError, ValueError):  # the batch may not fit the network as it is
            shared = first_shared(batch)
            if shared is None or _is_close(shared.x, by_module[shared.module].x):
                return []
        for call in in_step[:3]:
            with suppress(RuntimeError, ValueError):
                shared = first_shared(as_given(batch, [call]))
                if shared and shared.module is call.module and _is_close(shared.x, call.x):
                    return [call]
        raise UnmatchedError("the step does not call the network, and feeds its layers otherwise")


def _is_close(a: Any, b: Any) -> bool:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape):
        return False
    a = a.cpu().double()
    b = b.cpu().double()
    return bool((a - b).abs().max() <= 0.02 * a.std() + 1e-6)  # the step may use half precision


def as_given(batch: Batch, calls: list[Call]) -> Batch:
    """Return the samples with the series and the further inputs that a module got for them."""
    if not calls or not isinstance(given := calls[0].x, Tensor) or given.ndim not in (2, 3):
        raise UnmatchedError("the step does not give the network a batch of series")
    if any(not (isinstance(call.x, Tensor) and call.x.equal(given)) for call in calls[1:]):
        raise UnmatchedError(f"the step calls the network {len(calls)} times, on different series")
    if len(given) != len(batch):
        raise UnmatchedError(f"the step gives the network {len(given)} series for {len(batch)}")
    given = as_float(given).to(HOST)
    layout = _layout(given, batch)
    x = layout.to_standard(given)
    is_aligned = x.shape == batch.x.shape
    if is_aligned and not x.equal(batch.x) and _is_reordered(x, batch.x):
        raise UnmatchedError("the step changes the order of the samples")
    extras = _further_inputs(calls[0], len(batch))
    lengths = extras.pop("length", None)
    takes_length = any(name in LENGTHS for name in _signature(calls[0].module))
    if lengths is None and is_aligned and batch.valid is not None and not takes_length:
        lengths = batch.lengths
    masks: Any = {name: getattr(batch, name) for name in (*MASKS, "frequency_mask") if is_aligned}
    return Batch.of(
        x, batch.ids, lengths, y=batch.y, extras=extras, layout=layout, names=batch.names, **masks
    )


def _signature(module: nn.Module) -> dict[str, inspect.Parameter]:
    with suppress(TypeError, ValueError):
        return dict(inspect.signature(module.forward).parameters)
    return {}


def _further_inputs(call: Call, n: int) -> dict[str, Any]:
    extras = {}
    parameters = _signature(call.module)
    for name, value in list(call.arguments.items())[1:]:
        is_plain = value is None or isinstance(value, bool | int | float | str)
        if name in parameters and is_plain and value == parameters[name].default:
            continue
        if name not in parameters or not isinstance(value, Tensor) or value.shape[:1] != (n,):
            raise UnmatchedError(f"the network's {name} does not have one value for each sample")
        extras["length" if name in LENGTHS else name] = value.detach().to(HOST, copy=True)
    return extras


def _layout(given: Tensor, batch: Batch) -> Layout:
    """Return the layout in which the series are most like those of the batch."""
    stated = dataclasses.replace(batch.layout, flat=given.ndim == 2)
    turned = Layout(not stated.channels_last, stated.flat)
    fitting = [k for k in (stated, turned) if k.to_standard(given).shape == batch.x.shape]
    if len(fitting) == 2:
        return max(fitting, key=lambda k: float(_likeness(k.to_standard(given), batch.x).trace()))
    return fitting[0] if fitting else stated


def _likeness(x: Tensor, other: Tensor) -> Tensor:
    """Return `(N, N)`: the correlation of each series with each other one, in no channel's unit."""
    a, b = (
        nn.functional.normalize(v - v.mean(-1, keepdim=True), dim=-1).flatten(1) / v.shape[1] ** 0.5
        for v in (x.double(), other.double())
    )
    return torch.mm(a, b.T)


def _is_reordered(x: Tensor, other: Tensor) -> bool:
    likeness = _likeness(x, other)
    best = likeness.amax(1)
    return bool(((best > 0.999) & (likeness.diagonal() < best - 0.01)).float().mean() > 0.25)
