"""From a frame to a recording, in either layout: one series a row, or one step a row."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.core.errors import DefinitionError, warn
from xts_torch.core.names import Names
from xts_torch.data.cells import (
    Unlabelled,
    is_numeral,
    labels,
    numbers,
    place,
    require,
    series_numbers,
)
from xts_torch.data.gaps import Gaps, find_gaps, is_rounded
from xts_torch.data.layout import LABELS, TableLayout, count_windows, label_stretches
from xts_torch.data.recording import (
    Array,
    Recording,
    complete,
    end_to_end,
    float_type,
    lengths_before_nan,
)
from xts_torch.data.times import Clock, joined_times, read_clock

Classes = Sequence[Any] | None

_TIMED = (pd.DatetimeIndex, pd.PeriodIndex, pd.TimedeltaIndex)
_ID = re.compile(r"(.*[ _])?(id|subject|user|patient|series|recording|trial|session|unit)", re.I)
_TIME = re.compile(r"(.*[ _])?(t|time|timestamp|datetime|date|day|step)([ _]\(?m?s\)?)?", re.I)
_INDEX = re.compile(r"|unnamed: 0|index", re.I)
_NUMBERED = re.compile(r"\D*\d[\d.,:/-]*\D*")


def read_frame(
    frame: pd.DataFrame, layout: TableLayout, classes: Classes, missing: str, at_gaps: bool = False
) -> Recording:
    """Return a table's series. With `at_gaps` or a `window`, a gap in time begins a new stretch."""
    named = (*(layout.id or ()), *layout.times, layout.label)
    levels = [k for k in frame.index.names if isinstance(k, str) and k in named and k not in frame]
    if levels:
        frame = frame.assign(**{k: frame.index.get_level_values(k) for k in levels})
    if frame.shape[1] and frame.iloc[:, 0].hasnans:
        frame = _without_empty_rows(frame, layout, missing)
    if frame.empty:
        raise DefinitionError("the table has no rows")
    layout = layout.placed(list(frame))
    if layout.channels:
        return _by_step(frame, layout, classes, missing, at_gaps or bool(layout.window))
    return _by_row(frame, _with_label(frame, layout), classes, missing)


def _without_empty_rows(frame: pd.DataFrame, layout: TableLayout, missing: str) -> pd.DataFrame:
    """Drop the empty rows, but for those that may be steps because no time tells."""
    is_empty = frame.isna().all(axis=1).to_numpy()
    if not layout.channels or layout.times or is_empty.all():
        return frame[~is_empty]
    if isinstance(frame.index, _TIMED):
        return frame
    placed = layout.placed(list(frame))
    ids = frame.iloc[:, list(placed.id or ())]
    is_inside = np.maximum.accumulate(~is_empty) & np.maximum.accumulate(~is_empty[::-1])[::-1]
    is_step = is_empty & is_inside & (ids.ffill() == ids.bfill()).all(axis=1).to_numpy()
    require(
        frame.iloc[:, (placed.channels or (0,))[0]],
        is_step & (missing == "error"),
        "the row is empty, so a step may be missing here. If it is, pass missing='interpolate' or "
        "'zero'. If it is not, delete the row",
    )
    frame = frame.copy()
    for k in placed.aside - ({placed.label} if layout.horizon else set()):
        frame.isetitem(k, frame.iloc[:, k].where(~is_step, frame.iloc[:, k].ffill()))
    kept: pd.DataFrame = frame[is_step | ~is_empty]
    return kept


def _matching(frame: pd.DataFrame, columns: Any, pattern: re.Pattern[str]) -> list[int]:
    return [k for k in columns if pattern.fullmatch(str(frame.columns[k]))]


def _unclear(frame: pd.DataFrame, reason: str) -> DefinitionError:
    """Return the error that shows the calls for both layouts."""
    every = range(frame.shape[1])
    names = frame.columns.tolist()
    found = {"id": _matching(frame, every, _ID), "time": _matching(frame, every, _TIME)}
    found["label"] = [k for k in every if str(names[k]).casefold() in LABELS[:-1]]
    shown = {key: repr(names[own[0]]) if own else "..." for key, own in found.items()}
    rest = [names[k] for k in every if not any(k in own for own in found.values())]
    return DefinitionError(
        f"the table's layout is not clear: {reason}. If each row is one step, pass channels="
        f"{rest if len(rest) <= 8 else '[...]'}, {', '.join(f'{k}={v}' for k, v in shown.items())}"
        f". If each row is one series, pass label={shown['label']}, and any id={shown['id']}. A "
        "column also goes by its position, where -1 is the last"
    )


