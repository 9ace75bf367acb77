"""What users have stored must open and reproduce for good. Never regenerate these fixtures."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

import xts_torch as xt
from tests.helpers import FIXTURES, Module, dataset, flat, loader, trainer
from xts_torch.cli import main

pytestmark = pytest.mark.usefixtures("blank_pictures")

V1 = FIXTURES / "v1"
EXTENDED = FIXTURES / "v1_extended"  # the second release added fields under the same version
ASSESSED = FIXTURES / "v1_assessed"  # what 0.1.0 wrote with tuning, a ceiling and a second opinion
V2 = FIXTURES / "v2"
PINNED = {**np.load(V1 / "samples.npz"), **np.load(EXTENDED / "samples.npz")}


def pinned_batch(name):
    """Samples of a preset, or of the file that uses every component and keyword."""
    options = {"n_samples": 10**9, "seed": 7, "split": "test"}
    data = (
        xt.SyntheticTSDataset.from_yaml(V1 / "task.yaml", **options)
        if name == "task"
        else xt.SyntheticTSDataset(name, **options)
    )
    data.set_epoch(3)
    x, y, mask = data[[-1, *range(39 if name == "task" else 3)]]
    return {"x": x[:, :3].numpy(), "y": y.numpy(), "mask": mask.numpy()}


@pytest.mark.parametrize("name", sorted({key.partition(".")[0] for key in PINNED}))
def test_a_seed_gives_the_pinned_samples(name):
    for column, values in pinned_batch(name).items():
        np.testing.assert_allclose(values, PINNED[f"{name}.{column}"], atol=2e-5)


def test_a_study_folder_opens_resumes_and_reproduces(capsys):
    shutil.copytree(V1 / "study", "out")
    stored = xt.Results.load("out")
    assert stored.scores.shape == (6 * 3 * 3, 9)
    assert main(["run", str(V1 / "study.yaml"), "--out", "out"]) == 0
    assert "1 of 1 cells are finished already" in capsys.readouterr().err
    pd.testing.assert_frame_equal(xt.Results.load("out").scores, stored.scores, check_exact=True)
    assert "accuracy is 0.333" in Path("out/report.html").read_text(encoding="utf-8")

    model = xt.models.FCN(1, 3, n_filters=2)
    model.load_state_dict(torch.load(next(Path("out").glob("cells/*/weights.pt"))))
    test = xt.SyntheticTSDataset(
        xt.load_preset("cbf").clone(n_timesteps=16), 6, seed=1, split="test"
    )
    methods = [
        "saliency",
        {"method": "occlusion", "baseline": "fixed_uniform", "window": 1},
        "random",
    ]
    metrics = [{"metric": "auc_pr_norm", "start_at_one": True}, "rma", "ds_gaussian"]
    again = xt.compare(model, test, methods, metrics, seed=1, sign="abs").scores
    pd.testing.assert_frame_equal(again, stored.scores[again.columns], atol=1e-5)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_restores_the_callbacks_history():
    callback = xt.AttributionCallback(methods=["saliency", "random"], n_samples=3)
    trainer(callback, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path=V1 / "callback.ckpt"
    )
    pd.testing.assert_frame_equal(callback.history[:12], pd.read_csv(V1 / "history.csv"))
    assert callback.history["epoch"][12:].tolist() == [2] * 6


def holds(found, stored):
    """Tell whether `found` has all that was `stored`. It may have gained keys."""
    if isinstance(stored, dict):
        return all(key in found and holds(found[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(found) == len(stored) and all(map(holds, found, stored))
    return found == stored


@pytest.mark.parametrize(
    "folder", ["v1/study", "v1_extended/study", "v1_extended/kept", "v1_extended/joined"]
)
def test_every_stored_setting_is_loaded_and_saved_again(folder):
    stored = json.loads((FIXTURES / folder / "manifest.json").read_bytes())["settings"]
    results = xt.Results.load(FIXTURES / folder)
    results.save("again")
    assert holds(results.settings, stored)
    assert xt.Results.load("again").settings == results.settings


@pytest.mark.filterwarnings("ignore:Not ranked")
@pytest.mark.parametrize("name", ["study", "kept", "joined"])
def test_stored_results_give_the_tables_that_they_gave(name):
    results = xt.Results.load(EXTENDED / name)
    for table in ("summary", "performance", "leaderboard"):
        getattr(results, table)().to_csv("table.csv", index=False)
        expected = pd.read_csv(EXTENDED / f"tables/{name}_{table}.csv")
        pd.testing.assert_frame_equal(pd.read_csv("table.csv"), expected)
    assert "the method grad_cam failed" in str(results)
    results.report("report.html")
    assert "R²" in Path("report.html").read_text(encoding="utf-8")


def test_kept_attributions_are_those_that_were_scored():
    results = xt.Results.load(EXTENDED / "kept")
    config = {k: v for k, v in results.settings["dataset"].items() if k not in ("split", "epoch")}
    mask = xt.load_builders_from_config(config_dict=config)["dataset"].build()
    found = xt.metrics.relevance_mass_accuracy(results.attributions["saliency"], mask, average=None)
    stored = results.scores.query("method == 'saliency' and metric == 'rma'")["value"]
    np.testing.assert_allclose(found, stored, atol=1e-6)
    assert results.plot_worst("saliency", "rma", n=1).axes[0].get_title().startswith("sample")


def test_a_study_with_a_regression_and_a_warning_resumes_and_is_extended(capsys):
    shutil.copytree(EXTENDED / "study", "out")
    stored = xt.Results.load("out")
    assert main(["run", str(EXTENDED / "study.yaml"), "--out", "out"]) == 0
    assert "3 of 3 cells are finished already" in capsys.readouterr().err

    text = (EXTENDED / "study.yaml").read_text(encoding="utf-8")
    Path("more.yaml").write_text(text.replace("ds_zero]", "ds_zero, rra]"), encoding="utf-8")
    assert main(["run", "more.yaml", "--out", "out"]) == 0
    assert capsys.readouterr().err.count("on the stored weights") == 3
    extended = xt.Results.load("out")
    old_rows = extended.scores.query("metric != 'rra'").reset_index(drop=True)
    pd.testing.assert_frame_equal(old_rows, stored.scores, check_exact=True)
    assert extended.settings["warnings"] == stored.settings["warnings"]


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_restores_the_history_of_a_regression():
    callback = xt.AttributionCallback(
        methods=["saliency", "random"], metrics=["rma"], n_samples=3, output="regression"
    )
    data = DataLoader([(x, y.float(), mask) for x, y, mask in dataset(4)], 4)
    module = xt.TimeSeriesClassifier(xt.models.GRU(1, 1, n_hidden=2))
    trainer(callback, max_epochs=3).fit(module, data, data, ckpt_path=EXTENDED / "callback.ckpt")
    pd.testing.assert_frame_equal(callback.history[:12], pd.read_csv(EXTENDED / "history.csv"))
    assert callback.history["epoch"][12:].tolist() == [2] * 6


@pytest.mark.filterwarnings("ignore:weak model")
@pytest.mark.parametrize("folder", ["study", "assessment", "assessment/second_opinion"])
def test_results_with_a_ceiling_or_a_second_opinion_give_the_tables_that_they_gave(folder):
    results = xt.Results.load(ASSESSED / folder)
    for table in ("summary", "performance", "leaderboard"):
        getattr(results, table)().to_csv("table.csv", index=False)
        expected = pd.read_csv(ASSESSED / f"tables/{Path(folder).name}_{table}.csv")
        expected = expected.drop(columns="share", errors="ignore")
        expected = expected.replace("faithfulness", "faithfulness_v1")
        pd.testing.assert_frame_equal(pd.read_csv("table.csv"), expected)
    assert results.verdict().best not in (None, "ceiling")
    results.report("report.html")


def test_a_study_with_tuning_and_a_ceiling_is_extended_and_loses_no_score(capsys):
    shutil.copytree(ASSESSED / "study", "out")
    stored = xt.Results.load("out").scores
    assert main(["run", str(ASSESSED / "study.yaml"), "--out", "out", "--add", "saliency"]) == 0
    assert "on the stored weights" in capsys.readouterr().err
    extended = xt.Results.load("out").scores
    assert len(stored.merge(extended)) == len(stored)
    assert {"ceiling", "saliency"} < set(extended["method"])


def test_a_study_keeps_the_defaults_that_it_was_begun_with():
    """Its scores are made again, and a new folder shows that today's defaults give others."""
    shutil.copytree(ASSESSED / "study", "out")
    stored = xt.Results.load("out").scores.query("metric in ['auc_pr_norm', 'ds_zero']")
    keys = ["sample", "method", "metric"]
    for folder, flags, is_alike in (("out", ["--rescore", "all"], True), ("new", [], False)):
        assert main(["run", str(ASSESSED / "study.yaml"), "--out", folder, *flags]) == 0
        both = stored.merge(xt.Results.load(folder).scores, "left", keys)
        assert np.allclose(both["value_x"], both["value_y"], atol=1e-3) == is_alike


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_with_the_default_metrics_of_its_day_restores_its_history():
    callback = xt.AttributionCallback(n_samples=3)
    trainer(callback, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path=ASSESSED / "callback.ckpt"
    )
    pd.testing.assert_frame_equal(callback.history[:18], pd.read_csv(ASSESSED / "history.csv"))


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_keeps_the_old_faithfulness_apart_from_the_new():
    callback = xt.AttributionCallback(
        dataset(), metrics=["faithfulness", "rma"], n_samples=3, prefix="ceiling"
    )
    trainer(callback, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path=ASSESSED / "callback.ckpt"
    )
    stored = pd.read_csv(ASSESSED / "history_ceiling.csv").replace(
        "faithfulness", "faithfulness_v1"
    )
    pd.testing.assert_frame_equal(callback.history[: len(stored)], stored)
    assert set(callback.history["metric"][len(stored) :]) == {"faithfulness", "rma"}


