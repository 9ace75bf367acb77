"""Make a metric's public function from its formula.

A formula has only its own options. The arguments that a whole family shares, such as `average`,
belong to a function that checks them and applies any formula of that family.
"""

import dataclasses
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, TypeVar, get_type_hints

from xts_torch.metrics.registry import EXPORTED, METRICS, Declaration
from xts_torch.support.docstrings import shares_arguments
from xts_torch.support.schema import parse_options

Shared = ParamSpec("Shared")
Result = TypeVar("Result")
Formula = Callable[..., Any]
Apply = Callable[Concatenate["partial[Any]", Shared], Result]


def export(
    apply: Apply[Shared, Result],
    formula: Formula,
    declaration: Declaration | None = None,
    name: str = "",
) -> Callable[Shared, Result]:
    """Return a function with the formula's name and options, and the arguments of `apply`."""
    _, *shared, _ = inspect.signature(apply).parameters.values()
    _, *own = inspect.signature(formula).parameters.values()
    hints = get_type_hints(formula)  # without their validators
    own = [option.replace(annotation=hints[option.name]) for option in own]
    parameters = sorted([*own, *shared], key=lambda parameter: parameter.kind)
    signature = inspect.Signature(parameters, return_annotation=hints["return"])

    @wraps(formula)
    def function(*args: Any, **keywords: Any) -> Any:
        given = signature.bind(*args, **keywords).arguments
        options = {option.name: given.pop(option.name) for option in own if option.name in given}
        return apply(partial(formula, **parse_options(formula, options)), **given)  # type: ignore[call-arg]

    vars(function).update(__signature__=signature)
    function.__name__ = function.__qualname__ = name or formula.__name__
    if declaration:
        vars(function).update(xts_declaration=declaration)
        EXPORTED[formula.__name__] = declaration
    return shares_arguments(apply)(function)


def metric(
    apply: Apply[Shared, Result], *, listed: bool = True, **facts: Any
) -> Callable[[Formula], Callable[Shared, Result]]:
    """Declare a formula `(e: Explained, *, options)`, and replace it with its public function.

    The name of a `listed` metric is closed to users' metrics. New metrics are not listed, since a
    user's program may have taken the name already.
    """

    def declare(formula: Formula) -> Callable[Shared, Result]:
        declaration = Declaration(formula.__name__, formula, **facts)
        if listed:
            METRICS[declaration.name] = declaration
        return export(apply, formula, declaration)

    return declare


def with_options(
    declaration: Declaration, name: str, summary: str, *, hidden: bool = False, **values: Any
) -> Declaration:
    """Return a metric with other defaults, under a new name. `hidden` options cannot be changed."""
    signature = inspect.signature(declaration.function)
    parameters = [
        parameter.replace(default=values.get(key, parameter.default))
        for key, parameter in signature.parameters.items()
        if not (hidden and key in values)
    ]

    @wraps(declaration.function)
    def function(e: Any, **options: Any) -> Any:
        return declaration.function(e, **values | options)

    vars(function).update(__signature__=signature.replace(parameters=parameters))
    function.__doc__ = summary
    return dataclasses.replace(declaration, name=name, function=function)
