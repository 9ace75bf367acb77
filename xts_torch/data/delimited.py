"""Delimited text and Excel sheets as a frame, whose index holds each row's line in the file.

The first rows tell the separator, the header and the decimal mark. pandas then reads the values.
"""

import csv
import io
import itertools
import re
import warnings
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.core.errors import DefinitionError
from xts_torch.data.cells import (
    MISSING,
    as_number,
    has_decimal_comma,
    is_numeral,
    numbered_lines,
    require_unpacked_size,
)
from xts_torch.data.layout import LABELS, TableLayout

Line = tuple[int, str]
Row = list[str]

_N_FIRST = 200  # rows that are looked at
_OPEN_QUOTE = re.compile(r'(^|[\t ,;])"([^"]|"")*$')
_DATE = re.compile(r"\d[-/:.]\w+[-/:.]\d|\d:\d")
_MISSING = [*MISSING, *map(str.upper, MISSING), "NaN"]


def read_table(path: Path, layout: TableLayout) -> pd.DataFrame:
    """Read delimited text, or the first sheet of a workbook."""
    empty: list[int] = []
    lines = _rows(_lines(path), layout.skip_rows, empty)
    if not (first := list(itertools.islice(lines, _N_FIRST))):
        raise DefinitionError("the file is empty")
    named = (*layout.aside, *(layout.channels or ()))
    wanted = {k.strip().casefold() for k in named if isinstance(k, str) and not is_numeral(k)}
    separator, end = _marks([text for _, text in first], wanted)
    rows = [_cells(text.rstrip(end), separator) for _, text in first]
    top, is_named = _find_header(rows, layout, wanted)
    names: list[Any] = rows[top] if is_named else []
    start = top + 1 if is_named else top
    while is_named and start < min(top + 3, len(rows) - 1) and _holds_units(rows[start]):
        start += 1
    if start == len(rows):
        raise DefinitionError("there is no row of numbers")
    width = max(map(len, [names] if names and layout.channels else rows[top:]))
    names = [*names, *range(len(names), width)]
    text = _text_columns(layout.placed(names), names)
    cells = (cell for row in rows[start:] for k, cell in enumerate(row) if k not in text)
    decimal = "," if separator != "," and any(map(has_decimal_comma, cells)) else "."
    headings = {line.rstrip(end) for _, line in first[:start]}
    stream = _Stream(itertools.chain(first[start:], lines), separator, end, headings, width)
    absent: Any = {column: _MISSING for column in range(width) if column not in text}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # text is reported by its line
        frame = pd.read_csv(
            stream,
            sep=separator or r"\s+",
            names=range(width),
            usecols=range(width),
            decimal=decimal,
            dtype=dict.fromkeys(text, str),
            na_values=absent,
            keep_default_na=False,
            skipinitialspace=separator != "\t",
        )
    frame = frame.set_axis(names, axis=1).set_axis(np.frombuffer(stream.numbers, np.int64))
    if layout.channels and not layout.times and empty:  # each may be a missing step
        frame = frame.reindex(frame.index.union(empty))
    frame.index.name = "line"
    frame.attrs["decimal"] = decimal
    return frame


def _lines(path: Path) -> Iterator[Line]:
    if path.suffix.casefold() != ".xlsx":
        return numbered_lines(path, blank=" \n")
    require_unpacked_size(path, "an Excel workbook")
    sheet = pd.read_excel(path, header=None, dtype=object, keep_default_na=False, engine="openpyxl")
    return enumerate(io.StringIO(sheet.to_csv(sep="\t", header=False, index=False)), 1)


def _text_columns(layout: TableLayout, names: list[Any]) -> set[int]:
    """Return the columns of labels and ids, which stay as they were typed: "NA" may be an id."""
    labels = [layout.label]
    if layout.label is None and not layout.channels:
        labels = [k for k, name in enumerate(names) if str(name).casefold() in LABELS[:-1]] or [0]
    return {*labels, *(layout.id or ())} - {None, *(layout.channels or ())}


def _rows(numbered: Iterator[Line], skip: int, empty: list[int]) -> Iterator[Line]:
    """Yield the rows that hold anything. Note those of separators alone in `empty`."""
    lines = itertools.dropwhile(lambda row: row[0] <= skip or row[1].startswith("# "), numbered)
    for number, line in lines:
        while line.count('"') % 2 and _OPEN_QUOTE.search(line) and (more := next(lines, None)):
            line += more[1]  # a quoted cell may hold a line break
        if line.strip(' \t\n,;"'):
            yield number, line.rstrip(" \n")
        else:
            empty.append(number)


def _marks(lines: list[str], wanted: set[str]) -> tuple[str | None, str]:
    """Return the separator, with None for spaces, and any other mark that ends the lines."""
    bare = [
        "".join(line.split('"')[::2]) + ("_" if line.endswith('"') else "") for line in lines[-20:]
    ]

    def is_usual(mark: str) -> bool:
        return sum(mark in line.rstrip(";,") for line in bare) > len(bare) / 2

    def numeric_share(mark: str | None) -> float:
        return float(np.mean([is_numeral(cell) for cell in _cells(lines[-1].rstrip(";,"), mark)]))

    separator = next((mark for mark in "\t;," if is_usual(mark)), None)
    if separator == "," and is_usual(" ") and numeric_share(None) > numeric_share(","):
        headers = (set(_cells(line.casefold(), ",")) for line in lines if "," in line)
        separator = "," if any(wanted & cells for cells in headers) else None  # or they are decimal
    others = [mark for mark in ";," if mark != separator and any(k.endswith(mark) for k in bare)]
    return separator, "".join(others)


