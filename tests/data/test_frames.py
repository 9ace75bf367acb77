"""Users' tables: layouts, windows, splits and names."""

import tracemalloc
import warnings
from collections import Counter
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml

import xts_torch as xt
from tests.helpers import cnn, write_ts
from xts_torch.cli import main

from_frame, read = xt.RecordedTSDataset.from_frame, xt.RecordedTSDataset.from_file
LONG = {"id": "who", "time": "when", "channels": ["acc_x", "acc_y"], "label": "doing"}


def long_table(n=6, n_steps=20):
    x = np.random.default_rng(0).normal(size=(n, 2, n_steps)).astype("float32")
    labels = np.array(["Walking", "Running"] * n)[:n]
    frame = pd.DataFrame(
        {
            "who": np.repeat([f"p{k}" for k in range(n)], n_steps),
            "when": np.tile(pd.date_range("2024-01-31", periods=n_steps, freq="100ms"), n),
            "acc_x": x[:, 0].ravel(),
            "acc_y": x[:, 1].ravel(),
            "doing": labels.repeat(n_steps),
            "note": 'fine, "really",\nall of it',
        }
    )
    return frame, x, labels


def by_loop(frame, window, stride, rule, horizon):
    """The definition, one row at a time."""
    samples, dropped, possible = [], 0, 0
    for who in dict.fromkeys(frame["who"]):
        rows = sorted(
            (r for r in frame.to_dict("records") if r["who"] == who), key=lambda r: r["t"]
        )
        runs = [[rows[0]]]
        for row in rows[1:]:
            if window and row["t"] - runs[-1][-1]["t"] > 1.5:
                runs.append([])
            runs[-1].append(row)
        span, step = (window or 0) + (horizon or 0), stride or window or 1
        possible += len(range(0, len(rows) - span + 1, step)) if window else 0
        for run in runs:
            size = window or len(run)
            for first in range(0, len(run) - size - (horizon or 0) + 1, stride or size):
                part = run[first : first + size]
                labels = [row["y"] for row in part]
                y = {
                    "uniform": labels[0],
                    "max": max(labels),
                    "majority": min(Counter(labels).items(), key=lambda item: (-item[1], item[0]))[
                        0
                    ],
                    "per_step": labels,
                }[rule]
                if horizon:
                    y = [row["y"] for row in run[first + size : first + size + horizon]]
                elif rule == "uniform" and len(set(labels)) > 1:
                    dropped += 1
                    continue
                marked = [bool(row["m"]) for row in part]
                samples.append(([[row[c] for row in part] for c in "ba"], y, [marked] * 2))
    return samples, max(dropped, possible - len(samples))


