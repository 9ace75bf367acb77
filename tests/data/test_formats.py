"""Recorded data in files, as people save them."""

import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings, strategies as st

import xts_torch as xt
from tests.helpers import write_ts

read = xt.RecordedTSDataset.from_file

X = np.array([[0.5, -1.25, 3e-4, 2.0], [1.5, 2.5, -3.5, 4.0], [7.0, 8.25, 9.0, -1.0]], "float32")
LABELS = ["10", "9", "10"]


def table(separator, labels=LABELS):
    return "".join(separator.join([y, *map(str, x)]) + "\n" for x, y in zip(X, labels, strict=True))


def saved(name, text):
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return Path(name)


def content(data):
    return data["X"].tolist(), [data.classes[k] for k in data["y"]], data["length"].tolist()


EXPECTED = X[:, None].tolist(), [10, 9, 10], [4] * 3
TS = "@problemName a\n@equalLength true\n@seriesLength 4\n@classLabel true 10 9\n@data\n" + "".join(
    f"{','.join(map(str, x))}:{y}\n" for x, y in zip(X, LABELS, strict=True)
)
CLEAN = {
    "a.ts": TS,
    "a.tsv": table("\t"),
    "a.csv": table(","),
    "semicolons.CSV": table(";"),
    "a.txt": table("  "),
}
AS_SAVED = {
    "clean": str,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n"),
    "no last line end": str.rstrip,
    "upper case": str.upper,
    "a title": lambda text: "Pump 7 of 2024\n\n" + text,
    "a comment": lambda text: "# Größe: 1,5\n" + text,
    "spaces": lambda text: re.sub("([,;:])", r" \1 ", text),
    "quoted numbers": lambda text: re.sub(r"-?\d+\.\d+", r'"\g<0>"', text),
    "trailing separators": lambda text: re.sub(r"(?m)^\d.*?([,;\t ]).*$", r"\g<0>\1", text),
    "one trailing separator": lambda text: re.sub(
        r"(?m)^\d.*?([,;\t ]).*$", r"\g<0>\1", text, count=1
    ),
    "labels as floats": lambda text: re.sub(r"\b10\b", "1.0000e+01", text),
}


@pytest.mark.parametrize("change", AS_SAVED)
@pytest.mark.parametrize("name", CLEAN)
def test_files_as_people_save_them(name, change):
    data = read(saved(name, AS_SAVED[change](CLEAN[name])))
    assert (content(data), data.classes) == (EXPECTED, [9, 10])


@pytest.mark.parametrize("separator", [",", ";", "\t", " "])
@pytest.mark.parametrize(
    "header", ["label t0 t1 t2 t3", "Class 0 1 2 3", "kind 1 2 3 4", "0 1 2 3 4"]
)
def test_a_header_row_and_text_labels(separator, header):
    head = header.replace(" ", separator) + "\n"
    assert content(read(saved("a.csv", head + table(separator)))) == EXPECTED
    for start in ("", head) if "kind" not in header else ():
        named = read(
            saved("a.csv", start + table(separator, ['"Walk, fast"', "EU", '"Walk, fast"']))
        )
        assert (named.classes, named["X"].tolist()) == (["EU", "Walk, fast"], EXPECTED[0])


@pytest.mark.parametrize("index", [False, True])
def test_a_frame_with_its_label_last(index):
    pd.DataFrame(X).assign(label=[10, 9, 10]).to_csv("a.csv", index=index)
    assert content(read("a.csv")) == EXPECTED


