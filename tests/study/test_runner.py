import json
import re
import signal
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import torch

import xts_torch as xt
from tests.helpers import (
    CARD,
    ONE_SET,
    ROOT,
    STUDY,
    arguments,
    contents,
    run_python,
    scores,
    start_python,
    task,
    torchrun,
    write,
)
from xts_torch.attribution.registry import METHODS
from xts_torch.cli import main
from xts_torch.core.intervals import t_interval
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.predict.options import Options
from xts_torch.study.plan import Study


@pytest.mark.slow
def test_the_quickstart_makes_its_point(tmp_path):
    out, err = run_python(
        "-m", "xts_torch", "run", "quickstart", "--device", "cpu", "--n-samples", 40
    )
    results = xt.Results.load("runs/quickstart")
    plain = results.scores.query("dataset == 'pulse_or_sine'").groupby("method")["value"].mean()
    pair = results.scores.query("metric == 'selectivity'").groupby("method")["value"].mean()
    references = ["random", "magnitude", "energy", "untrained"]
    assert results.performance()["accuracy"].min() > 0.95
    assert plain["energy"] > plain.drop(references).max() - 0.05 > plain["random"] + 0.2
    assert pair[references].abs().max() < 0.15 < 0.5 < pair.drop(references).min()
    assert re.search(rf"\nsaliency +\d +{pair['saliency']:.3f}", out)
    assert "\nenergy (reference) " in out
    assert "under selectivity" in " ".join(out.split())
    assert [line.rpartition(": ")[2][:7] for line in err.splitlines()] == ["started", "finishe"] * 3
    assert {path.name for path in tmp_path.glob("*/*/*")} == {
        "attributions.png",
        "cells",
        "manifest.json",
        "report.html",
        "scores.csv",
        "store",
    }
    assert [path.name for path in tmp_path.iterdir()] == ["runs"]


