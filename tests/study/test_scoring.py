"""Sweeps, maps from files, and scores added to a finished study."""

import importlib
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import yaml

import xts_torch as xt
from tests.helpers import ONE_SET, ROOT, STUDY, arguments, contents, scores, task, write
from xts_torch.cli import main
from xts_torch.study import cells
from xts_torch.study.plan import Study

pytestmark = pytest.mark.usefixtures("blank_pictures")


def lines(out="out"):
    return Path(out, "scores.csv").read_bytes().splitlines()


@pytest.fixture
def finished():
    write(datasets=ONE_SET)
    assert main(arguments()) == 0
    with pytest.MonkeyPatch.context() as untrainable:
        untrainable.delattr(cells, "train")
        untrainable.delattr(cells, "audit")
        yield untrainable


@pytest.mark.slow
def test_new_methods_and_metrics_train_nothing_and_equal_a_whole_run(finished, capsys):
    before = lines()
    write(
        datasets=ONE_SET,
        methods=["occlusion", *STUDY["methods"]],
        metrics=[*STUDY["metrics"], "rma"],
    )
    assert main(arguments("--dry-run")) == main(arguments()) == 0
    out, err = capsys.readouterr()
    assert "trained, with scores to add" in out
    assert "on the stored weights" in err
    assert [line for line in lines() if line in before] == before
    assert not list(Path("out").rglob(".*"))
    finished.undo()
    assert main(arguments(out="whole")) == 0
    assert lines() == lines("whole")


@pytest.mark.slow
def test_changed_scoring_is_redone_on_the_stored_weights(finished):
    before = scores()
    write(datasets=ONE_SET, methods=[{"method": "saliency", "sign": "positive"}, "random"])
    assert main(arguments()) == 0
    same = (scores()["value"] == before["value"]).groupby(before["method"]).all()
    assert same.to_dict() == {"saliency": False, "random": True}
    finished.setattr(cells, "audit", xt.audit, raising=False)
    assert main(arguments("--n-samples", "3")) == 0
    assert scores()["sample"].nunique() == 3


@pytest.mark.slow
def test_a_failed_extension_loses_nothing(finished):
    before = contents("out/cells")
    Path("failing.py").write_text("def method(model, x, target):\n    raise KeyError")
    write(datasets=ONE_SET, methods=[*STUDY["methods"], {"function": "failing.method"}])
    assert main(arguments()) == 1
    assert contents("out/cells") == before


def test_a_folder_of_format_1_is_extended(monkeypatch):
    shutil.copytree(ROOT / "tests/fixtures/v1", "v1")
    out, path = "v1/study", Path("v1/study.yaml")
    study, before = yaml.safe_load(path.read_text(encoding="utf-8")), lines(out)
    study["metrics"] = [study["metrics"], "sparseness"]
    path.write_text(yaml.safe_dump(study | {"references": True}, sort_keys=False), encoding="utf-8")
    monkeypatch.delattr(cells, "train")
    assert main(["run", str(path), "--out", out, "--device", "cpu"]) == 0
    assert [line for line in lines(out) if line in before] == before
    assert "energy" in xt.Results.load(out).leaderboard("sparseness")["method"].tolist()


def noisy(sigma):
    config = task().to_config()
    for spec in config["classes"]:
        spec["signals"] = [{"function": "gaussian_noise", "params": {"sigma": sigma}}]
    return config


@pytest.mark.slow
def test_a_sweep_is_a_data_set_for_each_value(capsys):
    Path("data.yaml").write_text(yaml.safe_dump({"only": noisy("${sigma}")}))
    swept = {"vary": {"sigma": [2, 0.5]}}
    write(
        datasets={
            "a": noisy("${sigma}") | swept,
            "b": {"file": "data.yaml"} | swept,
            "c": noisy(0.5),
        }
    )
    facts = Study.read(Path("study.yaml")).file.info
    assert list(facts) == ["a[sigma=2]", "a[sigma=0.5]", "b[sigma=2]", "b[sigma=0.5]", "c"]
    assert facts["a[sigma=0.5]"] == facts["b[sigma=0.5]"] == facts["c"] != facts["a[sigma=2]"]
    assert main(arguments("--datasets", "a")) == 0
    assert scores()["dataset"].unique().tolist() == list(facts)[:2]
    assert "\nAUC-PR (normalised), higher is better\n" in capsys.readouterr().out
    results = xt.Results.load("out")
    table = results.with_settings(results.performance(), "sigma")
    assert table[["dataset", "sigma"]].drop_duplicates().to_numpy().tolist() == [
        ["a", 2],
        ["a", 0.5],
    ]
    assert results.only(dataset="a").scores.equals(results.scores)
    results.only(dataset="a[sigma=2]").save("part")
    assert {cell["dataset"] for cell in xt.Results.load("part").settings["cells"]} == {"a[sigma=2]"}
    results.report("again.html")
    for path in ("out/report.html", "again.html"):
        page = Path(path).read_text(encoding="utf-8")
        assert "a / fcn, against sigma" in page
        assert "best and worst samples" in page


