"""What a study file says, validated."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.schema import Count, Index, Schema, is_import_path, known_keys
from xts_torch.core.yaml_reader import read_yaml
from xts_torch.predict.options import Options
from xts_torch.results import migration
from xts_torch.results.storage import as_json
from xts_torch.study.datasets import DatasetInfo, parse_datasets
from xts_torch.study.networks import parse_models
from xts_torch.study.own_code import (
    StudyEntries,
    code_hash,
    import_name,
)
from xts_torch.study.training import Training
from xts_torch.study.tuning import Grids
from xts_torch.synthetic.definition import SampleCount
from xts_torch.synthetic.registry import list_components

# A study takes these from elsewhere: its seeds, its data, its models and the command.
_SET_ELSEWHERE = {"seed", "donors", "data_format", "output", "device"}
_NOT_FOR_CELLS = {"keep_attributions", "progress", "distributed"}
_OPTIONS = [
    option.name
    for option in dataclasses.fields(Options)
    if option.name not in _SET_ELSEWHERE | _NOT_FOR_CELLS
]


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds):
        raise DefinitionError("a seed is listed twice")
    return seeds


Seeds = Annotated[
    tuple[Annotated[Index, Field(lt=2**63)], ...],
    Field(min_length=1),
    BeforeValidator(lambda seeds: [seeds] if isinstance(seeds, int | str) else seeds),
    AfterValidator(_distinct),
]


class Splits(Schema):
    """The number of samples in each split."""

    train: SampleCount = 1000
    val: SampleCount = 300
    test: SampleCount = 300


class _Keys(Schema):
    datasets: Any
    models: Any
    methods: Any
    metrics: Any = None
    imports: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()
    seeds: Seeds = (0,)
    splits: Splits = Field(default_factory=Splits)
    training: Training = Field(default_factory=Training)
    n_tuning_samples: Count | None = None
    published: str | None = None
    anchors: Any = None  # a place to define YAML anchors


def _as_yaml(content: Any) -> Any:
    """Spell Python's paths and tuples as a file would."""
    if isinstance(content, Mapping):
        return {str(key): _as_yaml(value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_as_yaml(item) for item in content]
    return str(content) if isinstance(content, Path) else content


def _components_hash(definition: dict[str, Any]) -> str:
    """Hash the code of the user's own components in a data set."""
    written = json.dumps(as_json(definition))
    used = (own for name, own in sorted(list_components().items()) if json.dumps(name) in written)
    return "".join(map(code_hash, used))


class StudyFile:
    """A study's file or its content, read once. The methods in `add` join its own.

    Attributes:
        v1_defaults: Whether version 0.1 began the study, which then keeps that version's defaults.
        states_select: Whether the file has the key `select`.
        functions: By the name of a method or metric, the import paths of the user's functions.
        serves: By model, the data sets on which it is trained.
        published: An archive of this study's finished folder, if it names one.
    """

    def __init__(
        self, config: Path | Mapping[str, Any], add: Sequence[str], v1_defaults: bool
    ) -> None:
        self.v1_defaults = v1_defaults
        folder = config.parent if isinstance(config, Path) else Path()
        self._read_keys(read_yaml(config) if isinstance(config, Path) else _as_yaml(config))
        self.published = folder / self.keys.published if self.keys.published else None
        self._read_code(folder, add)
        self._read_models_and_data(folder)

    def _read_keys(self, content: Any) -> None:
        keys = known_keys("key", migration.study_file(content), [*_Keys.model_fields, *_OPTIONS])
        written = {name: keys.pop(name) for name in _OPTIONS if name in keys}
        self.states_select = "select" in written
        if self.v1_defaults:
            written.setdefault("sign", migration.V1_SIGN)
        self.keys = _Keys.parse(keys)
        self.options = Options(**written, distributed=False)
        self.splits = self.keys.splits

    def _read_code(self, folder: Path, add: Sequence[str]) -> None:
        """Read the methods and metrics. A user's module may register some, so it comes first."""
        keys = self.keys
        for position, module in enumerate(keys.imports):
            with located("imports", position):
                import_name(module, folder)
        self.functions: dict[str, set[str]] = {}
        methods = StudyEntries("method", folder=folder, paths=self.functions)
        metrics = StudyEntries("metric", folder=folder, paths=self.functions)
        added = [{"function": name} if is_import_path(name) else name for name in add]
        self.added = list(methods.read(added)) if added else []
        self.grids = Grids(methods.read([keys.methods, *added] if added else keys.methods))
        self.metrics = None if keys.metrics is None else metrics.read(keys.metrics)

    def _read_models_and_data(self, folder: Path) -> None:
        self.models = parse_models(self.keys.models, folder)
        normalization = migration.V1_NORMALIZATION if self.v1_defaults else None
        self.sweeps: dict[str, Any] = {}
        self.datasets = parse_datasets(self.keys.datasets, folder, self.sweeps, normalization)
        self.info = {name: DatasetInfo.of(task) for name, task in self.datasets.items()}
        self.data_code = {k: _components_hash(info.definition) for k, info in self.info.items()}
        self.training: dict[str, Training] = {}
        self.serves: dict[str, list[str]] = {}
        for label, model in self.models.items():
            with located("models", label, "training"):
                own = known_keys("key", model.training, Training.model_fields)
                self.training[label] = Training.parse(dict(self.keys.training) | own)
            with located("models", label, "datasets"):
                names = model.datasets or list(self.datasets)
                self.serves[label] = self.named(names if isinstance(names, list) else [names])

    def named(self, names: Sequence[str]) -> list[str]:
        """Return those data sets; a sweep's name stands for all of its own."""
        stems = {name: self.sweeps.get(name, {}).get("of", name) for name in self.datasets}
        chosen = [
            choose("data set", name, dict.fromkeys([*stems, *stems.values()])) for name in names
        ]
        return [*dict.fromkeys(k for name in chosen for k in stems if name in (k, stems[k]))]
