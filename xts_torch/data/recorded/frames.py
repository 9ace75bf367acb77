"""From a frame and its layout to series. The layout's columns are positions by now."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xts_torch.data.recorded.cells import numbers, refusal, times, unit_of
from xts_torch.data.recorded.classes import encode
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.raw import RawSeries, fill_in, without_trailing_nan
from xts_torch.data.recorded.recording import Recording, Steps
from xts_torch.support.errors import DefinitionError, located
from xts_torch.support.names import Names
from xts_torch.support.validity import warn

_GAP = 1.5  # usual steps; a longer one ends a window
_UNEVEN = 1.25  # which lets months pass as even


def series_by_row(frame: pd.DataFrame, layout: TableLayout) -> RawSeries:
    """Read one series from each row. NaN at a row's end is padding."""
    steps = step_columns(frame, layout)
    if not steps:
        raise DefinitionError("expected a label and then a series in each row")
    x = np.empty((len(frame), 1, len(steps)), np.float32)
    for place, column in enumerate(steps):
        x[:, 0, place] = numbers(frame.iloc[:, column])
    lengths, unit = without_trailing_nan(x), unit_of(frame)
    if not lengths.all():
        raise DefinitionError(f"{unit} {frame.index[int(lengths.argmin())]}: the row has no value")
    labels = (
        None
        if layout.label is None
        else frame.iloc[:, layout.label].to_numpy(object, na_value=None)
    )
    unequal = lengths if lengths.min() < lengths.max() else None
    return RawSeries(x[..., : lengths.max()], labels, unequal, frame.index, unit=unit)


def step_columns(frame: pd.DataFrame, layout: TableLayout) -> list[int]:
    """Return the columns that are not set aside."""
    return [k for k in range(frame.shape[1]) if k not in (layout.label, *(layout.id or ()))]


def recording_of(
    frame: pd.DataFrame,
    layout: TableLayout,
    classes: Sequence[Any] | None,
    missing: str,
    windows: bool,
) -> Recording:
    """Read one step from each row. If it is to be cut into `windows`, gaps in time are expected."""
    assert layout.channels is not None
    order, firsts, breaks, rate = _in_order(frame, layout, windows)

    def column(position: int) -> "pd.Series[Any]":
        return frame.iloc[:, position] if order is None else frame.iloc[:, position].take(order)

    labels: NDArray[Any] | None = None
    if layout.horizon:
        labels, classes = np.empty(len(frame), np.float32), []
        _read_values(labels, column(layout.label), breaks, missing)
    elif layout.label is not None:
        labels, classes = _labels(column(layout.label), classes)
        changes = np.setdiff1d(np.flatnonzero(labels[1:] != labels[:-1]) + 1, firsts)
        if len(changes) and not windows and layout.window_label == "uniform":
            cure = "Give window=, or window_label='majority', 'max' or 'per_step'"
            cure += ". If the table holds several series, name their column in id=" * (
                not layout.id
            )
            raise refusal(
                column(layout.label), changes[0], f"the label changes within a series. {cure}"
            )
    values = np.empty((len(layout.channels), len(frame)), np.float32)
    for channel, position in zip(values, layout.channels, strict=True):
        _read_values(channel, column(position), breaks if windows else firsts, missing)
    mask = None if layout.mask is None else _mask(column(layout.mask))
    named = any(isinstance(frame.columns[k], str) for k in layout.channels)
    channels = [str(frame.columns[k]) for k in layout.channels if named]
    return Recording(values, firsts, breaks, labels, mask, Names(classes or [], channels, rate))


