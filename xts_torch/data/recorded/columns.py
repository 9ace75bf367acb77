"""A frame's columns as numbers, ids and labels. Errors name the line, the column and the cure."""

import re
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.recorded.labels import encode, require_one_spelling
from xts_torch.data.recorded.recording import Array
from xts_torch.data.recorded.text import MISSING, not_a_number

if TYPE_CHECKING:
    Cells = pd.Series[Any]

_COMMA = r"[-+]?(\d{1,3}(\.\d{3})+|\d*),\d+([eE][-+]?\d+)?"
_EITHER = r"[-+]?[1-9]\d{0,2},\d{3}"  # a decimal comma, or a mark for thousands


def has_decimal_comma(cell: str) -> bool:
    """Tell whether a cell is a number with a comma that can mean only one thing."""
    return bool(re.fullmatch(_COMMA, cell)) and not re.fullmatch(_EITHER, cell)


def place(column: "Cells", position: int) -> str:
    """Name a cell by its line in a file, or by its row in a frame."""
    unit = "line" if column.index.name == "line" else "row"
    return f"{unit} {column.index[position]}, column {plain(column.name)!r}"


def require(column: "Cells", wrong: Any, problem: str) -> None:
    """Refuse the first cell that is `wrong`. In `problem`, {} stands for its content."""
    if (wrong := np.asarray(wrong)).any():
        row = int(wrong.argmax())
        content = repr(str(column.iloc[row])[:40])
        raise DefinitionError(f"{place(column, row)}: {problem.replace('{}', content)}")


def numbers(column: "Cells", dtype: Any = np.float64) -> Array:
    """Return a column's values, with NaN where one is missing."""
    if column.dtype.kind in "biuf":
        return column.to_numpy(dtype, na_value=np.nan)
    text = column.astype(str).where(column.notna(), "").str.strip(" \t\"'")
    text = text.str.normalize("NFKC").str.replace("\N{MINUS SIGN}", "-")
    text = text.str.replace(r"(\d) (\d{3})\b", r"\1\2", regex=True)
    was_text = np.array([isinstance(v, str) for v in column]) if column.dtype == object else True
    commas, either = (text.str.fullmatch(pattern) for pattern in (_COMMA, _EITHER))
    is_decimal = column.attrs.get("decimal") == "," or (commas & ~either).any()
    mark, other = (r"\.", ",") if is_decimal else (",", r"\.")
    grouped = was_text & text.str.fullmatch(rf"[-+]?[1-9]\d{{0,2}}({mark}\d{{3}})+({other}\d*)?")
    # Such as 1,234 and 1.234: a second mark in any cell shows that the first is for thousands.
    pointed = text.str.contains(".", regex=False) & ~grouped & was_text
    has_points = bool(is_decimal and pointed.any())
    if not is_decimal and not (grouped & ~either).any():
        problem = "{} may have a decimal comma or a mark for thousands; write 1.234 or 1234"
        require(column, either, problem)
    text = text.where(~grouped | has_points, text.str.replace(mark, "", regex=True))
    text = text.str.replace(",", ".") if is_decimal else text
    values = pd.to_numeric(text, errors="coerce").to_numpy(dtype, na_value=np.nan)
    wrong = np.isnan(values) & ~text.str.casefold().isin(MISSING)
    require(column, wrong, not_a_number("{}").replace("'{}'", "{}"))
    return values


def series_numbers(frame: pd.DataFrame, ids: Sequence[int]) -> Array:
    """Number each row's series, in the order in which they first appear."""
    series: Array = np.zeros(len(frame), np.int8)
    for column in (frame.iloc[:, position] for position in ids):
        codes, distinct = pd.factorize(column)
        merged, spellings = pd.factorize(distinct.astype(str).str.strip())
        absent = np.append(spellings[merged] == "", True)[codes]
        require(column, absent, "the id is missing; add it, or drop the row")
        codes = merged[codes] if len(spellings) < len(distinct) else codes
        series = (
            pd.factorize(series * np.int64(len(distinct)) + codes)[0] if series.any() else codes
        )
    return series


def labels(column: "Cells", classes: Sequence[Any] | None) -> tuple[Array, Names]:
    """Return each row's position among the classes, or its real target."""
    if classes is None and getattr(column.dtype, "ordered", False):
        classes = list(column.cat.categories)
    codes, found = pd.factorize(column, use_na_sentinel=False, size_hint=1000)
    distinct = pd.Series(found)
    distinct.attrs = column.attrs
    spelled: Array = distinct.astype(object).where(distinct.notna(), np.nan).to_numpy()
    with suppress(DefinitionError):  # they are names
        if (np.nan_to_num(values := numbers(distinct)) % 1).any():
            spelled = values
    y, names = encode(codes, spelled, classes, partial(place, column))
    if classes is None:
        require_one_spelling(y, names, partial(place, column))
    return y, names