def _with_label(frame: pd.DataFrame, layout: TableLayout) -> TableLayout:
    """Complete the layout of a table with one series a row; refuse one that is not plainly so."""
    columns = [k for k in range(frame.shape[1]) if k not in layout.aside]
    index = _matching(frame, columns[:1], _INDEX)
    words = [
        k for k in columns if k not in index and not _NUMBERED.fullmatch(str(frame.columns[k]))
    ]
    is_stated = bool(layout.aside)
    label = layout.label
    ids = [] if is_stated else _matching(frame, words, re.compile("id", re.I))
    words = [k for k in words if k not in ids]
    named = [k for k in words if str(frame.columns[k]).casefold() in LABELS]
    if label is None and (named or len(words) == 1):
        label = min(named or words, key=lambda k: str(frame.columns[k]).casefold() == "y")
    elif label is None and frame.index.name == "line" and not index and len(columns) > 1:
        label = columns[0]
    odd = [k for k in words if k != label]
    if is_stated:
        texts = [k for k in odd if not any(map(is_numeral, frame.iloc[:100, k].dropna().map(str)))]
        keys = [*_matching(frame, odd, _ID), *_matching(frame, odd, _TIME)]
        if texts == odd:  # then all the steps are numbered, and these are remarks
            ids = texts
            texts = []
        odd = keys + texts
    elif label is not None:
        odd += _matching(frame, [label], _TIME) + _matching(frame, [label], _ID)
    if odd:
        raise _unclear(frame, f"the column {frame.columns[odd[0]]!r} does not look like a step")
    steps = [k for k in columns if k not in (label, *index, *ids)]
    if len(steps) < 2:
        raise _unclear(frame, "each row would be a series of under two steps")
    if layout.label is None and label is not None and label not in named:
        _require_plain(frame, label, steps, label in words)
    return layout.model_copy(update={"label": label, "id": (*(layout.id or ()), *index, *ids)})


def _require_plain(frame: pd.DataFrame, label: int, steps: list[int], is_named: bool) -> None:
    """Refuse a table whose values do not look like a label and then a series."""
    first, second, before, last = (
        pd.to_numeric(frame.iloc[:1000, k], errors="coerce").to_numpy(float)
        for k in (label, steps[0], steps[-2], steps[-1])
    )
    n_labels = frame.iloc[:1000, label].nunique()
    are_distinct = n_labels == len(first) > 20 and not is_named
    if _counts(first) or (_counts(second) and not _counts(last)) or are_distinct:
        raise _unclear(frame, "a column counts the rows, as if time ran down them")
    if is_named:
        return
    has_commas = frame.iloc[:9, label].astype(str).str.fullmatch(r"-?\d+,\d+").any()
    if (np.nan_to_num(first) % 1).any() or has_commas:
        raise _unclear(frame, "the first column does not look like class labels")
    is_last_whole = not np.modf(last)[0].any() and np.modf(before)[0].any()
    if np.isfinite(first).all() and is_last_whole and len(first) > 5:
        raise _unclear(frame, "the last column also looks like a label")


def _counts(column: Array) -> bool:
    """Tell whether a column mostly rises by one and the same step from row to row."""
    steps = np.diff(column)
    usual = np.median(steps) if len(steps) > 5 else 0
    return bool(usual > 0 and np.isclose(steps, usual, rtol=1e-2).mean() > 0.85)


def _in_time(heads: dict[int, str]) -> list[int]:
    """Order the columns of the steps. Those that are named alike, as t0 and t1, go by number."""
    parts = [re.fullmatch(r"(\D*)(\d{1,9})", name) for name in heads.values()]
    counted = [int(part[2]) for part in parts if part]
    stems = {part[1].casefold() for part in parts if part}
    if len(stems) != 1 or not len(set(counted)) == len(heads) > 2:
        return list(heads)
    n_drops = int((np.diff(counted) < 0).sum())
    is_lag = re.search("lag|-$", min(stems))
    wraps = n_drops == 1 and counted[-1] < counted[0]  # such as the hours of a night
    is_alphabetical = list(heads.values()) == sorted(heads.values())  # which puts t10 before t2
    if (is_lag or wraps) and not is_alphabetical:
        return list(heads)
    if n_drops == len(heads) - 1:
        raise DefinitionError(
            f"the columns count down from {next(iter(heads.values()))!r}, so time may run either "
            "way. Put the earliest first, and number them upwards"
        )
    return [column for _, column in sorted(zip(counted, heads, strict=True))]