@pytest.mark.filterwarnings("ignore:.*has a gap")
@pytest.mark.parametrize("seed", range(40))
def test_random_layouts_equal_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    parts = [
        pd.DataFrame(
            {
                "who": who,
                "t": np.append(np.ones(12), rng.choice([1, 1, 1, 1, 1, 1.4, 4], n - 12)).cumsum(),
                "y": np.append([0] * 9, rng.integers(0, 3, n).repeat(3))[:n],
            }
        )
        for who, n in enumerate(rng.integers(15, 40, 1 + seed % 3))
    ]
    frame = pd.concat([*parts, pd.DataFrame({"who": 9, "t": [0, 1, 2], "y": [0, 1, 2]})])
    frame = frame.sample(frac=1, random_state=seed)
    frame[["a", "b"]], frame["m"] = (
        rng.integers(-9, 9, (len(frame), 2)),
        rng.integers(0, 2, len(frame)),
    )
    rule = ["uniform", "majority", "max", "per_step"][seed % 4]
    window = None if seed % 5 == 0 and rule != "uniform" else int(rng.integers(1, 8))
    stride = window and [None, 1, 3, 9][seed // 4 % 4]
    horizon = 2 if window and seed % 7 == 0 else None
    cuts = {"window": window, "stride": stride, "window_label": rule, "horizon": horizon}
    expected, dropped = by_loop(frame, window, stride, rule, horizon)
    cuts["max_gap"] = 2 if dropped > len(expected) else None  # which has to be confirmed
    data = from_frame(frame, id="who", time="t", channels=["b", "a"], label="y", mask="m", **cuts)
    assert (len(data), data.n_dropped) == (len(expected), dropped)
    for x, y, mask, n, one in zip(
        *(data[k] for k in ("x", "y", "mask", "length")), expected, strict=True
    ):
        assert (
            x[:, :n].tolist(),
            (y[:n] if y.ndim and not horizon else y).tolist(),
            mask[:, :n].tolist(),
        ) == one


@pytest.mark.parametrize("suffix", ["csv", "tsv", "parquet"])
def test_a_shuffled_long_file_equals_the_archives_format(suffix):
    frame, x, labels = long_table()
    frame = pd.concat([frame[::20], frame.drop(frame.index[::20]).sample(frac=1, random_state=0)])
    if suffix == "parquet":
        pytest.importorskip("pyarrow")
        frame.to_parquet("a.parquet")
    else:
        frame.to_csv(f"a.{suffix}", sep=",\t"[suffix == "tsv"], index=False, encoding="utf-8-sig")
    data, expected = read(f"a.{suffix}", **LONG), read(write_ts("a.ts", x, labels))
    assert all(map(torch.equal, data[:], expected[:]))
    assert (data.classes, data.channel_names) == (expected.classes, ["acc_x", "acc_y"])
    assert data.sampling_rate == 10


def test_one_series_a_row_with_columns_set_aside():
    Path("a.csv").write_text("My title\n7,a,.5,1.5,up\n8,b,2.5,,down\n")
    for data in (
        read("a.csv", skip_rows=1, id=[0, 1], label=-1),
        from_frame(pd.read_csv("a.csv", skiprows=1, header=None), id=[0, 1], label=-1),
    ):
        assert data["X"].tolist() == [[[0.5, 1.5]], [[2.5, 0]]]
        assert (data.classes, data["y"].tolist(), data["length"].tolist()) == (
            ["down", "up"],
            [1, 0],
            [2, 1],
        )
    assert read("a.csv", skip_rows=1, id=[0, 1], label=-1, window=1)["y"].tolist() == [1, 1, 0]
    assert list(from_frame(pd.DataFrame([[1, 2], [3, 4]]))[0]) == ["x"]


def test_empty_cells_follow_missing_within_each_series():
    frame = pd.DataFrame({"k": [1, 1, 1, 2, 2], "v": [1, None, 3, None, 8], "y": 0})
    options = {"id": "k", "channels": "v", "label": "y"}
    assert from_frame(frame, missing="interpolate", **options)["X"][:, 0].tolist() == [
        [1, 2, 3],
        [8, 8, 0],
    ]
    assert from_frame(frame, missing="zero", **options)["X"][:, 0].tolist() == [
        [1, 0, 3],
        [0, 8, 0],
    ]
    Path("a.csv").write_text("a,b\n1,1\n,\n\n3,3\n,\n")
    assert read("a.csv", channels="a", missing="interpolate")["X"].tolist() == [[[1, 2, 3]]]
    Path("b.csv").write_text("a,b\n,\n1,1\n\n3,3\n,\n")
    assert read("b.csv", channels="a")["X"].tolist() == [[[1, 3]]]


@pytest.mark.parametrize(
    ("column", "value", "options", "message"),
    [
        (
            "note",
            "",
            {"channels": ["acc_x", "acy"]},
            "unknown column 'acy'; the nearest is 'acc_y'",
        ),
        ("note", "", {"label": 9}, "no column 9; the table has 6"),
        ("acc_y", "broken", {}, "row 23, column 'acc_y': expected a number, got 'broken'"),
        ("acc_y", None, {}, "row 23, column 'acc_y': the value is missing.*missing='interpolate'"),
        ("when", "2024-01-31", {}, "row 23, column 'when': the time .* is repeated.*id="),
        ("when", "noon-ish", {}, "row 23, column 'when': expected a number or a date"),
        ("who", None, {}, "row 23, column 'who': the id is missing"),
        (
            "doing",
            "Sitting",
            {},
            "row 23, column 'doing': the label changes within a series. Give window=",
        ),
        ("doing", None, {}, "row 23, column 'doing': the label nan stands for a missing"),
        ("note", "", {"window": 21}, "21 steps, and the longest series without a gap has 20"),
        ("note", "", {"stride": 2}, "stride needs window="),
        ("note", "", {"mask": "acc_x"}, "row 0, column 'acc_x': expected 0 or 1"),
        ("note", "", {"channels": None, "time": None}, "If each row is one step, pass channels="),
    ],
)
def test_bad_input_names_the_column_the_row_and_the_cure(column, value, options, message):
    frame = long_table()[0].astype(object)
    frame.loc[23, column] = value
    with pytest.raises(ValueError, match=message):
        from_frame(frame, **LONG | options)


def test_dates_that_may_begin_with_the_day_are_not_guessed():
    frame = pd.DataFrame({"t": ["02/01/2024", "01/02/2024", "03/01/2024"], "v": [1, 3, 2]})
    with pytest.raises(ValueError, match=r"row 2, .*out of order.*several ways"):
        from_frame(frame, time="t", channels="v")
    frame.loc[1, "t"] = "13/01/2024"
    with pytest.warns(xt.ValidityWarning, match="the time has a gap"):
        assert from_frame(frame, time="t", channels="v")["X"].tolist() == [[[1, 2, 3]]]


@pytest.mark.parametrize(("n", "window"), [(10, None), (10, 5), (1, 5), (2, None)])
def test_splits_share_no_point(n, window):
    frame = long_table(n, 60)[0].assign(acc_x=np.arange(1, n * 60 + 1))
    parts = from_frame(frame, window=window, stride=window and 1, **LONG).splits()
    points = {name: set(part["X"][:, 0].flatten().tolist()) for name, part in parts.items()}
    assert all(a.isdisjoint(b) for a, b in combinations(points.values(), 2))
    assert {k: len(v) / n for k, v in points.items()} == {"train": 36, "val": 12, "test": 12}
    assert all(len(part["y"].unique()) == min(n, 2) for part in parts.values())


def test_overlapping_windows_are_made_only_when_they_are_read():
    frame = pd.DataFrame(np.zeros((200_000, 6), "float32")).assign(y=0)
    tracemalloc.start()
    data = from_frame(frame, channels=list(range(6)), label="y", window=500, stride=1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * 200_000 * 6 * 4
    assert (len(data), data[-1].x.shape) == (199_501, (6, 500))


def test_a_mask_of_steps_marks_every_channel():
    data = xt.RecordedTSDataset(np.ones((3, 2, 4)), [0, 1, 0], mask=[0, 1, 1, 0])
    assert data["mask"].int().tolist() == [[[0, 1, 1, 0]] * 2] * 3


def counted(n=30):
    return "".join(f"{t // 10},{t % 10},{t * 0.37 % 1:.2f},{t * 0.61 % 1:.2f}\n" for t in range(n))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "subject,time,x,y,label\n1,0,.5,.25,a\n1,1,.5,.75,a\n",
            r"'subject' does not look like a step.*channels=\['x', 'y'\], id='subject', time='time', label='label'",
        ),
        ("timestamp,x,y,z,label\n0,.1,.2,.3,0\n20,.4,.5,.6,1\n", "time='timestamp'"),
        (counted(), "time ran down them"),
        (".1,.2,.3,0.0\n.4,.5,.6,1.0\n", "does not look like class labels.*-1 is the last"),
        ("x,y,z,class\n.1,.2,.3,1\n.4,.5,.6,2\n", "label='class'"),
        ("volts,label\n.1,0\n.4,1\n", "channels=\\['volts'\\]"),
        ("kind,400,402,404\na,.1,.2,.4\na,.4,.5,.7\n", "header=True"),
    ],
)
def test_a_file_that_may_have_another_layout_shows_the_other_call(text, message):
    Path("a.csv").write_text(text)
    with pytest.raises(xt.DefinitionError, match=message):
        read("a.csv")


