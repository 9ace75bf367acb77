"""Describe a shared argument once, and show that text in the docstring of each function."""

import inspect
import re
from collections.abc import Callable
from typing import Any, TypeVar

Documented = TypeVar("Documented", bound=Callable[..., Any])

_SECTIONS = ("Args", "Attributes", "Returns", "Raises", "Examples")


def sections_of(documented: object) -> dict[str, str]:
    """Split a docstring at its headings. The text before the first one has the key ""."""
    text = inspect.cleandoc(documented.__doc__ or "")
    parts = ["", *re.split(rf"\n+({'|'.join(_SECTIONS)}):\n", text)]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def summary_of(documented: object) -> str:
    """Return a docstring's first line, as plain text."""
    return sections_of(documented)[""].partition("\n")[0].replace("`", "")


def arguments_of(documented: object) -> dict[str, str]:
    """Return the description of each argument."""
    text = sections_of(documented).get("Args", "")
    return dict(re.findall(r"^ {4}\**(\w+): (.*(?:\n {5}.*)*)", text, re.MULTILINE))


def shares_arguments(*sources: object, result: bool = True) -> Callable[[Documented], Documented]:
    """Fill in the arguments, and the `result`, that a docstring lacks from those of `sources`."""

    def complete(documented: Documented) -> Documented:
        texts, sections = dict[str, str](), sections_of(documented)
        for source in sources:
            texts |= arguments_of(source)
            if result and inspect.isfunction(documented):
                sections.setdefault("Returns", sections_of(source).get("Returns", ""))
        texts |= arguments_of(documented)
        sections["Args"] = "\n".join(
            f"    {'**' * (parameter.kind is parameter.VAR_KEYWORD)}{name}: {texts[name]}"
            for name, parameter in inspect.signature(documented).parameters.items()
            if name in texts
        )
        headed = (f"{name}:\n{sections[name]}" for name in _SECTIONS if sections.get(name))
        documented.__doc__ = "\n\n".join([sections[""], *headed])
        return documented

    return complete


def forwards_to(target: Callable[..., Any]) -> Callable[[Documented], Documented]:
    """Show and describe the keywords of `target` in a function that passes its own on to it."""

    def complete(function: Documented) -> Documented:
        signature = inspect.signature(function)
        *own, others = signature.parameters.values()
        keywords = [
            parameter
            for name, parameter in inspect.signature(target).parameters.items()
            if parameter.kind is parameter.KEYWORD_ONLY and name not in signature.parameters
        ]
        vars(function)["__signature__"] = signature.replace(parameters=[*own, *keywords, others])
        return shares_arguments(target)(function)

    return complete
