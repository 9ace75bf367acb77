from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import task
from xts_torch.metrics.registry import METRICS


def run(levels, n=40, seed=0, metric="m", noise=0.1):
    """Results in which each method scores its level, plus noise of which most is the sample's."""
    rng = np.random.default_rng(seed)
    hard = rng.normal(0, 1, n)
    rows = [
        (i, i % 2, i % 2, method, metric, level + hard[i] + rng.normal(0, noise))
        for i, (method, level) in product(range(n), levels.items())
    ]
    columns = ["sample", "true_class", "predicted_class", "method", "metric", "value"]
    return xt.Results(pd.DataFrame(rows, columns=columns), {"references": ["ref"]})


def test_verdicts_rest_on_the_paired_interval():
    results = run({"weak": 0.0, "ref": 0.0, "good": 0.3, "twin": 0.3})
    board = results.leaderboard()
    assert list(board) == ["method", "mean", "low", "high", "rank", "reference", "beats_references"]
    assert board["rank"].tolist() == [1, 2, 3, 4]
    assert set(board.query("beats_references")["method"]) == {"good", "twin"}
    assert board["low"][0] < board["high"][3]  # unpaired, nothing would differ
    summary = results.summary().set_index("method").loc[board["method"]]
    assert board["low"].tolist() == summary["low"].tolist()
    assert results.verdict().trusted
    assert results.verdict().tied == [board["method"][1]]


def test_equal_means_with_skew_beat_nothing_though_wilcoxon_rejects():
    results = run({"a": 0, "ref": 0}, n=200, noise=0)
    lead = np.where(np.arange(200) % 10, 0.1, -0.9)
    results.scores.loc[results.scores["method"] == "a", "value"] += lead
    assert results.differences()["p_value"].item() < 0.001
    assert not results.leaderboard()["beats_references"].any()


def test_lower_is_better_where_the_metric_says_so_also_once_stored():
    @xt.metrics.register_metric(higher_is_better=False)
    def total_mass(e):
        return e.attributions.sum((1, 2))

    data = xt.SyntheticTSDataset(task(), 8, seed=0)
    try:
        xt.compare(None, data, {"big": data["X"] * 9, "small": data["X"]}, "total_mass").save("out")
    finally:
        del METRICS["total_mass"]
    board = xt.Results.load("out").leaderboard()
    assert board["method"].tolist() == ["small", "big"]
    assert board["beats_references"].isna().all()
    assert run({"a": 1, "ref": 0}, metric="complexity").leaderboard()["method"][0] == "ref"


def test_data_sets_weigh_equally_and_seeds_are_replicates():
    def seeds(level, n):
        return xt.Results.concat(
            {k: run({"a": level, "ref": 0}, n, k + n) for k in range(3)}, by="seed"
        )

    results = xt.Results.concat({"few": seeds(1, 5), "many": seeds(3, 90)}, by="dataset")
    cells = results.scores.query("method == 'a'").groupby(["seed", "dataset"])["value"].mean()
    expected = stats.ttest_1samp(cells.groupby("seed").mean(), 0).confidence_interval()
    row = results.leaderboard("m").iloc[0]
    assert [row["mean"], row["low"], row["high"]] == pytest.approx([cells.mean(), *expected])
    results.save("out")
    pd.testing.assert_frame_equal(xt.Results.load("out").leaderboard(), results.leaderboard())


def test_a_method_that_skips_the_hard_data_set_is_not_ranked():
    parts = {"easy": run({"a": 5, "b": 4}), "hard": run({"a": np.nan, "b": -4})}
    results = xt.Results.concat(parts, by="model")
    with pytest.warns(xt.ValidityWarning, match="Not ranked.*: a"):
        board = results.leaderboard()
    assert board.set_index("method")["mean"].isna().to_dict() == {"b": False, "a": True}
    assert results.table("m").data["m"].isna().to_dict() == {"b": False, "a": True}


