"""A gap is where rows are missing, and nothing else is."""

import re

import numpy as np
import pandas as pd
import pytest
from pandas.tseries.holiday import USFederalHolidayCalendar

from xts_torch import RecordedTSDataset

START = pd.Timestamp("2021-06-01 09:00")


def windows(times, rows=None, window=2, **keywords):
    """Return the windows of a channel that holds each row's true number."""
    frame = pd.DataFrame({"t": times, "row": np.arange(len(times))})
    frame = frame if rows is None else frame.iloc[rows]
    data = RecordedTSDataset.from_frame(
        frame, time="t", channels="row", window=window, stride=1, **keywords
    )
    return data["X"][:, 0].long().numpy(), data


def recording(seed):
    """Stamps at any rate, with jitter under a third of a step, from a clock that may be coarse."""
    rng = np.random.default_rng(seed)
    tick = rng.choice([1e-3, 0.01, 1, 60])
    step = tick * rng.choice([1, rng.uniform(1.02, 1.6), rng.uniform(1.5, 4), rng.uniform(4, 500)])
    n, jitter = rng.integers(300, 900), rng.choice([0, rng.uniform(0, 1 / 3), 0.333])
    seconds = step * (np.arange(n) + rng.uniform(1, 2) + jitter * rng.uniform(-1, 1, n))
    times = START + pd.to_timedelta(np.floor(seconds / tick).astype(int) * round(tick * 1000), "ms")
    return times, step, rng


@pytest.mark.parametrize("first_seed", range(0, 200, 50))
def test_no_window_is_lost_without_a_lost_row_and_none_crosses_three(first_seed):
    for seed in range(first_seed, first_seed + 50):
        times, step, rng = recording(seed)
        found, data = windows(times)
        assert found[:, 0].tolist() == list(range(len(times) - 1)), seed
        assert data.sampling_rate == pytest.approx(1 / step, rel=0.01), seed
        is_kept = np.ones(len(times), bool)
        for start in rng.choice(len(times) // 20 - 1, 3, replace=False) * 20 + 1:
            is_kept[start : start + rng.choice([3, 3, 4, 15])] = False
        found, _ = windows(times, np.flatnonzero(is_kept))
        assert (np.diff(found) == 1).all(), seed


@pytest.mark.parametrize("unit", ["s", "h", "D"])
@pytest.mark.parametrize("lost", [[50], [7, 31, 40, 160, 171, 300]])
def test_on_an_exact_clock_one_lost_row_is_a_gap(unit, lost):
    times = pd.date_range(START, periods=400, freq=unit)
    found, data = windows(times, np.setdiff1d(range(400), lost))
    assert (np.diff(found) == 1).all()
    assert data.n_dropped == len(lost)


def test_a_holiday_is_no_gap_and_a_lost_week_is_one():
    day = pd.offsets.CustomBusinessDay(calendar=USFederalHolidayCalendar())
    times = pd.date_range("2021-01-01", "2023-12-31", freq=day)
    found, data = windows(times, window=61)
    assert (len(found), data.sampling_rate) == (688, pytest.approx(1 / 86_400))
    for lost in (range(300, 305), range(300, 303)):
        found, data = windows(times, np.setdiff1d(range(len(times)), lost))
        assert ((np.diff(found) == 1).all(), data.n_dropped) == (True, 1)


def test_windows_are_not_lost_in_bulk_without_a_word():
    times = pd.date_range(START, periods=400, freq="h")
    rows = np.flatnonzero(np.random.default_rng(0).random(400) > 0.1)
    with pytest.raises(ValueError, match="windows would be lost") as refusal:
        windows(times, rows, window=12)
    keep, drop = re.findall(r"max_gap='([^']+)'", str(refusal.value))
    assert len(windows(times, rows, window=12, max_gap=keep)[0]) == len(rows) - 11
    assert (np.diff(windows(times, rows, window=12, max_gap=drop)[0]) == 1).all()


def test_rows_with_one_stamp_keep_their_order_in_a_file_that_is_newest_first():
    seconds = np.floor(1.05 * np.arange(200) + np.random.default_rng(0).uniform(0, 0.6, 200))
    assert (np.diff(seconds) == 0).any()
    found, _ = windows(START + pd.to_timedelta(seconds, "s"), np.arange(200)[::-1])
    assert found[:, 0].tolist() == list(range(199))


@pytest.mark.parametrize(("form", "n"), [("%m.%Y", 60), ("%Y.%m", 60), ("%d.%m", 11)])
def test_dates_with_one_dot_are_no_numbers(form, n):
    unit = "MS" if "Y" in form else "W"
    stamps = pd.date_range("2023-01-01", periods=n, freq=unit).strftime(form)
    pd.DataFrame({"t": stamps, "v": range(n)}).to_csv("sales.csv", index=False)
    data = RecordedTSDataset.from_file("sales.csv", time="t", channels="v", window=n)
    assert data["X"].flatten().tolist() == list(range(n))


def test_dates_before_1677():
    years = np.array([f"{year}-01-01" for year in range(1659, 1700)], "datetime64[s]")
    assert len(windows(years)[0]) == 40


def test_a_time_in_several_columns():
    t = pd.date_range("2021-01-30", periods=96, freq="h")
    columns = {"Year": t.year, "month": t.month, "day": t.day, "hour": t.hour}
    columns |= {"date": t.strftime("%d/%m/%Y"), "clock": t.strftime("%H:%M"), "v": range(96)}
    pd.DataFrame(columns).to_csv("air.csv", index=False)
    for time in (["year", "month", "day", "hour"], ["date", "clock"]):
        data = RecordedTSDataset.from_file("air.csv", time=time, channels="v", window=24)
        assert data["X"].flatten().tolist() == list(range(96))
        assert data.sampling_rate == pytest.approx(1 / 3600)
    with pytest.raises(ValueError, match="time: expected a date and a time"):
        RecordedTSDataset.from_file("air.csv", time=["day", "hour"], channels="v")


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("keywords", [{}, {"id": "who", "label": "doing"}])
def test_an_empty_row_may_be_a_missing_step(separator, keywords):
    frame = pd.DataFrame({"a": np.arange(9.0), "who": "ann", "doing": "sit"}).drop([3, 4])
    frame = frame.reindex(range(10))
    frame.to_csv("log.csv", sep=separator, index=False)
    for read, source in (
        (RecordedTSDataset.from_file, "log.csv"),
        (RecordedTSDataset.from_frame, frame),
    ):
        with pytest.raises(ValueError, match=r"(line 5|row 3).*a step may be missing"):
            read(source, channels="a", **keywords)
        data = read(source, channels="a", missing="interpolate", **keywords)
        assert data["X"].flatten().tolist() == list(range(9))
