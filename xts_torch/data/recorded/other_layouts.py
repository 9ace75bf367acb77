"""Signs that a table has another layout than the one in which it was read.

They are few and simple, since the cure is always to state the layout.
"""

import re
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xts_torch.data.recorded.frames import step_columns
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.raw import RawSeries, as_number
from xts_torch.data.recorded.tables import LABELS
from xts_torch.support.errors import DefinitionError

_ID = re.compile(r"(.*[ _])?(id|index|subject|user|patient|series|recording|trial|session)", re.I)
_TIME = re.compile(r"(.*[ _])?(time|timestamp|datetime|date|day|step)([ _]\(?m?s\)?)?", re.I)


def _named(frame: pd.DataFrame, columns: Any, pattern: re.Pattern[str]) -> list[Any]:
    return [frame.columns[k] for k in columns if pattern.fullmatch(str(frame.columns[k]))]


def call_by_step(frame: pd.DataFrame) -> str:
    """Return the keywords that would read a table with one step a row."""
    every = range(frame.shape[1])
    labels = [name for name in frame if str(name).casefold() in LABELS[:-1]]
    found = {"id": _named(frame, every, _ID), "time": _named(frame, every, _TIME), "label": labels}
    rest = [name for name in frame if not any(name in names for names in found.values())]
    keywords = [f"{key}={names[0]!r}" if names else f"{key}=..." for key, names in found.items()]
    channels = rest if len(rest) <= 8 and all(found.values()) else "[...]"
    return f"If it has one step a row, pass channels={channels}, {', '.join(keywords)}"


def check_series_by_row(
    frame: pd.DataFrame, layout: TableLayout, raw: RawSeries, guessed: bool
) -> None:
    """Refuse a table if one of its steps looks like an id, a time or the label.

    The values themselves are looked at only if the label was `guessed`.
    """
    steps, x = step_columns(frame, layout), raw.x[:1000, 0]
    label_is_named = layout.label is None or str(frame.columns[layout.label]).casefold() in LABELS
    labels = [frame.columns[k] for k in steps if str(frame.columns[k]).casefold() in LABELS[:-1]]
    if ids := _named(frame, steps, _ID):
        sign = f"the column {ids[0]!r} is among the steps. To set it aside, pass id={ids!r}"
    elif labels:
        sign = f"{labels[0]!r} is among the steps. If it is the label, pass label={labels[0]!r}"
    elif timed := _named(frame, steps, _TIME):
        sign = f"the column {timed[0]!r} suggests that time runs down the rows"
    elif not guessed or layout.label is None:
        return
    elif x.shape[1] > 1 and _counts(x[:, 0]) and not _counts(x[:, 1]):
        sign = "the first step counts upwards, as if time ran down the rows. If not, pass label="
    elif not label_is_named and _ends_in_labels(raw):
        sign = "the last column looks like the label. If it is, pass label=-1, and if not, label=0"
    elif (
        layout.header is None and not isinstance(frame.columns[0], str) and _begins_with_times(raw)
    ):
        sign = "the first row looks like a header of times. Pass header=True, or header=False"
    else:
        return
    raise DefinitionError(
        f"the table would be read as {len(raw.x):,} series of {raw.x.shape[2]:,} steps, one a row, "
        f"but {sign}. {call_by_step(frame)}",
    )


def check_one_recording(frame: pd.DataFrame, layout: TableLayout) -> None:
    """Refuse a table that is read as one recording, and seems to hold several."""
    unused = [k for k in range(frame.shape[1]) if k not in (*(layout.channels or ()), layout.label)]
    repeated = [k for k in _named(frame, unused, _TIME) if frame[k].duplicated().mean() > 0.4]
    several = [k for k in _named(frame, unused, _ID) if 1 < frame[k].nunique() <= len(frame) / 2]
    if several and (repeated or layout.time is None):
        raise DefinitionError(
            f"the table would be read as one recording of {len(frame):,} steps, but the column "
            f"{several[0]!r} suggests several series. If so, pass id={several[0]!r}; if "
            "not, drop that column",
        )


def _counts(column: NDArray[Any]) -> bool:
    """Tell whether a column mostly rises by one and the same step from row to row."""
    steps = np.diff(column)
    usual = np.median(steps) if len(steps) > 5 else 0
    return bool(usual > 0 and np.isclose(steps, usual, rtol=1e-2).mean() > 0.7)


def _ends_in_labels(raw: RawSeries) -> bool:
    """Tell whether the last column has a few whole values, unlike the first and the one before."""
    first = np.array([as_number(str(label)) for label in raw.labels], float)
    if raw.x.shape[2] < 2 or not np.isfinite(first).all():
        return False
    before, last = raw.x[:, 0, -2:].T
    n = len(np.unique(last))
    unlike = [(other % 1).any() or len(np.unique(other)) > 2 * n for other in (first, before)]
    return n > 1 and not (last % 1).any() and all(unlike)


def _begins_with_times(raw: RawSeries) -> bool:
    """Tell whether the first row rises evenly, under a label that no other row has."""
    steps = np.diff(raw.x[0, 0])
    even = len(steps) > 1 and steps[0] > 0 and np.allclose(steps, steps[0], rtol=1e-2)
    others = list(raw.labels[1:])
    return bool(even and len(set(others)) < len(others) and raw.labels[0] not in others)