@pytest.mark.parametrize("name", ["assessment", "study"])
def test_a_folder_of_format_2_gives_the_table_that_it_gave(name):
    results = xt.Results.load(V2 / name)
    results.summary().to_csv("table.csv", index=False)
    expected = pd.read_csv(V2 / f"tables/{name}_summary.csv")
    pd.testing.assert_frame_equal(pd.read_csv("table.csv"), expected)


def test_a_diagnosis_of_format_2_keeps_its_text_and_says_that_it_had_no_control():
    xt.Results.load(V2 / "assessment").save("again")
    assert json.loads(Path("again/manifest.json").read_bytes())["format_version"] == 3
    stored = json.loads((V2 / "assessment/manifest.json").read_bytes())["settings"]["diagnosis"]
    for folder in (V2 / "assessment", "again"):
        results = xt.Results.load(folder)
        diagnosis = results.diagnosis
        assert flat(diagnosis).startswith(flat((V2 / "diagnosis.txt").read_text(encoding="utf-8")))
        assert "Its transfer had no control" in flat(diagnosis)
        assert [f.transfer for f in diagnosis.findings] == [
            f["transfer"] for f in stored["findings"]
        ]
        assert {type(f.region) for f in diagnosis.findings} > {xt.parts.Event}
        assert len(diagnosis.plot().axes) == 3
        results.report("page.html")
        page = Path("page.html").read_text(encoding="utf-8")
        assert page.partition("Which method to trust")[0].count("<img") == 3


def test_a_study_of_format_2_resumes(capsys):
    shutil.copytree(V2 / "study", "out")
    assert main(["run", str(V2 / "study.yaml"), "--out", "out"]) == 0
    assert "1 of 1 cells are finished already" in capsys.readouterr().err
    assert xt.Results.load("out").scores.equals(xt.Results.load(V2 / "study").scores)


@pytest.mark.filterwarnings("ignore")
def test_a_checkpoint_of_format_2_restores_its_history():
    callback = xt.AttributionCallback(methods=["saliency", "random"], n_samples=3)
    trainer(callback, max_epochs=3).fit(
        Module(), loader(), loader(), ckpt_path=V2 / "callback.ckpt"
    )
    stored = pd.read_csv(V2 / "history.csv")
    pd.testing.assert_frame_equal(callback.history[: len(stored)], stored)