@pytest.mark.parametrize(
    "text",
    [
        "t0,t1,t2,activity\n.1,.2,.3,1\n.4,.5,.6,2\n",
        "species,0.0,0.5,1.0\n1,.1,.2,.3\n2,.4,.5,.6\n",
        ",h0,h1,h2,Label\n0,.1,.2,.3,1\n1,.4,.5,.6,2\n",
        "id,label,time_1,time_2,time_3\n7,1,.1,.2,.3\n8,2,.4,.5,.6\n",
    ],
)
def test_a_plain_file_is_read_without_a_warning(text):
    Path("a.csv").write_text(text)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        data = read("a.csv")
    assert data.classes == [1, 2]
    np.testing.assert_allclose(data["X"][:, 0], [[0.1, 0.2, 0.3], [0.4, 0.5, 0.6]], rtol=1e-6)


def stretches(source, **options):
    task = xt.TimeSeriesBuilder(n_timesteps=5, normalization="none").for_class(0)
    task.add_signal(xt.recordings(source, standardize=False, **options))
    return xt.SyntheticTSDataset(task, 20, seed=0)["x"]


def test_recordings_take_the_same_keywords():
    frame = pd.DataFrame(
        [(k, t, 100 * k) for t in range(40) for k in range(3)], columns=["series", "time", "v"]
    )
    frame.to_csv("a.csv", index=False)
    for source in ("a.csv", frame):
        assert not stretches(source, channels="v", id="series", time="time").std(-1).any()
    with pytest.raises(xt.DefinitionError, match=r"suggests several series.*id='series'"):
        stretches("a.csv", channels=["v"])
    Path("b.csv").write_text("".join(f"{t},0.5\n" for t in range(1, 99)))
    assert stretches("b.csv", channels=[1]).unique().tolist() == [0.5]