def test_padding_missing_values_stamps_and_targets():
    for text in ("1,2,3,NaN,nan\n2,4,5,6,NaN\n", "1,2,3,,\n2,4,5,6,\n"):
        assert content(read(saved("a.csv", text))) == ([[[2, 3, 0]], [[4, 5, 6]]], [1, 2], [2, 3])
    holes = saved("a.ts", "@data\n?,2,NaN,6:1,2,3,?:banana\n")
    assert content(read(holes, missing="interpolate"))[:2] == (
        [[[2, 2, 4, 6], [1, 2, 3, 3]]],
        ["banana"],
    )
    assert read(holes, missing="zero")["X"].tolist() == [[[0, 2, 0, 6], [1, 2, 3, 0]]]
    stamped = "@timeStamps true\n@data\n(2007-01-01 00:00:00,-2),(2007-01-01 00:01:00,1E-1):(0,3),(1,4):a\n"
    assert torch.equal(read(saved("a.ts", stamped))["X"], torch.tensor([[[-2, 0.1], [3, 4]]]))
    targets = read(saved("a.ts", "@targetLabel true\n@data\n1,2:3\n4,5:-1\n"))
    assert (targets.classes, targets["y"].tolist(), targets["y"].dtype) == (
        [],
        [3, -1],
        torch.float32,
    )
    assert read(saved("a.csv", "\xe9,1.5,1\ne\u0301,2,1\n")).classes == ["\xe9"]
    cased = read(saved("a.ts", "@classLabel true Up down\n@data\n1:UP\n2:Down\n3:up\n"))
    assert content(cased)[1] == ["Up", "down", "Up"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "1;1,234;2,500\n2;3,100;4,750\n", "line 1, column 1: '1,234' may have a decimal"),
        ("a.ts", "@seriesLength 2\n@data\n0,5,1,5:a\n", "line 3: .*decimal points"),
        ("a.csv", "1,2,3\n\n2,4\n", "line 3: 2 cells, and the table has 3 columns. Give every row"),
        ("a.csv", "1,2,3\n2,4,5,6\n", "line 1: 3 cells"),
        ("a.txt", "1 2 3\n2 4\n", "line 2: 2 cells"),
        (
            "a.csv",
            "1,2,3\n2,NaN,5\n",
            "line 2, column 1: the value is missing.*missing='interpolate'",
        ),
        ("a.csv", "1,2,3\n2,inf,5\n", "line 2, column 1: the value is infinite"),
        ("a.csv", "1,2,3\n2,x,5\n", "line 2, column 1: expected a number, got 'x'"),
        ("a.csv", "1,2,3\n,4,5\n", "line 2, column 0: the label '' stands for a missing"),
        ("a.csv", "up,2,5\nUp,4,5\n", "the label 'Up' differs from another in letter case"),
        ("a.csv", table(",") + "Total,1,2,3,4", "line 4: this looks like a row of totals"),
        ("a.csv", "", "the file is empty"),
        ("a.csv", table(",").encode("utf-16"), "save it as UTF-8"),
        (
            "a.ts",
            "@data\n1,2:3,4:a\n1,2:b\n",
            r"line 3: expected 2 channel\(s\), got 1. Give every case",
        ),
        ("a.ts", "@dimensions 2\n@data\n1,2::a\n", r"line 3: expected 2 channel\(s\), got 1"),
        (
            "a.ts",
            "@equalLength true\n@data\n1,2:a\n1:b\n",
            "line 4: expected 2 steps.*@equalLength false",
        ),
        ("a.ts", "@data\n1,2:a\n1,2", "line 3: expected a label"),
        ("a.ts", "@data\n1,?:a\n", "line 2, channel 0, step 1: the value is missing"),
        ("a.ts", "1,2:a\n", "expected the line @data"),
        ("a.xls", "", "expected a file that ends in"),
        ("a.xlsx", "", "not an Excel workbook"),
        ("a.npz", "text", "not an .npz archive"),
    ],
)
def test_what_is_broken_or_ambiguous_names_file_line_and_cure(name, text, message):
    with pytest.raises(ValueError, match=f"^{name}: .*{message}"):
        read(saved(name, text))


def test_a_test_set_takes_the_training_sets_classes():
    assert read(saved("a.csv", "10,1,2\n"), classes=[9, 10])["y"].tolist() == [1]
    with pytest.raises(
        ValueError, match=r"a.csv: line 2, column 0: the label 7 is not among the classes, 9, 10"
    ):
        read(saved("a.csv", "10,1,2\n7,1,2\n"), classes=[9, 10])


