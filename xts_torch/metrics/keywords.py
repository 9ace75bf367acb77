"""The keywords that many metric functions share, as `help` and a notebook show them."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_LATER_SECTION = re.compile(r"\n\n(?=Returns:|Examples:)|\Z")


def showing(shared: type, defaults: Mapping[str, Any]) -> Callable[[Function], Function]:
    """Return a decorator that puts the fields of a TypedDict in the place of `**options`."""
    keywords = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=defaults.get(name))
        for name in shared.__annotations__
    ]
    described = inspect.cleandoc(shared.__doc__ or "").partition("Attributes:\n")[2]

    def show(function: Any) -> Any:
        parameters = inspect.signature(function).parameters.values()
        # Spelled out, the annotations would bury the names.
        own = [p.replace(annotation=p.empty) for p in parameters if p.kind is not p.VAR_KEYWORD]
        function.__signature__ = inspect.Signature([*own, *keywords])
        first, *later = _LATER_SECTION.split(inspect.cleandoc(function.__doc__ or ""))
        heading = "\n" if "Args:" in first else "\n\nArgs:\n"
        function.__doc__ = "\n\n".join(filter(None, [first + heading + described, *later]))
        return function

    return show
