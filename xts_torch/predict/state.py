"""What a module holds beside its weights, such as a hidden state, a counter or a cache."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

from torch import Tensor, nn, strided
from torch.nn.parameter import is_lazy

# Where a module keeps its weights, children and hooks.
TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict | set)]

_NOT_STATE = frozenset(TABLES) - {"_buffers"}
_CONTAINERS = frozenset([list, dict, set, deque, OrderedDict, defaultdict])
_MOST_ITEMS = 256  # in a container that is searched for further ones


def is_writable(tensor: Tensor) -> bool:
    """Tell whether a tensor can be edited in place; a sparse or an expanded one cannot."""
    if is_lazy(tensor) or tensor.layout != strided or tensor.is_inference():
        return False
    return tensor.is_contiguous() or 0 not in tensor.stride()


class Contents:
    """A module's attributes and buffers as they are now, with all that their containers hold."""

    def __init__(self, module: nn.Module) -> None:
        own = vars(module)
        self._containers: dict[int, tuple[Any, Any]] = {id(own): (own, own.copy())}
        self._tensors: dict[int, tuple[Tensor, Tensor]] = {}
        self._written: dict[int, Tensor] = {}
        self._note(value for name, value in own.items() if name not in _NOT_STATE)

    def _note(self, values: Iterable[Any]) -> None:
        for value in values:
            if type(value) is SimpleNamespace or hasattr(type(value), "__dataclass_fields__"):
                value = getattr(value, "__dict__", None)
            if type(value) in _CONTAINERS and id(value) not in self._containers:
                self._containers[id(value)] = value, value.copy()
                self._note(_items(value) if len(value) <= _MOST_ITEMS else ())
            elif type(value) is tuple:
                self._note(value[:_MOST_ITEMS])
            elif not isinstance(value, nn.Parameter) and _holds_values(value):
                self._tensors[id(value)] = value, value.detach().clone()

    def has_changed(self) -> bool:
        """Tell whether anything is no longer as it was."""
        for key, (tensor, values) in self._tensors.items():
            if tensor.shape != values.shape or not _is_equal(tensor, values):
                self._written[key] = values
        return bool(self._written) or any(
            [*map(id, _items(now))] != [*map(id, _items(before))]
            for now, before in self._containers.values()
        )

    def renew(self) -> None:
        """Put the contents back for another pass. An earlier pass's graph keeps its own tensors."""
        self._refill({key: values.clone() for key, values in self._written.items()})

    def restore(self) -> None:
        """Put the very same objects back, with their values."""
        self._refill({})
        for tensor, values in self._tensors.values():
            if tensor.shape == values.shape:
                tensor.data.copy_(values)

    def _refill(self, stand_ins: dict[int, Tensor]) -> None:
        def current(value: Any) -> Any:
            if type(value) is tuple and any(id(item) in stand_ins for item in value):
                return tuple(map(current, value))
            return stand_ins.get(id(value), value)

        for container, before in self._containers.values():
            container.clear()
            if isinstance(container, dict):
                container.update({key: current(value) for key, value in before.items()})
            elif isinstance(container, set):
                container.update(before)
            else:
                container.extend(map(current, before))


def _holds_values(value: Any) -> bool:
    return isinstance(value, Tensor) and is_writable(value) and not value.is_meta


def _items(container: Any) -> Any:
    return container.values() if isinstance(container, dict) else container


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.equal(b) or bool(((a == b) | ((a != a) & (b != b))).all())
