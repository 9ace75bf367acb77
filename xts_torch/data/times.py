"""A column of times: how it is spelled, in which order its rows stand, and where it has gaps."""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from xts_torch.core.errors import DefinitionError
from xts_torch.data.cells import numbers, require
from xts_torch.data.recording import Array

if TYPE_CHECKING:
    from xts_torch.data.cells import Cells

_DAY = 86_400 * 10**9
_UNEVEN = 1.45  # usual steps; months stay within it
_AROUND = np.arange(5)  # stamps on either side, which tell a gap from one late stamp
_CLOCK = r"(?i)^(\d+):(\d\d)(?::(\d\d))?([.,]\d+)? ?([ap]m)?$"
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_ORDERS = ("d m Y", "m d Y", "Y m d", "d m y", "m d y", "y m d", "d b Y", "d b y", "d B Y")
_DATES = [
    "%" + order.replace(" ", f"{mark}%")
    for order in (*_ORDERS, "b y", "b Y", "B Y", "m Y", "b d", "d b")
    for mark in "/-. "
] + ["%b %d, %Y", "%B %d, %Y"]
_TIMES = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %H.%M.%S", " %I:%M %p", " %I:%M:%S %p")


@dataclass(frozen=True)
class Clock:
    """One reading of the times.

    Attributes:
        ticks: Nanoseconds if `is_timed`, and otherwise in an unknown unit.
        sorts: Whether the spelling leaves no doubt of the order.
    """

    ticks: Array
    is_timed: bool = True
    sorts: bool = True


def read_clock(column: "Cells", series: Array) -> Clock:
    """Read times. Of several readings, take the one under which the rows are in order."""
    require(column, column.isna(), "the time is missing; add it, or drop the row")
    if column.dtype.kind in "mM":
        return Clock(_nanoseconds(column))
    readings = list({one.ticks.tobytes(): one for one in _readings(column, series)}.values())
    if len(readings) == 1 and readings[0].sorts:
        return readings[0]
    order = series.argsort(kind="stable")
    within = np.diff(series[order]) == 0
    steps = [np.diff(reading.ticks[order]) * within for reading in readings]
    ordered = [k for k, own in enumerate(steps) if (own >= 0).all() or (own <= 0).all()]
    if not ordered:
        wrong = np.zeros(len(column), bool)
        wrong[order[1:]] = min((own < 0 for own in steps), key=np.count_nonzero)
        problem = "the rows are out of order at {}, and such times can be read in several ways"
        require(column, wrong, f"{problem}. Write them as 2024-01-31 12:00:00")
    spreads = {k: _n_uneven(np.abs(steps[k][within])) for k in ordered}
    best = [k for k in ordered if spreads[k] == min(spreads.values())]
    usual = {np.median(steps[k][within]) for k in best} if within.any() else {0}
    return Clock(readings[best[0]].ticks, readings[best[0]].is_timed and len(usual) == 1)


def _n_uneven(steps: Array) -> int:
    return int((steps > _UNEVEN * np.median(steps)).sum()) if len(steps) else 0


def _nanoseconds(times: "Cells") -> Array:
    """Return the instants. Arrow's types become NumPy's first."""
    if isinstance(times.dtype, pd.ArrowDtype):
        given = times.astype(object)
        times = (
            pd.to_timedelta(given) if times.dtype.kind == "m" else pd.to_datetime(given, utc=True)
        )
    return times.dt.as_unit("ns").astype(np.int64).to_numpy()


def _readings(column: "Cells", series: Array) -> Iterator[Clock]:
    if isinstance(column.dtype, pd.PeriodDtype):
        yield Clock(_nanoseconds(pd.Series(column.dt.to_timestamp())))
        return
    if column.dtype.kind in "biuf":
        yield _of_numbers(column.to_numpy(np.float64 if column.dtype.kind == "f" else np.int64))
        return
    codes, distinct = pd.factorize(column)
    text = pd.Series(distinct.astype(str)).str.strip()
    with suppress(DefinitionError):
        numbers(text[:1])
        values = numbers(column)
        require(column, np.isnan(values), "the time is missing")
        yield _of_numbers(values)
        return
    dotted = (
        text[:100].str.fullmatch(r"\d\d\.\d\d\.\d\d").all()
        and text.str.contains(r"^00|\.00\.").any()
    )
    if dotted or text[:1].str.fullmatch(_CLOCK).all():
        yield _of_clock_times(column, text.str.replace(".", ":") if dotted else text, codes, series)
        return
    iso = pd.to_datetime(text, format="ISO8601", utc=True, errors="coerce")
    found = {"%Y": iso} if iso.notna().all() else _of_dates(text)
    whole = {form: dates for form, dates in found.items() if dates.notna().all()}
    if not whole:
        unread = min((dates.isna() for dates in [iso, *found.values()]), key=np.count_nonzero)
        problem = "expected a number or a date, got {}; write all dates as 2024-01-31 12:00:00"
        require(column, unread.to_numpy()[codes], problem)
    for form, dates in whole.items():
        yield Clock(_nanoseconds(dates)[codes], sorts="%Y" in form)


def _of_numbers(values: Array) -> Clock:
    """Return plain numbers, unless all are dates such as 20240131."""
    digits = str(int(values[0])) if np.isfinite(values[0]) else ""
    if digits[:2] in ("19", "20") and len(digits) in _COMPACT and not (values % 1).any():
        text = pd.Series(values.astype(np.int64)).astype(str)
        dates = pd.to_datetime(text, format=_COMPACT[len(digits)], errors="coerce")
        if dates.notna().all():
            return Clock(_nanoseconds(dates))
    return Clock(values, is_timed=False)


