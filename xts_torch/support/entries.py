"""The one form of a list of methods, metrics or models."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from xts_torch.support.errors import DefinitionError, located

Entries = str | Sequence[Any] | Mapping[str, Any] | Callable[..., Any]
Built = TypeVar("Built")
_Flat = list[tuple[tuple[str | int, ...], str, Any]]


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
    try:
        return _parse(_flatten(entries, kind), kind, build)
    except DefinitionError:
        if not (isinstance(entries, Mapping) and _key(entries, kind)):
            raise
        # It is no entry with options, so `kind` may be one of its labels.
        with suppress(DefinitionError):
            return _parse(_labelled(entries), kind, build)
        raise


def _parse(
    flat: _Flat, kind: str, build: Callable[[Any, dict[str, Any]], Built]
) -> dict[str, Built]:
    built: dict[str, Built] = {}
    with located(f"{kind}s"):
        for place, label, entry in flat:
            with located(*place):
                options = dict(entry) if isinstance(entry, Mapping) else {}
                if isinstance(entry, Mapping):
                    if not (key := _key(entry, kind)):
                        raise DefinitionError(f"expected the key {kind!r} beside the options")
                    entry = options.pop(key)
                value = build(entry, options)
                label = label or _default_label(entry)
                if label in built:
                    raise DefinitionError(
                        f"{label!r} is listed twice; name each with a dict {{label: {kind}}}"
                    )
                built[label] = value
        if not built:
            raise DefinitionError(f"expected at least one {kind}")
    return built


def _default_label(entry: Any) -> str:
    if hasattr(entry, "shape") and not callable(entry):
        return "given"
    return entry.lower() if isinstance(entry, str) else name_of(entry)


def _key(entry: Mapping[Any, Any], kind: str) -> str | None:
    return next((key for key in entry if str(key).casefold() == kind), None)


def _labelled(entries: Mapping[Any, Any]) -> _Flat:
    return [((str(label),), str(label), entry) for label, entry in entries.items()]


def _flatten(entries: object, kind: str) -> _Flat:
    """Return `(place, label, entry)` for each entry; the label is empty where none was given."""
    if isinstance(entries, list | tuple):
        return [
            ((position, *place), label, entry)
            for position, item in enumerate(entries)
            for place, label, entry in _flatten(item, kind)
        ]
    if isinstance(entries, Mapping):
        key = _key(entries, kind)
        if not key or isinstance(entries[key], Mapping):
            return _labelled(entries)
    return [((), "", entries)]


def with_values(name: str, values: Mapping[str, Any]) -> str:
    """Return the label of one variant, as in `noise[sigma=2]`."""
    return f"{name}[{','.join(f'{k}={v}' for k, v in values.items())}]" if values else name
