import csv
import json
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import accuracy_score, f1_score

from xts_torch import Results
from xts_torch.core.intervals import t_interval
from xts_torch.results.statistics import holm, mean_row
from xts_torch.results.storage import COLUMNS


def make(methods=("z", "b", "c")):
    rng = np.random.default_rng(0)
    true = rng.choice(3, 120, p=[0.5, 0.3, 0.2])
    predicted = np.where(rng.random(120) < 0.7, true, 0)
    rows = [
        (
            i,
            true[i],
            predicted[i],
            method,
            metric,
            round(rng.normal(0.2 * k + 0.5 * true[i]), 1) / 3,
        )
        for i, (k, method), metric in product(range(120), enumerate(methods), ("m", "n"))
    ]
    scores = pd.DataFrame(rows, columns=COLUMNS)
    scores.loc[(scores["sample"] < 4) & (scores["metric"] == "m"), "value"] = np.nan
    return Results(scores, {"seed": 0})


@pytest.fixture(scope="module")
def results():
    return make()


def column(results, method, metric, label=None):
    rows = results.scores.query("method == @method and metric == @metric")
    return (rows if label is None else rows[rows["true_class"] == label])["value"].to_numpy()


def test_summary(results):
    table, values = results.summary(), column(results, "z", "m")[4:]
    assert list(table) == ["method", "metric", "mean", "low", "high", "n", "n_undefined"]
    row = table.iloc[0]
    assert (row["method"], row["n"], row["n_undefined"]) == ("z", 116, 4)
    assert row["mean"] == pytest.approx(values.mean())
    expected = stats.bootstrap([values], np.mean, method="percentile", rng=0).confidence_interval
    assert (row["low"], row["high"]) == pytest.approx(expected, abs=0.01)
    assert table.equals(results.summary())
    by_class = results.summary(by="true_class")
    assert by_class["mean"][:3].tolist() == pytest.approx(
        [np.nanmean(column(results, "z", "m", k)) for k in range(3)]
    )


def test_intervals_cover_the_true_mean_as_often_as_they_claim():
    rows = [mean_row(sample) for sample in np.random.default_rng(0).normal(size=(300, 60))]
    assert np.mean([row["low"] < 0 < row["high"] for row in rows]) == pytest.approx(0.95, abs=0.04)
    assert t_interval(np.array([1.0, 2, 6]))[1:] == pytest.approx(
        stats.ttest_1samp([1, 2, 6], 0).confidence_interval()
    )


def test_too_few_values_give_no_interval():
    assert np.isnan(mean_row(np.array([np.nan]))["mean"])
    assert mean_row(np.array([2.0]))["mean"] == 2
    assert np.isnan(mean_row(np.array([2.0]))["low"])


def test_class_gaps(results):
    table = results.class_gaps().query("method == 'b' and metric == 'n'")
    classes = [column(results, "b", "n", k) for k in range(3)]
    gaps = [classes[a].mean() - classes[b].mean() for a, b in [(0, 1), (0, 2), (1, 2)]]
    assert table["gap"].tolist() == pytest.approx(gaps)
    assert table["adjusted_mean"].tolist() == pytest.approx(
        [column(results, "b", "n").mean() - np.abs(gaps).mean() / 2] * 3
    )
    welch = stats.ttest_ind(classes[0], classes[1], equal_var=False).confidence_interval()
    assert table.iloc[0][["low", "high"]].tolist() == pytest.approx(welch, abs=0.02)


def test_correlations(results):
    row = results.correlations("m", "n").query("method == 'c' and true_class == 0").iloc[0]
    expected = stats.spearmanr(
        column(results, "c", "m", 0), column(results, "c", "n", 0), nan_policy="omit"
    )
    assert row["low"] < row["correlation"] == pytest.approx(expected.statistic)
    with pytest.raises(ValueError, match="unknown metric"):
        results.correlations("m", "x")


