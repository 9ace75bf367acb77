"""A study file, validated whole before anything is trained."""

import hashlib
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from xts_torch.batch import Layout
from xts_torch.data.builder import TimeSeriesBuilder
from xts_torch.data.dataset import SyntheticTSDataset
from xts_torch.data.definition import SampleCount
from xts_torch.evaluation.plan import Evaluation
from xts_torch.evaluation.storage import as_json
from xts_torch.study.networks import Architecture, parse_models
from xts_torch.study.sources import parse_datasets
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.schema import Count, Index, NonNegative, Positive, Schema
from xts_torch.support.yaml_reader import read_yaml

_Seeds = Annotated[
    tuple[Annotated[Index, Field(lt=2**63)], ...],
    Field(min_length=1),
    BeforeValidator(lambda seeds: [seeds] if isinstance(seeds, int | str) else seeds),
]


class Splits(Schema):
    """The number of samples in each split."""

    train: SampleCount = 1000
    val: SampleCount = 300
    test: SampleCount = 300


class Training(Schema):
    """How each model is trained."""

    max_epochs: Count = 100
    batch_size: Count = 64
    learning_rate: Positive = 1e-3
    weight_decay: NonNegative = 1e-3
    restart_period: Count | None = None
    patience: Count | None = 10
    min_delta: NonNegative = 0.0
    resample: bool = False


class _File(Schema):
    datasets: Any
    models: Any
    methods: Any
    metrics: Any = None
    references: bool = False
    seeds: _Seeds = (0,)
    splits: Splits = Field(default_factory=Splits)
    training: Training = Field(default_factory=Training)
    n_samples: Count | None = None
    anchors: Any = None  # a place to define YAML anchors


@dataclass(frozen=True)
class Cell:
    """One model, trained on one data set with one seed."""

    dataset: str
    model: str
    seed: int

    @property
    def folder_name(self) -> str:
        """A name that is safe on any file system, and that no other cell has."""
        names = [
            re.sub(r"[^a-z0-9_]+", "_", name.lower())[:40] for name in (self.dataset, self.model)
        ]
        digest = hashlib.sha256(json.dumps([self.dataset, self.model]).encode()).hexdigest()
        return f"{names[0]}-{names[1]}-seed{self.seed}-{digest[:8]}"

    def __str__(self) -> str:
        return f"{self.dataset} / {self.model} / seed {self.seed}"


class Study:
    """A validated study. `seeds` and `n_samples` replace the file's."""

    def __init__(
        self, path: Path, seeds: Sequence[int] | None = None, n_samples: int | None = None
    ) -> None:
        with located(file=path):
            file = _File.parse(read_yaml(path))
        given = {"seeds": seeds, "n_samples": n_samples}
        self._file = file = _File.parse(
            dict(file) | {k: v for k, v in given.items() if v is not None}
        )
        self.splits, self.training = file.splits, file.training
        with located(file=path):
            if len(set(file.seeds)) < len(file.seeds):
                raise DefinitionError("a seed is listed twice", ("seeds",))
            # Models come first: a user's module may register components.
            self.models: dict[str, Architecture] = parse_models(file.models, path.parent)
            self.datasets: dict[str, TimeSeriesBuilder] = parse_datasets(file.datasets, path.parent)
            for name, builder in self.datasets.items():
                self._check_fit(name, SyntheticTSDataset(builder, seed=0))

    def cells(
        self, datasets: Sequence[str] | None = None, models: Sequence[str] | None = None
    ) -> list[Cell]:
        """Return the cells of the named data sets and models; by default all."""
        chosen = [
            dict.fromkeys(choose(what, name, valid) for name in names or valid)
            for what, names, valid in (
                ("data set", datasets, self.datasets),
                ("model", models, self.models),
            )
        ]
        return [Cell(*cell) for cell in itertools.product(chosen[0], chosen[1], self._file.seeds)]

    def evaluation(self, seed: int) -> Evaluation:
        """Return the methods and metrics."""
        n_samples = min(self._file.n_samples or self.splits.test, self.splits.test)
        return Evaluation(
            self._file.methods,
            self._file.metrics,
            n_samples=n_samples,
            references=self._file.references,
            seed=seed,
        )

    def settings(self, cell: Cell) -> dict[str, Any]:
        """Return all that shapes a cell's scores, as far as this study names its parts."""
        evaluation = self.evaluation(cell.seed).settings
        settings = {name: evaluation[name] for name in ("methods", "metrics", "n_samples")}
        settings |= {"splits": dict(self.splits), "training": dict(self.training)}
        if cell.dataset in self.datasets:
            settings["definition"] = self.datasets[cell.dataset].to_config()
            del settings["definition"]["n_samples"]  # the splits decide
        if cell.model in self.models:
            settings["architecture"] = self.models[cell.model].settings
        return dict(as_json(settings))

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """Return the keys in which a stored cell's settings contradict this study."""
        settings = self.settings(Cell(record["dataset"], record["model"], record["seed"]))
        return [key for key, value in settings.items() if key in record and record[key] != value]

    def _check_fit(self, name: str, dataset: SyntheticTSDataset) -> None:
        """Refuse what would only fail after the training."""
        built_in = any("model" in model.settings for model in self.models.values())
        if len(dataset.classes) < 2:
            raise DefinitionError("expected two or more classes", ("datasets", name))
        if built_in and dataset.data_format != "channels_first":
            raise DefinitionError("the built-in models take channels_first", ("datasets", name))
        layout = Layout.named(dataset.data_format)
        self.evaluation(0).fitted(layout, dataset.n_channels, dataset.n_timesteps)