@pytest.mark.slow
def test_a_cell_holds_the_best_weights_and_their_scores():
    write(
        datasets=ONE_SET,
        seeds=5,
        n_samples=6,
        training={"max_epochs": 30, "learning_rate": 0.5, "patience": 2},
    )
    assert main(arguments()) == 0
    [cell] = xt.Results.load("out").settings["cells"]
    assert cell["epochs"] == cell["best_epoch"] + 2 < 30

    def weights(out):
        return torch.load(next(Path(out).glob("cells/*/weights.pt")))

    model = xt.models.FCN(1, 2, n_filters=4)
    model.load_state_dict(weights("out"))
    test = xt.SyntheticTSDataset(task(), 9, seed=5, split="test")
    expected = xt.compare(
        model, test, STUDY["methods"], STUDY["metrics"], n_samples=6, seed=5
    ).scores
    pd.testing.assert_frame_equal(scores(), expected.assign(dataset="inline", model="fcn", seed=5))
    write(
        datasets=ONE_SET, seeds=5, training={"max_epochs": cell["best_epoch"], "learning_rate": 0.5}
    )
    main(arguments(out="shorter"))
    torch.testing.assert_close(weights("shorter"), weights("out"), atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.usefixtures("blank_pictures")
def test_interrupted_and_shared_runs_end_with_the_same_scores(capsys):
    write(seeds=[0, 1])
    assert main(arguments(out="unbroken")) == 0
    # A shell starts background jobs with SIGINT ignored, and a child would inherit that.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with start_python("-m", "xts_torch", *arguments(), preexec_fn=restore) as process:
        starts = (line for line in process.stderr if line.endswith(": started\n"))
        next(starts)
        next(starts)  # one cell is finished, and the next has begun
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
    finished = contents("out/cells")
    assert main(arguments()) == 0
    assert "1 of 4 cells are finished already" in capsys.readouterr().err
    assert finished.items() < contents("out/cells").items()
    assert Path("out/scores.csv").read_bytes() == Path("unbroken/scores.csv").read_bytes()
    assert not list(Path("out").rglob(".*"))

    _, err = torchrun("-m", "xts_torch", *arguments(out="shared"))
    assert [err.count(f"(rank {rank}): finished") for rank in (0, 1)] == [2, 2]
    assert Path("shared/scores.csv").read_bytes() == Path("unbroken/scores.csv").read_bytes()

    means = (
        scores()
        .query(
            "dataset == 'inline' and method == 'saliency' and metric == 'auc_pr_norm' and true_class == 0"
        )
        .groupby("seed")["value"]
        .mean()
    )
    assert (
        "{:.3f} [{:.2f}, {:.2f}]".format(*t_interval(means.to_numpy(), (-float("inf"), 1)))
        in Path("out/report.html").read_text()
    )


@pytest.mark.slow
def test_selections_add_up_and_changed_settings_never_show_old_scores(capsys):
    write()
    assert main(arguments("--datasets", "short", "--models", "FCN")) == 0
    assert main(arguments("--dry-run")) == 0
    assert capsys.readouterr().out.endswith(
        "inline / fcn / seed 0: to do\nshort / fcn / seed 0: finished\n"
    )
    assert main(arguments("--datasets", "inline", "--seeds", "3")) == 0
    assert set(zip(scores()["dataset"], scores()["seed"], strict=True)) == {
        ("inline", 3),
        ("short", 0),
    }

    stored, old = contents("out/store"), scores()
    write(datasets=ONE_SET | {"short": {"preset": "cbf", "n_timesteps": 12}})
    assert main(arguments("--datasets", "inline", "--seeds", "3")) == 0
    assert "short / fcn / seed 0 has other settings, and is left out" in capsys.readouterr().err
    assert set(scores()["dataset"]) == {"inline"}
    assert main(arguments("--datasets", "short")) == 0
    assert not scores().equals(old)

    write()
    assert main(arguments("--datasets", "short")) == 0
    assert "on the stored weights" in capsys.readouterr().err.splitlines()[-1]
    assert scores().equals(old)
    assert stored.items() < contents("out/store").items()


@pytest.mark.parametrize("name", ["scores.csv", "manifest.json", "report.html"])
def test_someone_elses_files_are_left_alone(name, capsys):
    write()
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert main(arguments()) == main(["report", "out"]) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert contents("out") == {Path("out", name): b"mine"}


OWN_MODELS = """
from torch import nn

class Pooled(nn.Linear):
    def __init__(self, n_channels, n_classes, fails=False):
        super().__init__(n_channels, n_classes)
        self.fails = fails

    def forward(self, x):
        return super().forward(x.amax(-1)) * (1 / (not self.fails))
"""


@pytest.mark.slow
def test_own_models_a_failing_cell_and_awkward_names(capsys, tmp_path):
    Path("own_models.py").write_text(OWN_MODELS)
    name, own = "=../<script>$x^$ 名", {"class_path": "own_models.Pooled"}
    write(
        datasets={name: ONE_SET["inline"]},
        models=[{"bad": own | {"init_args": {"fails": True}}}, own],
        methods={"<i>": "saliency"},
    )
    assert main(arguments()) == 1
    assert "bad / seed 0 failed: ZeroDivisionError" in capsys.readouterr().err
    assert set(zip(scores()["dataset"], scores()["model"], strict=True)) == {(name, "Pooled")}
    assert [path.name[:-9] for path in Path("out/cells").iterdir()] == ["_script_x_-pooled-seed0"]
    assert f",'{name}," in Path("out/scores.csv").read_text(encoding="utf-8")

    Path("out/report.html").unlink()
    assert main(["report", "out"]) == 0
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert "=../&lt;script&gt;$x^$ 名" in page
    assert not any(markup in page for markup in ("<script>", "<i>", "http"))
    assert page.count("<img") == page.count('src="data:image/') == 3
    assert json.loads(Path("out/manifest.json").read_text())["format_version"] == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"seed": 1}, "nearest is 'seeds'"),
        ({"seeds": [1, 1]}, "listed twice"),
        ({"training": {"max_epoch": 1}}, "training.max_epoch: "),
        ({"models": ["fcn", "resnett"]}, "models[1]: unknown model"),
        ({"models": [{"class_path": "missing.Net"}]}, "models[0].class_path: cannot import"),
        (
            {"models": [{"class_path": "torch.nn.Linear", "init_args": {"x": 1}}]},
            "(n_channels, n_classes",
        ),
        ({"models": ["torch.nn.Linear"]}, "unknown model"),
        (
            {"methods": [{"method": "lime", "n_samples": "many"}]},
            "methods.lime.n_samples: expected a valid integer",
        ),
        ({"methods": [{"method": "occlusion", "window": 20}]}, "window within a sample (1, 16)"),
        ({"methods": [{"method": "integrated_gradients", "n_steps": 5_000_000}]}, "would take"),
        ({"metrics": [{"metric": "ds_zero", "n_points": 20}]}, "at most the 16 points"),
        ({"datasets": ["cbf", "amplitude_sin"]}, "datasets[1]: unknown preset"),
        ({"datasets": {"a": {"file": "missing.yaml"}}}, "datasets.a.file: there is no file"),
        (
            {"datasets": {"a": {"preset": "cbf", "normalization": None}}},
            "a.normalization: expected a value",
        ),
        ({"datasets": {"a": {"presett": "cbf"}}}, "nearest is 'preset'"),
        ({"datasets": {"a": {"classes": [{"id": 0}]}}}, "two or more classes"),
        (
            {"datasets": {"a": {"preset": "cbf", "data_format": "channels_last"}}},
            "take channels_first",
        ),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(changes, message, capsys):
    write(**changes)
    assert main(arguments()) == 1
    error = capsys.readouterr().err
    assert error.startswith("xts: study.yaml: ")
    assert message in error
    assert not Path("out").exists()


