"""One declaration gives a component its factory, its YAML name and its validation."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any, get_type_hints, overload

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError, choose
from xts_torch.core.schema import known_keys, parse, plain
from xts_torch.core.streams import Stream
from xts_torch.synthetic.distributions import Distribution, Drawn, Value, Whole
from xts_torch.synthetic.pool import RecordingPool

Shape = Callable[..., Tensor]
Check = Callable[[Mapping[str, Any], int, int], None]
Prepare = Callable[[dict[str, Any]], dict[str, Any]]

_COMPONENT_TYPES: dict[str, "ComponentType"] = {}
_DICT_DEFAULTS = {"gaussian_noise": {"sigma": 0.1}, "uniform": {"low": -0.1, "high": 0.1}}


@dataclass
class Window:
    """The windows of one component over a batch of B samples and C channels.

    A component returns values that broadcast to `(B, C, L)`, where L is the longest possible
    window. Values past the end of a shorter one are dropped.

    Attributes:
        t: `(L,)`, the steps 0, 1, ... from the window's start, as floats.
        length: Each window's own length as floats; broadcasts to `(B, C, 1)`.
        n_timesteps: The length of the whole series.
    """

    t: Tensor
    length: Tensor
    n_timesteps: int
    _stream: Stream
    _split: str | None = None
    _signals: Callable[[], Tensor] | None = None
    _n_draws: int = field(default=0, init=False)

    def normal(self, n: int | None = None) -> Tensor:
        """Draw `(B, C, n)` new values from N(0, 1). By default n is L."""
        return self._next().normal(n or len(self.t), self.t.dtype)

    def uniform(self, n: int | None = None) -> Tensor:
        """Draw `(B, C, n)` new values from [0, 1). By default n is L."""
        return self._next().uniform(n or len(self.t), self.t.dtype)

    def tensor(self, value: float | Tensor) -> Tensor:
        """Return a fixed or a drawn parameter as a float tensor on the window's device."""
        if isinstance(value, Tensor):
            return value.to(self.t.dtype)
        return torch.full((), value, dtype=self.t.dtype, device=self.t.device)

    def background(self) -> Tensor:
        """Look at what a feature or a decoy is added to.

        Returns:
            The sum of the sample's signals, `(B, all channels, n_timesteps)`. A signal sees zeros.
        """
        if self._signals is None:
            return self.t.new_zeros(len(self._stream.keys), 1, self.n_timesteps)
        return self._signals()

    def _next(self) -> Stream:
        self._n_draws += 1
        return self._stream.fork(self._n_draws)


@dataclass(frozen=True, eq=False)
class ComponentType:
    """A declared component. Calling it with parameters gives a `Component`."""

    name: str
    shape: Shape
    check: Check | None
    prepare: Prepare | None = None  # turns validated parameters into those that `shape` gets

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        """The parameters that users set: all but the window."""
        return inspect.Signature(list(inspect.signature(self.shape).parameters.values())[1:])

    @functools.cached_property
    def defaults(self) -> dict[str, Any]:
        """Each named parameter's default."""
        parameters = self.signature.parameters.values()
        return {p.name: p.default for p in parameters if p.kind is not p.VAR_KEYWORD}

    @property
    def dict_defaults(self) -> dict[str, Any]:
        """Where xaitimesynth's dicts and generators have other defaults than its factories."""
        return _DICT_DEFAULTS.get(self.name, {})

    @functools.cached_property
    def _hints(self) -> dict[str, Any]:
        return get_type_hints(self.shape, include_extras=True)

    def configure(self, given: object) -> "Component":
        """Validate parameters and fill in the defaults."""
        names = list(self.defaults)
        if len(names) < len(self.signature.parameters) and isinstance(given, Mapping):
            names += [name for name in given if name.casefold() not in names]  # **params
        params = self.defaults | known_keys(f"parameter of {self.name}", given, names)
        parsed = {name: self._parse(name, value) for name, value in params.items()}
        return Component(self, self.prepare(parsed) if self.prepare else parsed)

    def _parse(self, name: str, value: Any) -> Any:
        if value is inspect.Parameter.empty:
            raise DefinitionError("expected a value, and none is given", (name,))
        if value is None and self.defaults.get(name) is None:
            return None
        if name in self._hints:
            hint = self._hints[name]
            hint = Value if hint in (float, Tensor, float | Tensor) else hint
            return _own(parse(Whole if hint is int else hint, value, name))
        # Without an annotation, a numeric default or a distribution shows that it is a number.
        numeric = type(self.defaults.get(name)) in (int, float) and isinstance(value, str | Mapping)
        if numeric or isinstance(value, Distribution):
            value = parse(Value, value, name)
            return int(value) if isinstance(value, float) and value.is_integer() else value
        return _own(value)

    def __reduce__(self) -> tuple[Any, ...]:
        # A spawned worker has to import the module that declares the component.
        return _declared_in, (self.shape.__module__, self.name)


