"""Tables, times and labels as people save and type them."""

import itertools
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import xts_torch as xt
from tests.helpers import same

from_frame, read = xt.RecordedTSDataset.from_frame, xt.RecordedTSDataset.from_file
pytestmark = pytest.mark.filterwarnings("error", "ignore:weak model")

VALUES = np.random.default_rng(0).normal(0, 900, (24, 4)).round(2)
WIDE = pd.DataFrame(VALUES, columns=["h0", "h1", "h2", "h3"]).assign(kind=["up", "down"] * 12)
LONG = pd.DataFrame(
    {
        "who": np.repeat(["a", "b"], 12),
        "when": pd.date_range("2024-01-30 18:00", periods=24, freq="6h"),
        "heat": VALUES[:, 0],
        "kind": np.repeat(["up", "down"], 12),
        "salt": VALUES[:, 1],
    }
)
BY_STEP = {"id": "who", "time": "when", "channels": ["heat", "salt"], "label": "kind"}
CHANGES = {
    "a title": lambda rows, mark: ["Pump 7, exported 2024-05-01", "", *rows],
    "a padded title": lambda rows, mark: [f"rate{mark}50{mark * 3}", mark * 4, *rows],
    "units": lambda rows, mark: [rows[0], mark.join(["-", "UTC", "m/s", "%", "1/min"]), *rows[1:]],
    "empty rows": lambda rows, mark: [*rows[:5], mark * 4, "", *rows[5:], mark * 4],
    "the header again": lambda rows, mark: [*rows[:9], rows[0], *rows[9:]],
    "a capital header": lambda rows, mark: [rows[0].upper(), *rows[1:]],
    "a mark at each end": lambda rows, mark: [row + mark for row in rows],
    "a semicolon at each end": lambda rows, mark: [rows[0], *(row + ";" for row in rows[1:])],
    "an index": lambda rows, mark: [
        f"{k - 1 if k else chr(34) * 2}{mark}{row}" for k, row in enumerate(rows)
    ],
}


def content(data):
    return data["X"].tolist(), data["y"].tolist(), data.classes, data.sampling_rate


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("marks", [",.", ";.", ";,", "\t,", " .", " ,"])
@pytest.mark.parametrize(
    ("frame", "keywords"), [(WIDE, {}), (WIDE, {"label": "kind"}), (LONG, BY_STEP)]
)
def test_a_table_as_people_save_it_equals_the_clean_one(frame, keywords, marks, change):
    rows = frame.to_csv(sep=marks[0], decimal=marks[1], index=False).splitlines()
    Path("a.csv").write_text("\n".join(CHANGES[change](rows, marks[0])), encoding="utf-8")
    assert content(read("a.csv", **keywords)) == content(from_frame(frame, **keywords))


@pytest.mark.parametrize(("frame", "keywords"), [(WIDE, {}), (LONG, BY_STEP)])
def test_an_excel_sheet(frame, keywords):
    with pd.ExcelWriter("a.xlsx") as book:
        frame.to_excel(book, startrow=2)
        book.sheets["Sheet1"]["A1"] = "My title"
    assert content(read("a.xlsx", **keywords)) == content(from_frame(frame, **keywords))


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1.234,5", "2.000"], [1234.5, 2000]),
        (["1,234.5", "2,000"], [1234.5, 2000]),
        (["1 234,5", "\N{MINUS SIGN}2"], [1234.5, -2]),
        (["\N{MINUS SIGN}2,5", "1\N{NO-BREAK SPACE}000"], [-2.5, 1000]),
        (["1,234,567", "12"], [1234567, 12]),
        (["(1,234.5)", "(2)"], [-1234.5, -2]),
    ],
)
def test_marks_within_numbers(cells, expected):
    Path("a.csv").write_text("v;w\n" + "".join(f"{cell};1\n" for cell in cells))
    for data in (read("a.csv", channels="v"), from_frame(pd.DataFrame({"v": cells}), channels="v")):
        same(data["X"][0, 0], expected)


