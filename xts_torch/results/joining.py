"""Several results as one, and a part of one."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from xts_torch.results.columns import RUN_KEYS, run_keys, stacked
from xts_torch.results.record import Record, Run
from xts_torch.support.errors import choose
from xts_torch.support.schema import Integer, parse
from xts_torch.support.validity import WarningRecord

Scored = tuple[pd.DataFrame, Record]

_MAY_DIFFER = ("seed", "batch_size", "reference")  # from run to run of one method
_DIFFER = "options_differ"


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
            if warning.code != _DIFFER
        ]
    scores = stacked(tables.values())
    for name in run_keys(scores):
        if scores[name].isna().any():
            raise ValueError(
                f"only some of the results have the column {name}. Give it to the others with "
                f"Results.concat({{label: results}}, by={name!r})"
            )
    return scores, Record(runs, run_keys(scores), warnings + _differing(runs), record.default_kind)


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
    still = {warning.subject for warning in _differing(runs)}
    warnings = [w for w in record.warnings if w.code != _DIFFER or w.subject in still]
    return scores.reset_index(drop=True), dataclasses.replace(record, runs=runs, warnings=warnings)


def _differing(runs: list[Run]) -> list[WarningRecord]:
    """Warn of each label that stands for other options in one run than in another."""
    found = {}
    for entries in ([run.methods for run in runs], [run.metrics for run in runs]):
        seen: dict[str, dict[str, Any]] = {}
        for label, options in (entry for labelled in entries for entry in labelled.items()):
            first = seen.setdefault(label, options)
            keys = [k for k, v in first.items() if options.get(k, v) != v and k not in _MAY_DIFFER]
            if keys:
                found[label] = (
                    f"{label} differs in {', '.join(keys)} between the joined results, and is "
                    "pooled as one. Give each variant a label of its own"
                )
    return [WarningRecord(_DIFFER, label, message) for label, message in found.items()]
