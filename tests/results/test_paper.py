import re

import pandas as pd
import pytest

import xts_torch as xt
from tests.helpers import cnn
from tests.results.test_leaderboard import run


@pytest.fixture
def results():
    first = run({"ref": 0, "good": 0.3, "twin": 0.3, "weak": 0.1}, metric="auc_pr")
    second = run({"ref": 0.5, "good": 0.4, "twin": 0.3, "weak": 0}, metric="sufficiency")
    return xt.Results(pd.concat([first.scores, second.scores]), first.settings)


def test_methods_by_metrics_have_the_leaderboards_means_and_intervals(results):
    frame = results.table().to_frame()
    assert frame.columns.tolist() == ["AUC-PR", "Sufficiency"]
    assert frame.index.tolist() == ["good", "twin", "weak", "ref (reference)"]
    for metric, title in zip(("auc_pr", "sufficiency"), frame, strict=True):
        board = results.leaderboard(metric).set_index("method")
        shown = [float(n) for n in re.findall(r"-?\d\.\d+", frame.loc["twin", title])]
        assert shown == pytest.approx(board.loc["twin", ["mean", "low", "high"]].tolist(), abs=6e-4)


def test_the_best_and_those_tied_with_it_are_marked_in_each_format(results):
    table = results.table()
    marks = table.to_frame().map(lambda text: text.partition("] ")[2])
    verdict = results.verdict("auc_pr")
    assert marks["AUC-PR"][marks["AUC-PR"] != ""].to_dict() == {
        verdict.best: "*",
        verdict.tied[0]: "†",
    }
    assert marks["Sufficiency"].tolist() == ["", "", "*", ""]  # lower is better
    markdown, latex = table.to_markdown(), table.to_latex()
    assert markdown.startswith("| Method | AUC-PR | Sufficiency |\n| --- | --- | --- |\n| good | ")
    assert (markdown.count("**"), markdown.count("†")) == (4, 1)
    assert (latex.count("bfseries"), latex.count(r"\textdagger")) == (2, 1)
    assert "AUC-PR & Sufficiency" in latex


def test_each_data_set_has_its_own_best_and_its_own_intervals():
    parts = {"one": run({"a": 1, "b": 0}), "two": run({"a": 0, "b": 1}, n=400)}
    frame = xt.Results.concat(parts, by="dataset").table("m").to_frame()
    for name, part in parts.items():
        assert frame[name].tolist() == part.table().to_frame()["m"].tolist()


def test_a_users_labels_stay_text_in_markdown():
    markdown = run({"a|b": 0, "*<i>_x": 1, "grad_cam": 2}).table().to_markdown()
    names = [line.split(" | ")[0][2:] for line in markdown.splitlines()[2:]]
    assert names == [r"a\|b", r"\*\<i\>\_x", "grad_cam"]


@pytest.mark.filterwarnings("ignore")
def test_tables_and_figures_show_the_names_of_metrics():
    data = xt.SyntheticTSDataset("amplitude_sine", 8, seed=0)
    results = xt.compare(cnn(1, 2), data, "saliency", ["auc_pr", "ds_zero"])
    titles = ["AUC-PR", "Degradation score (zero)"]
    assert [ax.get_title() for ax in results.plot().axes] == titles
    assert results.table().to_frame().columns.tolist() == titles
    assert "ds_zero" not in str(results)
    assert results.leaderboard(titles[1]).equals(results.leaderboard("ds_zero"))


def test_classes_and_seeds_are_named_in_the_headings():
    results = xt.Results.concat({7: run({"a": 1, "b": 0})}, by="seed")
    markdown = results.table("m", columns=["seed", "true_class"]).to_markdown()
    assert markdown.startswith("| Method | seed 7, class 0 | seed 7, class 1 |")
