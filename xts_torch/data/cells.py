"""Users' cells as numbers, ids and labels. Errors name the line."""

import dataclasses
import hashlib
import math
import re
import reprlib
import unicodedata
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

from xts_torch.core.errors import DefinitionError, TooLargeError
from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.recording import Array, Recording

MAX_BYTES = 16 * 2**30
MISSING = ("", "?", "nan", "na", "n/a", "#n/a", "null")
_NO_LABEL = ("na", "n/a", "#n/a", "null")  # beside NaN, ? and an empty cell
_UNSCORED = (-1, -100)  # as losses ignore them
Label = int | float | str
# Which steps may lack a label: `none`, those marked with a `negative` number, or `any`.
Unlabelled = Literal["none", "negative", "any"]
if TYPE_CHECKING:
    Cells = pd.Series[Any]

_COMMA = r"[-+]?(\d{1,3}(\.\d{3})+|\d*),\d+([eE][-+]?\d+)?"
_EITHER = r"[-+]?[1-9]\d{0,2},\d{3}"  # a decimal comma, or a mark for thousands


def require_size(path: Path, n_bytes: int | None = None) -> None:
    """Refuse a file past the limit before reading any of it."""
    size = path.stat().st_size if n_bytes is None else n_bytes
    if size > MAX_BYTES:
        problem = f"{size / 2**30:,.1f} GiB is over the limit of {MAX_BYTES // 2**30} GiB"
        raise TooLargeError(f"{problem}; split the file", file=str(path))


def require_unpacked_size(path: Path, kind: str) -> None:
    """Do the same for what a zip file unpacks to. Errors call it a `kind`."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
    except zipfile.BadZipFile:
        raise DefinitionError(f"not {kind}") from None


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    require_size(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def numbered_lines(path: Path, blank: str | None = None) -> Iterator[tuple[int, str]]:
    """Yield the lines that hold more than `blank` characters, with their ends, counted from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(4096):
                raise UnicodeError
            file.seek(0)
            for number, line in enumerate(file, 1):
                if not line.isspace() or line.strip(blank):
                    yield number, line
    except UnicodeError:
        raise DefinitionError("not UTF-8 text; save it as UTF-8") from None


def as_number(text: str) -> float | None:
    """Return a cell's value: NaN if it is missing, and None if it is no number."""
    bare = text.strip().strip("\"'")
    if bare.casefold() in MISSING:
        return math.nan
    try:
        return None if "_" in bare else float(bare)
    except ValueError:
        return None


def is_numeral(text: str) -> bool:
    """Tell whether a cell holds a number with any marks, or stands for a missing one."""
    text = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").strip("()")
    marked = r"[-+]?(\d{1,3}( \d{3})+([.,]\d+)?|[\d.,]*\d)([eE][-+]?\d+)?"
    return as_number(text) is not None or bool(re.fullmatch(marked, text))


def not_a_number(text: str) -> str:
    """Say what is wrong with a cell that should be a number."""
    return f"expected a number, got {reprlib.repr(text.strip())}; write a missing value as NaN"


class ClassList(list[Any]):
    """A dataset's `classes`. Passed on as `classes=`, their order does not name an anomaly."""

    ranks: Sequence[int] = ()

    def __reduce__(self) -> Any:
        return list, (list(self),)  # so that a user's checkpoint needs none of our types


def as_label(given: Any) -> Label:
    """Spell a label one way, so that `2`, `"2"` and `2.0e+00` are the same class."""
    value = plain(given)
    value = value.decode() if isinstance(value, bytes) else value
    value = unicodedata.normalize("NFKC", value) if isinstance(value, str) else value
    number = as_number(value) if isinstance(value, str) else value
    if isinstance(value, str) and (number is None or (math.isnan(number) and value.strip())):
        return value.strip() if value.strip().casefold() not in ("nan", "?") else math.nan
    if not isinstance(number, int | float):
        return math.nan if number is None else str(number)
    return int(number) if math.isfinite(number) and number == int(number) else number


