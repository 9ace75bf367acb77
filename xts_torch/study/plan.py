"""A study file, validated whole before anything is trained."""

import copy
import dataclasses
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
from pydantic import AfterValidator, BeforeValidator, Field
from torch import nn

from xts_torch.core.batch import Batch, Layout
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.names import Names
from xts_torch.core.schema import Count, Index, Schema, is_import_path, known_keys, parse
from xts_torch.core.yaml_reader import read_yaml
from xts_torch.evaluation.plan import DEFAULT_METRICS, EvaluationPlan
from xts_torch.metrics.registry import DATA_NEEDS, METRICS
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.results import migration
from xts_torch.results.record import Run
from xts_torch.results.results import Results
from xts_torch.results.storage import as_json
from xts_torch.study.datasets import DatasetInfo, RecordedTask, parse_datasets
from xts_torch.study.networks import load_weights, parse_models
from xts_torch.study.own_code import (
    StudyEntries,
    check_options,
    code_hash,
    import_name,
    source_hashes,
)
from xts_torch.study.training import Training
from xts_torch.study.tuning import Grids, Setting
from xts_torch.synthetic.dataset import SyntheticTSDataset
from xts_torch.synthetic.definition import SampleCount
from xts_torch.synthetic.registry import list_components

_SCORING = (
    "methods",
    "metrics",
    "n_samples",
    "select",
    "target",
    "outputs",
    "domain",
    "references",
)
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