def test_names_reach_tables_plots_and_reports_and_stay_text():
    frame = long_table()[0].replace({"Running": "=<b>R&D_$1$"}).rename(columns={"acc_x": "_<i>x"})
    data = from_frame(frame, **LONG | {"channels": ["_<i>x", "acc_y"]})
    xt.compare(cnn(2), data, "saliency", "ds_zero", keep_attributions=True).save("out")
    results = xt.Results.load("out")
    assert results.scores["true_class"].unique().tolist() == [1, 0]
    assert (
        results.summary("true_class")["class_name"].tolist()
        == data.classes
        == ["=<b>R&D_$1$", "Walking"]
    )
    assert r"R\&D\_\$1\$" in results.table("ds_zero", columns="true_class").to_latex()
    results.report("report.html")
    page = Path("report.html").read_text(encoding="utf-8")
    assert "gap =&lt;b&gt;R&amp;D" in page
    assert "<b>R" not in page
    figure = results.plot_worst("saliency", "ds_zero")
    heat_map = figure.axes[-1]
    assert [label.get_text() for label in heat_map.get_yticklabels()] == data.channel_names
    assert (heat_map.get_xlabel(), len(heat_map.child_axes)) == ("time (s)", 1)
    assert any("Walking" in ax.get_title() for ax in figure.axes)

    plain = torch.utils.data.TensorDataset(*data[:])
    named = xt.compare(
        cnn(2), plain, "saliency", class_names=["a", "b"], channel_names=["u", "v"], sampling_rate=5
    )
    assert [named.settings[k] for k in ("class_names", "channel_names", "sampling_rate")] == [
        ["a", "b"],
        ["u", "v"],
        5,
    ]
    with pytest.raises(ValueError, match=r"channel_names: expected 2 name\(s\), got 1"):
        xt.compare(cnn(2), plain, "saliency", channel_names=["u"])


def test_studies_and_commands_take_the_same_keywords():
    long_table(10)[0].to_csv("a.csv", index=False)
    study = {
        "datasets": {"own": {"train": "a.csv", "test": "a.csv", "window": 10, "stride": 5} | LONG},
        "models": {"model": "fcn", "n_filters": 2},
        "training": {"max_epochs": 1},
        "methods": "saliency",
        "metrics": "ds_zero",
    }
    results = xt.run_study(yaml.safe_load(yaml.safe_dump(study)), device="cpu")
    assert results.summary("true_class")[["class_name", "n"]].values.tolist() == [
        ["Running", 15],
        ["Walking", 15],
    ]
    assert (
        main(
            [
                "plot",
                "a.csv",
                "--channels",
                "acc_x",
                "3",
                "--id",
                "who",
                "--label",
                "-2",
                "--window",
                "5",
            ]
        )
        == 0
    )
    assert Path("a.png").exists()
