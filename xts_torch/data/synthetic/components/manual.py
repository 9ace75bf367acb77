"""Components from a user's own values or NumPy generator."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, get_type_hints

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.schema import known_keys, name_of
from xts_torch.core.tensors import send
from xts_torch.data.synthetic.distributions import Bounded
from xts_torch.data.synthetic.registry import register_component
from xts_torch.data.synthetic.window import Window

Generator = TypeVar("Generator", bound=Callable[..., Any])

_SUPPLIED = ("n_timesteps", "rng", "length")


def _generate(window: Window, generator: Callable[..., Any], params: Mapping[str, Any]) -> Tensor:
    """Call a NumPy generator once for each series: the one path that loops over samples."""
    drawn = {name: value for name, value in params.items() if isinstance(value, Tensor)}
    columns = torch.broadcast_tensors(window._next().bits(1), window.length, *drawn.values())
    rows = list(zip(*(column.flatten().tolist() for column in columns), strict=True))
    series = np.zeros((len(rows), len(window.t)))
    for row, (seed, length, *draws) in zip(series, rows, strict=True):
        rng = np.random.RandomState(divmod(seed % 2**64, 2**32))
        arguments = {**params, **dict(zip(drawn, draws, strict=True))}
        values = np.asarray(
            generator(n_timesteps=window.n_timesteps, rng=rng, length=int(length), **arguments),
            dtype=float,
        )
        if values.shape != (length,) or not np.isfinite(values).all():
            raise ValueError(
                f"the generator {name_of(generator)} must return {length:.0f} finite values, got "
                f"shape {values.shape} with {np.sum(~np.isfinite(values))} NaN or infinite"
            )
        row[: int(length)] = values
    batch = torch.from_numpy(series).to(window.t.dtype).view(*columns[0].shape[:-1], -1)
    return send(batch, window.t.device)


def _own_parameters(generator: Callable[..., Any]) -> list[inspect.Parameter]:
    return [p for p in inspect.signature(generator).parameters.values() if p.name not in _SUPPLIED]


def _check_manual(params: Mapping[str, Any], shortest: int, longest: int) -> None:
    extra = dict(params)
    values, generator = extra.pop("values"), extra.pop("generator")
    if values is not None or generator is None:
        known_keys("parameter of manual", extra, ("values", "generator"))
    if (values is None) == (generator is None):
        raise DefinitionError("expected either values or a generator")
    if generator is not None:
        try:
            inspect.signature(generator).bind(**dict.fromkeys(_SUPPLIED), **extra)
        except TypeError as error:
            raise DefinitionError(
                f"expected a function (n_timesteps, rng, length, **params): {error}", ("generator",)
            ) from None
    elif not shortest == longest == len(values):
        steps = shortest if shortest == longest else f"{shortest} to {longest}"
        raise DefinitionError(
            f"expected one value for each of the window's {steps} steps, got {len(values)}",
            ("values",),
        )


@register_component(check=_check_manual)
def manual(
    window: Window,
    values: tuple[Bounded, ...] | None = None,
    generator: Callable[..., Any] | None = None,
    **params: Any,
) -> Tensor:
    """Fixed values, or a NumPy function (n_timesteps, rng, length, **params) run per series.

    Args:
        values: One value for each step of the window.
        generator: In place of `values`, a function that returns `length` values as a NumPy array.
    """
    if generator is not None:
        return _generate(window, generator, params)
    return send(torch.tensor(values, dtype=window.t.dtype, device="cpu"), window.t.device)


def register_component_generator(
    name: str | None = None, component_type: str = "both", **default_overrides: Any
) -> Callable[[Generator], Generator]:
    """Declare a component from a NumPy function `(n_timesteps, rng, length, **params)`.

    The function runs once for each series, which is slow; `register_component` declares a
    vectorised one. As in xaitimesynth, the factory appears in the function's module.

    Args:
        name: The component's name; by default the function's, without `generate_`.
        component_type: Has no effect, since every component serves as a signal and as a feature.
        **default_overrides: Other defaults for the function's parameters.
    """

    def declare(generator: Generator) -> Generator:
        own = {p.name: p for p in _own_parameters(generator) if p.kind is not p.VAR_KEYWORD}
        for key, default in known_keys("parameter", default_overrides, own).items():
            own[key] = own[key].replace(default=default)

        def shape(window: Window, **params: Any) -> Tensor:
            return _generate(window, generator, params)

        # `shape` takes on the generator's identity, from which the registry reads the rest.
        first = inspect.Parameter("window", inspect.Parameter.POSITIONAL_ONLY)
        shape.__signature__ = inspect.Signature([first, *own.values()])  # type: ignore[attr-defined]
        shape.__annotations__ = get_type_hints(generator)
        shape.__module__, shape.__doc__ = generator.__module__, generator.__doc__
        label = name or generator.__name__.removeprefix("generate_")
        setattr(sys.modules[generator.__module__], label, register_component(name=label)(shape))
        return generator

    return declare