def _in_order(
    frame: pd.DataFrame, layout: TableLayout, windows: bool
) -> tuple[Steps | None, Steps, Steps, float | None]:
    """Return the rows' order unless they are in it, the series' starts, the breaks and the rate."""
    series = _series_numbers(frame, layout.id or ())
    clock, is_date = (None, False) if layout.time is None else times(frame.iloc[:, layout.time])
    order = None
    within = series[1:] == series[:-1]
    if (series[1:] < series[:-1]).any() or (
        clock is not None and (clock[1:] < clock[:-1])[within].any()
    ):
        order = np.lexsort([series] if clock is None else [clock, series])
        within = np.diff(series[order]) == 0
    firsts = np.append(0, np.flatnonzero(~within) + 1)
    if clock is None or not within.any():
        return order, firsts, firsts, None

    steps = np.diff(clock if order is None else clock[order])

    def first_of(wrong: NDArray[np.bool_], problem: str) -> DefinitionError:
        row = int(wrong.argmax()) + 1
        return refusal(frame.iloc[:, layout.time], row if order is None else order[row], problem)

    if (repeated := within & (steps == 0)).any():
        raise first_of(
            repeated,
            "this time is repeated within its series. Drop or average such rows; if they belong to "
            "different series, name the columns that tell those apart in id=",
        )
    usual = float(np.median(steps[within], overwrite_input=True))
    if (
        not windows
        and (uneven := within & ((steps > _UNEVEN * usual) | (steps < usual / _UNEVEN))).any()
    ):
        problem = (
            f"the steps in time are uneven ({uneven.sum():,} in all), and are read as if they were "
            "even. Resample the table; or give window=, since no window crosses a gap"
        )
        warn("uneven_time", str(first_of(uneven, problem)))
    breaks = np.append(0, np.flatnonzero(~within | (steps > _GAP * usual)) + 1)
    return order, firsts, breaks, 1e9 / usual if is_date else None


def _series_numbers(frame: pd.DataFrame, ids: Sequence[int]) -> NDArray[Any]:
    """Number each row's series, in the order in which they first appear."""
    series: NDArray[Any] = np.zeros(len(frame), np.int8)
    for column in (frame.iloc[:, position] for position in ids):
        codes, distinct = pd.factorize(column)
        if (absent := (codes < 0) | np.append(distinct.astype(str) == "", False)[codes]).any():
            raise refusal(
                column, int(absent.argmax()), "the id is missing; add it, or drop the row"
            )
        series = (
            pd.factorize(series.astype(np.int64) * len(distinct) + codes)[0]
            if series.any()
            else codes
        )
    return series


def _read_values(out: NDArray[Any], column: "pd.Series[Any]", firsts: Steps, missing: str) -> None:
    """Fill `out` with a column's numbers. No interpolation reaches across one of `firsts`."""
    out[:] = numbers(column)
    wrong = np.flatnonzero(~np.isfinite(out))
    ends = np.append(firsts[1:], len(out))
    for stretch in np.unique(np.searchsorted(firsts, wrong, side="right") - 1):
        first = firsts[stretch]
        if problem := fill_in(out[first : ends[stretch]], missing):
            raise refusal(
                column,
                first + problem[0],
                problem[1].format(column.name if isinstance(column.name, str) else "a value"),
            )


def _labels(
    column: "pd.Series[Any]", classes: Sequence[Any] | None
) -> tuple[NDArray[Any], list[Any]]:
    """Return each step's class or target, in the narrowest type, and the classes."""
    codes, distinct = pd.factorize(column.array, use_na_sentinel=False, size_hint=1000)
    rows = np.maximum.accumulate(codes).searchsorted(np.arange(len(distinct)))  # each one's first
    labels = np.where(pd.isna(distinct), None, np.asarray(distinct, object))  # type: ignore[call-overload]
    raw = RawSeries(rows, labels, lines=column.index[rows], unit=unit_of(column))
    with located(f"column {column.name!r}"):
        y, classes = encode(raw, classes)
    narrow = np.min_scalar_type(-len(classes)) if classes else np.float32
    return y.numpy().astype(narrow)[codes], classes


def _mask(column: "pd.Series[Any]") -> NDArray[np.bool_]:
    values = numbers(column)
    if (wrong := (values != 0) & (values != 1)).any():
        raise refusal(column, int(wrong.argmax()), "expected 0 or 1 in a mask; correct it")
    return values.astype(bool)
