"""A column of times: how it is spelled, and in which order its rows stand."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

from xts_torch.core.errors import DefinitionError
from xts_torch.data.cells import numbers, require
from xts_torch.data.recording import Array

if TYPE_CHECKING:
    from xts_torch.data.cells import Cells

UNEVEN = 1.45  # usual steps; months stay within it
_CLOCK = r"(?i)^(\d+):(\d\d)(?::(\d\d))?([.,]\d+)? ?([ap]m)?$"
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
# Dates that a file or a spreadsheet has turned into numbers, with their digits after the point.
_DOTTED = {"%m.%Y": 4, "%Y.%m": 2, "%d.%m": 2}
_PARTS = ("year", "month", "day", "hour", "minute", "second")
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
        ticks: If `is_timed`, so many make a `second`. Otherwise their unit is unknown.
        sorts: Whether the spelling leaves no doubt of the order.
    """

    ticks: Array
    is_timed: bool = True
    sorts: bool = True
    second: int = 10**9


def read_clock(column: "Cells", series: Array) -> Clock:
    """Read times. Of several readings, take the one under which the rows are in order."""
    require(column, column.isna(), "the time is missing; add it, or drop the row")
    if column.dtype.kind in "mM":
        return _of_instants(column)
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
    chosen = readings[best[0]]
    return dataclasses.replace(chosen, is_timed=chosen.is_timed and len(usual) == 1)


def _n_uneven(steps: Array) -> int:
    return int((steps > UNEVEN * np.median(steps)).sum()) if len(steps) else 0


def _of_instants(times: "Cells") -> Clock:
    """Read dates or spans. Arrow's types become NumPy's first."""
    if isinstance(times.dtype, pd.ArrowDtype):
        given = times.astype(object)
        times = (
            pd.to_timedelta(given) if times.dtype.kind == "m" else pd.to_datetime(given, utc=True)
        )
    # Nanoseconds reach back only to 1677.
    unit, second = ("ns", 10**9) if times.dt.unit == "ns" else ("us", 10**6)
    return Clock(times.dt.as_unit(unit).astype(np.int64).to_numpy(), second=second)  # type: ignore[arg-type]


def _readings(column: "Cells", series: Array) -> Iterator[Clock]:
    if isinstance(column.dtype, pd.PeriodDtype):
        yield _of_instants(pd.Series(column.dt.to_timestamp()))
        return
    if column.dtype.kind in "biuf":
        yield from _of_numbers(
            column.to_numpy(np.float64 if column.dtype.kind == "f" else np.int64)
        )
        return
    codes, distinct = pd.factorize(column)
    text = pd.Series(distinct.astype(str)).str.strip()
    with suppress(DefinitionError):
        numbers(text[:1])
        values = numbers(column)
        require(column, np.isnan(values), "the time is missing")
        yield from _of_numbers(values)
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
        clock = _of_instants(dates)
        yield dataclasses.replace(clock, ticks=clock.ticks[codes], sorts="%Y" in form)


def _of_numbers(values: Array) -> Iterator[Clock]:
    """Read plain numbers, unless all are dates such as 20240131. 01.2024 may be either."""
    digits = str(int(values[0])) if np.isfinite(values[0]) else ""
    if digits[:2] in ("19", "20") and len(digits) in _COMPACT and not (values % 1).any():
        text = pd.Series(values.astype(np.int64)).astype(str)
        dates = pd.to_datetime(text, format=_COMPACT[len(digits)], errors="coerce")
        if dates.notna().all():
            yield _of_instants(dates)
            return
    yield Clock(values, is_timed=False)
    for form, n_decimals in _DOTTED.items() if values.dtype.kind == "f" else ():
        spell = f"{{:.{n_decimals}f}}".format
        with suppress(ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # a remark on dates without a year
            for some in (values[:100], values):  # the first few settle most columns
                dates = pd.to_datetime(pd.Series(some).map(spell), format=form)
            if np.allclose(values.round(n_decimals), values, 0, 1e-6):
                yield dataclasses.replace(_of_instants(dates), sorts="%Y" in form)


def joined_times(columns: pd.DataFrame) -> "Cells":
    """Return one column of times for several, such as year, month and day, or date and time."""
    names = [str(name).strip().casefold().removesuffix("s") for name in columns]
    label = ", ".join(map(str, columns))
    parts = [columns.iloc[:, k] for k in range(len(names))]
    for part in parts:
        require(part, part.isna(), "the time is missing; add it, or drop the row")
    if "year" in names and set(names) <= set(_PARTS):
        given = pd.DataFrame(dict(zip(names, map(numbers, parts), strict=True)), columns.index)
        dates = pd.to_datetime(
            given.assign(**{k: 1 for k in _PARTS[:3] if k not in given}), errors="coerce"
        )
        require(parts[0], dates.isna(), f"the columns {label} make no date")
        return dates.rename(label)
    if any(part.dtype.kind in "biuf" for part in parts):
        raise DefinitionError(
            f"expected a date and a time as text, or columns named {', '.join(_PARTS)}; got "
            f"{label}. Rename them, or join them into one column",
            ("time",),
        )
    text = [part.astype(str).str.strip() for part in parts]
    return functools.reduce(lambda a, b: a + " " + b, text).rename(label)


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
    has_hours = parts[[2, 4]].notna().any(axis=None)
    has_fraction = parts[3].notna().any()
    if has_hours or (not has_fraction and first.max() < 24):
        seconds = 3600 * first + 60 * second + third + fraction
        cycle = 86_400
    else:
        seconds = 60 * first + second + fraction
        cycle = 3600
    ticks = pd.Series((seconds.to_numpy() * 1e9).round().astype(np.int64)[codes])
    turns = (ticks.groupby(series).diff() < -cycle * 1e9 / 2).groupby(series).cumsum()
    # 12:05 alone may be hours and minutes, or minutes and seconds.
    is_timed = bool(has_hours or has_fraction)
    return Clock((ticks + turns * cycle * 10**9).to_numpy(), is_timed, sorts=False)
