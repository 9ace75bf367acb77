"""Several results as one, and a part of one."""

from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from xts_torch.results.scores import Scores, parts_of
from xts_torch.results.storage import STUDY_COLUMNS
from xts_torch.support.errors import choose
from xts_torch.support.schema import Integer, parse
from xts_torch.support.validity import collect_warnings, warn

_MAY_DIFFER = ("seed", "batch_size", "reference")  # from run to run of one method


def joined(results: Mapping[Any, Scores], by: str) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the scores and settings of `Results.concat`."""
    by = choose("column", by, STUDY_COLUMNS)
    if not isinstance(results, Mapping) or not results:
        raise ValueError("expected a dict {label: results} with at least one entry")
    tables, warned = {}, []
    parts: list[dict[str, Any]] = []
    for given, part in results.items():
        label = parse(Integer, given, "a seed's label") if by == "seed" else str(given)
        if label in tables:
            raise ValueError(f"the label {label!r} is given twice")
        if by in part.scores and part.scores[by].nunique() > 1:
            raise ValueError(f"{label} has several of {by} already, and one label would mix them")
        tables[label] = part.scores.assign(**{by: label})
        for settings in parts_of(part):
            replaced = {f"original_{by}": settings[by]} if by in settings else {}
            parts.append(settings | replaced | {by: label})
        warned += [f"{label}: {message}" for message in part.settings.get("warnings", ())]
    scores = pd.concat(tables.values(), ignore_index=True)
    for name in STUDY_COLUMNS:
        if name in scores and scores[name].isna().any():
            raise ValueError(
                f"only some of the results have the column {name}. Give it to the others with "
                f"Results.concat({{label: results}}, by={name!r})"
            )
    with collect_warnings() as doubts:
        for kind in ("methods", "metrics"):
            _doubt_homonyms([settings.get(kind, {}) for settings in parts])
    return scores, {"parts": parts, "warnings": [*warned, *(w.message for w in doubts.values())]}


def part_of(results: Scores, wanted: Mapping[str, Any]) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Return the scores and settings of `Results.only`."""
    scores, parts = results.scores, parts_of(results)
    for column, given in ((k, v) for k, v in wanted.items() if v is not None):
        if column not in scores:
            raise ValueError(f"these results have no column {column}")
        labels = {str(label): [label] for label in scores[column].unique()}
        for part in (part for part in parts if column == "dataset" and "sweep" in part):
            labels.setdefault(part["sweep"]["of"], []).append(part["dataset"])
        names = given if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        chosen = [label for name in names for label in labels[choose(column, str(name), labels)]]
        if not chosen:
            raise ValueError(f"expected at least one {column}")
        scores = scores[scores[column].isin(chosen)]
        parts = [part for part in parts if part.get(column, chosen[0]) in chosen]
    settings = dict(results.settings)
    if "cells" in settings:
        settings |= {"cells": parts, "warnings": warnings_of(parts)}
    elif "parts" in settings:
        settings["parts"] = parts
    return scores.reset_index(drop=True), settings


def warnings_of(cells: Iterable[Mapping[str, Any]]) -> list[str]:
    """Return the doubts about a study's cells, each under its cell's name."""
    return [
        f"{cell['dataset']} / {cell['model']} / seed {cell['seed']}: {message}"
        for cell in cells
        for message in cell.get("warnings", ())
    ]


def _doubt_homonyms(lists: list[dict[str, dict[str, Any]]]) -> None:
    seen: dict[str, dict[str, Any]] = {}
    for label, options in (entry for entries in lists for entry in entries.items()):
        first = seen.setdefault(label, options)
        keys = [k for k in first if options.get(k, first[k]) != first[k] and k not in _MAY_DIFFER]
        if keys:
            warn(
                "options_differ",
                f"{label} differs in {', '.join(keys)} between the joined results, and is pooled "
                "as one. Give each variant a label of its own",
                label,
            )