def braces(labels: Sequence[Any]) -> str:
    """List the first labels, for an error."""
    return ", ".join(map(str, labels[:20]))


def encode(
    codes: Array,
    distinct: Array,
    classes: Sequence[Any] | None,
    where: Callable[[int], str],
    declared: Sequence[str] | None = None,
    unlabelled: Unlabelled = "none",
) -> tuple[Array, Names]:
    """Return the labels `distinct[codes]` as positions in the classes, or as real targets.

    A step without a label gets -1.

    Args:
        classes: Those that the user gave. An empty list means real targets.
        declared: Those that a file's header lists. None says that the labels were not typed.
    """
    is_real = distinct.dtype.kind == "f" and np.isfinite(distinct).all() and (distinct % 1).any()
    if is_real and not declared and (classes is None or not len(classes)):
        return distinct.astype(np.float32)[codes], Names()
    stated = {
        str(as_label(k)).casefold() for k in ((declared or ()) if classes is None else classes)
    }
    labels = [as_label(label) for label in distinct]
    labels = [math.nan if str(k).casefold() in set(_NO_LABEL) - stated else k for k in labels]
    has_classes = classes is None or len(classes) > 0
    if has_classes and (absent := _absent(labels, stated, unlabelled)).any():
        rows = np.flatnonzero(~absent[codes])
        known = (~absent).cumsum()[codes[rows]] - 1
        own, names = encode(known, distinct[~absent], classes, lambda k: where(rows[k]), declared)
        y = np.full(len(codes), -1, own.dtype)
        y[rows] = own
        return y, names

    def require(holds: Callable[[Any], bool], problem: str) -> None:
        if wrong := [k for k, label in enumerate(labels) if not holds(label)]:
            row = int(np.isin(codes, wrong).argmax())
            raise DefinitionError(f"{where(row)}: the label {labels[codes[row]]!r} {problem}")

    if lacking := [
        k for k, v in enumerate(labels) if not isinstance(v, str) and not math.isfinite(v)
    ]:
        row = int(np.isin(codes, lacking).argmax())
        raise DefinitionError(
            f"{where(row)}: the label {plain(distinct[codes[row]])!r} stands for a missing one. "
            "Add it, or drop the row. If it is the name of a class, list the classes in classes="
        )
    numeric = not any(isinstance(label, str) for label in labels)
    fractional = numeric and not declared and any(isinstance(v, float) for v in labels)
    if fractional if classes is None else not len(classes):
        require(lambda v: not isinstance(v, str), "is no number, and classes=[] asks for targets")
        return np.array(labels, np.float32)[codes], Names()

    listed = [as_label(label) for label in ((declared or ()) if classes is None else classes)]
    if len(known := set(listed)) < len(listed) and classes is not None:
        raise DefinitionError("a class is listed twice", ("classes",))
    folded = {str(label).casefold(): label for label in listed}
    labels = [v if v in known else folded.get(str(v).casefold(), v) for v in labels]
    if listed:
        source = "those of @classLabel" if classes is None else "the classes"
        require(known.__contains__, f"is not among {source}, {braces(listed)}. Correct or add it")
    else:
        require(lambda v: not re.fullmatch(_COMMA, str(v)), "has a comma; write decimal points")
    if not listed and declared is not None:
        usual = _usual_spellings(labels, np.bincount(codes, minlength=len(labels)))
        cure = "spell them alike, or list the classes in classes="
        require(
            usual.__contains__,
            f"differs from another in letter case alone, or in a full stop; {cure}",
        )
        labels = [usual[label] for label in labels]
    found = sorted(set(labels), key=None if numeric else str) if classes is None else listed
    places = {label: place for place, label in enumerate(found)}
    y = np.array([places[label] for label in labels], np.min_scalar_type(-len(found)))[codes]
    ranks = _ranks(found, y) if classes is None else getattr(classes, "ranks", range(len(found)))
    return y, Names(found, ranks=list(ranks))