@pytest.mark.parametrize("ending", ["csv", "ts"])
def test_a_label_in_another_letter_case_joins_its_usual_spelling(ending):
    def labelled(*labels):
        if ending == "csv":
            rows = [f"{label},{k}.5,2" for k, label in enumerate(labels)]
        else:
            rows = ["@data", *(f"1,2:{label}" for label in labels)]
        Path(f"a.{ending}").write_text("\n".join(rows))
        return read(f"a.{ending}")

    data = labelled("Walk", "run", "walk", "walk", "Run.", "run")
    assert (data.classes, data["y"].tolist()) == (["run", "walk"], [1, 0, 1, 1, 0, 0])
    for doubtful in (["a", "a", "A"], ["walk", "run", "Walk"]):
        with pytest.raises(ValueError, match=r"line [34].*in letter case alone"):
            labelled(*doubtful)


def timed(times, **keywords):
    frame = pd.DataFrame({"t": times, "v": range(len(times))})
    frame.to_csv("a.csv", index=False)
    return read("a.csv", time="t", channels="v", **keywords)


@pytest.mark.parametrize(
    ("form", "step", "seconds"),
    [
        ("%d/%m/%Y", "D", 86400),
        ("%m/%d/%y", "D", 86400),
        ("%d.%m.%Y %H:%M", "h", 3600),
        ("%d %b %Y", "D", 86400),
        ("%B %d, %Y", "D", 86400),
        ("%m/%d/%Y %I:%M:%S %p", "h", 3600),
        ("%Y%m%d", "D", 86400),
        ("%Y%m%d%H%M", "h", 3600),
        ("%H:%M:%S", "min", 60),
        ("%H.%M.%S", "min", 60),
        ("%I:%M %p", "min", 60),
        ("%M:%S.%f", "100ms", 0.1),
        ("%H:%M", "min", None),
        ("%b-%y", "MS", 86400 * 30.44),
        ("%d/%m/%Y", "MS", 86400 * 30.44),
    ],
)
def test_spellings_of_times(form, step, seconds):
    times = pd.date_range("2021-01-30 23:59", periods=60, freq=step).strftime(form)
    data = timed(times, window=60)
    assert data["X"].flatten().tolist() == list(range(60))
    assert data.sampling_rate == (seconds and pytest.approx(1 / seconds, rel=0.01))


def test_the_newest_row_may_come_first():
    times = pd.date_range("2021-01-01", periods=12).strftime("%d/%m/%Y")[::-1]
    assert timed(times)["X"].flatten().tolist() == list(range(12))[::-1]


@pytest.mark.parametrize("seed", range(5))
def test_jitter_is_no_gap_and_one_missing_step_is(seed):
    seconds = (np.arange(2000) + np.random.default_rng(seed).uniform(-0.25, 0.25, 2000)) / 50
    assert len(timed(seconds, window=100)) == 20
    data = timed(np.delete(seconds, 1050), window=100, stride=1)
    assert (len(data), data.n_dropped) == (1900 - 99, 99)
    assert "n_dropped=99" in repr(data)
    assert timed(np.delete(seconds, 1050), window=100, stride=1, max_gap=0.1).n_dropped == 0


def test_pauses_that_the_calendar_repeats_are_no_gaps():
    days = pd.bdate_range("2021-01-04", periods=30)
    hours = pd.DatetimeIndex([day + pd.Timedelta(hours=k) for day in days for k in range(9, 17)])
    for times in (days, hours, days[:8]):
        assert timed(times, window=4, stride=1).n_dropped == 0
    assert timed(hours.delete(2), window=4, stride=1).n_dropped == 2
    assert timed(days, window=4, stride=1, max_gap="1D").n_dropped == 5 * 3


def test_an_index_of_dates_is_the_time_and_a_repeated_row_counts_once():
    days = pd.to_datetime(["2024-01-02", "2024-01-01", "2024-01-02", "2024-01-03", "2024-06-01"])
    data = from_frame(pd.DataFrame({"v": [2, 1, 2, 3, 4]}, days), channels="v", window=2, stride=1)
    assert data["X"][:, 0].tolist() == [[1, 2], [2, 3]]


def accuracy(results):
    return results.performance()["accuracy"][0]


def first_steps(x):
    return 5 * x[:, 0, :3]


X, Y = torch.eye(12)[[0, 1, 2] * 2, None], np.array([0, 1, 2] * 2)


