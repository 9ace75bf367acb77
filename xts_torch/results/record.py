"""What a run recorded, with types. `Results.settings` is the same as plain data."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import BaseModel, ConfigDict

from xts_torch.attribution.registry import METHODS, Method
from xts_torch.core.errors import WarningRecord
from xts_torch.core.intervals import Bounds
from xts_torch.core.names import Names
from xts_torch.metrics.registry import METRICS, Declaration, Metric
from xts_torch.predict.outputs import KINDS, Logits, OutputKind
from xts_torch.results.audit import Audit
from xts_torch.results.columns import CEILING, run_keys
from xts_torch.results.migration import FAITHFULNESS_V1, list_key, migrated
from xts_torch.results.storage import as_json


class Scale(BaseModel):
    """A metric's direction and range."""

    higher_is_better: bool = True
    min: float = -math.inf
    max: float = math.inf

    @property
    def sign(self) -> int:
        return 1 if self.higher_is_better else -1

    @property
    def bounds(self) -> Bounds:
        return self.min, self.max

    @property
    def better(self) -> str:
        return f"{'higher' if self.higher_is_better else 'lower'} is better"


class Sweep(BaseModel):
    """Which variant `of` a varied data set a run had."""

    of: str
    values: dict[str, Any]


class Run(BaseModel):
    """One model on one data set: a call of `compare`, or a study's cell. Other keys are kept.

    Attributes:
        dataset: A description of the data. In a study or joined results, its label.
        methods: By label, each method's name and options. Likewise `metrics`.
        spectrum_of: In frequency, the steps of the series.
        v1_defaults: Whether settings that were left out have the defaults of version 0.1.
        position: A cell's place among the study's data sets and models.
        tuned: By a method's label, the setting that was best on the validation split.
        sources: For a study's own `methods` and `metrics`, by label, the hash of their code.
        code: The hash of the user's code behind a cell's data and model.
        keys: By method and metric, the hash of all that a cell's scores depend on.
        weights: The SHA-256 of the weights that a cell explained.
        added: The labels that stay in a cell although the study file does not list them.
    """

    model_config = ConfigDict(extra="allow")

    dataset: Any = None
    model: Any = None
    seed: Any = None
    methods: dict[str, dict[str, Any]] = {}
    metrics: dict[str, dict[str, Any]] = {}
    references: list[str] = []
    scales: dict[str, Scale] = {}
    n_samples: int | None = None
    n_classes: int | None = None
    output: str | None = None
    outputs: Any = None
    domain: str = "time"
    spectrum_of: int | None = None
    target: str = "predicted"
    select: str | None = None
    v1_defaults: bool = False
    warning_records: list[WarningRecord] = []
    audit: Audit | None = None
    sweep: Sweep | None = None
    position: list[int] = []
    notes: list[str] = []
    tuned: dict[str, dict[str, Any]] = {}
    class_names: list[Any] = []
    channel_names: list[str] = []
    sampling_rate: float | None = None
    sources: dict[str, dict[str, str]] = {}
    code: str | None = None
    keys: dict[str, dict[str, str]] | None = None
    weights: str | None = None
    added: list[str] | None = None
    diagnosis: dict[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        messages = [warning.message for warning in self.warning_records]
        return self.model_dump(exclude_unset=True) | {"warnings": messages}

    @property
    def names(self) -> Names:
        return Names(self.class_names, self.channel_names, self.sampling_rate, self.spectrum_of)

    def name(self, keys: Sequence[str]) -> str:
        """Name the run by its labels in those columns."""
        labels = {key: label for key in keys if (label := getattr(self, key)) is not None}
        return " / ".join(f"seed {v}" if k == "seed" else str(v) for k, v in labels.items())


def name_settings(names: Names) -> dict[str, Any]:
    """Return a run's fields for those names that are known."""
    known = {
        "class_names": as_json(list(names.classes)) if names.names_classes else [],
        "channel_names": list(names.channels),
        "sampling_rate": names.sampling_rate,
        "spectrum_of": names.spectrum_of,
    }
    return {key: value for key, value in known.items() if value}


@dataclass(frozen=True)
class Record:
    """The runs behind a score table.

    Attributes:
        keys: The table's columns that tell the runs apart.
        warnings: Those that belong to no single run.
        default_kind: The kind of output that the table's columns show.
    """

    runs: list[Run]
    keys: list[str]
    warnings: list[WarningRecord]
    default_kind: OutputKind

    @classmethod
    def of(cls, scores: pd.DataFrame, settings: Mapping[str, Any]) -> "Record":
        settings = migrated(settings)
        key = list_key(settings)
        runs = [Run.model_validate(run) for run in (settings[key] if key else [settings])]
        own = [WarningRecord(**warning) for warning in settings["warning_records"]] if key else []
        return cls(runs, run_keys(scores) if key else [], own, _kind_in(scores))

    def settings(self, key: str) -> dict[str, Any]:
        """Return the plain data of several runs, listed under `key`."""
        return {
            key: [run.settings for run in self.runs],
            "warnings": self.messages,
            "warning_records": [vars(warning) for warning in self.warnings],
        }

    @property
    def messages(self) -> list[str]:
        """Every warning; that of a run under its name."""
        return [
            ": ".join(filter(None, [run.name(self.keys), warning.message]))
            for run in self.runs
            for warning in run.warning_records
        ] + [warning.message for warning in self.warnings]

    @property
    def references(self) -> set[str]:
        """The labels of the methods that know nothing of what the model learned."""
        return {label for run in self.runs for label in run.references}

    @property
    def ceiling(self) -> str | None:
        """The label of the greedy search that version 0.1 stored, if any run has one."""
        stored = (run.methods.get(CEILING, {}).get("method") for run in self.runs)
        return CEILING if CEILING in stored else None

    def declaration(self, metric: str) -> Declaration | None:
        """Return what is known of the metric with that label."""
        name = self._options(metric).get("metric", metric)
        return METRICS.get("faithfulness" if name == FAITHFULNESS_V1 else name)

    def judges(self, metric: str) -> bool:
        """Tell whether the metric with that label can speak for a method."""
        declared = self.declaration(metric)
        return declared is None or declared.judges

    def is_cost(self, metric: str) -> bool:
        """Tell whether a metric measures a cost, which reports show and never rank by."""
        return self.declaration(metric) is METRICS["runtime"]

    def method(self, label: str) -> tuple[Method | None, dict[str, Any]]:
        """Return the method with that label, if it is one of ours, and its options."""
        options = next((run.methods[label] for run in self.runs if label in run.methods), {})
        return METHODS.get(options.get("method", "")), options

    def is_contribution(self, label: str) -> bool:
        """Tell whether a method's map may say what each point adds to the answer."""
        method, _ = self.method(label)
        return method is None or not (method.per_unit or method.in_time)

    def _options(self, metric: str) -> dict[str, Any]:
        return next((run.metrics[metric] for run in self.runs if metric in run.metrics), {})

    def run_of(self, rows: pd.DataFrame) -> Run:
        """Return the run that gave these rows."""
        labels = {key: rows[key].iloc[0] for key in self.keys}
        same = (r for r in self.runs if all(getattr(r, k) == v for k, v in labels.items()))
        return next(same, Run())

    def with_class_names(self, table: pd.DataFrame, **columns: str) -> pd.DataFrame:
        """Add, under each keyword, the names of a column's classes; if any run has names."""
        if table.empty or not any(run.class_names for run in self.runs):
            return table
        runs = {tuple(getattr(run, key) for key in self.keys): run.names for run in self.runs}
        names = [runs.get(tuple(row), Names()) for row in table[self.keys].to_numpy(object)]
        return table.assign(
            **{
                new: [own.of_class(k) for own, k in zip(names, table[old], strict=True)]
                for new, old in columns.items()
                if old in table
            }
        )

    def kind_of(self, rows: pd.DataFrame) -> OutputKind:
        """Return the kind of output in one run's rows."""
        output = self.run_of(rows).output
        return KINDS[output] if output else _kind_in(rows)

    def scale(self, metric: str) -> Scale:
        """Return a metric's scale over all runs, or else as the metric of that name declares it."""
        if stored := [run.scales[metric] for run in self.runs if metric in run.scales]:
            ends = {"min": min(s.min for s in stored), "max": max(s.max for s in stored)}
            return stored[0].model_copy(update=ends)
        if declared := self.declaration(metric):
            return Scale(**Metric(metric, declared, self._options(metric)).scale(self.default_kind))
        return Scale()


def _kind_in(rows: pd.DataFrame) -> OutputKind:
    """Return the kind of output that the columns show, for rows whose run did not record it."""
    real = (k for k in KINDS.values() if not k.has_classes and k.columns[0] in rows)
    return next((k for k in real if rows[k.columns[0]].notna().any()), KINDS[Logits.name])
