"""Where a study's data sets come from: a preset, a file, or the study file itself."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.files import read_yaml
from xts_torch.core.schema import known_keys, parse
from xts_torch.study.sweeps import Placeholders, variants
from xts_torch.study.tasks import RecordedTask, Task
from xts_torch.synthetic.definition import Definition, Settings
from xts_torch.synthetic.draft import parse_definition, read_definition, read_definitions
from xts_torch.synthetic.pool import paths_from
from xts_torch.synthetic.presets import PRESETS, preset

_PACKAGE = Path(__file__).parents[1]


def shipped_files() -> dict[str, Path]:
    """Return the files of `configs/` by name. A wheel carries that folder inside the package."""
    folders = (_PACKAGE / "configs", _PACKAGE.parent / "configs")
    folder = next(folder for folder in folders if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def _is_path(name: str) -> bool:
    """Tell a path from the bare name of a preset or a shipped file."""
    path = Path(name)
    return path.is_file() or bool(path.suffix) or path.name != name


def find_file(name: str) -> Path:
    """Return the file at that path, or else the shipped file of that name."""
    if _is_path(name):
        return Path(name)
    return shipped_files()[choose("file", name, shipped_files())]


def parse_datasets(
    entries: object, folder: Path, sweeps: dict[str, Any], normalization: str | None = None
) -> dict[str, Task]:
    """Read a study's `datasets`: `{name: entry}`, or a list of presets and such dicts.

    For each data set that `vary` made, `sweeps` gains what it is `of`, and its `values`.
    A `normalization` serves the definitions that state none, in place of the default.
    """
    tasks: dict[str, Task] = {}
    items = entries if isinstance(entries, list) else [entries]
    for position, item in enumerate(items):
        place = (position,) if isinstance(entries, list) else ()
        with located("datasets", *place):
            for stem, written in _named(item).items():
                for name, entry, values in variants(stem, written):
                    with located(name), paths_from(folder):
                        if name in tasks:
                            raise DefinitionError("this data set is listed twice")
                        fill = Placeholders(values)
                        tasks[name] = _task(fill(entry), folder, fill, normalization)
                        fill.require_all_used()
                    sweeps |= {name: {"of": stem, "values": values}} if values else {}
    if not tasks:
        raise DefinitionError("expected at least one data set", ("datasets",))
    return tasks


def _named(item: Any) -> Mapping[str, Any]:
    """Name a preset, or a file, that stands in a list with its settings and without a label."""
    if not isinstance(item, Mapping):
        return {choose("preset", item, PRESETS): item}
    given = {key.casefold(): value for key, value in item.items() if not isinstance(value, Mapping)}
    if "preset" in given and given.keys() & Settings.model_fields:
        with located("preset"):
            return {choose("preset", given["preset"], PRESETS): item}
    if _is_path(file := str(given.get("file", ""))):
        return {str(given.get("name") or Path(file).stem): item}
    if _is_path(file := str(given.get("train", ""))):
        return {re.sub("_train$", "", Path(file).stem, flags=re.I): item}
    return item


def _task(entry: Any, folder: Path, fill: Placeholders, normalization: str | None) -> Task:
    def completed(config: Any) -> Any:
        is_stated = any(str(key).casefold() == "normalization" for key in config)
        return (
            config if is_stated or not normalization else {**config, "normalization": normalization}
        )

    if not isinstance(entry, Mapping):
        return preset(entry)
    keys = {key.casefold() for key in entry}
    if keys & {"train", "test"}:
        return RecordedTask.parse(entry, folder)
    if not keys & {"preset", "file"}:
        if "classes" not in keys:
            known_keys(
                "key", entry, ["preset", "file", "train", "test", "vary", *Definition.model_fields]
            )
        return parse_definition(completed(entry))
    origin = ["preset"] if "preset" in keys else ["file", "name"]
    changes = known_keys("key", entry, [*origin, *Settings.model_fields])
    for key, value in changes.items():
        if value is None and key != "random_state":
            raise DefinitionError("expected a value, and none is given", (key,))
    if "preset" in changes:
        with located("preset"):
            definition = preset(changes.pop("preset"))
    else:
        path, name = folder / parse(str, changes.pop("file"), "file"), changes.pop("name", None)
        if not path.is_file():
            raise DefinitionError(f"there is no file {path}", ("file",))
        chosen = None if name is None else str(name)
        definition = read_definition(path, chosen, fill=lambda config: completed(fill(config)))
    return definition.changed(**{k: v for k, v in changes.items() if v is not None})


def load_source(source: str, first: bool = False) -> Mapping[str, Task]:
    """Return the data sets of a preset, a data file or a study file. This runs no code.

    Of a study's, `first` keeps only that one.
    """
    if not _is_path(source):
        source = choose("preset or file", source, [*PRESETS, *shipped_files()])
        if source in PRESETS:
            return {source: preset(source)}
    path = find_file(source)
    document = read_yaml(path)
    top = (
        {key.casefold(): value for key, value in document.items()}
        if isinstance(document, dict)
        else {}
    )
    with located(file=path):
        if "datasets" in top and "methods" in top:
            try:
                tasks = parse_datasets(top["datasets"], path.parent, {})
            except DefinitionError as error:
                if "imports" not in top or "function" not in error.place:
                    raise
                raise DefinitionError(
                    f"{error.problem}. Only `xts run` loads `imports`, since this command runs no "
                    "code; in Python, import the module and call plot_components or audit",
                    error.place,
                ) from None
            return dict(list(tasks.items())[: 1 if first else None])
    return read_definitions(path)