def test_concat_refuses_what_it_would_mix():
    one, two = run({"a": 0}), xt.Results.concat({0: run({"a": 0}), 1: run({"a": 0})}, by="seed")
    for parts, by, message in [
        ({5: two}, "seed", "several"),
        ({"x": one, "y": two}, "model", "only some"),
        ({"x": one}, "seed", "integer"),
        ({}, "model", "at least one"),
        ({"x": one}, "modle", "nearest is 'model'"),
    ]:
        with pytest.raises(ValueError, match=message):
            xt.Results.concat(parts, by=by)
    data, model = xt.SyntheticTSDataset(task(), 4, seed=0), xt.models.FCN(1, 2, n_filters=4)
    parts = {
        s: xt.compare(model, data, {"method": "saliency", "sign": s}, "rma")
        for s in ("abs", "positive")
    }
    with pytest.raises(ValueError, match="saliency differs in sign"):
        xt.Results.concat(parts)


@pytest.fixture(scope="module")
def ten_sets():
    levels = {"ref": 0, "a_1": 1, "50%": 1, "<b>&": 3}
    return xt.Results.concat({f"set_{k}": run(levels, 6, 20 + k) for k in range(10)}, by="dataset")


def test_ranks_are_scipys(ten_sets):
    means = ten_sets.scores.pivot_table("value", "dataset", "method")
    table = ten_sets.ranks("m").set_index("method")
    assert table["mean_rank"][means.columns].tolist() == pytest.approx(
        stats.rankdata(-means, axis=1).mean(0)
    )
    friedman = stats.friedmanchisquare(*means.to_numpy().T)
    assert table.iloc[0][["statistic", "p_value"]].tolist() == pytest.approx(list(friedman))
    assert stats.wilcoxon(means["a_1"], means["50%"]).pvalue > 0.05
    assert table["groups"].to_dict() == {"<b>&": (1,), "a_1": (2,), "50%": (2,), "ref": (3,)}
    [bar] = [line for line in ten_sets.plot_ranks("m").axes[0].lines if line.get_linewidth() > 2]
    assert list(bar.get_xdata()) == table["mean_rank"].tolist()[1:3]
    with pytest.raises(ValueError, match="two or more data sets"):
        run({"a": 0, "b": 1}).ranks("m")


def test_a_table_is_escaped_for_each_target_and_marks_the_best(ten_sets):
    table = ten_sets.table("m")
    means = ten_sets.scores.pivot_table("value", "method", "dataset").loc[
        ["a_1", "50%", "<b>&", "ref"]
    ]
    np.testing.assert_allclose(table.data, means)
    latex, page = table.to_latex(), table.to_html()
    assert all(text in latex for text in (r"a\_1 &", r"50\% &", r"set\_0", "ref (reference) &"))
    [best] = [line for line in latex.splitlines() if "bfseries" in line]
    assert best.startswith(r"\textless{}b\textgreater{}\& &")
    assert best.count("bfseries") == 10
    assert "&lt;b&gt;&amp;" in page
    assert ">a_1<" in page
    turned = ten_sets.table("m", rows=["dataset", "true_class"], columns="method")
    assert turned.data.shape == (20, 4)
    assert turned.to_latex().count("bfseries") == 20
    assert run({"a": 0, "b": 1}).table("m").data.shape == (2, 1)