def _of_dates(text: "Cells") -> "dict[str, Cells]":
    """Return the dates under each format that fits the first. Excel leaves out a time of 0:00."""
    found = {}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # remarks on guesses, and on dates without a year
        for date, time in itertools.product(_DATES, _TIMES):
            with suppress(ValueError):
                datetime.strptime(text[0], date + time)
                dates = pd.to_datetime(text, format=date + time, utc=True, errors="coerce")
                for other in _TIMES:
                    unread = text[dates.isna()]
                    more = pd.to_datetime(unread, format=date + other, utc=True, errors="coerce")
                    dates = dates.fillna(more) if more.notna().any() else dates
                found[date] = dates
        if not found:
            guesses = (guess_datetime_format(text[0], day_first) for day_first in (False, True))
            for form in filter(None, guesses):
                found[form] = pd.to_datetime(text, format=form, utc=True, errors="coerce")
    return found


def _of_clock_times(column: "Cells", text: "Cells", codes: Array, series: Array) -> Clock:
    """Read times of day. They start again at midnight, or as minutes and seconds at the hour."""
    parts = text.str.extract(_CLOCK)
    require(column, parts[0].isna().to_numpy()[codes], "expected a time such as 12:00:00, got {}")
    first, second, third, fraction = (
        parts[k].astype(str).str.replace(",", ".").where(parts[k].notna(), "0").astype(float)
        for k in range(4)
    )
    first = first.where(
        parts[4].isna(), first % 12 + 12 * (parts[4].astype(str).str.lower() == "pm")
    )
    has_hours, has_fraction = parts[[2, 4]].notna().any(axis=None), parts[3].notna().any()
    if has_hours or (not has_fraction and first.max() < 24):
        seconds, cycle = 3600 * first + 60 * second + third + fraction, 86_400
    else:
        seconds, cycle = 60 * first + second + fraction, 3600
    ticks = pd.Series((seconds.to_numpy() * 1e9).round().astype(np.int64)[codes])
    turns = (ticks.groupby(series).diff() < -cycle * 1e9 / 2).groupby(series).cumsum()
    # 12:05 alone may be hours and minutes, or minutes and seconds.
    is_timed = bool(has_hours or has_fraction)
    return Clock((ticks + turns * cycle * 10**9).to_numpy(), is_timed, sorts=False)


def find_gaps(clock: Clock, within: Array, max_gap: Any) -> tuple[Array, float | None]:
    """Return the steps `(R - 1,)` that no window may cross, and the sampling rate in Hz.

    Args:
        clock: In order. `within` marks the steps that stay within a series.
    """
    steps = np.diff(clock.ticks)
    usual = float(np.quantile(steps[within], 0.5, method="lower", overwrite_input=True))
    gaps = within & ((steps > _UNEVEN * usual) | (steps < usual / _UNEVEN))
    gaps[gaps] = _shifts_what_follows(clock.ticks, within, np.flatnonzero(gaps), usual)
    rate = 1e9 / float(steps.mean(where=within & ~gaps)) if (within & ~gaps).any() else None
    if max_gap is not None:
        gaps = within & (steps > _in_ticks(max_gap, clock) * (1 + 1e-9))
    elif clock.is_timed:
        for period in (_DAY, 7 * _DAY):
            gaps[gaps] = ~_repeats(clock.ticks, np.flatnonzero(gaps), usual, period)
    return gaps, rate if clock.is_timed else None


def _in_ticks(max_gap: Any, clock: Clock) -> float:
    try:
        is_number = isinstance(max_gap, int | float) or str(max_gap).replace(".", "").isdecimal()
        length = float(max_gap) if is_number else pd.Timedelta(max_gap).total_seconds()
    except ValueError:
        length = 0
    if not length > 0 or not (is_number or clock.is_timed):
        problem = f"expected a positive number, or for dates a span such as '5min', got {max_gap!r}"
        raise DefinitionError(problem, ("max_gap",))
    return length * (1e9 if clock.is_timed else 1)


def _shifts_what_follows(ticks: Array, within: Array, uneven: Array, usual: float) -> Array:
    """Tell uneven steps that put all later stamps off their slots from jitter, which does not."""
    edges = np.concatenate([[0], np.flatnonzero(~within) + 1, [len(ticks)]])
    series = np.searchsorted(edges, uneven, "right")[:, None]
    at = uneven[:, None]
    before, after = (
        (ticks[rows] - ticks[at]) / usual - (rows - at)
        for rows in (
            np.maximum(at - _AROUND, edges[series - 1]),
            np.minimum(at + 1 + _AROUND, edges[series] - 1),
        )
    )
    return np.asarray((after.min(1) - before.max(1) > 0.3) | (before.min(1) - after.max(1) > 0.3))


def _repeats(ticks: Array, gaps: Array, usual: float, period: int) -> Array:
    """Tell which gaps recur at a time of the day or week at which nothing is ever recorded."""
    if not len(gaps) or 2 * usual > period:
        return np.zeros(len(gaps), bool)
    phases = np.unique(ticks % period)
    phases = np.concatenate([phases, phases + period])
    begin, length = ticks[gaps] % period, ticks[gaps + 1] - ticks[gaps]
    first, last = (np.searchsorted(phases, begin + k) for k in (usual / 2, length - usual / 2))
    is_empty = (first == last) & (length > usual) & (length < period)
    counts = np.bincount(first[is_empty], minlength=len(phases) + 1)[first]
    # 1 January 1970 was a Thursday. One weekend is enough to know the rule.
    is_weekend = (period > _DAY) & (begin // _DAY == 1) & ((begin + length) // _DAY == 4)
    return np.asarray(is_empty & ((counts > 1) | is_weekend))
