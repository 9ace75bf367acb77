"""Delimited text and Parquet as a frame, whose index holds each row's line in the file.

pandas reads the values. It fills a short row with NaN and counts no lines, so a first pass checks
the rows' widths and notes their lines.
"""

import csv
import io
import itertools
import re
import warnings
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.raw import MISSING, as_number, numbered_lines
from xts_torch.support.errors import DefinitionError

if TYPE_CHECKING:
    import pandas as pd

LABELS = ("label", "labels", "class", "target", "y")
_OPEN_QUOTE = re.compile(r'(^|[\t ,;])"([^"]|"")*$')
_ROW_NUMBERS = ("", "unnamed: 0", "index", "id")


@dataclass(frozen=True)
class _Table:
    """A file's rows; `separator` is None for white space."""

    path: Path
    separator: str | None
    skip: int

    @classmethod
    def open(cls, path: Path, skip: int) -> "_Table":
        first = next(cls(path, None, skip).rows(), None)
        if first is None:
            raise DefinitionError("the file is empty")
        unquoted = "".join(first[1].strip(" ").split('"')[::2])
        return cls(path, next((mark for mark in "\t;," if mark in unquoted), None), skip)

    def rows(self) -> Iterator[tuple[int, str]]:
        """Yield each row with its line. A spreadsheet saves a blank line as separators."""
        lines = itertools.dropwhile(
            lambda row: row[0] <= self.skip or row[1].startswith("# "), numbered_lines(self.path)
        )
        for number, line in lines:
            while line.count('"') % 2 and _OPEN_QUOTE.search(line) and (more := next(lines, None)):
                line += more[1]  # a quoted cell may hold a line break
            if line.strip(' \t\n,;"'):
                yield number, line.rstrip("\n")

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
        if self.fields(line)[0].strip().casefold() in ("total", "sum") and len(sizes) > 9:
            raise DefinitionError(f"line {number}: this looks like a row of totals; delete it")
        lines, cells, used = np.frombuffer(sizes, np.int64).reshape(-1, 3).T
        if (ragged := (used < used.max()) & (cells < cells.max())).any():
            row = int((used > used[0] if ragged[0] else ragged).argmax())
            raise DefinitionError(
                f"line {lines[row]}: {used[row]} fields, and the first row has {used[0]}. Give all "
                "rows the same, with NaN at the end of a shorter series, decimal points and not "
                "commas, and no title above them; skip_rows= passes over one"
            )
        return int(used.max()), lines

    def empty_rows(self, first: int, last: int) -> list[int]:
        """Return the lines between those two that hold separators and nothing else."""
        inner = ((k, line) for k, line in numbered_lines(self.path) if first < k < last)
        return [number for number, line in inner if not line.strip(' \t\n,;"')]

    def values(self, skip: int, width: int, text: Sequence[int]) -> "pd.DataFrame":
        """Read the rows after the first `skip`. The columns `text` stay as they are written."""
        import pandas as pd

        spellings = [spelling for word in MISSING for spelling in (word, word.upper(), "NaN")]
        missing: Any = {column: spellings for column in range(width) if column not in text}
        rows = (line for _, line in itertools.islice(self.rows(), skip, None))
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", pd.errors.DtypeWarning)  # text is reported later
            return pd.read_csv(
                _Joined(rows),
                sep=self.separator or r"\s+",
                header=None,
                usecols=range(width),
                converters=dict.fromkeys(text, str.strip),
                na_values=missing,
                keep_default_na=False,
                skipinitialspace=self.separator != "\t",
            )


class _Joined(io.TextIOBase):
    """Rows as a stream of text, so that the whole file is never held."""

    def __init__(self, rows: Iterator[str]) -> None:
        self.rows = rows

    def read(self, size: int | None = None, /) -> str:
        return "".join(f"{row}\n" for row in itertools.islice(self.rows, 256))


def _used(fields: Sequence[str]) -> int:
    """Count the fields up to the last that is not empty."""
    return next((k for k in range(len(fields), 0, -1) if fields[k - 1].strip()), 0)


def _is_header(first: list[str], second: list[str] | None) -> bool:
    """Tell a row of names, which may be the steps' numbers, from a case."""
    first = [field.strip() for field in first[: _used(first)]]
    if any(field.casefold() in LABELS for field in first[1:]) or first[0].casefold() in LABELS[:-1]:
        return True
    names = [as_number(field.replace(",", "").replace(" ", "")) is None for field in first[1:]]
    if names and all(names):
        return True
    if second is None:
        return False
    times = np.array([as_number(field) for field in first[1:]], float)
    unlike_labels = as_number(first[0]) is None and as_number(second[0]) is not None
    counts = any(first[1:] == list(map(str, range(k, k + len(first) - 1))) for k in (0, 1))
    if not counts:
        return unlike_labels and len(times) > 2 and np.allclose(np.diff(times), times[1] - times[0])
    fractions = any("." in field for field in second[1:]) and len(first) > 2
    return unlike_labels or (fractions and first[0] in ("0", "", "y")) or len(first) > 8