@pytest.mark.parametrize("absent", range(3))
def test_data_that_lacks_a_class_is_matched_or_refused(absent):
    def compared(labels, **options):
        data = xt.RecordedTSDataset(X[absent != Y], labels[absent != Y])
        return xt.compare(first_steps, data, "saliency", "sparseness", **options)

    names = np.array(["a", "b", "c"])[Y]
    assert accuracy(compared(names, donors=xt.RecordedTSDataset(X, names))) == 1
    assert accuracy(compared(names, class_names=["a", "b", "c"])) == 1
    for labels, is_clear in ((names, False), (Y, absent != 0), (Y + 1, absent != 2)):
        if is_clear:
            assert accuracy(compared(labels)) == 1
        else:
            with pytest.raises(ValueError, match="Pass the training set as donors="):
                compared(labels)


def test_an_ordered_categorical_keeps_its_order():
    labels = pd.Categorical.from_codes(Y, ["low", "mid", "high"], ordered=True)
    frame = pd.DataFrame(X[:, 0].numpy()).assign(label=labels)
    for data in (from_frame(frame), xt.RecordedTSDataset(X, frame["label"])):
        assert data["y"].tolist() == Y.tolist()


@pytest.mark.parametrize("output", ["regression", "forecast"])
def test_whole_numbers_stay_targets(output):
    x, steps = torch.randint(50, 200, (30, 1, 6)).float(), 0 if output == "regression" else slice(3)
    data = xt.RecordedTSDataset(x, x[:, 0, steps].long())
    results = xt.compare(lambda x: x[:, 0, steps], data, "saliency", output=output)
    assert results.performance()["rmse"][0] == 0


@pytest.mark.parametrize("names", [("attack", "normal"), ("worn", "fine"), (-1, 1), (1, 0)])
def test_the_rarer_name_is_the_anomaly(names):
    rare = np.isin(np.arange(100), [3, 25, 26, 41, 58, 62, 77, 99])
    frame = pd.DataFrame({"v": 9.0 * rare + np.arange(100) / 100, "s": np.where(rare, *names)})
    keywords = {"channels": "v", "label": "s", "window": 10, "window_label": "max"}
    first = from_frame(frame, **keywords)
    for data in (first, from_frame(frame, classes=first.classes, **keywords)):
        assert [data.classes[k] == names[0] for k in data["y"]] == rare.reshape(10, 10).any(
            1
        ).tolist()
        results = xt.compare(lambda x: x.amax((1, 2)), data, "saliency", output="anomaly")
        assert results.performance()["auroc"][0] == 1
    stated = from_frame(frame, classes=names, **keywords)
    assert {stated.classes[k] for k in stated["y"]} == {names[1]}


def test_a_window_takes_its_last_real_target():
    frame = pd.DataFrame({"v": range(9), "life": np.arange(9)[::-1] + 0.5})
    assert from_frame(frame, channels="v", label="life", window=3)["y"].tolist() == [6.5, 3.5, 0.5]


def test_values_keep_their_precision_until_they_are_normalised_or_reach_a_model():
    data = xt.RecordedTSDataset(1e9 + np.arange(8.0)[None], None, normalization="zscore")
    same(data["X"].std(correction=0), 1)
    x, seen = np.random.default_rng(0).normal(size=(12, 8)), set()

    class Watching(LogisticRegression):
        def predict_proba(self, x):
            seen.add(x.dtype.name)
            return super().predict_proba(x)

    for dtype in ("float64", "float32"):
        seen.clear()
        xt.assess(Watching().fit(x, x[:, 0] > 0), xt.RecordedTSDataset(x.astype(dtype), None))
        assert seen == {dtype}


@pytest.mark.parametrize("kind", ["one series each", "one recording", "a rare class"])
def test_each_split_has_every_class(kind):
    labels = (
        np.repeat(range(4), 100) if kind != "a rare class" else np.repeat([0] * 17 + [1] * 3, 20)
    )
    ids = np.arange(400) // {"one series each": 100, "one recording": 400, "a rare class": 20}[kind]
    frame = pd.DataFrame({"k": ids, "v": np.arange(400), "y": labels})
    data = from_frame(frame, id="k", channels="v", label="y", window=5, stride=1)
    parts = data.splits(train=0.8, val=0.1, test=0.1).values()
    assert all(len(part["y"].unique()) == len(data.classes) for part in parts)
    for a, b in itertools.combinations(parts, 2):
        assert not torch.isin(a["X"], b["X"]).any()


