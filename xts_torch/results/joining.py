"""Several results as one, and a part of one."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from xts_torch.core.errors import choose
from xts_torch.core.schema import Integer, parse
from xts_torch.results.columns import RUN_KEYS, run_keys, stacked
from xts_torch.results.record import Record, Run

Scored = tuple[pd.DataFrame, Record]

_MAY_DIFFER = ("seed", "batch_size", "reference")  # from run to run of one method


def joined(results: Mapping[Any, Scored], by: str) -> Scored:
    """See `Results.concat`."""
    by = choose("column", by, RUN_KEYS)
    tables, runs, warnings = {}, [], []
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
    found = {}
    for ours, theirs in ((first.methods, other.methods), (first.metrics, other.metrics)):
        for label in ours.keys() & theirs.keys() - first.tuned.keys():
            options = {
                k: v for k, v in ours[label].items() if not (isinstance(v, dict) and "sha256" in v)
            }
            if keys := [
                k
                for k, v in options.items()
                if theirs[label].get(k, v) != v and k not in _MAY_DIFFER
            ]:
                found[label] = keys
    return found


def _require_one_meaning(runs: list[Run]) -> None:
    seen = Run()
    for run in runs:
        for label, keys in differing(run, seen).items():
            raise ValueError(
                f"{label} differs in {', '.join(keys)} between these results, so its scores cannot "
                "be pooled. Give each variant a label of its own"
            )
        seen = Run(methods=run.methods | seen.methods, metrics=run.metrics | seen.metrics)
