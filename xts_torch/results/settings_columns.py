"""Turn the settings within labels into columns of a table."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from xts_torch.attribution.registry import METHODS
from xts_torch.core.errors import choose
from xts_torch.core.schema import with_values
from xts_torch.results.record import Record


def with_settings(record: Record, table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """See `Results.with_settings`."""
    sweeps = {run.dataset: run.sweep for run in record.runs if run.sweep}
    methods = {k: _in_effect(v) for run in record.runs for k, v in run.methods.items()}
    sources = {"method": methods, "dataset": {k: sweep.values for k, sweep in sweeps.items()}}
    # Where a parameter is named as an option is, it wins.
    owners = {
        name: column
        for column, settings in sources.items()
        for options in settings.values()
        for name in options
        if column in table and name not in table
    }
    names = [*dict.fromkeys(choose("setting", name, owners) for name in names)]
    table = table.copy()
    for name in reversed(names):
        labels = table[column := owners[name]]
        values = [sources[column].get(label, {}).get(name) for label in labels]
        table.insert(list(table).index(column) + 1, name, values)
    if taken := [name for name in names if owners[name] == "dataset"]:
        rest = {
            label: with_values(s.of, {k: v for k, v in s.values.items() if k not in taken})
            for label, s in sweeps.items()
        }
        table["dataset"] = [rest.get(label, label) for label in table["dataset"]]
    if taken := [name for name in names if owners[name] == "method"]:
        plain = _plain_names(methods, taken)
        table["method"] = [plain.get(label, label) for label in table["method"]]
    return table


def _in_effect(options: dict[str, Any]) -> dict[str, Any]:
    """Every method is stored with a baseline, though not every one reads it."""
    known = METHODS.get(options["method"])
    return options | {"baseline": None} if known and not known.baseline else options


def _plain_names(methods: dict[str, dict[str, Any]], shown: list[str]) -> dict[str, str]:
    """Return the methods' own names by label, where those and the shown options tell them apart."""
    keys = {k: repr([v.get(name) for name in ("method", *shown)]) for k, v in methods.items()}
    plain = {k: v["method"] for k, v in methods.items() if [*keys.values()].count(keys[k]) == 1}
    kept = methods.keys() - plain.keys()
    return {label: name for label, name in plain.items() if name not in kept}
