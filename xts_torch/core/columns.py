"""The columns of a score table: their names and types, and their values as labels."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.core.errors import choose

# The key columns, with their types. A table may lack some; together, those it has name one row.
RUN_KEYS: dict[str, type] = {"dataset": str, "model": str, "seed": np.int64}
ITEM_KEYS: dict[str, type] = {"sample": np.int64, "output": np.int64}  # what was explained
SCORE_KEYS: dict[str, type] = {"method": str, "metric": str}
COLUMNS = ("sample", "true_class", "predicted_class", *SCORE_KEYS, "value")  # in every table
SETTING = ["dataset", "model"]  # of which the seeds are replicates


def key_types() -> dict[str, type]:
    return RUN_KEYS | ITEM_KEYS | SCORE_KEYS


def run_keys(table: pd.DataFrame) -> list[str]:
    return [name for name in RUN_KEYS if name in table]


def item_keys(table: pd.DataFrame) -> list[str]:
    return [name for name in ITEM_KEYS if name in table]


def method_label(name: object, is_reference: bool) -> str:
    """Return a method's name as tables and figures show it."""
    return f"{name} (reference)" if is_reference else str(name)


def choose_columns(given: str | Iterable[str], columns: Iterable[Any]) -> list[str]:
    """Return the columns that one name or several stand for."""
    known = list(map(str, columns))
    return [
        choose("column", name, known) for name in ([given] if isinstance(given, str) else given)
    ]


def choose_numbers(name: str, table: pd.DataFrame) -> str:
    """Return the column of numbers that a name stands for."""
    [value] = choose_columns(name, table)
    if not pd.api.types.is_numeric_dtype(table[value]):
        raise ValueError(f"the column {value} holds no numbers")
    return value


def interval_columns(value: str, columns: Iterable[Any]) -> list[str]:
    """Return the two ends of a value's interval, or none. A table may hold other values' too."""
    known = list(map(str, columns))
    ends = known[known.index(value) + 1 :][:2]
    return ends if [name.rpartition("_")[2] for name in ends] == ["low", "high"] else []


def label_in(row: Mapping[Any, Any], column: str) -> str:
    """Return a row's value in a column as a label; a missing one is empty."""
    if pd.isna(row[column]):
        return ""
    if column == "method":
        return method_label(row[column], row.get("reference") is True)
    return str(
        row.get("class_name", f"class {row[column]}") if column == "true_class" else row[column]
    )