def test_differences(results):
    table = results.differences().query("metric == 'n'")
    gaps = [column(results, a, "n") - column(results, b, "n") for a, b in ["zb", "zc", "bc"]]
    assert table["difference"].tolist() == pytest.approx([gap.mean() for gap in gaps])
    raw = np.array([stats.wilcoxon(gap).pvalue for gap in gaps])
    assert table["p_value"].tolist() == pytest.approx(holm(raw))
    assert holm(np.array([0.04, 0.01, np.nan, 0.03, 0.9])).tolist() == pytest.approx(
        [0.09, 0.04, np.nan, 0.09, 0.9], nan_ok=True
    )


def test_equal_methods_do_not_differ():
    results = make(["a", "b"])
    results.scores["value"] = results.scores["sample"] / 1.0
    assert results.differences()["p_value"].tolist() == [1, 1]
    assert make(["a"]).differences().empty


def test_performance(results):
    true, predicted = results.scores.drop_duplicates("sample")[
        ["true_class", "predicted_class"]
    ].T.to_numpy()
    [row] = results.performance().to_dict("records")
    assert row["accuracy_low"] < row["accuracy"] == pytest.approx(accuracy_score(true, predicted))
    assert (
        row["f1_high"] > row["f1"] == pytest.approx(f1_score(true, predicted, average="weighted"))
    )


def test_a_studys_cells_are_further_groups(results):
    cells = Results(
        pd.concat([results.scores.assign(dataset="d", model="m", seed=seed) for seed in (0, 1)])
    )
    for table in (
        Results.summary,
        Results.class_gaps,
        Results.differences,
        Results.performance,
        lambda r: r.correlations("m", "n"),
    ):
        assert table(cells)["seed"].tolist() == [0] * len(table(results)) + [1] * len(
            table(results)
        )


def test_printing_and_plotting(results):
    row = results.summary().iloc[0]
    assert f"{row['mean']:.3f} [{row['low']:.3f}, {row['high']:.3f}] (4 undefined)" in repr(results)
    assert "&lt;b&gt;" in make(["<b>"])._repr_html_()
    points = results.plot().axes[0].lines[0].get_xdata()
    assert (
        points.tolist()
        == results.summary("true_class").query("metric == 'm' and true_class == 0")["mean"].tolist()
    )


def test_saving_keeps_every_bit_and_text_stays_text(tmp_path):
    results = make(["=1+1", "'=x", "-a", "NA", "007", 'é, "名"\n'])
    results.save("out")
    loaded = Results.load("out")
    pd.testing.assert_frame_equal(loaded.scores, results.scores, check_exact=True)
    assert loaded.settings == results.settings
    with (tmp_path / "out/scores.csv").open(encoding="utf-8") as file:
        assert not any(row["method"][0] in "=+-@" for row in csv.DictReader(file))
    with pytest.raises(FileExistsError, match="overwrite=True"):
        results.save("out")


def test_files_saved_again_load_or_name_the_cause(results, tmp_path):
    results.save(tmp_path)
    scores, manifest = tmp_path / "scores.csv", tmp_path / "manifest.json"
    for path in (scores, manifest):
        path.write_text(path.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    pd.testing.assert_frame_equal(Results.load(tmp_path).scores, results.scores)
    for sep, decimal in (";,", ";.", "\t,", "\t."):
        results.scores.to_csv(scores, sep=sep, decimal=decimal, index=False)
        loaded = Results.load(tmp_path).scores
        pd.testing.assert_frame_equal(loaded, results.scores, check_exact=True)
    results.scores.rename(columns={"value": "score"}).to_csv(scores, index=False)
    with pytest.raises(ValueError, match="must name the columns value"):
        Results.load(tmp_path)
    manifest.write_text(json.dumps({"format_version": 4, "settings": {}}))
    with pytest.raises(ValueError, match="later xts_torch"):
        Results.load(tmp_path)