def _has_header(head: list[list[str]], layout: TableLayout) -> bool:
    if layout.header is not None:
        return layout.header
    named = [*(layout.channels or ()), *(layout.id or ()), layout.label, layout.time, layout.mask]
    if any(isinstance(name, str) and as_number(name) is None for name in named):
        return True
    if layout.channels is None:
        if layout.label is None and layout.id is None:
            return _is_header(head[0], head[1] if head[1:] else None)
        return _names_above(head) or _is_header(["", *head[0][1:-1]], head[-1])
    # Numbers are names if they count the columns, or if a column is asked for by one of them.
    first = [field.strip() for field in head[0][: _used(head[0])]]
    counts = any(first == list(map(str, range(k, k + len(first)))) for k in (0, 1))
    beyond = any(str(name) in first and int(name) >= len(first) for name in layout.channels)
    return counts or beyond or _names_above(head)


def _names_above(head: list[list[str]]) -> bool:
    """Tell whether the first row has text in a column where the next has a number."""
    pairs = zip(head[0], head[-1], strict=False)
    return any(as_number(above) is None and as_number(below) is not None for above, below in pairs)


def with_label(layout: TableLayout, names: Sequence[str]) -> TableLayout:
    """Find the label of a table with one series a row: by its name, or else the first column."""
    if layout.channels is not None or layout.label is not None:
        return layout
    folded, aside = [name.casefold() for name in names], layout.id or ()
    numbered = layout.id is None and folded[0] in _ROW_NUMBERS
    named = [k for k, name in enumerate(folded) if name in LABELS and k not in aside]
    if numbered and not named:
        raise DefinitionError(
            "the first column seems to number the rows; leave it out, or name the label's `label`"
        )
    first = next((k for k in range(len(names)) if k not in aside), 0)
    label = min(named, key=lambda k: folded[k] == "y", default=first)  # y may be a sensor's axis
    return layout.model_copy(update={"label": label} | ({"id": (0,)} if numbered else {}))


def read_text(path: Path, layout: TableLayout) -> tuple["pd.DataFrame", TableLayout]:
    """Return a file's rows, and the layout with its columns as positions."""
    table = _Table.open(path, layout.skip_rows)
    width, lines = table.measure()
    head = [table.fields(line) for _, line in itertools.islice(table.rows(), 2)]
    header = _has_header(head, layout)
    if len(lines) == header:
        raise DefinitionError("there is no row of numbers")
    names: list[Any] = [name.strip() for name in head[0][:width]] if header else []
    names += range(len(names), width)
    try:
        layout = with_label(layout.placed(names), list(map(str, names)))
    except DefinitionError as error:
        title = ". If the first row is a title, pass over it with skip_rows=" * (
            names.count("") > 1
        )
        raise DefinitionError(error.problem + title, error.place) from None
    text = [
        k for k in (layout.label, *(layout.id or ())) if k not in (None, *(layout.channels or ()))
    ]
    frame = table.values(header, width, text).set_axis(names, axis=1).set_axis(lines[header:])
    # Without a time to show the gap, a row of empty cells is a step whose values are missing.
    if (
        layout.channels
        and layout.time is None
        and layout.id is None
        and np.diff(lines).max(initial=1) > 1
    ):
        frame = frame.reindex(sorted([*frame.index, *table.empty_rows(*frame.index[[0, -1]])]))
    return frame.rename_axis("line"), layout


def read_parquet(path: Path, layout: TableLayout) -> tuple["pd.DataFrame", TableLayout]:
    """Return a file's rows, and the layout with its columns as positions."""
    import pandas as pd

    try:
        frame = with_named_index(pd.read_parquet(path), layout).iloc[layout.skip_rows :]
    except ImportError:
        raise DefinitionError("reading Parquet needs pyarrow: pip install pyarrow") from None
    return frame, with_label(layout.placed(list(frame)), list(map(str, frame)))


def with_named_index(frame: "pd.DataFrame", layout: TableLayout) -> "pd.DataFrame":
    """Add those levels of the index as columns that the layout names, such as a time."""
    named = (*(layout.id or ()), layout.time, layout.label)
    levels = [k for k in frame.index.names if isinstance(k, str) and k in named and k not in frame]
    return frame.assign(**{k: frame.index.get_level_values(k) for k in levels}).rename_axis(
        [None] * frame.index.nlevels
    )
