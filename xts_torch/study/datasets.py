"""Where a study's data sets come from: a preset, a file, or the study file itself."""

import itertools
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from pydantic import Field
from torch.utils.data import DataLoader, Subset

from xts_torch.core.batch import MASKS
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import Positive, known_keys, with_values
from xts_torch.core.yaml_reader import existing_file, read_yaml
from xts_torch.data.layout import TableLayout
from xts_torch.data.recorded import RecordedTSDataset
from xts_torch.evaluation.loop import stratified
from xts_torch.predict.outputs import kind_for_labels
from xts_torch.predict.views import View
from xts_torch.synthetic.config import parse_definition, read_definition, read_definitions
from xts_torch.synthetic.definition import Definition, Settings
from xts_torch.synthetic.migration import with_channels
from xts_torch.synthetic.pool import paths_from
from xts_torch.synthetic.presets import PRESETS, preset

MAX_DATASETS = 1000
_PLACEHOLDER = re.compile(r"\$\{([^{}]*)\}")
_PACKAGE = Path(__file__).parents[1]


def variants(name: str, entry: Any) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    """Yield the name, the entry without `vary`, and the values of each data set that it makes."""
    keys = [key for key in entry if key.casefold() == "vary"] if isinstance(entry, Mapping) else []
    if not keys:
        yield name, entry, {}
        return
    with located(name, keys[0]):
        lists = _checked(entry[keys[0]])
    rest = {key: value for key, value in entry.items() if key != keys[0]}
    for combination in itertools.product(*lists.values()):
        values = dict(zip(lists, combination, strict=True))
        yield with_values(name, values), rest, values


def _checked(vary: Any) -> dict[str, list[Any]]:
    if not isinstance(vary, Mapping) or not vary:
        raise DefinitionError("expected parameters with their values, as in {sigma: [0.5, 1, 2]}")
    lists = {key: values if isinstance(values, list) else [values] for key, values in vary.items()}
    if empty := [key for key, values in lists.items() if values in ([], [None])]:
        raise DefinitionError("expected at least one value", (empty[0],))
    if math.prod(map(len, lists.values())) > MAX_DATASETS:
        raise DefinitionError(f"over the limit of {MAX_DATASETS} data sets")
    return lists


class Placeholders:
    """Puts values in place of their `${name}`, and remembers which were used."""

    def __init__(self, values: dict[str, Any]) -> None:
        self.values = values
        self.used: set[str] = set()

    def __call__(self, config: Any) -> Any:
        if not self.values:
            return config
        if isinstance(config, Mapping):
            return {key: self(item) for key, item in config.items()}
        if isinstance(config, list):
            return [self(item) for item in config]
        if not isinstance(config, str):
            return config
        if whole := _PLACEHOLDER.fullmatch(config):
            return self._value(whole)
        return _PLACEHOLDER.sub(lambda match: str(self._value(match)), config)

    def require_all_used(self) -> None:
        """Refuse a sweep whose data sets would be the same."""
        if unused := self.values.keys() - self.used:
            name = min(unused)
            raise DefinitionError(f"the definition has no ${{{name}}} to replace", ("vary", name))

    def _value(self, match: re.Match[str]) -> Any:
        name = choose("varied parameter", match[1].strip(), self.values)
        self.used.add(name)
        return self.values[name]


class _Files(TableLayout):
    train: str
    test: str
    val: Annotated[Positive, Field(lt=1)] = 0.2
    classes: Any = None
    normalization: str = "none"
    missing: str = "error"
    data_format: str | None = None
    channel_names: Any = None
    sampling_rate: Any = None


