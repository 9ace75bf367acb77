"""The one form of a list of methods, metrics or models."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from xts_torch.support.errors import DefinitionError, located

Entries = str | Sequence[Any] | Mapping[str, Any] | Callable[..., Any]
Built = TypeVar("Built")


def name_of(thing: object) -> str:
    """Return the name of a function or class, or of an object's class."""
    return getattr(thing, "__name__", type(thing).__name__)


def parse_entries(
    entries: object, kind: str, build: Callable[[Any, dict[str, Any]], Built]
) -> dict[str, Built]:
    """Return `{label: build(entry, options)}`.

    `entries` is one entry, a list of them or `{label: entry}`; a list may hold such dicts too.
    An entry with options is `{kind: entry, **options}`.
    """
    built: dict[str, Built] = {}
    with located(f"{kind}s"):
        for place, label, entry in _flatten(entries, kind):
            with located(*place):
                options = dict(entry) if isinstance(entry, Mapping) else {}
                if isinstance(entry, Mapping):
                    if not (key := _key(entry, kind)):
                        raise DefinitionError(f"expected the key {kind!r} beside the options")
                    entry = options.pop(key)
                value = build(entry, options)
                label = label or (entry.lower() if isinstance(entry, str) else name_of(entry))
                if label in built:
                    raise DefinitionError(
                        f"{label!r} is listed twice; name each with a dict {{label: {kind}}}"
                    )
                built[label] = value
        if not built:
            raise DefinitionError(f"expected at least one {kind}")
    return built


def _key(entry: Mapping[Any, Any], kind: str) -> str | None:
    return next((key for key in entry if str(key).casefold() == kind), None)


def _flatten(entries: object, kind: str) -> list[tuple[tuple[str | int, ...], str, Any]]:
    """Return `(place, label, entry)` for each entry; the label is empty where none was given."""
    if isinstance(entries, list | tuple):
        return [
            ((position, *place), label, entry)
            for position, item in enumerate(entries)
            for place, label, entry in _flatten(item, kind)
        ]
    if isinstance(entries, Mapping) and not _key(entries, kind):
        return [((str(label),), str(label), entry) for label, entry in entries.items()]
    return [((), "", entries)]