@pytest.mark.parametrize("seed", range(24))
def test_no_training_input_changes_with_held_out_or_later_values(seed):
    rng, n = np.random.default_rng(seed), 240
    frame = pd.DataFrame({"k": np.arange(n) // [240, 120, 30][seed % 3], "at": np.arange(n)})
    frame["v"] = np.where(rng.random(n) < 0.2, np.nan, rng.normal(size=n))
    cuts = [{}, {"window": 12}, {"window": 12, "stride": 1, "horizon": 2, "label": "v"}][
        seed // 3 % 3
    ]
    layout = {"id": "k", "missing": "interpolate"} | cuts

    def training(table, **more):
        return from_frame(table, **layout | more).splits(train=0.6, test=0.4)["train"]

    def inputs(table):
        return training(table, channels="v", normalization=["none", "zscore"][seed % 2])["X"]

    steps = training(frame, channels="at")["X"][:, 0].long()
    assert torch.equal(
        inputs(frame.assign(v=frame["v"] + 50 * ~frame["at"].isin(steps.unique().tolist()))),
        inputs(frame),
    )
    row = rng.integers(len(steps))
    later = frame.assign(v=frame["v"] + 50 * (frame["at"] > int(steps[row].max())))
    assert torch.equal(inputs(later)[row], inputs(frame)[row])


def test_planted_training_samples_do_not_change_with_held_out_values():
    def training(values, plant):
        windows = from_frame(pd.DataFrame({"v": values}), channels="v", window=20, stride=1)
        task = xt.TimeSeriesBuilder(20, normalization="none").for_class(0)
        task.add_signal(xt.recordings(windows, standardize=plant is not None))
        task = xt.plant(windows)["pulse_not_sine"] if plant else task
        return xt.SyntheticTSDataset(task, 200, seed=0)["X"]

    values = np.random.default_rng(0).normal(size=400)
    held_out = ~np.isin(np.arange(400), training(np.arange(400.0), None))
    assert 100 < held_out.sum() < 200
    for plant in (False, True):
        assert torch.equal(training(values + 50 * held_out, plant), training(values, plant))


def test_intervals_over_overlapping_windows_cover_the_truth():
    """By symmetry, the mean score and the accuracy are both 0.5."""

    def share(attributions, mask):
        return (attributions > 0).float().mean((1, 2))

    covered = []
    for seed in range(20):
        frame = pd.DataFrame({"v": np.random.default_rng(seed).normal(size=400), "y": 1, "m": 1})
        data = from_frame(
            frame, channels="v", label="y", mask="m", window=30, stride=1, classes=[0, 1]
        )
        results = xt.compare(lambda x: x.mean((1, 2)), data, {"x": data["X"]}, share)
        same(results.summary()["mean"], results.scores["value"].mean())
        tables = (
            results.summary(),
            results.leaderboard(),
            results.performance().rename(columns=lambda k: re.sub("accuracy_", "", k)),
        )
        covered.append([table["low"][0] <= 0.5 <= table["high"][0] for table in tables])
    assert np.mean(covered, 0).min() >= 0.85


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("t0 t1 t10 t2", [0, 1, 3, 2]),
        ("t2 t0 t3 t1", [1, 3, 0, 2]),
        ("h22 h23 h0 h1", [0, 1, 2, 3]),
        ("lag3 lag2 lag1 lag0", [0, 1, 2, 3]),
        ("t-3 t-2 t-1 t-0", [0, 1, 2, 3]),
    ],
)
def test_numbered_columns_are_put_in_the_order_of_time(names, expected):
    assert (
        from_frame(pd.DataFrame([range(4)], columns=names.split()))["X"][0, 0].tolist() == expected
    )


@pytest.mark.parametrize("stem", ["t", "T_", "lag", "t-"])
@pytest.mark.parametrize("first", [0, 1, 2, 5, 9, 95])
def test_columns_that_were_sorted_by_the_alphabet_are_put_back(stem, first):
    frame = pd.DataFrame([range(12)], columns=[f"{stem}{first + k}" for k in range(12)])
    assert from_frame(frame.sort_index(axis=1))["X"].flatten().tolist() == list(range(12))


def test_columns_that_count_down_are_refused():
    with pytest.raises(ValueError, match="count down from 'h3'"):
        from_frame(WIDE.iloc[:, ::-1])


def test_remarks_beside_numbered_steps_are_passed_over():
    WIDE.assign(remarks=["", "checked"] * 12).to_csv("a.csv", index=False)
    assert content(read("a.csv", label="kind")) == content(from_frame(WIDE))