def _split(line: str, separator: str | None) -> Row:
    if '"' not in line:
        return line.split(separator)
    line = (line if separator else line.strip()).replace("\n", " ")
    return next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))


def _cells(line: str, separator: str | None) -> Row:
    """Return a row's cells, up to the last that is not empty."""
    cells = [cell.strip() for cell in _split(line, separator)]
    while len(cells) > 1 and not cells[-1]:
        cells.pop()
    return cells


def _holds_units(row: Row) -> bool:
    filled = [cell for cell in row if cell.casefold() not in MISSING and cell != "1"]
    return bool(filled) and not any(is_numeral(cell) or _DATE.search(cell) for cell in filled)


def _find_header(rows: list[Row], layout: TableLayout, wanted: set[str]) -> tuple[int, bool]:
    """Return the first row below any title, and whether it names the columns."""
    found = [len(wanted.intersection(map(str.casefold, row))) for row in rows]
    if max(found) and layout.header is not False:
        return found.index(max(found)), True
    width = int(np.median([len(row) for row in rows[-20:]]) + 0.5)
    full = next(k for k, row in enumerate(rows) if len(row) >= width)
    # A title is short, and so is a short series. Only the second has numbers all through.
    is_title = [len(row) == 1 or not all(map(is_numeral, row[1:])) for row in rows[:full]]
    if layout.header is None and not wanted and _is_header(rows[full], rows[full + 1 :], layout):
        return full, True
    top = max((k + 1 for k, title in enumerate(is_title) if title), default=0)
    return top, bool(wanted) if layout.header is None else layout.header


def _is_header(first: Row, below: list[Row], layout: TableLayout) -> bool:
    """Tell a row of names, which may be the steps' numbers or times, from a row of data."""
    every = range(len(first))
    positions = [k for k in (*layout.aside, *(layout.channels or ())) if str(k) in first]
    if any(int(k) >= len(first) for k in positions if str(k).isdecimal()):
        return True
    stated = layout.placed(list(every))
    aside = stated.aside or {0}
    steps = list(stated.channels or (k for k in every if k not in aside))
    if any(cell.casefold() in LABELS[:-1] for cell in first) or not any(
        is_numeral(first[k]) for k in steps
    ):
        return bool(steps)
    below = [row for row in below if len(row) == len(first)]
    if not below or not _rises(
        first, every if stated.channels and all(map(is_numeral, first)) else steps
    ):
        return False
    counts = any(
        [first[k] for k in steps] == [str(n + k) for n in range(len(steps))] for k in (0, 1)
    )
    counts = first == [*map(str, every)] or (counts and not stated.channels)
    others_rise = any(_rises(row, steps) for row in below)
    if counts and not others_rise and any(not row[k].isdecimal() for row in below for k in steps):
        return True
    lone = [
        k
        for k in aside
        if k < len(first) and not is_numeral(first[k]) and first[k] not in {row[k] for row in below}
    ]
    if not lone or stated.channels:
        return False
    if not others_rise or any(all(is_numeral(row[k]) for row in below) for k in lone):
        return True
    raise DefinitionError("the first row may be a header or a series. Pass header=True or False")


def _rises(row: Row, columns: Iterable[int]) -> bool:
    values = np.array([as_number(row[k].replace(",", ".")) for k in columns], float)
    return len(values) > 2 and bool((np.diff(values) > 0).all())


class _Stream(io.TextIOBase):
    """Rows as text for pandas, which counts no lines and would fill up a row that is cut short."""

    def __init__(
        self, lines: Iterator[Line], separator: str | None, end: str, skipped: set[str], width: int
    ) -> None:
        self.numbers = array("q")
        self._rows = self._checked(lines, separator, end, skipped, width)

    def read(self, size: int | None = None, /) -> str:
        return "".join(itertools.islice(self._rows, 256))

    def _checked(
        self, lines: Iterator[Line], separator: str | None, end: str, skipped: set[str], width: int
    ) -> Iterator[str]:
        for number, line in lines:
            if (line := line.rstrip(end)) in skipped:
                continue
            is_plain = separator and '"' not in line
            count = line.count(separator or "") + 1 if is_plain else len(_split(line, separator))
            if count < width or (count > width and len(_cells(line, separator)) > width):
                raise DefinitionError(
                    f"line {number}: {count} cells, and the table has {width} columns. Give every "
                    "row as many, with NaN at the end of a shorter series. Between commas, write "
                    "decimal points"
                )
            self.numbers.append(number)
            yield f"{line}\n"
        if len(self.numbers) > 3 and _cells(line, separator)[0].casefold() in ("total", "sum"):
            raise DefinitionError(f"line {number}: this looks like a row of totals; delete it")
