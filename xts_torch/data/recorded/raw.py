"""What every reader returns, and what they share."""

import hashlib
import re
import reprlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.batch import Layout, standard
from xts_torch.support.devices import require_memory
from xts_torch.support.errors import DefinitionError, TooLargeError
from xts_torch.support.names import Names
from xts_torch.support.tensors import as_tensor

MAX_BYTES = 16 * 2**30
MISSING = ("", "?", "nan", "na", "n/a", "#n/a", "null")

_DECIMAL_COMMA = re.compile(r"\d,\d|\d\s+-?\d")


@dataclass(frozen=True)
class RawSeries:
    """Series as they were given.

    Attributes:
        x: `(N, C, T)`; NaN where a value is missing, and anything past a series' length.
        labels: Numbers or text; None if there are none.
        lengths: None if all are T.
        lines: Where each case stands in its file, or its row in a frame if `unit` says so.
        regression: Whether the file says that its labels are targets.
        declared: The labels that the file's header lists.
    """

    x: NDArray[Any]
    labels: Any = None
    lengths: Any = None
    lines: Any = None
    mask: Any = None
    decoy_mask: Any = None
    regression: bool = False
    declared: Sequence[str] = ()
    unit: str = "line"
    names: Names = Names()  # noqa: RUF009

    def where(self, row: int) -> str:
        return f"sample {row}" if self.lines is None else f"{self.unit} {self.lines[row]}"


def require_size(path: Path, n_bytes: int | None = None) -> None:
    """Refuse a file past the limit before reading any of it."""
    size = path.stat().st_size if n_bytes is None else n_bytes
    if size > MAX_BYTES:
        raise TooLargeError(
            f"{size / 2**30:,.1f} GiB is over the limit of {MAX_BYTES // 2**30} GiB; split the "
            "file",
            file=str(path),
        )


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    require_size(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their ends, counted from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(4096):
                raise UnicodeError
            file.seek(0)
            yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    except UnicodeError:
        raise DefinitionError("not UTF-8 text; save it as UTF-8") from None


def as_number(text: str) -> float | None:
    """Return a field's value: NaN if it is missing, and None if it is no number."""
    bare = text.strip().strip("\"'")
    if bare.casefold() in MISSING:
        return np.nan
    try:
        return None if "_" in bare else float(bare)
    except ValueError:
        return None


def not_a_number(text: str) -> str:
    """Say what is wrong with a field that should be a number."""
    cure = (
        "write decimal points, not commas, and no thousands separators"
        if _DECIMAL_COMMA.search(text)
        else "write a missing value as NaN"
    )
    return f"expected a number, got {reprlib.repr(text.strip())}; {cure}"


def pad(flat: NDArray[Any], n_channels: int, lengths: NDArray[Any]) -> NDArray[Any]:
    """Return `(N, C, longest)` from series `(C, length)` that lie end to end."""
    shape = (len(lengths), n_channels, int(lengths.max()))
    if lengths.min() == shape[2]:
        return flat.reshape(shape)
    padded = _room_for(shape, flat.dtype)
    for row, series in zip(padded, np.split(flat, lengths.cumsum()[:-1] * n_channels), strict=True):
        row[:, : len(series) // n_channels] = series.reshape(n_channels, -1)
    return padded


def pad_steps(steps: NDArray[Any], lengths: NDArray[Any]) -> NDArray[Any]:
    """Return `(N, C, longest)` from `(C, all steps)`."""
    padded = _room_for((len(lengths), len(steps), int(lengths.max())), steps.dtype)
    valid = np.arange(lengths.max()) < lengths[:, None]
    for channel, values in enumerate(steps):
        padded[:, channel][valid] = values
    return padded


def _room_for(shape: tuple[int, int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
    what = f"padding {shape[0]:,} series to {shape[2]:,} steps"
    size = dtype.itemsize * shape[0] * shape[1] * shape[2]
    require_memory(size, torch.device("cpu"), what, "Cut the longest ones")
    return np.zeros(shape, dtype)


def raw_series_of(given: Any, labels: Any, data_format: str | None, name: str = "X") -> RawSeries:
    """Copy an array, or a list of series of any lengths."""
    if not len(given):
        raise DefinitionError("expected at least one series", (name,))
    if hasattr(given, "columns") and hasattr(given.iat[0, 0], "__len__"):
        given = _unnested(given, data_format)
    if not isinstance(given, list | tuple) and getattr(given, "dtype", None) != np.dtype(object):
        return RawSeries(_floats(standard(given, data_format, name)), labels)
    series = [_floats(standard(as_tensor(one)[None], data_format, name))[0] for one in given]
    for row, one in enumerate(series):
        if len(one) != len(series[0]):
            raise DefinitionError(
                f"sample {row} has {len(one)} channel(s), and the first has {len(series[0])}. "
                "For series (T, C), pass data_format='channels_last'",
                (name,),
            )
    lengths = np.array([one.shape[1] for one in series])
    x = pad(np.concatenate([one.ravel() for one in series]), len(series[0]), lengths)
    return RawSeries(x, labels, lengths if lengths.min() < lengths.max() else None)


def _unnested(frame: Any, data_format: str | None) -> list[NDArray[Any]]:
    """Read sktime's nested frames, which hold one channel of one series in each cell."""
    axis = int(Layout.named(data_format).channels_last)
    try:
        return [np.stack(list(row), axis).astype(np.float32) for row in frame.to_numpy()]
    except ValueError:
        raise DefinitionError(
            "expected an array (N, C, T), or a nested frame whose cells in a row are equally long. "
            "For a table with named columns, use RecordedTSDataset.from_frame"
        ) from None


def without_trailing_nan(x: NDArray[Any]) -> NDArray[np.int64]:
    """Return each series' steps up to the last one at which any channel has a value."""
    lengths = []
    for part in np.array_split(x, x.size // 2**20 + 1):
        present = ~np.isnan(part).all(1)
        lengths.append(np.where(present.any(1), x.shape[2] - present[:, ::-1].argmax(1), 0))
    return np.concatenate(lengths)


def _floats(series: Tensor) -> Any:
    return series.to("cpu", torch.float32, copy=True).numpy()


def fill_in(series: NDArray[Any], missing: str) -> tuple[int, str] | None:
    """Replace the NaN in one channel. If that cannot be done, return the step and the problem."""
    absent = np.isnan(series)
    if (infinite := np.isinf(series)).any():
        return int(infinite.argmax()), "a value is infinite, or too large for float32; correct it"
    if missing == "error":
        return int(absent.argmax()), (
            "{} is missing (NaN). Fill it in, or read the data with missing='interpolate' or 'zero'"
        )
    if missing == "interpolate" and absent.all():
        return 0, "there is no value to interpolate from; use missing='zero'"
    known = np.flatnonzero(~absent)
    series[absent] = (
        0 if missing == "zero" else np.interp(np.flatnonzero(absent), known, series[known])
    )
    return None
