"""The formats of recorded series: arrays, `.npz`, tables, and the archives' `.ts`."""

import re
import sys
import zipfile
import zlib
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from xts_torch.core.batch import MASKS, Batch, Layout, require_match, standard
from xts_torch.core.errors import DefinitionError
from xts_torch.core.tensors import as_mask, as_tensor
from xts_torch.data.cells import (
    as_number,
    not_a_number,
    numbered_lines,
    require_size,
    require_unpacked_size,
    with_labels,
)
from xts_torch.data.delimited import read_table
from xts_torch.data.frames import read_frame
from xts_torch.data.layout import TableLayout
from xts_torch.data.recording import (
    Array,
    Recording,
    complete_series,
    end_to_end,
    float_type,
    lengths_before_nan,
)

_KEYS = ("x", "y", *MASKS, "length", "lengths")
# (time,value): a time may hold colons, and the value follows the last comma.
_STAMPED = re.compile(r"\([^()]*,([^(),]*)\)")
_PIECE = 2**20  # characters split at a time, so that a very long line takes little memory
TABLES = (".tsv", ".txt", ".csv", ".xlsx", ".parquet")
SUFFIXES = (".ts", ".npz", *TABLES)


def recording_of(
    given: Any, data_format: str | None, lengths: Any = None, name: str = "X"
) -> Recording:
    """Copy an array, or a list of series of any lengths."""
    if not len(given):
        raise DefinitionError("expected at least one series", (name,))
    if hasattr(given, "columns") and hasattr(given.iat[0, 0], "__len__"):
        given = _unnested(given, data_format)
    if not isinstance(given, list | tuple) and getattr(given, "dtype", None) != np.dtype(object):
        x = _floats(given, data_format, name)
        own = Batch.of(torch.from_numpy(x), lengths=lengths).lengths.numpy()
        return Recording.of(end_to_end(x, own), own)
    series = [_floats(as_tensor(one)[None], data_format, name)[0] for one in given]
    for row, one in enumerate(series):
        if len(one) != len(series[0]):
            raise DefinitionError(
                f"sample {row} has {len(one)} channel(s), and the first has {len(series[0])}. "
                "For series (T, C), pass data_format='channels_last'",
                (name,),
            )
    if lengths is not None:
        return recording_of(np.stack(series), "channels_first", lengths, name)
    return Recording.of(np.concatenate(series, 1), np.array([one.shape[1] for one in series]))


def _floats(given: Any, data_format: str | None, name: str) -> Array:
    x = standard(given, data_format, name).cpu()
    values = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    return values.astype(float_type([values.dtype]), copy=False)


def _unnested(frame: Any, data_format: str | None) -> list[Array]:
    """Read sktime's nested frames, which hold one channel of one series in each cell."""
    axis = int(Layout.named(data_format).channels_last)
    try:
        return [np.stack(list(row), axis) for row in frame.to_numpy()]
    except ValueError:
        raise DefinitionError(
            "expected an array (N, C, T), or a nested frame whose cells in a row are equally long. "
            "For a table with named columns, use RecordedTSDataset.from_frame"
        ) from None


def marks_of(given: Any, data_format: str | None, name: str, shape: tuple[int, ...]) -> Array:
    """Return a mask as `(N, C, T)`. It may lack channels, or be one of steps for all samples."""
    is_one = np.ndim(given[0]) == 0
    read = recording_of(as_tensor(given)[None] if is_one else given, data_format, None, name)
    mask = as_mask(read.cut(read.values, int(read.lengths.max())), name)
    mask = mask.expand(shape[0] if is_one else -1, shape[1] if mask.shape[1] == 1 else -1, -1)
    require_match(name, mask.shape, "the series", shape)
    return mask.numpy().copy()


def with_mask(
    recording: Recording, given: Any, data_format: str | None, name: str, n_steps: int
) -> Recording:
    """Give whole series a mask that is shaped like them, at `n_steps`."""
    if given is None:
        return recording
    mask = marks_of(given, data_format, name, (len(recording), len(recording.values), n_steps))
    return recording.changed(
        by_step={**recording.by_step, name: end_to_end(mask, recording.lengths)}
    )


