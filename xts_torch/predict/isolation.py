"""Run a user's modules and leave no trace: in modes, weights, gradients, hooks or attributes."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from xts_torch.predict.state import TABLES, Contents, is_writable

Weights = list[tuple[Tensor, Tensor]]


def _own_tensors(module: nn.Module) -> list[Tensor]:
    tables = (module._parameters, module._buffers)
    return [tensor for table in tables for _, tensor in table.items() if tensor is not None]


class _State:
    """One module as it is now, without its children."""

    def __init__(self, module: nn.Module) -> None:
        tensors = _own_tensors(module)
        self.training = module.training
        self.contents = _contents(module)
        tables = (vars(module).get(name) for name in TABLES if self.contents)
        self.tables: list[Any] = [
            (t, t.copy() if t else ()) for t in tables if isinstance(t, dict | set)
        ]
        # Through `.data`, restoring does not invalidate a graph that has saved the tensor.
        self.values = [(t, t.data, t.data.clone()) for t in tensors if is_writable(t)]
        self.gradients = [(p, p.grad, p.requires_grad) for p in tensors if _is_weight(p)]

    def restore(self, module: nn.Module) -> None:
        if self.contents:
            self.contents.restore()
        module.training = self.training
        for table, content in self.tables:
            if table or content:
                table.clear()
                table.update(content)
        for tensor, data, values in self.values:
            tensor.data = data.copy_(values)
        for parameter, gradient, trainable in self.gradients:
            parameter.grad = gradient
            parameter.requires_grad = trainable


def _contents(module: nn.Module) -> Contents | None:
    """A lazy module's first pass makes its weights, and that has to last."""
    return None if any(map(is_lazy, _own_tensors(module))) else Contents(module)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and is_writable(tensor)


class Isolation:
    """The modules that a model was seen to use: in eval mode, and on `device` if one is given.

    They are moved, not copied, so a function, an explainer or a `layer=` that holds one follows.

    Args:
        is_harmless: Whether the passes are known to leave no trace. Nothing is then copied,
            unless the mode has to change.
    """

    def __init__(self, device: torch.device | None, is_harmless: bool = False) -> None:
        self.device = device
        self._is_harmless = is_harmless
        self._thread = threading.get_ident()
        # Weakly, since a model may make a new module in every pass.
        self._adopted: WeakSet[nn.Module] = WeakSet()
        self._states: WeakKeyDictionary[nn.Module, _State] = WeakKeyDictionary()
        self._ready: WeakKeyDictionary[nn.Module, Contents] = WeakKeyDictionary()
        self._changing: WeakKeyDictionary[nn.Module, Contents] = WeakKeyDictionary()
        self._moved: dict[Tensor, Tensor] = {}
        self._undo_moves = ExitStack()
        self.has_recurrence = False

    def adopt(self, root: nn.Module, modules: Iterable[nn.Module] | None = None) -> None:
        """Note the state of a module and its children, and make them ready."""
        if root in self._adopted:
            return
        new = [module for module in modules or root.modules() if module not in self._adopted]
        self._adopted.update(new)
        self.has_recurrence |= any(map(_is_recurrent, new))
        if self._is_harmless and not any(module.training for module in new):
            return
        self._states.update({module: _State(module) for module in new})
        # An exported model refuses `eval`, and some classes mean another thing by `train`.
        with suppress(Exception):
            root.eval()
        for module in new:
            module.training = False
            for parameter in filter(_is_weight, _own_tensors(module)):
                parameter.grad = None  # a user's own method may call backward()
            if self.device is not None:
                self._move(module)
            if not self._is_harmless and (contents := _contents(module)):
                self._ready[module] = contents

    def find_state(self) -> bool:
        """Tell whether the passes so far have left anything in a module, such as a hidden state."""
        self._changing.update({k: held for k, held in self._ready.items() if held.has_changed()})
        return bool(self._changing)

    def forget_state(self) -> None:
        """Give those modules what they held before the first pass."""
        for contents in self._changing.values():
            contents.renew()

    def watching(self) -> AbstractContextManager[Any]:
        """Adopt each module that the block calls: a function does not show which it holds."""

        def notice(module: nn.Module, _: object) -> None:
            if module not in self._adopted and threading.get_ident() == self._thread:
                self.adopt(module)

        if self._is_harmless:  # so all of its modules are known
            return nullcontext()
        return nn.modules.module.register_module_forward_pre_hook(notice)

    @contextmanager
    def undoing(self) -> Iterator[None]:
        """Undo what the block does to the modules, so that the next method meets the same model."""
        states = {module: _State(module) for module in self._adopted}
        try:
            yield
        finally:
            for module, state in states.items():
                state.restore(module)

    @contextmanager
    def gradients(self) -> Iterator[None]:
        """Allow backward passes."""
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            # cuDNN has none for an RNN in eval mode. cudnn.flags() would reset other flags.
            if self.has_recurrence:
                cudnn = torch.backends.cudnn
                stack.callback(setattr, cudnn, "enabled", cudnn.enabled)
                cudnn.enabled = False
            yield

    def release(self) -> None:
        """Put everything back."""
        self._undo_moves.close()
        states = list(self._states.items())
        # Parents come first, so a frozen BatchNorm that one thaws is frozen again after it.
        for module, state in states:
            if module.training != state.training:
                with suppress(Exception):
                    module.train(state.training)
        for module, state in states:
            state.restore(module)

    def _move(self, module: nn.Module) -> None:
        tables: Iterable[Any] = (module._parameters, module._buffers)
        for table in tables:
            for name, tensor in table.items():
                if tensor is not None and tensor.device != self.device:
                    self._undo_moves.callback(table.__setitem__, name, tensor)
                    table[name] = self._copy_there(tensor)
        if isinstance(vars(module).get("_device"), torch.device):  # Lightning's `self.device`
            vars(module)["_device"] = self.device
        if isinstance(module, torch.jit.ScriptModule) and hasattr(module, "_flat_weights"):
            weights: Any = module._flat_weights  # a scripted RNN reads this list, and no table
            self._undo_moves.callback(setattr, module, "_flat_weights", weights)
            module._flat_weights = [self._moved.get(w, w) for w in weights]

    def _copy_there(self, tensor: Tensor) -> Tensor:
        if is_lazy(tensor):
            raise ValueError("a lazy model cannot be moved before its first pass; call it once")
        if tensor not in self._moved:  # tied weights stay tied
            there = tensor.detach().to(self.device).requires_grad_(tensor.requires_grad)
            is_parameter = isinstance(tensor, nn.Parameter)
            self._moved[tensor] = (
                nn.Parameter(there, there.requires_grad) if is_parameter else there
            )
        return self._moved[tensor]


