"""`assess`, its verdict and its importance."""

import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xts_torch as xt
from tests.helpers import ONE_SET, STUDY, Module, dataset, loader, same, trainer, write_ts
from xts_torch.cli import main


def labelled(model, n_channels=3, n=48, **names):
    x = torch.randn(n, n_channels, 24)
    return xt.RecordedTSDataset(x, (model(x) > 0).long(), **names)


def one_channel(x):
    return 9 * x[:, 1].mean(1)


def one_window(x):
    return 3 * x[:, :, 8:12].mean((1, 2))


def test_importance_finds_the_channel_that_a_model_reads():
    data = labelled(one_channel, channel_names=["ecg", "pulse", "heat"])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = xt.assess(one_channel, data, class_names=["rest", "run"])
    verdict = results.verdict()
    assert verdict.trusted
    assert str(results).startswith("The model's accuracy is 1.00.\n\nThe answer \"r")
    assert f"Trust {verdict.best}." in str(results)
    assert "grad_cam was left out" in str(results)
    same(results.importance().set_index("channel")["share"][["ecg", "pulse", "heat"]], [0, 1, 0])
    by_class = results.importance("magnitude", by=["class", "step"])
    same(by_class.groupby("class")["share"].sum()[["rest", "run"]], [1, 1])
    sizes = results.attributions["magnitude"]
    expected = (sizes / sizes.sum((1, 2), True)).sum(2).mean(0)
    same(results.importance("magnitude")["share"], expected)


def test_importance_finds_the_window_that_a_model_reads():
    results = xt.assess(one_window, labelled(one_window, 1))
    assert results.verdict().trusted
    assert results.importance(by="step")["share"][8:12].sum() == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
def test_noise_is_seldom_trusted():
    trusted = 0
    for seed in range(40):
        data = labelled(one_window, 1, n=16)
        noise = {f"noise {k}": torch.randn(16, 1, 24) for k in range(5)}
        methods = noise | {"random": "random", "magnitude": "magnitude", "energy": "energy"}
        results = xt.compare(one_window, data, methods, "faithfulness", n_donors=1, seed=seed)
        trusted += results.verdict().trusted
    assert trusted <= 2


def test_a_regression_and_an_estimator_are_assessed():
    x = torch.randn(40, 3, 24)
    results = xt.assess(one_channel, xt.RecordedTSDataset(x, one_channel(x)), output="regression")
    assert results.verdict().trusted
    x = torch.randn(200, 1, 24)
    y = (one_window(x) > 0).long()
    pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[:, 0].numpy(), y.numpy())
    results = xt.assess(pipeline, xt.RecordedTSDataset(x, y))
    assert results.verdict().trusted
    assert "saliency" not in set(results.scores["method"])
    assert results.importance(by="step")["share"][8:12].sum() > 0.7


def test_further_inputs_stay_with_their_sample():
    def model(x, flip):
        return flip * one_window(x)

    x, flip = torch.randn(24, 1, 24), torch.tensor([1.0, -1] * 12)
    data = [
        {"x": a, "y": int(model(a[None], b) > 0), "flip": b} for a, b in zip(x, flip, strict=True)
    ]
    results = xt.assess(model, data, ["occlusion"])
    assert results.importance(by="step")["share"][7:13].sum() == pytest.approx(1, abs=1e-5)


def test_a_fill_that_is_of_a_class_gets_a_note_and_no_warning():
    def model(x):
        return one_channel(x) + 1

    results = xt.compare(model, labelled(model), "saliency", "ds_zero", class_names=["rest", "run"])
    assert "the baseline 'zero' for run" in str(results)
    assert results.settings["warnings"] == []


def test_planted_features_are_in_the_units_of_their_channel():
    x = torch.randn(20, 2, 60) * torch.tensor([[1.0], [100]])
    data = xt.SyntheticTSDataset(xt.plant(xt.RecordedTSDataset(x, [0] * 20))["pulse_not_sine"], 40)
    mask, decoys, added = data["mask"], data["decoy_mask"], data["x"] - data.background(slice(None))
    assert (mask.sum((1, 2)) == 12).all()
    assert torch.equal(mask.any(2), decoys.any(2))
    assert not (mask & decoys).any()
    heights = (added / x.transpose(0, 1).flatten(1).std(1)[:, None]).sum(1)
    peaks = heights.gather(1, heights.abs().argmax(1, True))[:, 0]
    np.testing.assert_allclose(peaks, 5 * data["y"] - 2.5, rtol=0.05)


@pytest.mark.slow
def test_the_report_begins_with_the_model_and_joined_results_keep_their_pictures():
    results = xt.assess(one_channel, labelled(one_channel), ["saliency"], n_samples=8)
    results.report("one.html")
    xt.Results.concat({"a": results, "b": results}).save("joined")
    xt.Results.load("joined").report("two.html")
    one, two = (Path(name).read_text(encoding="utf-8") for name in ("one.html", "two.html"))
    assert one.index("<img") < one.index(results.verdict().text[:30]) < one.index("<table")
    assert "where a series differs from those of other classes" in one
    assert two.count("data:image/png") >= 4


@pytest.mark.slow
def test_a_study_and_the_callback_take_donors():
    keys = {"datasets": ONE_SET, "metrics": ["faithfulness", "rma"]}
    training = {"max_epochs": 8, "batch_size": 8, "learning_rate": 0.02}
    results = xt.run_study(STUDY | keys | {"references": True, "training": training}, "out")
    board = results.leaderboard().set_index("method")
    assert board["reference"]["contrast"]

    module, data = Module(), dataset(16)
    callback = xt.AttributionCallback(data, ["saliency"], ["faithfulness"], donors=data)
    fitted = trainer(callback, max_epochs=6)
    fitted.fit(module, loader(32), loader())
    expected = xt.compare(module, data, "saliency", "faithfulness").scores["value"].mean()
    [logged] = (v for k, v in fitted.callback_metrics.items() if k.endswith("faithfulness"))
    same(logged.item(), expected)


@pytest.mark.slow
def test_the_command_takes_a_function_or_trains_a_network(capsys):
    data = labelled(one_channel)
    write_ts("own.ts", data["x"], data["y"].tolist())
    Path("own_model.py").write_text("def load():\n    return lambda x: 9 * x[:, 1].mean(1)\n")
    assert main(["assess", "own.ts", "--model", "own_model:load", "--out", "a"]) == 0
    assert "\nTrust " in capsys.readouterr().out
    same(xt.Results.load("a").importance()["share"], [0, 1, 0])
    assert main(["assess", "own.ts", "--model", "own_model:load", "--out", "a"]) == 1
    flags = ["--model", "fcn", "--epochs", "9", "--methods", "saliency", "--n-samples", "4"]
    assert main(["assess", "own.ts", *flags]) == 1
    assert "--donors" in capsys.readouterr().err
    assert main(["assess", "own.ts", *flags, "--donors", "own.ts", "--out", "b"]) == 0
    assert Path("b/report.html").exists()