def read_npz(
    path: Path, data_format: str | None, classes: Sequence[Any] | None
) -> tuple[Recording, int | None]:
    """Read `X`, and any of `y`, `mask`, `decoy_mask` and `lengths`. If padded, also return T."""
    require_unpacked_size(path, "an .npz archive; write it with numpy.savez")
    with np.load(path, allow_pickle=False) as archive:
        names = {name.casefold(): name for name in archive.files}
        if "x" not in names:
            raise DefinitionError(f"expected the arrays X and y, got {', '.join(archive.files)}")
        try:
            found: dict[str, Any] = {key: archive[names[key]] for key in _KEYS if key in names}
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DefinitionError(
                f"an array is damaged or holds Python objects, which are never loaded ({error}). "
                "Save numbers and plain text only; pad unequal series, and add their `lengths`"
            ) from None
    lengths = found.get("lengths", found.get("length"))
    recording = recording_of(found["x"], data_format, lengths)
    n_steps = padded_steps(found["x"], data_format)
    for name in MASKS:
        recording = with_mask(recording, found.get(name), data_format, name, n_steps)
    return with_labels(recording, found.get("y"), classes), None if lengths is None else n_steps


def padded_steps(given: Any, data_format: str | None) -> int:
    """Return the steps of an array of padded series."""
    return standard(as_tensor(given[0])[None], data_format, "X").shape[-1]


def _header(lines: Iterator[tuple[int, str]]) -> dict[str, list[str]]:
    tags: dict[str, list[str]] = {}
    for _, line in lines:
        tag, *words = line.split(maxsplit=100_000)
        if tag.casefold() == "@data":
            return tags
        if tag.startswith("@"):
            tags[tag[1:].casefold()] = words
    raise DefinitionError("expected the line @data before the cases")


def _flag(tags: dict[str, list[str]], name: str) -> bool | None:
    if not tags.get(name):
        return None
    if (word := tags[name][0].casefold()) not in ("true", "false"):
        raise DefinitionError(f"@{name}: expected true or false, got {word!r}")
    return word == "true"


def _count(tags: dict[str, list[str]], *names: str) -> int | None:
    given = next((tags[name][0] for name in names if tags.get(name)), "")
    return int(given) if given.isdecimal() else None


def _read_channel(values: "array[float]", line: str, start: int, end: int, number: int) -> int:
    """Append the numbers in `line[start:end]`, and return how many there were."""
    before = len(values)
    while start < end:
        stop = line.find(",", start + _PIECE, end)
        piece = line[start : end if stop < 0 else stop]
        fields = piece.split(",")
        start += len(piece) + 1
        if stop < 0 and not fields[-1].strip():  # a trailing separator
            fields.pop()
        try:
            values.fromlist(list(map(float, fields)))
        except ValueError:
            for field in fields:
                if (value := as_number(field)) is None:
                    raise DefinitionError(f"line {number}: {not_a_number(field)}") from None
                values.append(value)
    return len(values) - before


def _read_channels(values: "array[float]", line: str, end: int, number: int) -> list[int]:
    counts = []
    start = 0
    while (stop := line.find(":", start, end)) >= 0:
        counts.append(_read_channel(values, line, start, stop, number))
        start = stop + 1
    return [*counts, _read_channel(values, line, start, end, number)]


def _end(line: str, end: int, spare: str) -> int:
    """Return where `line[:end]` ends without its `spare` characters. Stripping would copy it."""
    while end and line[end - 1] in spare:
        end -= 1
    return end