def _by_row(frame: pd.DataFrame, layout: TableLayout, classes: Classes, missing: str) -> Recording:
    """Read one series from each row. NaN at a row's end is padding."""
    steps = _in_time({k: str(name) for k, name in enumerate(frame) if k not in layout.aside})
    x = np.empty((len(frame), 1, len(steps)), float_type(frame.dtypes.iloc[steps].tolist()))
    for step, column in enumerate(steps):
        x[:, 0, step] = numbers(frame.iloc[:, column])
    lengths = lengths_before_nan(x)
    require(frame.iloc[:, steps[0]], lengths == 0, "the row has no value")
    recording = Recording.of(end_to_end(x, lengths), lengths)

    def where(step: int) -> str:
        row, column = recording.sample_at(step)
        return place(frame.iloc[:, steps[column]], row)

    complete(recording.values[0], recording.firsts, missing, where)
    if layout.label is None:
        return recording
    y, names = labels(frame.iloc[:, layout.label], classes)
    return recording.changed(by_sample={"y": y}, names=names)


def _by_step(
    frame: pd.DataFrame, layout: TableLayout, classes: Classes, missing: str, at_gaps: bool
) -> Recording:
    """Read one step from each row."""
    assert layout.channels is not None
    order, firsts, found = _in_order(frame, layout)
    gaps = np.flatnonzero(found.steps) + 1
    rate = found.rate

    def column(position: int) -> "pd.Series[Any]":
        return frame.iloc[:, position] if order is None else frame.iloc[:, position].take(order)

    def read(out: Array, position: int) -> None:
        values = numbers(frame.iloc[:, position], out.dtype)
        out[:] = values if order is None else values[order]
        complete(out, firsts, missing, lambda step: place(column(position), step))

    n_rows = len(frame) if order is None else len(order)
    by_step = {}
    names = Names()
    if layout.horizon:
        by_step["y"] = np.empty(n_rows, np.float32)
        read(by_step["y"], layout.label)
    elif layout.label is not None:
        by_step["y"], names = labels(column(layout.label), classes, _unlabelled(layout))
    if layout.mask is not None:
        marks = numbers(column(layout.mask))
        require(
            column(layout.mask), (marks != 0) & (marks != 1), "expected 0 or 1 in a mask, got {}"
        )
        by_step["mask"] = marks.astype(bool)[None]
    dtype = float_type(frame.dtypes.iloc[list(layout.channels)].tolist())
    values = np.empty((len(layout.channels), n_rows), dtype)
    for channel, position in zip(values, layout.channels, strict=True):
        read(channel, position)
    if len(gaps) and not at_gaps:
        rate = None
        warn(
            "uneven_time",
            f"{place(column(layout.channels[0]), gaps[0])}: the time has a gap here ({len(gaps):,} "
            "in all), so the series have no sampling_rate. Resample the table; or give window=, "
            "since no window crosses a gap",
        )
    is_named = any(isinstance(frame.columns[k], str) for k in layout.channels)
    channels = [str(frame.columns[k]) for k in layout.channels if is_named]
    names = dataclasses.replace(names, channels=channels, sampling_rate=rate)
    starts = np.union1d(firsts, gaps) if at_gaps else firsts
    recording = Recording(
        values, starts, np.diff(starts, append=n_rows), firsts, by_step, {}, names
    )
    if layout.window and found.to_keep:
        _require_most_windows(recording, layout, found, place(column(layout.channels[0]), gaps[0]))
    if at_gaps or "y" not in by_step:
        return recording
    recording, has_label = label_stretches(recording, layout.window_label)
    if not has_label.all():
        changes = np.append(False, np.diff(by_step["y"]) != 0)
        changes[firsts] = False
        cure = "Give window=, or another window_label. For several series, name their column in id="
        require(column(layout.label), changes, f"the label changes within a series. {cure}")
    return recording


def _unlabelled(layout: TableLayout) -> Unlabelled:
    return "any" if layout.window_label == "per_step" else "negative" if layout.window else "none"


