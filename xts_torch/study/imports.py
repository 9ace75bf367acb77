"""Users' own code in a study file. Everything here imports it, and so runs it."""

import pkgutil
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import name_of, parse


def import_name(path: object, folder: Path) -> Any:
    """Return a module, or a name in one. It is also looked for in `folder` and the working one."""
    name = parse(str, path)
    places = (str(folder.resolve()), str(Path.cwd()))
    sys.path += [place for place in places if place not in sys.path]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise DefinitionError(f"cannot import {name!r}: {error}") from None


def with_functions(entries: Any, kind: str, folder: Path, paths: dict[str, list[str]]) -> Any:
    """Turn each `{function: module.name, **options}` of a list into an entry for that function.

    `paths` gains where the functions of each name came from.
    """
    if isinstance(entries, list):
        found = []
        for position, entry in enumerate(entries):
            with located(position):
                found.append(with_functions(entry, kind, folder, paths))
        return found
    if not isinstance(entries, Mapping) or any(key.casefold() == kind for key in entries):
        return entries
    for key, path in entries.items():
        # Without a dot, `function` is a label as any other.
        if key.casefold() == "function" and isinstance(path, str) and {".", ":"} & set(path):
            with located(key):
                function = import_name(path, folder)
                if not callable(function) and not hasattr(function, "attribute"):
                    raise DefinitionError(f"expected a function, got {type(function).__name__}")
            paths.setdefault(name_of(function), []).append(path)
            return {kind: function} | {k: v for k, v in entries.items() if k != key}
    labelled = {}
    for label, entry in entries.items():
        with located(label):
            labelled[label] = with_functions(entry, kind, folder, paths)
    return labelled
