"""Several results as one."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from xts_torch.evaluation.scores import Scores, parts_of
from xts_torch.evaluation.storage import STUDY_COLUMNS
from xts_torch.support.doubts import doubt, gathering_doubts
from xts_torch.support.errors import choose
from xts_torch.support.schema import Integer, parse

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
    with gathering_doubts() as doubts:
        for kind in ("methods", "metrics"):
            _doubt_homonyms([settings.get(kind, {}) for settings in parts])
    return scores, {"parts": parts, "warnings": [*warned, *doubts.values()]}


def _doubt_homonyms(lists: list[dict[str, dict[str, Any]]]) -> None:
    seen: dict[str, dict[str, Any]] = {}
    for label, options in (entry for entries in lists for entry in entries.items()):
        first = seen.setdefault(label, options)
        keys = [k for k in first if options.get(k, first[k]) != first[k] and k not in _MAY_DIFFER]
        if keys:
            doubt(
                f"joined {label}",
                f"{label} differs in {', '.join(keys)} between the joined results, and is pooled "
                "as one. Give each variant a label of its own",
            )
