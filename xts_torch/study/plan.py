"""A study's cells and what each is to score, checked whole before anything is trained."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from xts_torch.core.batch import Batch, Layout
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.names import Names
from xts_torch.core.schema import parse
from xts_torch.evaluation.plan import DEFAULT_METRICS, EvaluationPlan
from xts_torch.metrics.registry import DATA_NEEDS, METRICS
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.results import migration
from xts_torch.results.record import Run
from xts_torch.results.results import Results
from xts_torch.results.storage import as_json
from xts_torch.study.datasets import RecordedTask
from xts_torch.study.networks import load_weights
from xts_torch.study.own_code import (
    check_options,
    source_hashes,
)
from xts_torch.study.study_file import Seeds, StudyFile
from xts_torch.study.tuning import Grids, Setting
from xts_torch.synthetic.dataset import SyntheticTSDataset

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


@dataclass(frozen=True)
class Study:
    """What is to be scored for a study file: its methods, or every setting that it tunes.

    Attributes:
        added: The labels of the methods that the command adds to the file's.
        rescore: The labels of the methods and metrics to score again, or `all`.
        scored: The split that is explained.
        draws: Whether the cells get pictures.
        chosen: By model, the settings that tuning chose for each method.
    """

    file: StudyFile
    seeds: tuple[int, ...]
    options: Options
    grids: Grids
    added: Sequence[str] = ()
    rescore: Sequence[str] = ()
    scored: str = "test"
    draws: bool = True
    chosen: Mapping[str, dict[str, Setting]] = field(default_factory=dict)
    _records: dict[Cell, Run] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def read(
        cls,
        config: Path | Mapping[str, Any],
        seeds: Sequence[int] | None = None,
        n_samples: int | None = None,
        rescore: Sequence[str] = (),
        add: Sequence[str] = (),
        v1_defaults: bool = False,
        draws: bool = True,
    ) -> "Study":
        """Read and check a file, or its content. `seeds` and `n_samples` replace its own."""
        path = config if isinstance(config, Path) else ""
        with located(file=path):
            file = StudyFile(config, add, v1_defaults)
        own_seeds = file.keys.seeds if seeds is None else parse(Seeds, seeds, "seeds")
        options = file.options
        if n_samples is not None:
            options = dataclasses.replace(options, n_samples=n_samples)
        study = cls(file, own_seeds, options, file.grids, file.added, draws=draws)
        with located(file=path):
            study._check()
        rescore = [choose("label", name, [*study._labels, "all"]) for name in rescore]
        return dataclasses.replace(study, rescore=rescore)

    @cached_property
    def _labels(self) -> list[str]:
        plan = self.evaluation(ANY_CELL)
        return [*plan.methods, *plan.metrics]

    @cached_property
    def redone(self) -> set[str]:
        """The labels to score again, even where their scores are stored."""
        is_all = "all" in self.rescore and "all" not in self._labels
        return {label for label in self._labels if is_all or label in self.rescore}

    @cached_property
    def sources(self) -> dict[str, dict[str, str]]:
        return source_hashes(self.evaluation(ANY_CELL))

    def tuning(self) -> "Study | None":
        """Return the study that scores every setting on the validation split, if any is to be."""
        if not self.grids.candidates:
            return None
        n_samples = self.file.keys.n_tuning_samples or self.options.n_samples
        return Study(
            self.file,
            # Each job of an array must make the same choice, so that rests on the file's own seeds.
            seeds=self.file.keys.seeds,
            options=dataclasses.replace(self.options, references=False, n_samples=n_samples),
            grids=Grids(self.grids.trials()),
            # What is scored again is also tuned again, or the choice would rest on the old scores.
            rescore=[k for label in self.redone for k in self.grids.candidates.get(label, [label])],
            scored="val",
            draws=False,
        )

    def with_best_of(self, trials: Results) -> "Study":
        """Return the study with the best settings in the results of `tuning`."""
        chosen = self.grids.choose(trials, trials.scores["metric"].iloc[0])
        return dataclasses.replace(self, chosen=chosen)

    def cells(
        self, datasets: Sequence[str] | None = None, models: Sequence[str] | None = None
    ) -> list[Cell]:
        """Return the cells of the named data sets and models; by default all."""
        chosen = dict.fromkeys(
            choose("model", name, self.file.models) for name in models or self.file.models
        )
        sets = self.file.named(datasets) if datasets else self.file.datasets
        cells = itertools.starmap(Cell, itertools.product(sets, chosen, self.seeds))
        return [cell for cell in cells if cell.dataset in self.file.serves[cell.model]]

    def evaluation(self, cell: Cell) -> EvaluationPlan:
        """Return the methods and metrics. The default metrics are those that the data allows."""
        info = self.file.info.get(cell.dataset)
        size = (
            len(self.split(cell, self.scored)) if info else getattr(self.file.splits, self.scored)
        )
        methods = self.grids.methods(self.chosen.get(cell.model, {}))
        metrics = self.file.metrics
        if metrics is None:
            lacking = DATA_NEEDS - info.fields_in(self.options.view) if info else set()
            defaults = migration.V1_DEFAULT_METRICS if self.file.v1_defaults else DEFAULT_METRICS
            metrics = {k: {"metric": k} for k in defaults if not METRICS[k].needs & lacking}
        train = self.split(cell, "train") if info else None
        n = min(self.options.n_samples or size, size)
        options = dataclasses.replace(self.options, n_samples=n, seed=cell.seed, donors=train)
        if self.file.v1_defaults:
            methods = migration.with_v1_defaults(methods, "method")
            metrics = migration.with_v1_defaults(metrics, "metric")
            if not (self.file.states_select or (info and info.n_test)):
                options = dataclasses.replace(options, select="first")
        plan = EvaluationPlan(methods, metrics, options)
        if self.scored == "val":  # the first metric decides
            plan = plan.only(plan.methods, list(plan.metrics)[:1])
        return plan

    def split(self, cell: Cell, name: str) -> Any:
        """Return a cell's `train`, `val` or `test` set."""
        task = self.file.datasets[cell.dataset]
        if isinstance(task, RecordedTask):
            return getattr(task, name) if name != "val" else task.divided(cell.seed)[1]
        seed = cell.seed if task.random_state is None else task.random_state
        return SyntheticTSDataset(task, getattr(self.file.splits, name), seed=seed, split=name)

    def record(self, cell: Cell) -> Run:
        """Return all that shapes a cell's scores, as far as this study names its parts."""
        if cell not in self._records:
            self._records[cell] = Run(**vars(cell), **as_json(self._describe(cell)))
        return self._records[cell]

    def _describe(self, cell: Cell) -> dict[str, Any]:
        evaluation = self.evaluation(cell).settings
        settings = {name: evaluation[name] for name in _SCORING if name in evaluation}
        settings |= {"sources": self.sources, "added": self.added}
        for kind in ("method", "metric"):
            for options in settings[f"{kind}s"].values():
                if options[kind] in self.file.functions:
                    options["function"] = sorted(self.file.functions[options[kind]])
        info = self.file.info.get(cell.dataset)
        model = self.file.models.get(cell.model)
        if not (info and info.n_test):
            settings["splits"] = dict(self.file.splits)
        if not (model and model.weights):
            settings["training"] = self.file.training.get(
                cell.model, self.file.keys.training
            ).to_config()
        if info:
            settings["definition"] = info.definition
        if model:
            settings["architecture"] = model.settings
        if chosen := self.chosen.get(cell.model):
            settings["tuned"] = chosen
        if info and model:
            settings["position"] = [
                [*self.file.datasets].index(cell.dataset),
                [*self.file.models].index(cell.model),
            ]
            settings["code"] = self.file.data_code[cell.dataset] + model.code
        names = {
            k: getattr(self.options, k) for k in ("class_names", "channel_names", "sampling_rate")
        }
        optional = {
            "names": {k: v for k, v in names.items() if v},
            "sweep": self.file.sweeps.get(cell.dataset),
            "split": self.scored if self.scored != "test" else None,
            "v1_defaults": self.file.v1_defaults,
        }
        return settings | {name: value for name, value in optional.items() if value}

    @property
    def order(self) -> dict[str, list[str]]:
        """The labels of the methods and of the metrics, as the study lists them."""
        run = self.record(ANY_CELL)
        return {kind: list(getattr(run, kind)) for kind in ("methods", "metrics")}

    def _check(self) -> None:
        for study in filter(None, (self, self.tuning())):
            check_options(study.evaluation(ANY_CELL))
            for name in self.file.datasets:
                study._check_fit(name)
        self._check_one_test_set()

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
        info = self.file.info[name]
        task = self.file.datasets[name]
        models = {
            label: self.file.models[label]
            for label, names in self.file.serves.items()
            if name in names
        }
        with located("datasets", name):
            has_classes = output_kind(info.output).has_classes
            if has_classes and info.n_outputs < 2:
                raise DefinitionError("expected two or more classes")
            if isinstance(task, RecordedTask) and len(task.train) < 2:
                raise DefinitionError("expected two or more training samples")
            if not isinstance(task, RecordedTask):
                for split, _ in self.file.splits:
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
        n_test = info.n_test or self.file.splits.test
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
