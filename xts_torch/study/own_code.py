"""Users' own code in a study: importing it, its options, and a hash that changes with it."""

import ast
import hashlib
import importlib.util
import inspect
import pkgutil
import sys
import sysconfig
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import EntryReader, name_of, parse
from xts_torch.core.yaml_reader import existing_file
from xts_torch.evaluation.plan import EvaluationPlan

_INSTALLED = {
    Path(sysconfig.get_path(name)).resolve()
    for name in ("stdlib", "platstdlib", "purelib", "platlib")
}
_READ: dict[str, tuple[Any, str]] = {}  # by module: the spec that was imported, and its source


def import_name(path: object, folder: Path) -> Any:
    """Return a module, or a name in one. It is also looked for in `folder` and the working one."""
    name = parse(str, path)
    places = (str(folder.resolve()), str(Path.cwd()))
    sys.path += [place for place in places if place not in sys.path]
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise DefinitionError(f"cannot import {name!r}: {error}") from None


@dataclass(frozen=True)
class StudyEntries(EntryReader):
    """Also reads `{function: module.name}`, and maps from a `.npy` file.

    Attributes:
        paths: By a function's name, where it came from.
    """

    path_key: str = "function"
    folder: Path = Path()
    paths: dict[str, set[str]] = field(default_factory=dict)

    def read(self, entries: object) -> dict[str, dict[str, Any]]:
        """Return `{label: {kind: entry, **options}}`."""
        return self.parse(entries, lambda entry, options: {self.kind: entry, **options})

    def load(self, entry: Any, is_path: bool) -> tuple[Any, str]:
        if is_path:
            with located(self.path_key):
                function = import_name(entry, self.folder)
                if not callable(function) and not hasattr(function, "attribute"):
                    raise DefinitionError(f"expected a function, got {type(function).__name__}")
            self.paths.setdefault(name_of(function), set()).add(entry)
            return function, name_of(function)
        if self.kind == "method" and isinstance(entry, str) and entry.casefold().endswith(".npy"):
            return _maps_in(path := existing_file(entry, self.folder)), path.stem
        return super().load(entry, is_path)


def _maps_in(path: Path) -> Any:
    try:
        return np.asarray(np.load(path, allow_pickle=False), np.float64)
    except (ValueError, EOFError, TypeError):
        problem = f"{path} is not an array of numbers, as numpy.save writes it"
        raise DefinitionError(problem) from None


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
        takers = filter(callable, [code, getattr(code, "attribute", None)])
        try:
            parameters = [p for one in takers for p in inspect.signature(one).parameters.values()]
        except ValueError:  # a built-in function
            continue
        names = [parameter.name for parameter in parameters]
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            for option in options.keys() - names:
                with located(kind, label, option):
                    raise DefinitionError(f"write it as {choose('option', option, names)!r}")


def source_hashes(plan: EvaluationPlan) -> dict[str, dict[str, str]]:
    """Return the hash of each one's code, by kind and label."""
    hashes: dict[str, dict[str, str]] = {}
    for kind, label, code, _ in _own(plan):
        hashes.setdefault(kind, {})[label] = code_hash(code)
    return hashes


def code_hash(code: Any) -> str:
    """Hash the module that defines `code`, and the user's modules that it imports, in any depth.

    Code without a file, as in a notebook, never has the same hash twice.
    """
    while isinstance(code, partial):
        code = code.func
    code = inspect.unwrap(code)
    defined_in = getattr(code, "__module__", None) or type(code).__module__
    first = code.__name__ if inspect.ismodule(code) else defined_in
    if first.partition(".")[0] == "xts_torch":
        return ""
    sources: dict[str, str] = {}
    waiting = [first]
    while waiting:
        if (name := waiting.pop()) not in sources:
            sources[name] = _source(name)
            waiting += [k for k in _imported(name, sources[name]) if _is_users(k)]
    if not sources[first] and first == "__main__":
        return uuid.uuid4().hex
    return hashlib.sha256("".join(sources[name] for name in sorted(sources)).encode()).hexdigest()


def _file(name: str) -> Path | None:
    origin = getattr(sys.modules.get(name), "__file__", None)
    if name not in sys.modules:
        with suppress(ImportError, AttributeError, ValueError):
            origin = getattr(importlib.util.find_spec(name), "origin", None)
    return Path(origin).resolve() if origin and origin.endswith(".py") else None


def _source(name: str) -> str:
    """Return a module's source as it was when we first met it: an edit needs a new import."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    path = _file(name)
    if spec is None or _READ.get(name, [None])[0] is not spec:
        content = path.read_bytes() if path and path.exists() else b""
        _READ[name] = spec, importlib.util.decode_source(content)
    return _READ[name][1]


def _imported(name: str, source: str) -> Iterator[str]:
    """Yield the modules that a source may import, also from within its functions."""
    is_package = (path := _file(name)) is not None and path.stem == "__init__"
    package = name if is_package else name.rpartition(".")[0]
    if package:
        yield package
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and (package or not node.level):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (base, *(f"{base}.{alias.name}" for alias in node.names))


def _is_users(name: str) -> bool:
    """Tell a user's module from a library's, whose new release should not redo a study."""
    top = name.partition(".")[0]
    if top == "xts_torch" or top in sys.stdlib_module_names:
        return False
    if (path := _file(top)) and (
        _INSTALLED.intersection(path.parents) or "site-packages" in path.parts
    ):
        return False
    return _file(name) is not None