def _require_most_windows(
    recording: Recording, layout: TableLayout, gaps: Gaps, first_gap: str
) -> None:
    n_kept, n_all = (int(counts.sum()) for counts in count_windows(recording, layout))
    if 2 * n_kept < n_all:
        raise DefinitionError(
            f"{first_gap}: the time has a gap here ({int(gaps.steps.sum()):,} in all). No window "
            f"may cross one, so {n_all - n_kept:,} of the {n_all:,} windows would be lost. To keep "
            f"them, pass max_gap={gaps.to_keep}. To drop them, pass max_gap={gaps.to_drop}"
        )


def _in_order(frame: pd.DataFrame, layout: TableLayout) -> tuple[Array | None, Array, Gaps]:
    """Return the rows to read unless that is all in order, the series' starts, and the gaps."""
    series = series_numbers(frame, layout.id or ())
    no_gaps = Gaps(np.zeros(0, bool), None)
    time = None
    if len(layout.times) > 1:
        time = joined_times(frame.iloc[:, list(layout.times)])
    elif layout.times:
        time = frame.iloc[:, layout.times[0]]
    elif isinstance(frame.index, _TIMED):
        time = frame.index.to_series(name=frame.index.name or "index")
    if layout.id is None:
        _require_one_series(frame, layout, time is not None)
    order = None
    if time is None:
        order = series.argsort(kind="stable") if (series[1:] < series[:-1]).any() else None
        changes = np.flatnonzero(np.diff(series if order is None else series[order])) + 1
        return order, np.append(0, changes), no_gaps
    clock = read_clock(time, series)
    steps = np.diff(clock.ticks)
    within = np.diff(series) == 0
    if (series[1:] < series[:-1]).any() or (steps <= 0)[within].any():
        order = _sorted_once(frame, layout, time, series, clock)
        clock = dataclasses.replace(clock, ticks=clock.ticks[order])
        within = np.diff(series[order]) == 0
    firsts = np.append(0, np.flatnonzero(~within) + 1)
    return order, firsts, find_gaps(clock, within, layout.max_gap) if within.any() else no_gaps


def _sorted_once(
    frame: pd.DataFrame, layout: TableLayout, time: "pd.Series[Any]", series: Array, clock: Clock
) -> Array:
    """Sort the rows by series and time. A row that is repeated exactly counts once."""
    ticks = clock.ticks
    # Rows that a coarse clock gave one stamp stay in their order, which may be newest first.
    is_falling = (np.diff(ticks) < 0).sum() > (np.diff(ticks) > 0).sum()
    rows = np.arange(len(ticks))[:: -1 if is_falling else 1]
    # In two steps, each of which NumPy sorts several times faster than `lexsort` does.
    order = rows[ticks[rows].argsort(kind="stable")]
    order = order[series.astype(np.min_scalar_type(series.max()))[order].argsort(kind="stable")]
    in_order = dataclasses.replace(clock, ticks=ticks[order])
    within = np.diff(series[order]) == 0
    again = np.flatnonzero(within & (np.diff(in_order.ticks) == 0)) + 1
    was_in_order = ((np.diff(order) < 0) == is_falling)[within].all()
    if len(again) and was_in_order and is_rounded(in_order, within):
        return np.asarray(order)
    used = [*{*(layout.channels or ()), layout.label, layout.mask} - {None}]
    first, second = (
        frame.iloc[order[rows], used].astype(str).fillna("") for rows in (again - 1, again)
    )
    require(
        time.iloc[np.maximum(order[again - 1], order[again])],
        (first.to_numpy() != second.to_numpy()).any(1),
        "the time {} is repeated within its series, with other values. Drop or average such rows; "
        "if they belong to different series, name the columns that tell those apart in id=",
    )
    return np.delete(order, again)


def _require_one_series(frame: pd.DataFrame, layout: TableLayout, has_time: bool) -> None:
    """Refuse a table that is read as one recording, and seems to hold several."""
    unused = [k for k in range(frame.shape[1]) if k not in (*(layout.channels or ()), layout.label)]
    for column in (frame.iloc[:, k] for k in _matching(frame, unused, _ID) if not has_time):
        if 1 < column.nunique() <= len(frame) / 2:
            raise DefinitionError(
                f"the table would be read as one recording of {len(frame):,} steps, but the column "
                f"{column.name!r} suggests several series. If so, pass id={column.name!r}; if not, "
                "drop that column"
            )