@pytest.mark.parametrize(
    ("sigma", "vary", "message"),
    [
        (1, {"sigma": [1, 2]}, r"no \$\{sigma\} to replace"),
        ("${sigam}", {"sigma": [1]}, "unknown varied parameter"),
        ("${sigma}", {"sigma": []}, "at least one value"),
        ("${sigma}", {"sigma": [1, 1]}, "listed twice"),
        ("${sigma}", [1, 2], "expected parameters"),
        ("${a}", {name: [*range(10)] for name in "abcdefghi"}, "limit of 1000"),
    ],
)
def test_a_bad_sweep_is_refused(sigma, vary, message):
    write(datasets={"a": noisy(sigma) | {"vary": vary}})
    with pytest.raises(xt.DefinitionError, match=message):
        Study.read(Path("study.yaml"))


def test_a_bare_placeholder_in_brackets_is_explained():
    Path("study.yaml").write_text("datasets: {a: {preset: cbf, n_timesteps: ${n}}}")
    with pytest.raises(xt.DefinitionError, match="placeholder in quotes"):
        Study.read(Path("study.yaml"))


@pytest.mark.slow
def test_maps_from_a_file(capsys):
    np.save("truth.npy", xt.SyntheticTSDataset(task(), 9, seed=0, split="test")[:][2].numpy())
    write(
        datasets=ONE_SET,
        methods=["truth.npy", {"again": {"method": "truth.npy", "sign": "signed"}}],
    )
    assert main(arguments()) == 0
    means = scores().query("metric == 'auc_pr_norm'").groupby("method")["value"].mean()
    assert means.to_dict() == pytest.approx({"truth": 1, "again": 1})
    assert main(arguments("--seeds", "0", "1")) == 1
    assert "explain one test set, and this study has 2" in capsys.readouterr().err
    for content, message in ((np.ones((3, 4)), "whole dataset"), (np.array([{}]), "not an array")):
        np.save("truth.npy", content)
        assert main(arguments("--dry-run")) == 1
        assert message in capsys.readouterr().err


OWN = """
def explain(model, x, target, power=1):
    with open("calls.txt", "a") as calls:
        calls.write("x")
    return x.abs() ** power {}


def size(attributions, mask):
    return attributions.sum((1, 2))
"""


@pytest.mark.slow
def test_scores_are_redone_when_the_users_code_changes_or_on_request(monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(ending, *flags):
        Path("edited.py").write_text(OWN.format(ending))
        Path("calls.txt").write_text("")
        monkeypatch.delitem(sys.modules, "edited", raising=False)
        importlib.invalidate_caches()
        assert main(arguments(*flags)) == 0
        return scores().groupby("method")["value"].sum(), bool(Path("calls.txt").read_text())

    own = {
        "methods": [{"function": "edited.explain"}, "random"],
        "metrics": {"function": "edited.size"},
    }
    write(datasets=ONE_SET, **own)
    first, _ = run("")
    assert not run("")[1]
    assert not run("", "--rescore", "random")[1]
    assert run("", "--rescore", "Explain")[1]
    assert run("* 3")[0].tolist() == pytest.approx([3 * first["explain"], first["random"]])
    assert capsys.readouterr().err.count("on the stored weights") == 3

    write(datasets=ONE_SET, methods=[{"function": "edited.explain", "powr": 2}])
    assert main(arguments(out="other")) == 1
    assert "unknown option 'powr'; the nearest is 'power'" in capsys.readouterr().err
    assert not Path("other").exists()


@pytest.mark.slow
def test_an_edit_of_a_helper_or_of_the_model_is_noticed(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("own.py").write_text(
        "import torch, helper\ndef explain(model, x, target): return helper.weigh(x)\n"
    )
    network = (
        "import torch\nclass Net(torch.nn.Linear):\n"
        "    def forward(self, x): return super().forward(x.{}(-1))\n"
    )
    study = STUDY | {
        "datasets": ONE_SET,
        "models": [{"class_path": "net.Net"}],
        "methods": [{"function": "own.explain"}, "saliency"],
    }
    seen = []
    for weigh, pool in [("x.abs()", "amax"), ("(-x).relu()", "amax"), ("(-x).relu()", "amin")]:
        Path("helper.py").write_text(f"def weigh(x): return {weigh}\n")
        Path("net.py").write_text(network.format(pool))
        for name in ("own", "helper", "net"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        seen.append(xt.run_study(study, "out").scores)
        assert seen[-1].equals(xt.run_study(study).scores)
    assert not seen[0].equals(seen[1])
    assert not seen[1].equals(seen[2])


@pytest.mark.slow
def test_a_second_add_keeps_the_first_and_a_removed_method_goes(finished):
    assert main(arguments("--add", "occlusion")) == main(arguments("--add", "magnitude")) == 0
    write(datasets=ONE_SET, methods=["saliency"])
    assert main(arguments()) == 0
    assert set(scores()["method"]) == {"saliency", "occlusion", "magnitude"}