_Seeds = Annotated[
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


class _File(Schema):
    datasets: Any
    models: Any
    methods: Any
    metrics: Any = None
    imports: Annotated[
        tuple[str, ...], BeforeValidator(lambda v: [v] if isinstance(v, str) else v)
    ] = ()
    seeds: _Seeds = (0,)
    splits: Splits = Field(default_factory=Splits)
    training: Training = Field(default_factory=Training)
    n_tuning_samples: Count | None = None
    published: str | None = None
    anchors: Any = None  # a place to define YAML anchors


@dataclass(frozen=True)
class Cell:
    """One model, trained on one data set with one seed."""

    dataset: str
    model: str
    seed: int

    @classmethod
    def of(cls, run: Run) -> "Cell":
        return cls(run.dataset, run.model, run.seed)

    def __str__(self) -> str:
        return f"{self.dataset} / {self.model} / seed {self.seed}"


ANY_CELL = Cell("", "", 0)  # for what all cells have in common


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


class Study:
    """A validated study, from a file or its content.

    `seeds` and `n_samples` replace the file's. The methods and metrics in `rescore` are scored
    again, and the methods in `add` join the file's. `v1_defaults` continues a study of version 0.1.

    Attributes:
        scored: The split that is explained. `draws` says whether its cells get pictures.
        redone: The labels to score again, even where their scores are stored.
        chosen: By model, the settings that tuning chose for each method.
        published: An archive of this study's finished folder, if it names one.
    """

    _options: Options

    def __init__(
        self,
        config: Path | Mapping[str, Any],
        seeds: Sequence[int] | None = None,
        n_samples: int | None = None,
        rescore: Sequence[str] = (),
        add: Sequence[str] = (),
        v1_defaults: bool = False,
    ) -> None:
        self.redone: set[str] = set()
        self.v1_defaults, self.scored, self.draws = v1_defaults, "test", True
        self.chosen: dict[str, dict[str, Setting]] = {}
        self._records: dict[Cell, Run] = {}
        path, folder = (config, config.parent) if isinstance(config, Path) else ("", Path())
        with located(file=path):
            self._read_keys(read_yaml(config) if isinstance(config, Path) else _as_yaml(config))
        self._seeds = self._file.seeds if seeds is None else parse(_Seeds, seeds, "seeds")
        if n_samples is not None:
            self._options = dataclasses.replace(self._options, n_samples=n_samples)
        self.published = folder / self._file.published if self._file.published else None
        with located(file=path):
            self._read_code(folder, add)
            self._read_models_and_data(folder)
            for study in filter(None, (self, self.tuning())):
                check_options(study.evaluation(ANY_CELL))
                for name in self.datasets:
                    study._check_fit(name)
            self._check_one_test_set()
        self.sources = source_hashes(plan := self.evaluation(ANY_CELL))
        labels = [*plan.methods, *plan.metrics]
        self.redone = {choose("label", name, [*labels, "all"]) for name in rescore}
        if "all" in self.redone and "all" not in labels:
            self.redone = set(labels)

    def _read_keys(self, content: Any) -> None:
        keys = known_keys("key", migration.study_file(content), [*_File.model_fields, *_OPTIONS])
        written = {name: keys.pop(name) for name in _OPTIONS if name in keys}
        self._states_select = "select" in written
        if self.v1_defaults:
            written.setdefault("sign", migration.V1_SIGN)
        self._file = _File.parse(keys)
        self._options = Options(**written, distributed=False)
        self.splits = self._file.splits

    def _read_code(self, folder: Path, add: Sequence[str]) -> None:
        """Read the methods and metrics. A user's module may register some, so it comes first."""
        file = self._file
        for position, module in enumerate(file.imports):
            with located("imports", position):
                import_name(module, folder)
        self._paths: dict[str, set[str]] = {}
        methods = StudyEntries("method", folder=folder, paths=self._paths)
        metrics = StudyEntries("metric", folder=folder, paths=self._paths)
        added = [{"function": name} if is_import_path(name) else name for name in add]
        self._added = list(methods.read(added)) if added else []
        self.grids = Grids(methods.read([file.methods, *added] if added else file.methods))
        self._metrics = None if file.metrics is None else metrics.read(file.metrics)

    def _read_models_and_data(self, folder: Path) -> None:
        self.models = parse_models(self._file.models, folder)
        normalization = migration.V1_NORMALIZATION if self.v1_defaults else None
        self.sweeps: dict[str, Any] = {}
        self.datasets = parse_datasets(self._file.datasets, folder, self.sweeps, normalization)
        self.info = {name: DatasetInfo.of(task) for name, task in self.datasets.items()}
        self._data_code = {k: _components_hash(info.definition) for k, info in self.info.items()}
        self.training: dict[str, Training] = {}
        self._serves: dict[str, list[str]] = {}
        for label, model in self.models.items():
            with located("models", label, "training"):
                own = known_keys("key", model.training, Training.model_fields)
                self.training[label] = Training.parse(dict(self._file.training) | own)
            with located("models", label, "datasets"):
                names = model.datasets or list(self.datasets)
                self._serves[label] = self._named(names if isinstance(names, list) else [names])

    def tuning(self) -> "Study | None":
        """Return the study that scores every setting on the validation split, if any is to be."""
        if not self.grids.candidates:
            return None
        trials, n = copy.copy(self), self._file.n_tuning_samples or self._options.n_samples
        trials._options = dataclasses.replace(self._options, references=False, n_samples=n)
        trials.grids = Grids(self.grids.trials())
        trials.scored, trials.draws, trials._records = "val", False, {}
        # What is scored again is also tuned again, or the choice would rest on the old scores.
        trials.redone = {k for label in self.redone for k in self.grids.candidates.get(label, ())}
        trials.redone |= self.redone & {*trials.evaluation(ANY_CELL).metrics}
        # Each job of an array must make the same choice, so that rests on the file's own seeds.
        trials._seeds, trials._added = self._file.seeds, []
        trials.sources = source_hashes(trials.evaluation(ANY_CELL))
        return trials

    def choose_settings(self, trials: Results) -> None:
        """Take the best settings from the results of `tuning`."""
        self.chosen = self.grids.choose(trials, trials.scores["metric"].iloc[0])
        self._records = {}

    def cells(
        self, datasets: Sequence[str] | None = None, models: Sequence[str] | None = None
    ) -> list[Cell]:
        """Return the cells of the named data sets and models; by default all."""
        chosen = dict.fromkeys(choose("model", name, self.models) for name in models or self.models)
        sets = self._named(datasets) if datasets else self.datasets
        cells = itertools.starmap(Cell, itertools.product(sets, chosen, self._seeds))
        return [cell for cell in cells if cell.dataset in self._serves[cell.model]]

    def evaluation(self, cell: Cell) -> EvaluationPlan:
        """Return the methods and metrics. The default metrics are those that the data allows."""
        info = self.info.get(cell.dataset)
        size = len(self.split(cell, self.scored)) if info else getattr(self.splits, self.scored)
        methods, metrics = self.grids.methods(self.chosen.get(cell.model, {})), self._metrics
        if metrics is None:
            lacking = DATA_NEEDS - info.fields_in(self._options.view) if info else set()
            defaults = migration.V1_DEFAULT_METRICS if self.v1_defaults else DEFAULT_METRICS
            metrics = {k: {"metric": k} for k in defaults if not METRICS[k].needs & lacking}
        train = self.split(cell, "train") if info else None
        n = min(self._options.n_samples or size, size)
        options = dataclasses.replace(self._options, n_samples=n, seed=cell.seed, donors=train)
        if self.v1_defaults:
            methods = migration.with_v1_defaults(methods, "method")
            metrics = migration.with_v1_defaults(metrics, "metric")
            if not (self._states_select or (info and info.n_test)):
                options = dataclasses.replace(options, select="first")
        plan = EvaluationPlan(methods, metrics, options)
        if self.scored == "val":  # the first metric decides
            plan = plan.only(plan.methods, list(plan.metrics)[:1])
        return plan

    def split(self, cell: Cell, name: str) -> Any:
        """Return a cell's `train`, `val` or `test` set."""
        task = self.datasets[cell.dataset]
        if isinstance(task, RecordedTask):
            return getattr(task, name) if name != "val" else task.divided(cell.seed)[1]
        seed = cell.seed if task.random_state is None else task.random_state
        return SyntheticTSDataset(task, getattr(self.splits, name), seed=seed, split=name)

    def record(self, cell: Cell) -> Run:
        """Return all that shapes a cell's scores, as far as this study names its parts."""
        if cell not in self._records:
            self._records[cell] = Run(**vars(cell), **as_json(self._describe(cell)))
        return self._records[cell]

    def _describe(self, cell: Cell) -> dict[str, Any]:
        evaluation = self.evaluation(cell).settings
        settings = {name: evaluation[name] for name in _SCORING if name in evaluation}
        settings |= {"sources": self.sources, "added": self._added}
        for kind in ("method", "metric"):
            for options in settings[f"{kind}s"].values():
                if options[kind] in self._paths:
                    options["function"] = sorted(self._paths[options[kind]])
        info, model = self.info.get(cell.dataset), self.models.get(cell.model)
        if not (info and info.n_test):
            settings["splits"] = dict(self.splits)
        if not (model and model.weights):
            settings["training"] = self.training.get(cell.model, self._file.training).to_config()
        if info:
            settings["definition"] = info.definition
        if model:
            settings["architecture"] = model.settings
        if chosen := self.chosen.get(cell.model):
            settings["tuned"] = chosen
        if info and model:
            settings["position"] = [
                [*self.datasets].index(cell.dataset),
                [*self.models].index(cell.model),
            ]
            settings["code"] = self._data_code[cell.dataset] + model.code
        names = {
            k: getattr(self._options, k) for k in ("class_names", "channel_names", "sampling_rate")
        }
        optional = {
            "names": {k: v for k, v in names.items() if v},
            "sweep": self.sweeps.get(cell.dataset),
            "split": self.scored if self.scored != "test" else None,
            "v1_defaults": self.v1_defaults,
        }
        return settings | {name: value for name, value in optional.items() if value}

    @property
    def order(self) -> dict[str, list[str]]:
        """The labels of the methods and of the metrics, as the study lists them."""
        run = self.record(ANY_CELL)
        return {kind: list(getattr(run, kind)) for kind in ("methods", "metrics")}

    def _named(self, names: Sequence[str]) -> list[str]:
        """Return those data sets; a sweep's name stands for all of its own."""
        stems = {name: self.sweeps.get(name, {}).get("of", name) for name in self.datasets}
        chosen = [
            choose("data set", name, dict.fromkeys([*stems, *stems.values()])) for name in names
        ]
        return [*dict.fromkeys(k for name in chosen for k in stems if name in (k, stems[k]))]

    def _check_one_test_set(self) -> None:
        """Refuse maps from a file if they would be laid over different samples."""
        methods = self.evaluation(ANY_CELL).methods
        tests = {(c.dataset, getattr(self.split(c, "test"), "seed", 0)) for c in self.cells()}
        for label, explainer in methods.items():
            if explainer.method.precomputed and len(tests) > 1:
                raise DefinitionError(
                    f"a file's maps explain one test set, and this study has {len(tests)}. Keep "
                    "one data set, and one seed or a `random_state`",
                    ("methods", label),
                )

    def _check_fit(self, name: str) -> None:
        """Refuse what would only fail after the training."""
        info, task = self.info[name], self.datasets[name]
        models = {
            label: self.models[label] for label, names in self._serves.items() if name in names
        }
        with located("datasets", name):
            has_classes = output_kind(info.output).has_classes
            if has_classes and info.n_outputs < 2:
                raise DefinitionError("expected two or more classes")
            if isinstance(task, RecordedTask) and len(task.train) < 2:
                raise DefinitionError("expected two or more training samples")
            if not isinstance(task, RecordedTask):
                for split, _ in self.splits:
                    task.check_split(split)
            for model in models.values():
                layout = model.calling.get("data_format") or info.data_format
                if "model" in model.settings and layout != "channels_first":
                    raise DefinitionError("the built-in models take channels_first")
                declared = model.predictor(nn.Identity(), info.output).output
                fitting = {
                    "logits": ["probabilities", *(["anomaly"] if info.n_outputs == 2 else [])]
                }
                if declared not in (info.output, *fitting.get(info.output, ())):
                    raise DefinitionError(
                        f"its labels need a model with output: {info.output}, and got {declared}"
                    )
                if info.output == "per_step" and "model" in model.settings:
                    with torch.device("meta"):
                        model.build(info)
        for label, model in models.items():
            if model.weights:
                with located("models", label, "weights"):
                    load_weights(model.build(info), model.weights)
        plan = self.evaluation(Cell(name, "", 0))
        n_test = info.n_test or self.splits.test
        n_positions = info.n_steps if has_classes else info.n_outputs
        view = plan.options.view.fitted(output_kind(info.output), n_positions)
        empty = torch.empty(0, info.n_channels, info.n_steps, device="cpu")
        like = Batch.of(empty, layout=Layout.named(info.data_format))
        plan.fitted(like).fit_maps(like, n_test, view)
        Names().replaced(
            info.n_channels, None, plan.options.channel_names, plan.options.sampling_rate
        )
        for label, metric in plan.metrics.items():
            if unmet := metric.needs & DATA_NEEDS - info.fields_in(view):
                raise DefinitionError(
                    f"it needs a {min(unmet)}, which {name} lacks", ("metrics", label)
                )