def _absent(labels: list[Label], stated: set[str], unlabelled: Unlabelled) -> Array:
    """Tell which of the distinct labels say that a step has no class."""
    is_nan = [isinstance(k, float) and math.isnan(k) for k in labels]
    is_marked = [k in _UNSCORED and str(k) not in stated for k in labels]
    others = [k for k, a, b in zip(labels, is_nan, is_marked, strict=True) if not (a or b)]
    if unlabelled == "none" or not others or any(isinstance(k, float) for k in others):
        return np.zeros(len(labels), bool)
    # Two classes -1 and 1 stay classes.
    counts_from_0 = all(isinstance(k, int) and k >= 0 for k in others) and 0 in others
    is_no_class = np.array([counts_from_0 or bool(stated) or k == -100 for k in labels])
    return np.asarray((is_marked & is_no_class) | (np.array(is_nan) & (unlabelled == "any")))


def _usual_spellings(labels: list[Label], counts: Array) -> dict[Label, Label]:
    """Map each label to its commonest spelling in any letter case, unless that leaves doubt.

    It does if two are equally common, and in a short label: "a" and "A" may well be two classes.
    """
    totals = Counter[Label]()
    usual: dict[str, Label] = {}
    found = {}
    for label, count in zip(labels, counts.tolist(), strict=True):
        totals[label] += count
    for label, count in totals.most_common():
        first = usual.setdefault(str(label).casefold().removesuffix("."), label)
        if label == first or (len(str(label)) > 2 and count < totals[first]):
            found[label] = first
    return found


def _ranks(classes: list[Label], y: Array) -> list[int]:
    """Rank classes from normal to anomalous: 0 and 1 as they are, and others by their rarity."""
    if {str(label).casefold() for label in classes} in ({"0", "1"}, {"false", "true"}):
        return [0, 1]
    counts = sum(
        np.bincount(y[k : k + 2**16], minlength=len(classes)) for k in range(0, len(y), 2**16)
    )
    return [*map(int, np.unique(-counts, return_inverse=True)[1])]


def with_labels(
    recording: Recording,
    given: Any,
    classes: Sequence[Any] | None,
    where: Callable[[int], str] = "sample {}".format,
    declared: Sequence[str] | None = None,
) -> Recording:
    """Give whole series a label each, a label for each step, or a forecast's targets."""
    if given is None:
        return recording
    if classes is None and getattr(getattr(given, "dtype", None), "ordered", False):
        classes = list(given.dtype.categories)
    values = [*map(plain, given)] if isinstance(given, list | tuple) else plain(given)
    labels = np.asarray(values, dtype=object)
    n = len(recording)
    if labels.ndim not in (1, 2) or len(labels) != n:
        raise DefinitionError(f"expected a label for each of {n} series, got {labels.shape}")
    width = labels.size // n
    n_steps = recording.lengths.max()
    if classes is None and 1 < width < n_steps:
        classes = []
    numbers: dict[Any, int] = {}
    codes = np.array([numbers.setdefault(label, len(numbers)) for label in labels.ravel()])
    distinct = np.fromiter(numbers, object, len(numbers))
    y, names = encode(
        codes,
        distinct,
        classes,
        lambda k: where(k // width),
        declared,
        "any" if width > 1 else "none",
    )
    names = dataclasses.replace(recording.names, classes=names.classes, ranks=names.ranks)
    if width == 1 or not names.classes:
        return recording.changed(
            by_sample={"y": y.reshape(n, width) if width > 1 else y}, names=names
        )
    if width < n_steps:
        raise DefinitionError(f"expected a label for each of {n_steps} steps, got {width}")
    steps = y.reshape(n, width)[np.arange(width) < recording.lengths[:, None]]
    return recording.changed(by_step={**recording.by_step, "y": steps}, names=names)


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
    text = text.str.replace(r"^\(([\d.,]+)\)$", r"-\1", regex=True)  # as accountants write it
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


def labels(
    column: "Cells", classes: Sequence[Any] | None, unlabelled: Unlabelled = "none"
) -> tuple[Array, Names]:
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
    return encode(codes, spelled, classes, partial(place, column), (), unlabelled)
