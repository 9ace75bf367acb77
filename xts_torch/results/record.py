"""What a run recorded, with types, and how several records are joined or cut."""

import dataclasses
import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from pydantic import BaseModel, ConfigDict

from xts_torch.attribution.registry import METHODS, Method
from xts_torch.core.columns import RUN_KEYS, run_keys
from xts_torch.core.errors import WarningRecord, choose
from xts_torch.core.intervals import Bounds
from xts_torch.core.names import Names
from xts_torch.core.schema import Integer, parse
from xts_torch.metrics.registry import METRICS, Declaration, Metric
from xts_torch.predict.outputs import KINDS, Logits, OutputKind
from xts_torch.results.grouping import stacked
from xts_torch.results.migration import list_key, metric_name, migrated
from xts_torch.results.storage import as_json

EASY_MASK = 0.5  # the normalised average precision of a map that only marks the largest values


@dataclass(frozen=True, repr=False)
class Audit:
    """What `audit` found. Print it for the verdict in words.

    Attributes:
        probe_accuracy: On held-out twins, with all classes equally common.
        interval: Its 99% interval.
        chance: One over the number of classes.
        leaks: Whether the whole interval lies above chance.
        explanation: The likely cause and its cure.
        model_accuracy, twin_accuracy: The model's accuracy on the samples and on their twins.
        shortcut: The best normalised average precision of the references `magnitude` and `energy`.
    """

    probe_accuracy: float
    interval: tuple[float, float]
    chance: float
    leaks: bool
    explanation: str
    model_accuracy: float | None = None
    twin_accuracy: float | None = None
    shortcut: float | None = None

    def __repr__(self) -> str:
        verdict = (
            "LEAK: the class can be told outside the mask." if self.leaks else "No leak found."
        )
        lines = [
            verdict,
            f"With the features removed, a probe names the class of {self.probe_accuracy:.1%} of "
            f"the series (99% interval {self.interval[0]:.1%} to {self.interval[1]:.1%}); "
            f"guessing gets {self.chance:.1%}.",
            self.explanation,
        ]
        lines += [easy_mask_sentence(self.shortcut)]
        if self.model_accuracy is not None:
            lines.append(
                f"The model is right on {self.model_accuracy:.1%} of the samples, and on "
                f"{self.twin_accuracy:.1%} with the features removed."
            )
        return "\n".join(textwrap.fill(line, 88) for line in lines if line)


def easy_mask_sentence(score: float | None) -> str:
    """Say so if a map that never sees the model finds the mask."""
    if score is None or not score > EASY_MASK:
        return ""
    return (
        f"EASY MASK: a map that never sees the model scores {score:.2f} normalised average "
        "precision, so a high localisation score alone proves little. Compare with "
        "references=True, or add a decoy and read selectivity."
    )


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
        retired: By label, what each stored method or metric was that no longer exists.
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
    retired: dict[str, str] = {}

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
        """The labels of the simple maps that a method has to beat."""
        return {label for run in self.runs for label in run.references}

    @property
    def retired(self) -> dict[str, str]:
        """See `Run`. Such a method is shown, but never ranked."""
        return {label: line for run in self.runs for label, line in run.retired.items()}

    def declaration(self, metric: str) -> Declaration | None:
        """Return what is known of the metric with that label."""
        name = self._options(metric).get("metric", metric)
        return METRICS.get(metric_name(name))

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


Scored = tuple[pd.DataFrame, Record]

_MAY_DIFFER = ("seed", "batch_size", "reference")  # from run to run of one method


def joined(results: Mapping[Any, Scored], by: str) -> Scored:
    """See `Results.concat`."""
    by = choose("column", by, RUN_KEYS)
    tables = {}
    runs = []
    warnings = []
    for given, (scores, record) in results.items():
        label = parse(Integer, given, "a seed's label") if by == "seed" else str(given)
        if label in tables:
            raise ValueError(f"the label {label!r} is given twice")
        if by in scores and scores[by].nunique() > 1:
            raise ValueError(f"{label} has several of {by} already, and one label would mix them")
        tables[label] = scores.assign(**{by: label})
        for run in record.runs:
            replaced = {f"original_{by}": getattr(run, by)} if by in run.model_fields_set else {}
            runs.append(run.model_copy(update=replaced | {by: label}))
        warnings += [
            dataclasses.replace(warning, message=f"{label}: {warning.message}")
            for warning in record.warnings
        ]
    scores = stacked(tables.values())
    for name in run_keys(scores):
        if scores[name].isna().any():
            raise ValueError(
                f"only some of the results have the column {name}. Give it to the others with "
                f"Results.concat({{label: results}}, by={name!r})"
            )
    _require_one_meaning(runs)
    return scores, Record(runs, run_keys(scores), warnings, record.default_kind)


def part_of(scores: pd.DataFrame, record: Record, wanted: Mapping[str, Any]) -> Scored:
    """See `Results.only`."""
    runs = record.runs
    for column, given in ((k, v) for k, v in wanted.items() if v is not None):
        if column not in scores:
            raise ValueError(f"these results have no column {column}")
        labels = {str(label): [label] for label in scores[column].unique()}
        for run in runs:
            if column == "dataset" and run.sweep:
                labels.setdefault(run.sweep.of, []).append(run.dataset)
        names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        chosen = [label for name in names for label in labels[choose(column, str(name), labels)]]
        if not chosen:
            raise ValueError(f"expected at least one {column}")
        scores = scores[scores[column].isin(chosen)]
        runs = [run for run in runs if getattr(run, column) in (None, *chosen)]
    return scores.reset_index(drop=True), dataclasses.replace(record, runs=runs)


def differing(first: Run, other: Run) -> dict[str, list[str]]:
    """Return the labels that stand for other options in two runs, with those options.

    Tuning chooses for each model, and an array, such as a baseline, belongs to one data set.
    """
    found: dict[str, list[str]] = {}
    for ours, theirs in ((first.methods, other.methods), (first.metrics, other.metrics)):
        for label in ours.keys() & theirs.keys() - first.tuned.keys():
            for key, value in ours[label].items():
                is_array = isinstance(value, dict) and "sha256" in value
                if theirs[label].get(key, value) != value and not (is_array or key in _MAY_DIFFER):
                    found.setdefault(label, []).append(key)
    return found


def _require_one_meaning(runs: list[Run]) -> None:
    seen = Run()
    for run in runs:
        if differences := differing(run, seen):
            label, keys = min(differences.items())
            raise ValueError(
                f"{label} differs in {', '.join(keys)} between these results, so its scores cannot "
                "be pooled. Give each variant a label of its own"
            )
        seen = Run(methods=run.methods | seen.methods, metrics=run.metrics | seen.metrics)