def read_ts(path: Path, given: Sequence[Any] | None, missing: str) -> Recording:
    """Read a `.ts` file. `given` are the user's classes. Time stamps are dropped."""
    numbered = numbered_lines(path)
    tags = _header(numbered)
    classes = _flag(tags, "classlabel")
    targets = _flag(tags, "targetlabel")
    labelled = classes or targets or (classes is None and targets is None)
    n_channels = _count(tags, "dimensions", "dimension")
    equal = _flag(tags, "equallength")
    stamped = _flag(tags, "timestamps")
    declared_labels = tags.get("classlabel", [])[1:]
    values = array("d")
    lengths = array("q")
    lines = array("q")
    labels = []
    for number, line in numbered:
        if line[:80].lstrip().startswith(("#", "%")):
            continue
        line = _STAMPED.sub(r"\1", line) if "(" in line and stamped is not False else line
        end = _end(line, len(line), " \t\n:,")
        if labelled:
            colon = line.rfind(":", 0, end)
            label = line[colon + 1 : end].strip().strip("\"'") if colon >= 0 else ""
            if colon < 0 or ("," in label and label not in declared_labels):
                raise DefinitionError(
                    f"line {number}: expected a label after the last colon. Is the line cut short, "
                    "or has the label a decimal comma? Without labels, write @classLabel false"
                )
            labels.append(sys.intern(label))
            end = colon
        counts = _read_channels(values, line, end, number)
        n_channels = n_channels or len(counts)
        if len(counts) != n_channels or not min(counts):
            raise DefinitionError(
                f"line {number}: expected {n_channels} channel(s), got {np.count_nonzero(counts)}. "
                "Give every case all channels, with ? for each missing value"
            )
        expected = lengths[0] if equal and lengths else max(counts)
        if set(counts) != {expected}:
            raise DefinitionError(
                f"line {number}: expected {expected} steps in each channel, got {counts}. Write ? "
                "for a missing value; for cases of unequal length, @equalLength false"
            )
        lengths.append(counts[0])
        lines.append(number)
    if not lines:
        raise DefinitionError("there is no case after @data")

    flat = np.frombuffer(values, np.float64)
    steps = np.frombuffer(lengths, np.int64)
    declared = _count(tags, "serieslength")
    if declared and declared < steps[0] <= 2 * declared and not (flat[: steps[0]] % 1).any():
        raise DefinitionError(
            f"line {lines[0]}: {steps[0]} whole numbers, and @seriesLength is {declared}. Write "
            "decimal points, not commas; or correct that tag"
        )
    n_channels = n_channels or 1
    if not equal and steps.min() == steps.max():  # so the shorter cases may be padded with ?
        own = lengths_before_nan(x := flat.reshape(len(steps), n_channels, -1))
        steps = own if own.min() > 0 and own.max() == steps.max() else steps
        recording = Recording.of(end_to_end(x, steps), steps)
    else:
        cases = np.split(flat, steps.cumsum()[:-1] * n_channels)
        recording = Recording.of(np.hstack([case.reshape(n_channels, -1) for case in cases]), steps)

    def where(row: int) -> str:
        return f"line {lines[row]}"

    complete_series(recording, missing, where)
    wanted = [] if targets and given is None else given
    return with_labels(recording, labels or None, wanted, where, declared_labels)


def is_table(path: Path) -> bool:
    """Tell whether a file holds a table. The UCR archive of 2015 has no endings."""
    return path.suffix.casefold() in ("", *TABLES)


def read_file(
    path: Path,
    layout: TableLayout,
    classes: Sequence[Any] | None,
    missing: str,
    data_format: str | None = None,
    at_gaps: bool = False,
) -> tuple[Recording, int | None]:
    """Read a file by its ending. If it holds padded arrays, return their steps too."""
    require_size(path)
    suffix = path.suffix.casefold()
    if is_table(path):
        return read_frame(_table(path, layout), layout, classes, missing, at_gaps), None
    if suffix not in SUFFIXES:
        raise DefinitionError(f"expected a file that ends in one of {', '.join(SUFFIXES)}")
    if layout.model_dump(exclude_defaults=True).keys() - {"window", "stride"}:
        raise DefinitionError(
            f"a {suffix} file has no columns; of the keywords for tables it takes only window and "
            "stride"
        )
    if suffix == ".npz":
        return read_npz(path, data_format, classes)
    return read_ts(path, classes, missing), None


def _table(path: Path, layout: TableLayout) -> pd.DataFrame:
    suffix = path.suffix.casefold()
    try:
        if suffix == ".parquet":
            return pd.read_parquet(path).iloc[layout.skip_rows :]
        return read_table(path, layout)
    except ImportError:
        package = "openpyxl" if suffix == ".xlsx" else "pyarrow"
        raise DefinitionError(f"reading {suffix} needs {package}: pip install {package}") from None