def test_data_sets_from_a_file_beside_the_study():
    write(
        datasets={
            "a": {
                "file": str(ROOT / "configs/paper_examples.yaml"),
                "name": "pulse_or_sine",
                "n_timesteps": 30,
            }
        }
    )
    assert Study.read(Path("study.yaml")).file.datasets["a"].n_timesteps == 30


def test_the_leaderboard_has_every_method_at_its_defaults():
    study = Study.read(ROOT / "configs/leaderboard.yaml")
    plan = study.evaluation(study.cells()[0])
    names = [name for name in METHODS if not name.endswith("_typical")]  # tuning tries those
    defaults = EvaluationPlan(names, None, Options(n_donors=2)).settings["methods"]
    assert {name: plan.settings["methods"][name] for name in names} == defaults
    sizes = {k: len(grid) for k, grid in study.grids.candidates.items()}
    assert set(sizes) == {f"{name}_tuned" for name in names if not METHODS[name].reference}
    assert set(sizes.values()) <= {3, 4}


@pytest.mark.cuda
@pytest.mark.usefixtures("blank_pictures")
def test_cuda_gives_the_same_scores_twice():
    write(datasets=ONE_SET, models=["resnet", "inception_time"])
    for out in ("first", "second"):
        assert main(["run", "study.yaml", "--out", out, "--device", CARD]) == 0
    assert Path("first/scores.csv").read_bytes() == Path("second/scores.csv").read_bytes()


@pytest.mark.slow
def test_run_study_writes_nothing_unless_asked_and_scores_as_the_command_does():
    flags = torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark
    in_memory = xt.run_study(STUDY | {"seeds": (0,)}, device="cpu")
    assert list(Path().iterdir()) == []
    assert flags == (torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark)
    write()
    assert main(arguments()) == 0
    resumed = xt.run_study("study.yaml", "out", device="cpu")
    pd.testing.assert_frame_equal(in_memory.scores, resumed.scores, check_exact=True)
    assert str(in_memory) == str(resumed)


def test_run_study_warns_of_a_failed_cell_and_raises_if_all_fail():
    models = {"fcn": STUDY["models"][0], "gru": {"model": "gru", "n_hidden": 2}}
    study = STUDY | {"datasets": ONE_SET, "models": models, "methods": "grad_cam"}
    with pytest.warns(xt.ValidityWarning, match="inline / gru / seed 0 failed"):
        results = xt.run_study(study, device="cpu")
    assert set(results.scores["model"]) == {"fcn"}
    assert "gru / seed 0 failed" in str(results)
    with pytest.raises(RuntimeError, match="grad_cam needs a layer"):
        xt.run_study(study | {"models": [models["gru"]]}, device="cpu")


@pytest.mark.slow
def test_the_report_leads_with_the_metric_that_the_study_now_lists_first(capsys):
    write(datasets=ONE_SET)
    assert main(arguments()) == 0
    write(datasets=ONE_SET, metrics=STUDY["metrics"][::-1])
    assert main(arguments()) == main(["report", "out"]) == 0
    assert "under degradation score (gaussian)" in Path("out/report.html").read_text(
        encoding="utf-8"
    )
