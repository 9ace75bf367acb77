"""Users' own methods and metrics in a study: their options, and whether their code has changed."""

import hashlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import cache, partial
from typing import Any

from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.support.errors import DefinitionError, choose, located


def _own(plan: EvaluationPlan) -> Iterator[tuple[str, str, Any, Mapping[str, Any]]]:
    """Yield the kind, the label, the code and the options of each."""
    for label, explainer in plan.methods.items():
        if (code := explainer.method.custom) is not None:
            yield "methods", label, code, explainer.options
    for label, metric in plan.metrics.items():
        if not metric.declaration.is_ours:
            yield "metrics", label, metric.declaration.function, metric.options


def check_options(plan: EvaluationPlan) -> None:
    """Refuse an option that a user's function, or its class, does not take."""
    for kind, label, code, options in _own(plan):
        takers = (
            [code] * callable(code) + [code.attribute] if hasattr(code, "attribute") else [code]
        )
        try:
            parameters = [
                p for taker in takers for p in inspect.signature(taker).parameters.values()
            ]
        except ValueError:  # a built-in function
            continue
        names = [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for option in options.keys() - names:
                with located(kind, label, option):
                    raise DefinitionError(f"write it as {choose('option', option, names)!r}")


def source_hashes(plan: EvaluationPlan) -> dict[str, dict[str, str]]:
    """Return the hash of each one's source, by kind and label."""
    hashes: dict[str, dict[str, str]] = {}
    for kind, label, code, _ in _own(plan):
        while isinstance(code, partial):
            code = code.func
        code = inspect.unwrap(code)
        named: Any = code if hasattr(code, "__qualname__") else type(code)
        if found := _hash(named):
            hashes.setdefault(kind, {})[label] = found
    return hashes


@cache  # the file may change again, and this object's code does not
def _hash(code: Callable[..., Any]) -> str:
    """Hash the whole module, which also holds the helpers and constants; or else the code alone."""
    for scope in (inspect.getmodule(code), code):
        try:
            return hashlib.sha256(inspect.getsource(scope).encode()).hexdigest()  # type: ignore[arg-type]
        except (OSError, TypeError):  # as in a notebook or at the prompt
            continue
    return ""
