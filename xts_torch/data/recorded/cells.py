"""A frame's columns as numbers and times. Errors name the column, the row and the cure."""

import warnings
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xts_torch.data.recorded.raw import as_number, not_a_number
from xts_torch.support.errors import DefinitionError


def unit_of(rows: "pd.DataFrame | pd.Series[Any]") -> str:
    """Return what the index counts: a file's lines, or a frame's rows."""
    return "line" if rows.index.name == "line" else "row"


def refusal(column: "pd.Series[Any]", position: int, problem: str) -> DefinitionError:
    """Return the error for one cell."""
    where = f"{unit_of(column)} {column.index[position]}"
    return DefinitionError(f"{where}: {problem} (column {column.name!r})")


def numbers(column: "pd.Series[Any]", dtype: type = np.float32) -> NDArray[Any]:
    """Return a column's values, with NaN where one is missing."""
    if column.dtype.kind in "biuf":
        with np.errstate(over="ignore"):  # which is reported as infinity
            return column.to_numpy(dtype, na_value=np.nan)
    codes, spellings = pd.factorize(column.astype(str).where(column.notna(), ""))
    found = [as_number(text) for text in spellings]
    if None in found:
        wrong = found.index(None)
        raise refusal(column, int((codes == wrong).argmax()), not_a_number(spellings[wrong]))
    return np.array(found, dtype)[codes]


def times(column: "pd.Series[Any]") -> tuple[NDArray[Any], bool]:
    """Return a column of times as numbers, and whether those are nanoseconds."""
    if isinstance(column.dtype, pd.PeriodDtype):
        column = column.dt.to_timestamp()
    if column.dtype.kind not in "biufmM":
        try:
            column = pd.Series(numbers(column, np.float64), column.index, name=column.name)
        except DefinitionError:
            column = _dates(column.astype(str).str.strip().where(column.notna()))
    if (absent := column.isna().to_numpy()).any():
        raise refusal(column, int(absent.argmax()), "the time is missing; add it, or drop the row")
    if column.dtype.kind in "mM":
        return column.dt.as_unit("ns").astype(np.int64).to_numpy(), True
    return column.to_numpy(np.float64 if column.dtype.kind == "f" else np.int64), False


def _dates(text: "pd.Series[Any]") -> "pd.Series[Any]":
    iso = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    if not (unread := (iso.isna() & text.notna()).to_numpy()).any():
        return iso
    readings: list[pd.Series[Any]] = []
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # pandas' own remarks on its guesses
        for day_first in (False, True) if iso.isna().all() else ():
            with suppress(ValueError):
                readings.append(pd.to_datetime(text, dayfirst=day_first, utc=True))
    if len(readings) == 2 and (differs := (readings[0] != readings[1]).to_numpy() & unread).any():
        row = int(differs.argmax())
        problem = f"{text.iloc[row]!r} may begin with the day or with the month"
        raise refusal(text, row, f"{problem}; write dates as 2024-01-31")
    if not readings:
        row = int(unread.argmax())
        problem = f"expected a number or a date, got {text.iloc[row]!r}"
        raise refusal(text, row, f"{problem}; write all dates as 2024-01-31 12:00:00")
    return readings[0]