@dataclass(frozen=True)
class RecordedTask:
    """Recorded data. `val` is the share of `train` that is set aside for validation."""

    train: RecordedTSDataset
    test: RecordedTSDataset
    val: float

    @classmethod
    def parse(cls, entry: Any, folder: Path) -> "RecordedTask":
        files = _Files.parse(with_channels(entry))
        options = files.model_dump(exclude={"train", "test", "val"}, exclude_unset=True)
        sets: list[RecordedTSDataset] = []
        for key in ("train", "test"):
            path = existing_file(getattr(files, key), folder, key)
            sets.append(RecordedTSDataset.from_file(path, **options))
            options["classes"] = sets[0].classes
        return cls.of(sets[0], sets[1], files.val)

    @classmethod
    def of(
        cls, train: RecordedTSDataset, test: RecordedTSDataset, val: float = 0.2
    ) -> "RecordedTask":
        """Check that the two sets fit each other."""
        if "y" not in train:
            raise DefinitionError("expected the column of the labels", ("label",))
        with located("test"):
            if train.n_channels != test.n_channels:
                raise DefinitionError(
                    f"expected {train.n_channels} channel(s), got {test.n_channels}"
                )
        test = test.with_channels_of(train, "test")
        if train.n_timesteps != test.n_timesteps:  # a model may need one T
            longest = max(train.n_timesteps, test.n_timesteps)
            train = train.padded_to(longest)
            test = test.padded_to(longest)
        return cls(train, test.with_classes(train.classes), val)

    def divided(self, seed: int) -> list[Any]:
        """Return the part of `train` that is trained on, and the part for validation."""
        if self.train.cutting.window:  # a random split of windows may leak
            return list(self.train.splits(train=1 - self.val, val=self.val).values())
        order = np.random.RandomState(seed % 2**32).permutation(n := len(self.train))
        # The training part is the one that is chosen, so that it has every class.
        n_train = n - max(1, round(self.val * n))
        y = self.train["y"].numpy()
        rows = order[stratified(y[order], n_train)] if y.ndim == 1 else order[:n_train]
        return [Subset(self.train, part.tolist()) for part in (rows, np.setdiff1d(order, rows))]

    def loaders(self, size: int, seed: int) -> list[Any]:
        """Return a training loader, and one for validation."""
        return [DataLoader(part, size, shuffle=k == 0) for k, part in enumerate(self.divided(seed))]


Task = Definition | RecordedTask


@dataclass(frozen=True)
class DatasetInfo:
    """What a study has to know of a data set before it trains.

    Attributes:
        n_outputs: The classes, the horizons of a forecast, or 1 for a regression.
        output: The kind of output that fits its labels.
        fields: What its samples have, such as `mask`.
        n_test: The size of the test set, unless the study's `splits` decide.
        definition: All that shapes the samples; files count by their content.
    """

    n_channels: int
    n_steps: int
    n_outputs: int
    output: str
    data_format: str
    fields: frozenset[str]
    n_test: int | None
    definition: dict[str, Any]

    def fields_in(self, view: View) -> frozenset[str]:
        """Return the `fields` that there are in the domain that is explained."""
        if not view.in_frequency or "twin" in self.fields:
            return self.fields
        return self.fields - {*MASKS} | ({"mask"} if "frequency_mask" in self.fields else set())

    @classmethod
    def of(cls, task: Task) -> "DatasetInfo":
        if isinstance(task, RecordedTask):
            test = task.test
            hashes = {k: getattr(task, k).sha256() for k in ("train", "test")}
            definition = {"sha256": hashes, "val": task.val, "classes": test.classes}
            y = test.columns(["y"], [0])["y"]
            fields = test.fields
            size = (test.n_channels, test.n_timesteps, len(test.classes) or y.numel())
            by_position = "forecast" if y.is_floating_point() else "per_step"
            output = kind_for_labels(y).name if y.ndim == 1 else by_position
            return cls(*size, output, test.data_format, fields, len(test), definition)
        definition = _without_paths(task.to_config())
        del definition["n_samples"]  # the splits decide
        size = (task.n_dimensions, task.n_timesteps, task.n_outputs)
        return cls(*size, task.output, task.data_format, task.fields, None, definition)


def _without_paths(config: Any) -> Any:
    """Know recordings by their hash alone, so that a study's folder can move."""
    if isinstance(config, list):
        return [_without_paths(item) for item in config]
    if not isinstance(config, dict):
        return config
    hashed = "sha256" in config
    return {k: _without_paths(v) for k, v in config.items() if not (hashed and k == "path")}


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
                    if values:
                        sweeps[name] = {"of": stem, "values": values}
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
        if not normalization or any(str(key).casefold() == "normalization" for key in config):
            return config
        return {**config, "normalization": normalization}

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
        path = existing_file(changes.pop("file"), folder, "file")
        name = changes.pop("name", None)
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
    top = {k.casefold(): v for k, v in document.items()} if isinstance(document, dict) else {}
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