def test_the_report_leads_with_the_answer_and_the_warnings(ten_sets):
    scores = ten_sets.scores.assign(predicted_class=0)
    xt.Results(scores, ten_sets.settings | {"warnings": ["<i>odd</i>"]}).report("deep/r.html")
    page = Path("deep/r.html").read_text(encoding="utf-8")
    first = page[page.index("<h1>") : page.index("<h2>By data set")]
    for text in (
        "Higher is better",
        "Weak model",
        "accuracy 0.50",
        "&lt;i&gt;odd",
    ):
        assert text in first
    assert not any(markup in page for markup in ("<i>", "<b>&", "http", "<script"))
    assert "Mean ranks under m" in page


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_kept_attributions_are_the_scored_ones_and_survive_saving(data_format):
    data = xt.SyntheticTSDataset(task().clone(data_format=data_format), 12, seed=0)
    model = xt.Predictor(xt.models.FCN(1, 2, n_filters=4), data_format="channels_first")
    options = {"n_samples": 9, "select": "random", "batch_size": 4, "keep_attributions": True}
    xt.compare(model, data, ["saliency", "random"], "rma", **options).save("out")
    results = xt.Results.load("out")
    rows = results.scores.query("method == 'saliency'")
    x = data["X"][rows["sample"].tolist()]
    expected = xt.CaptumAdapter(model, "saliency", data_format=data_format).attribute(x)
    torch.testing.assert_close(results.attributions["saliency"], expected)
    figure = results.plot_worst("saliency", "rma", n=3)
    worst = rows.nsmallest(3, "value")["sample"].tolist()
    assert [ax.get_title().partition(",")[0] for ax in figure.axes[:3]] == [
        f"sample {k}" for k in worst
    ]
    assert figure.axes[0].lines[0].get_ydata().tolist() == data["X"][worst[0]].flatten().tolist()
    results.report("report.html")
    assert "best and worst" in Path("report.html").read_text(encoding="utf-8")

    xt.Results(results.scores, results.settings).save("out", overwrite=True)
    with pytest.raises(ValueError, match="keep_attributions=True"):
        xt.Results.load("out").plot_worst("saliency", "rma")


def test_maps_made_elsewhere_score_as_their_method_does():
    data, model = xt.SyntheticTSDataset(task(), 12, seed=0), xt.models.FCN(1, 2, n_filters=4)
    maps = xt.CaptumAdapter(model, "saliency", sign="signed").attribute(data["X"]).numpy()
    metrics = ["rma", "ds_zero", "max_sensitivity"]
    results = xt.compare(model, data, ["saliency", maps], metrics, n_samples=5, sign="abs")
    values = results.scores.pivot(index="sample", columns=["method", "metric"], values="value")
    np.testing.assert_allclose(
        values["given"][metrics[:2]], values["saliency"][metrics[:2]], atol=1e-6
    )
    assert values["given", "max_sensitivity"].isna().all()  # and not a perfect 0
    with pytest.raises(ValueError, match=r"methods.mine: .*whole dataset"):
        xt.compare(model, data, {"mine": maps[:5]}, n_samples=5)


def test_localisation_needs_no_model():
    x, _, mask = xt.SyntheticTSDataset(task(), 6, seed=0)[:]
    data, maps = (
        TensorDataset(x, torch.arange(6), mask),
        np.random.default_rng(0).random((6, x.shape[-1])),
    )
    results = xt.compare(None, data, {"mine": maps}, ["auc_roc"], references=True)
    expected = [roc_auc_score(truth[0], row) for truth, row in zip(mask, maps, strict=True)]
    assert results.scores.query("method == 'mine'")["value"].tolist() == pytest.approx(expected)
    assert list(results.settings["methods"]) == ["mine", "random", "magnitude", "energy"]
    assert results.performance()["accuracy"].isna().all()
    assert list(xt.compare(None, data, maps).settings["metrics"]) == ["auc_pr_norm", "rma"]
    results.report("report.html")
    assert "<h2>Models" not in Path("report.html").read_text(encoding="utf-8")
    for methods, metrics in (("saliency", "rma"), (maps, "ds_zero")):
        with pytest.raises(ValueError, match="needs a model"):
            xt.compare(None, data, methods, metrics)


def test_a_method_that_lacks_a_seed_is_not_ranked():
    runs = {0: run({"always": 5, "once": 5}), 1: run({"always": 0}), 2: run({"always": 0})}
    results = xt.Results.concat(runs, by="seed")
    with pytest.warns(xt.ValidityWarning, match="or seed that the others have: once"):
        board = results.leaderboard()
    assert board["rank"].isna().tolist() == [False, True]
    assert results.table("m").data["m"].isna().tolist() == [False, True]


def test_a_weak_model_is_shown_wherever_scores_are():
    results = run({"a": 0})
    assert "Weak" not in str(results)
    results.scores["predicted_class"] = 0
    assert "Weak model: the model has accuracy 0.50" in str(results)
    with pytest.warns(xt.ValidityWarning, match="weak model: the model has accuracy 0.50"):
        results.leaderboard()
