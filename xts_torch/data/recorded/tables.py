"""Delimited text: UCR's tables with a case a row, and recordings with time down the rows.

pandas reads the values. It fills a short row with NaN and counts no lines, so a first pass checks
the rows' widths and notes their lines.
"""

import csv
import io
import itertools
import sys
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xts_torch.data.recorded.raw import MISSING, RawSeries, as_number, not_a_number, numbered_lines
from xts_torch.support.errors import DefinitionError, choose

_LABELS = ("label", "labels", "class", "target", "y")
_ROW_NUMBERS = ("", "unnamed: 0", "index", "id")
_CELLS = 2**20  # handed to pandas at a time


@dataclass(frozen=True)
class _Table:
    """A file's rows; `separator` is None for white space."""

    path: Path
    separator: str | None

    @classmethod
    def open(cls, path: Path) -> "_Table":
        first = next(cls(path, None).rows(), None)
        if first is None:
            raise DefinitionError("the file is empty")
        unquoted = "".join(first[1].strip(" ").split('"')[::2])
        return cls(path, next((mark for mark in "\t;," if mark in unquoted), None))

    def rows(self) -> Iterator[tuple[int, str]]:
        """Yield each row with its line. A spreadsheet saves a blank line as separators."""
        lines = itertools.dropwhile(lambda row: row[1].startswith("# "), numbered_lines(self.path))
        return ((number, line.rstrip("\n")) for number, line in lines if line.strip(' \t\n,;"'))

    def fields(self, line: str) -> list[str]:
        if '"' not in line:
            return line.split(self.separator)
        line = line if self.separator else line.strip()
        return next(csv.reader([line], delimiter=self.separator or " ", skipinitialspace=True))

    def measure(self) -> tuple[int, NDArray[np.int64]]:
        """Return the number of columns and each row's line; raise if a row is ragged.

        Separators at a row's end do not count, and empty cells may pad a row to the full width.
        """
        sizes = array("q")
        for number, line in self.rows():
            if self.separator and '"' not in line:
                texts = (line, line.rstrip(f" {self.separator}"))
                sizes.extend([number, *(text.count(self.separator) + 1 for text in texts)])
            else:
                sizes.extend([number, len(fields := self.fields(line)), _used(fields)])
        if self._field(line, 0).casefold() in ("total", "sum") and len(sizes) > 9:
            raise DefinitionError(f"line {number}: this looks like a row of totals; delete it")
        lines, cells, used = np.frombuffer(sizes, np.int64).reshape(-1, 3).T
        if (ragged := (used < used.max()) & (cells < cells.max())).any():
            row = int((used > used[0] if ragged[0] else ragged).argmax())
            raise DefinitionError(
                f"line {lines[row]}: {used[row]} fields, and the first row has {used[0]}. Give all "
                "rows the same, with NaN at the end of a shorter series, decimal points and not "
                "commas, and no title above them"
            )
        return int(used.max()), lines

    def read(
        self, n: int, skip: int, columns: list[int], label: int | None = None
    ) -> tuple[Any, Any]:
        """Return the `columns` and the labels of the `n` rows after the first `skip`."""
        if not n:
            raise DefinitionError("there is no row of numbers")
        values, labels = np.empty((n, len(columns)), np.float32), []
        width = len(self.fields(next(self.rows())[1]))
        rows, size = itertools.islice(self.rows(), skip, None), max(1, _CELLS // max(width, 10))
        for first in range(0, n, size):
            block = list(itertools.islice(rows, size))
            values[first : first + size] = self._numbers(block, columns)
            if label is not None:
                labels += [sys.intern(self._field(line, label)) for _, line in block]
        return values, labels

    def _field(self, line: str, column: int) -> str:
        fields = self.fields(line) if '"' in line else line.split(self.separator, column + 1)
        return fields[column].strip()

    def _numbers(self, block: list[tuple[int, str]], columns: list[int]) -> NDArray[np.float32]:
        import pandas as pd

        missing = [spelling for word in MISSING for spelling in (word, word.upper(), "NaN")]
        try:
            frame = pd.read_csv(
                io.StringIO("\n".join(line for _, line in block)),
                sep=self.separator or r"\s+",
                header=None,
                usecols=columns,
                dtype=np.float64,
                na_values=missing,
                skipinitialspace=self.separator != "\t",
                low_memory=False,
            )
            return frame[columns].to_numpy(np.float32)
        except ValueError:  # find the field, or read the rare spelling that pandas lacks
            return np.array([self._slowly(number, line, columns) for number, line in block])

    def _slowly(self, number: int, line: str, columns: list[int]) -> list[float]:
        fields, values = self.fields(line), []
        for column in columns:
            if (value := as_number(fields[column])) is None:
                raise not_a_number(number, fields[column])
            values.append(value)
        return values


def _used(fields: Sequence[str]) -> int:
    """Count the fields up to the last that is not empty."""
    return next((k for k in range(len(fields), 0, -1) if fields[k - 1].strip()), 0)


def _is_header(first: list[str], second: list[str] | None) -> bool:
    """Tell a row of names, which may be the steps' numbers, from a case."""
    first = [field.strip() for field in first[: _used(first)]]
    if (
        any(field.casefold() in _LABELS for field in first[1:])
        or first[0].casefold() in _LABELS[:-1]
    ):
        return True
    names = [as_number(field.replace(",", "").replace(" ", "")) is None for field in first[1:]]
    if names and all(names):
        return True
    counts = any(first[1:] == list(map(str, range(k, k + len(first) - 1))) for k in (0, 1))
    if not counts or second is None:
        return False
    unlike_labels = as_number(first[0]) is None and as_number(second[0]) is not None
    fractions = any("." in field for field in second[1:]) and len(first) > 2
    return unlike_labels or (fractions and first[0] in ("0", "", "y")) or len(first) > 8


def read_ucr(path: Path, data_format: str | None) -> RawSeries:
    """Read a case from each row: its label, then its steps. NaN at a row's end is padding."""
    table = _Table.open(path)
    width, lines = table.measure()
    head = [table.fields(line) for _, line in itertools.islice(table.rows(), 2)]
    header = _is_header(head[0], head[1] if head[1:] else None)
    names = [name.strip().casefold() for name in head[0][: _used(head[0])]] if header else []
    label = next((k for k, name in enumerate(names) if name in _LABELS), 0)
    numbered = bool(names) and names[0] in _ROW_NUMBERS
    if numbered and not label:
        raise DefinitionError(
            "the first column seems to number the rows; leave it out, or name the label's `label`"
        )
    steps = [k for k in range(numbered, width) if k != label]
    if not steps:
        raise DefinitionError("expected a label and then a series in each row")
    lines = lines[header:]
    x, labels = table.read(len(lines), header, steps, label)
    lengths = np.concatenate(
        [_without_padding(part) for part in np.array_split(x, x.size // _CELLS + 1)]
    )
    if not lengths.all():
        raise DefinitionError(f"line {lines[int(lengths.argmin())]}: the row has no value")
    unequal = lengths.min() < lengths.max()
    return RawSeries(x[:, None, : lengths.max()], labels, lengths if unequal else None, lines)


def _without_padding(rows: NDArray[np.float32]) -> NDArray[np.int64]:
    present = ~np.isnan(rows)
    return np.where(present.any(1), rows.shape[1] - present[:, ::-1].argmax(1), 0)


def read_columns(path: Path, columns: Sequence[str]) -> RawSeries:
    """Read one recording, with time down the rows, from the columns that the header names."""
    table = _Table.open(path)
    names = [name.strip() for name in table.fields(next(table.rows())[1])]
    chosen = [choose("column", name, names) for name in columns]
    if twice := [name for name in chosen if names.count(name) > 1]:
        raise DefinitionError(f"the header has the column {twice[0]!r} twice; rename one")
    lines = table.measure()[1][1:]
    values, _ = table.read(len(lines), 1, [names.index(name) for name in chosen])
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        raise DefinitionError(
            f"line {lines[row]}: {chosen[column]} is missing or infinite; fill it in, or cut the "
            "recording there"
        )
    return RawSeries(values.T[None])