def _own(value: Any) -> Any:
    """Copy a value, so that later edits of the user's list or array do not reach the data."""
    return value if callable(value) else copy.deepcopy(value)


def _declared_in(module: str, name: str) -> ComponentType:
    if name not in _COMPONENT_TYPES:
        import_module(module)
    return find_component_type(name)


@dataclass(frozen=True, repr=False)
class Component:
    """A component with its parameters, ready for `add_signal` or `add_feature`."""

    kind: ComponentType
    params: Mapping[str, Any]

    def __repr__(self) -> str:
        shown = (f"{name}={_show(value)}" for name, value in self.params.items())
        return f"{self.kind.name}({', '.join(shown)})"

    @property
    def pools(self) -> list[RecordingPool]:
        """The recordings that it draws from."""
        return [value for value in self.params.values() if isinstance(value, RecordingPool)]

    def to_config(self) -> dict[str, Any]:
        """Write the component as in YAML."""
        params = {name: _to_config(v, name) for name, v in self.params.items() if v is not None}
        return {"function": self.kind.name, "params": params}


def _show(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_show, value[:6]))}{', ...' if len(value) > 6 else ''})"
    return repr(value.distribution if isinstance(value, Drawn) else value)


def _to_config(value: Any, name: str) -> Any:
    value = plain(value)
    if callable(value):
        raise DefinitionError(
            f"{name} is a function, which a data file cannot hold; "
            "declare it with @register_component_generator and use it by name"
        )
    if isinstance(value, tuple | list):
        return [_to_config(item, name) for item in value]
    return value.to_config() if isinstance(value, Drawn | RecordingPool) else value


@overload
def register_component(shape: Shape, /) -> Callable[..., Component]: ...
@overload
def register_component(
    *, name: str | None = None, check: Check | None = None
) -> Callable[[Shape], Callable[..., Component]]: ...
def register_component(
    shape: Shape | None = None, /, *, name: str | None = None, check: Check | None = None
) -> Any:
    """Declare a component from a function `(window, **parameters) -> values`.

    The decorated name becomes a factory, and YAML files can use it as a `function`. A parameter
    annotated `float` or `int` may be drawn per sample, and then arrives as a `(B, C, 1)` tensor.

    Args:
        name: The name in YAML; by default the function's.
        check: `check(params, shortest, longest)` raises `DefinitionError` if the parameters cannot
            fill windows of those lengths. It runs when the component is placed.

    Examples:
        >>> from xts_torch import Uniform
        >>> @register_component
        ... def decay(window, height: float = 1.0, rate: float = 0.1):
        ...     return height * (-rate * window.t).exp()
        >>> decay(height=Uniform(1, 2))
        decay(height=Uniform(lo=1.0, hi=2.0), rate=0.1)
    """
    if shape is None:
        return functools.partial(register_component, name=name, check=check)
    return _register(ComponentType(name or shape.__name__, shape, check))


def declare_component(*, prepare: Prepare) -> Callable[[Shape], Callable[..., Component]]:
    """Declare a component of ours that has work to do when it is configured."""
    return lambda shape: _register(ComponentType(shape.__name__, shape, None, prepare))


def _register(kind: ComponentType) -> Callable[..., Component]:
    shape = kind.shape
    # The same module may declare a name again, as a notebook cell does when it is rerun.
    if (owner := _COMPONENT_TYPES.get(kind.name, kind).shape.__module__) != shape.__module__:
        raise DefinitionError(f"{owner} has a component {kind.name!r} already; choose a new name")
    _COMPONENT_TYPES[kind.name] = kind
    return _factory(kind)


@functools.cache
def _factory(kind: ComponentType) -> Callable[..., Component]:
    @functools.wraps(kind.shape, assigned=("__module__", "__doc__", "__qualname__"), updated=())
    def factory(*args: Any, **params: Any) -> Component:
        positional = kind.signature.bind_partial(*args).arguments
        return kind.configure(dict(**positional, **params))

    factory.__name__ = kind.name
    factory.__signature__ = kind.signature  # type: ignore[attr-defined]
    return factory


def find_component_type(name: object) -> ComponentType:
    """Look a component up by name."""
    return _COMPONENT_TYPES[choose("component", name, _COMPONENT_TYPES)]


def component_from_dict(given: Mapping[str, Any]) -> Component:
    """Read xaitimesynth's form of a component, `{"type": name, **parameters}`."""
    params = dict(given)
    if "type" not in params:
        raise DefinitionError(f"expected the key 'type' with a component's name, got {params}")
    kind = find_component_type(params.pop("type"))
    return kind.configure(kind.dict_defaults | params)


def list_components() -> dict[str, Callable[..., Component]]:
    """Return each component's factory by name, including those that you registered."""
    return {name: _factory(kind) for name, kind in _COMPONENT_TYPES.items()}


# xaitimesynth lists the two roles apart; here every component serves as either.
list_signal_components = list_feature_components = list_components


def get_component_parameters(component_name: str) -> dict[str, Any]:
    """Return the default of each of a component's parameters."""
    return dict(find_component_type(component_name).defaults)