def _is_recurrent(module: nn.Module) -> bool:
    """A scripted or an exported RNN has lost its class, but not the names of its weights."""
    return isinstance(module, nn.RNNBase) or "weight_hh_l0" in module._parameters


def copy_weights(module: nn.Module) -> Weights:
    """Return each parameter and buffer beside a copy of its present values."""
    tensors = filter(is_writable, (*module.parameters(), *module.buffers()))
    return [(tensor, tensor.detach().clone()) for tensor in tensors]


@contextmanager
def weights_as(earlier: Weights) -> Iterator[None]:
    """Give tensors their earlier values for the block, such as averaged weights that are gone."""
    with ExitStack() as undo:
        for tensor, values in earlier:
            if tensor.shape == values.shape:
                undo.callback(tensor.data.copy_, tensor.data.clone())
                tensor.data.copy_(values)
        yield


class WriteWatcher(TorchFunctionMode):
    """Tells whether a block may have written to some tensors, even if their values stayed."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        super().__init__()
        self._versions = [(t, t._version) for t in tensors if is_writable(t)]
        self._bypassed = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # A write through `.data` leaves the version as it was, and so do BatchNorm's statistics.
        self._bypassed |= getattr(getattr(func, "__self__", None), "__name__", "") == "data"
        self._bypassed |= func is nn.functional.batch_norm and bool((kwargs or {}).get("training"))
        return func(*args, **(kwargs or {}))

    @property
    def may_have_written(self) -> bool:
        return self._bypassed or any(t._version != version for t, version in self._versions)


@contextmanager
def calls() -> Iterator[Counter[nn.Module]]:
    """Count how often the block calls each module."""
    counts = Counter[nn.Module]()
    with nn.modules.module.register_module_forward_pre_hook(lambda m, _: counts.update([m])):
        yield counts


@contextmanager
def isolated(device: torch.device | None, is_harmless: bool = False) -> Iterator[Isolation]:
    """Leave the caller's modes behind, and restore every adopted module afterwards.

    Tensors from outside must be copied inside before they enter a graph: the caller may have made
    them in inference mode.
    """
    isolation = Isolation(device, is_harmless)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        stack.callback(isolation.release)
        # Already for the first pass, which shows where the model lives.
        for kind in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps")):
            stack.enter_context(torch.autocast(kind, enabled=False))
        # A cached graph skips Captum's hooks. Nothing is compiled unless dynamo is loaded.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are")
        yield isolation
