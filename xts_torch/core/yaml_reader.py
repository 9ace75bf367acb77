"""Read YAML as plain data, within limits, and find the files that it names."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.schema import parse

MAX_BYTES = 1_000_000
MAX_DEPTH = 32
MAX_VALUES = 100_000
_TAG = "tag:yaml.org,2002:"
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\xa0": "look for a non-breaking space there or in the line before",
    "${": 'inside brackets, put a placeholder in quotes: "${name}"',
    "```": "remove the Markdown fence",
}


def existing_file(name: object, folder: Path, *place: str) -> Path:
    """Return the file that a definition names. A relative path counts from `folder`."""
    if not (path := folder / parse(Path, name, *place).expanduser()).is_file():
        raise DefinitionError(f"there is no file {path}", place)
    return path  # type: ignore[no-any-return]


class _Loader(yaml.CSafeLoader):
    """Reads numbers as people mean them: `010` is ten, `1e-3` is a number, `1:30` is text."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].removeprefix(_TAG) in ("bool", "null", "merge")]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # Keys are names, even when they read `2024` or `no`.
        self.flatten_mapping(node)
        return {key.value: self.construct_object(value, deep) for key, value in node.value}


for _kind, _pattern in [("int", r"\d+(_\d+)*"), ("float", r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")]:
    _Loader.add_implicit_resolver(
        _TAG + _kind, re.compile(rf"(?=.{{1,100}}$)[-+]?{_pattern}$"), list("-+.0123456789")
    )


_Loader.add_constructor(_TAG + "int", lambda _, node: int(node.value))


@dataclass
class _Open:
    """A list or mapping whose end has not been read yet."""

    anchor: str | None
    values_before: int
    keys: set[str] | None
    n_items: int = 0
    key: str = ""

    @property
    def position(self) -> str | int:
        return self.n_items - 1 if self.keys is None else self.key


@dataclass
class _Inspector:
    """Walks the parser's events, so that a file is refused before anything is built from it."""

    stack: list[_Open] = field(default_factory=list)
    sizes: dict[str | None, int] = field(default_factory=dict)
    n_values: int = 0

    def see(self, event: yaml.Event) -> None:
        if isinstance(event, yaml.CollectionEndEvent):
            closed = self.stack.pop()
            self.sizes[closed.anchor] = self.n_values - closed.values_before
        elif isinstance(event, yaml.NodeEvent):
            self._enter(event)
            self._count(event)

    def _enter(self, event: yaml.NodeEvent) -> None:
        if tag := getattr(event, "tag", None):
            raise self._error(event, f"expected plain data, got the tag {tag!r}")
        if not self.stack:
            return
        parent = self.stack[-1]
        parent.n_items += 1
        if parent.keys is not None and parent.n_items % 2:
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "expected a name as the key")
            parent.key = event.value
            if event.value in parent.keys and event.value != "<<":
                raise self._error(event, f"the key {event.value!r} is given twice")
            parent.keys.add(event.value)

    def _count(self, event: yaml.NodeEvent) -> None:
        if isinstance(event, yaml.CollectionStartEvent):
            keys: set[str] | None = set() if isinstance(event, yaml.MappingStartEvent) else None
            self.stack.append(_Open(event.anchor, self.n_values, keys))
        if not isinstance(event, yaml.AliasEvent):
            self.n_values += 1
        elif any(parent.anchor == event.anchor for parent in self.stack):
            raise self._error(event, f"the alias *{event.anchor} stands inside its own anchor")
        else:
            self.n_values += self.sizes.get(event.anchor, 1)
        if len(self.stack) > MAX_DEPTH:
            raise DefinitionError(f"nested deeper than the limit of {MAX_DEPTH} levels")
        if self.n_values > MAX_VALUES:
            raise DefinitionError(f"over the limit of {MAX_VALUES:,} values, aliases expanded")

    def _error(self, event: Any, problem: str) -> DefinitionError:
        place = tuple(parent.position for parent in self.stack)
        return DefinitionError(f"{problem} (line {event.start_mark.line + 1})", place)


def _syntax_problem(error: yaml.MarkedYAMLError, text: str | bytes) -> str:
    problem = " ".join(filter(None, [error.context, error.problem]))
    if error.problem_mark is None:
        return f"not valid YAML: {problem}"
    number = error.problem_mark.line
    decoded = text.decode("latin-1") if isinstance(text, bytes) else text  # enough to see the marks
    # The parser often stumbles a line after the invisible character.
    nearby = "".join(re.split(r"\r\n|\r|\n", decoded)[max(0, number - 1) : number + 1])
    hints = [hint for mark, hint in _HINTS.items() if mark in nearby]
    where = f"line {number + 1}, column {error.problem_mark.column + 1}"
    return "; ".join([f"not valid YAML at {where}: {problem}", *hints])


def parse_yaml(text: str | bytes) -> Any:
    """Parse one document. Bytes may be UTF-8 or UTF-16."""
    if len(text) > MAX_BYTES:
        raise DefinitionError(f"larger than the limit of {MAX_BYTES:,} bytes")
    try:
        inspector = _Inspector()
        for event in yaml.parse(text, _Loader):
            inspector.see(event)
        document = yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise DefinitionError(
            f"not UTF-8 or UTF-16 text (at byte {error.position}); save it as UTF-8"
        ) from None
    except yaml.MarkedYAMLError as error:
        raise DefinitionError(_syntax_problem(error, text)) from None
    if document is None:
        raise DefinitionError("the file is empty")
    return document


def read_yaml(path: str | Path) -> Any:
    """Parse a file; errors name it."""
    with Path(path).open("rb") as file, located(file=path):
        return parse_yaml(file.read(MAX_BYTES + 1))