def test_an_archive_is_never_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("ran"),)

    np.savez("a.npz", X=X, y=np.array([Trap()] * 3))
    with pytest.raises(ValueError, match=r"a\.npz: .*never loaded"):
        read("a.npz")
    assert not Path("ran").exists()


def test_a_file_past_the_limit_is_refused_unread():
    with Path("a.ts").open("wb") as file:
        file.truncate(17 * 2**30)
    with pytest.raises(MemoryError, match="over the limit of 16 GiB"):
        read("a.ts")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(
    st.integers(0, 2**32 - 1),
    st.sampled_from([".ts", ".tsv", ".txt", ".csv", ".npz"]),
    st.booleans(),
)
def test_random_files_come_back(seed, suffix, unequal):
    rng = np.random.default_rng(seed)
    n, n_channels = rng.integers(1, 6), rng.integers(1, 4) if suffix in (".ts", ".npz") else 1
    lengths = rng.integers(1, 12, n) if unequal else np.full(n, 5)
    x = (rng.normal(size=(n, n_channels, lengths.max())) * 10.0 ** rng.integers(-8, 8)).astype(
        "float32"
    )
    valid = np.arange(lengths.max()) < lengths[:, None, None]
    labels, path = (
        rng.choice([[-1, 1, 10], ["b", "nano", "É"]][seed % 2], n).tolist(),
        Path(f"a{suffix}"),
    )
    if suffix == ".ts":
        write_ts(path, [one[:, :k] for one, k in zip(x, lengths, strict=True)], labels)
    elif suffix == ".npz":
        np.savez(path, X=x, y=labels, lengths=lengths)
    else:
        assume(lengths.max() > 1)
        frame = pd.DataFrame(np.where(valid, x, np.nan)[:, 0].astype(float), labels)
        frame.to_csv(
            path, sep={".tsv": "\t", ".txt": " ", ".csv": ","}[suffix], header=False, na_rep="NaN"
        )
    assert content(read(path)) == ((x * valid).tolist(), labels, lengths.tolist())


@pytest.mark.parametrize("n", [1, 300])
@pytest.mark.slow
def test_memory_follows_the_files_size(n):
    path = write_ts(
        "a.ts", list(np.random.default_rng(0).normal(size=(n, 1, 450_000 // n))), "a" * n
    )
    tracemalloc.start()
    read(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * path.stat().st_size


def test_missing_values_that_end_every_channel_are_padding():
    path = saved("a.ts", "@classLabel true a b\n@data\n1,2,3:5,4,3:a\n7,?,?:2,?,?:b\n")
    assert read(path, missing="interpolate")["length"].tolist() == [3, 1]
    with pytest.raises(ValueError, match=r"If NaN pads an array, pass lengths="):
        xt.RecordedTSDataset([[1, 2, 3], [4, np.nan, np.nan]], [0, 1])


def test_labels_follow_the_header_of_a_ts_file():
    with pytest.raises(
        ValueError, match="line 4: the label 'ru' is not among those of @classLabel"
    ):
        read(saved("a.ts", "@classLabel true walk run\n@data\n1,2:walk\n5,6:ru"))
    text = "@timeStamps false\n@classLabel true g(1,2) g(3,2)\n@data\n1,2:g(1,2)\n1,4:g(3,2)\n"
    assert read(saved("a.ts", text)).classes == ["g(1,2)", "g(3,2)"]


@pytest.mark.parametrize("kind", ["zscore", "minmax"])
@pytest.mark.parametrize("unit", [1e-13, 1e-25])
def test_series_in_very_small_units_are_normalised(kind, unit):
    plain, small = (xt.RecordedTSDataset(X * k, LABELS, normalization=kind)["x"] for k in (1, unit))
    torch.testing.assert_close(small, plain)


def test_a_frame_with_a_series_in_each_cell():
    frame = pd.DataFrame({c: [pd.Series(row + c) for row in X] for c in range(2)})
    assert xt.RecordedTSDataset(frame, LABELS)["x"].tolist() == np.stack([X, X + 1], 1).tolist()
