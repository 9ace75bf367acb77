"""`tune`, and adding a method to a published study."""

from pathlib import Path

import pandas as pd
import pytest
import torch

import xts_torch as xt
from tests.helpers import ONE_SET, ROOT, STUDY, arguments, dataset, scores, task, write, write_ts
from xts_torch.cli import main
from xts_torch.study.folder import StudyFolder
from xts_torch.study.plan import Study
from xts_torch.study.runner import tuned

pytestmark = pytest.mark.usefixtures("blank_pictures")

SEEN = []
size = torch.abs


def scaled(model, x, target, power):
    SEEN.extend((power, tuple(series)) for series in x.flatten(1).tolist())
    return size(x) ** power


def channel(model, x, target, number):
    return x.abs() * (torch.arange(2) == number)[:, None]


def own(function, **tune):
    return {"own": {"function": f"{__name__}.{function.__name__}", "tune": tune}}


@pytest.mark.parametrize("recorded", [False, True])
def test_tuning_never_reads_the_test_split(recorded):
    test = xt.SyntheticTSDataset(task(), 9, seed=0, split="test")["x"]
    for name, x in (("train.ts", dataset(20)["x"]), ("test.ts", test)):
        write_ts(name, x, [k % 2 for k in range(len(x))])
    files = {"datasets": {"own": {"train": "train.ts", "test": "test.ts"}}, "metrics": "ds_zero"}
    SEEN.clear()
    study = STUDY | {"datasets": ONE_SET, "methods": own(scaled, power=[-1, 1])}
    results = xt.run_study(study | (files if recorded else {}))
    chosen = results.settings["cells"][0]["tuned"]["own"]["power"]
    assert recorded or chosen == 1  # the features are loud
    tests = set(map(tuple, test.flatten(1).tolist()))
    assert {series for power, series in SEEN if power == chosen} >= tests
    rejected = {series for power, series in SEEN if power != chosen}
    assert rejected
    assert not rejected & tests


@pytest.mark.slow
def test_one_setting_serves_all_data_sets_and_is_reported(capsys):
    pair = {"datasets": ["first_not_second", "second_not_first"], "metrics": "selectivity"}
    write(**pair, methods=own(channel, number=[0, 1]))
    assert main(arguments("--datasets", "first_not_second")) == 0
    assert main(arguments()) == 0
    assert "on the stored weights" in capsys.readouterr().err
    results = xt.Results.load("out")
    means = results.summary()["mean"]
    assert means.abs().min() == 1
    assert means.sum() == 0
    trials = xt.Results.load("out/tuning").scores
    assert set(trials["method"]) == {"own[number=0]", "own[number=1]"}
    assert "chose these settings: own[number=" in Path("out/report.html").read_text("utf-8")
    pd.testing.assert_frame_equal(xt.run_study("study.yaml").scores, results.scores)


@pytest.mark.slow
@pytest.mark.parametrize(("label", "power"), [("own", -1), ("rma", -1), ("random", 1)])
def test_what_is_scored_again_is_tuned_again(label, power, monkeypatch):
    write(datasets=ONE_SET, methods=[own(scaled, power=[-1, 1]), "random"], metrics="rma")
    assert main(arguments()) == 0
    monkeypatch.setitem(globals(), "size", lambda x: 1 / x.abs())  # as a package's update would
    assert main(arguments("--rescore", label)) == 0
    assert xt.Results.load("out").settings["cells"][0]["tuned"]["own"]["power"] == power


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"tune": {"window": []}}, "values to try"),
        ({"tune": "window"}, "values to try"),
        ({"tune": {"window": [1, 2]}, "window": 3}, "also given"),
        ({"tune": {"window": [1, 99]}}, "within a sample"),
        ({"tune": {"windw": [1]}}, "window"),
    ],
)
def test_a_bad_grid_is_refused_before_any_training(entry, message):
    with pytest.raises(ValueError, match=message):
        xt.run_study(STUDY | {"methods": [{"method": "occlusion", **entry}]})


@pytest.mark.slow
def test_a_method_is_added_on_the_published_weights(capsys):
    tuned = {"method": "occlusion", "tune": {"window": [1, 4]}}
    write(datasets=ONE_SET, methods=["saliency", tuned], published="done.tar.xz")
    assert main(arguments(out="first")) == 0
    StudyFolder(Path("first")).pack(Path("done.tar.xz"))
    Path("own_method.py").write_text("def size(model, x, target):\n    return x.abs()\n")
    capsys.readouterr()
    assert main(arguments("--add", "own_method.size")) == 0
    said = capsys.readouterr()
    assert said.err.count(": finished in") == said.err.count("on the stored weights") == 1
    assert "\nsize " in said.out
    others = scores().query("method != 'size'").reset_index(drop=True)
    pd.testing.assert_frame_equal(others, scores("first"))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["leaderboard", "leaderboard_tones", "leaderboard_lags"])
def test_a_published_cell_is_scored_again(name):
    path, folder = ROOT / f"configs/{name}.yaml", StudyFolder(Path("out"))
    folder.unpack(Study.read(path).file.published)
    study = tuned(Study.read(path), folder)
    assert all(folder.is_finished(study, cell) for cell in study.cells())
    cell, labels = study.cells()[0], ["saliency", "occlusion", "random"]
    stored = xt.Results.load(folder.cell_path(cell))

    info, architecture = study.file.info[cell.dataset], study.file.models[cell.model]
    network = architecture.build(info)
    network.load_state_dict(torch.load(folder.cell_path(cell) / "weights.pt"))
    options = {key: stored.settings[key] for key in ("outputs", "domain") if key in stored.settings}
    options |= {"donors": study.split(cell, "train"), "n_donors": 2, "output": info.output}
    test, metrics = study.split(cell, "test"), ["selectivity", "faithfulness"]
    again = xt.compare(network, test, labels, metrics, n_samples=32, **options).summary()
    expected = again[["method", "metric"]].merge(stored.summary())
    # Another processor's rounding can swap two points, or two stretches, of a few samples.
    assert again["mean"].to_numpy() == pytest.approx(expected["mean"].to_numpy(), abs=5e-3)


def test_what_is_published_is_small():
    assert sum(path.stat().st_size for path in (ROOT / "configs/published").iterdir()) < 5e6


@pytest.mark.slow
def test_a_tuned_study_run_seed_by_seed_equals_the_whole():
    tuned = {"method": "occlusion", "tune": {"window": [1, 2, 3, 4, 5, 6]}}
    write(datasets=ONE_SET, methods=[tuned], seeds=[0, 1])
    assert main(arguments("--seeds", "0")) == main(arguments("--seeds", "1")) == 0
    assert main(arguments(out="whole")) == 0
    assert scores().equals(scores("whole"))
