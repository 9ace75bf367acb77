"""Forecasts, labels per step, anomalies and the frequency domain."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn import metrics as reference
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import xts_torch as xt
from tests.helpers import FEW_STEPS, METHOD_NAMES, QUICK, ROOT, Watched, cnn, dicts, same, trainer
from xts_torch.metrics.registry import METRICS
from xts_torch.models import GRU, MLP


class Labeller(nn.Module):
    """Causal: step t sees the steps t - 2 to t."""

    def __init__(self, n_classes):
        super().__init__()
        self.conv, self.relu = nn.Conv1d(2, 5, 3, padding=2), nn.ReLU()
        self.head = nn.Conv1d(5, n_classes, 1)

    def forward(self, x):
        return self.head(self.relu(self.conv(x)[..., :-2])).squeeze(1)


def test_input_x_gradient_of_a_linear_forecaster_is_its_weights_times_the_input():
    model, x = MLP(2, 8, 10, n_layers=0), torch.randn(3, 2, 10)
    adapter = xt.CaptumAdapter(model, "input_x_gradient", sign="signed", output="forecast")
    expected = model.layers[1].weight.detach().view(8, 2, 10) * x[:, None]
    same(adapter.attribute(x, outputs="all"), expected)
    same(adapter.attribute(x, outputs=[5, 2]), expected[:, [5, 2]])
    same(adapter.attribute(x), expected[:, [0, 1, 3, 4, 6, 7]])


@pytest.mark.parametrize(
    ("name", "kind"),
    [(name, "per_step") for name in (*METHOD_NAMES, "contrast", "own")]
    + [(name, "forecast") for name in ("saliency", "occlusion", "lime", "dynamask", "contrast")],
)
def test_several_outputs_score_as_each_does_alone(name, kind):
    x, mask = torch.randn(8, 2, 30), torch.rand(8, 30, 2, 30) < 0.3
    model, alone = (Labeller(1), "logits") if kind == "per_step" else (MLP(2, 30, 30), "regression")
    if kind == "per_step":
        model.head.bias.data -= model(x).median().detach()
    method = {"method": name, **QUICK.get(name, {})}
    if name == "own":
        method = lambda model, x, target: x * model(x).view(-1, 1, 1)  # noqa: E731
    metrics = ["rma", "ds_gaussian", "faithfulness"]
    options = {"n_donors": 1, "n_samples": 3, "select": "first", "donors": torch.randn(30, 2, 30)}
    data = dicts(x=x, mask=mask)
    together = xt.compare(model, data, method, metrics, output=kind, outputs=[17, 4], **options)
    for k in (17, 4):
        one = xt.Predictor(model, forward=lambda m, x, k=k: m(x)[:, k], output=alone)
        own = xt.compare(one, dicts(x=x, y=[0] * 8, mask=mask[:, k]), method, metrics, **options)
        same(together.scores.query("output == @k")["value"], own.scores["value"], 1e-4)


@pytest.mark.parametrize("method", ["saliency", "occlusion", "shapley_value_sampling"])
def test_a_causal_labeller_has_no_attribution_after_the_step(method):
    adapter = xt.CaptumAdapter(GRU(2, 3, n_hidden=4, readout="per_step"), method, output="per_step")
    maps = adapter.attribute(torch.randn(2, 2, 9), outputs="all").abs().sum((0, 2))
    assert maps.triu(1).max() < 1e-6
    assert maps.diagonal().min() > 1e-4


@pytest.mark.parametrize("method", ["occlusion", "shapley_value_sampling", "kernel_shap"])
def test_outputs_share_their_passes(method):
    def rows(outputs):
        model = Watched(MLP(1, 24, 60))
        data = TensorDataset(torch.randn(4, 1, 60))
        xt.compare(model, data, method, "sparseness", output="forecast", outputs=outputs)
        return sum(model.rows)

    assert rows("all") < 2 * rows([0])


def test_steps_in_the_padding_have_no_score():
    model, x = GRU(2, 2, n_hidden=4, readout="per_step"), torch.randn(4, 2, 12)
    y = model(x).argmax(1)
    y[0, 5:] = 1 - y[0, 5:]
    data = dicts(x=x, y=y, length=[5, 12, 12, 12])
    results = xt.compare(model, data, "saliency", "ds_zero", output="per_step", outputs=[2, 8])
    assert results.scores["value"].isna().tolist() == [False, True] + [False] * 6
    assert results.performance()[["accuracy", "f1", "n"]].to_numpy().tolist() == [[1, 1, 4]]


def test_intervals_resample_samples_and_not_outputs():
    x, mask, weights = torch.randn(12, 1, 10), torch.rand(12, 1, 10) < 0.5, torch.randn(10)

    def results(outputs):
        model = lambda x: (x[:, 0] @ weights)[:, None].expand(-1, 9)  # noqa: E731
        data = dicts(x=x, y=x[:, 0, :1].expand(-1, 9), mask=mask)
        methods = ["saliency", "magnitude"]
        return xt.compare(model, data, methods, "rma", output="forecast", outputs=outputs)

    many, one = results("all"), results([0])
    for table in ("summary", "leaderboard", "differences"):
        same(*(getattr(r, table)()[["low", "high"]].to_numpy() for r in (many, one)))
    same(many.performance().to_numpy(), one.performance().to_numpy())


def test_performance_equals_scikit_learns():
    x = torch.randn(60, 2, 7)
    y, strange = x[:, 0] + x[:, 1], x[:, 0, 0] + x[:, 1, 0] > 1

    def measured(model, y, **options):
        results = xt.compare(model, TensorDataset(x, y), "magnitude", "sparseness", **options)
        return results.performance().iloc[0], str(results)

    row, _ = measured(lambda x: x[:, 0], y, output="forecast", outputs="all")
    same(row["r2"], reference.r2_score(y, x[:, 0]))
    levels = 5 * torch.arange(7.0)  # which a forecast can know without its input
    row, _ = measured(lambda x: levels + 0 * x[:, 0], y + levels, output="forecast", outputs="all")
    same(row["r2"], reference.r2_score(y + levels, levels.expand_as(y)))
    row, _ = measured(lambda x: x[:, 0], y > 0, output="per_step", outputs="all")
    labels = (y.flatten() > 0, x[:, 0].flatten() > 0)
    same(row["accuracy"], reference.accuracy_score(*labels))
    same(row["f1"], reference.f1_score(*labels, average="weighted"))
    row, text = measured(lambda x: x[:, 0, 0].round(), strange, output="anomaly")
    same(row["auroc"], reference.roc_auc_score(strange, x[:, 0, 0].round()))
    same(row["average_precision"], reference.average_precision_score(strange, x[:, 0, 0].round()))
    assert "Weak model" in text
    row, text = measured(lambda x: 100 + x[:, :, 0].sum(1), strange, output="anomaly")
    assert row["auroc"] == 1
    assert "Weak model" not in text


def test_rare_anomalies_are_among_the_assessed_samples():
    x = torch.randn(300, 2, 12)
    x[:3, 1, 4] = 30
    data = xt.RecordedTSDataset(x, [1] * 3 + [0] * 297)
    results = xt.assess(lambda x: x.square().mean((1, 2)), data, output="anomaly")
    table = results.importance(by=["class", "channel", "step"]).query("`class` == 1")
    assert table.loc[table["share"].idxmax(), ["channel", "step"]].tolist() == [1, 4]


def test_what_may_be_misread_is_named():
    x = torch.randn(4, 2, 9)
    labelled = TensorDataset(x, torch.zeros(4))
    with pytest.raises(ValueError, match="per_step"):
        xt.CaptumAdapter(Labeller(1), "saliency").attribute(x)
    assert xt.CaptumAdapter(Labeller(1), "saliency", output="logits").attribute(x).any()
    for message, model, data, options in [
        ("per_step", Labeller(3), labelled, {}),
        (
            "returns probabilities",
            lambda x: x[:, 0].sigmoid(),
            TensorDataset(x),
            {"output": "per_step"},
        ),
        ("needs output=", cnn(2), labelled, {"outputs": [0]}),
        ("0 to 3, got 4", MLP(2, 4, 9), TensorDataset(x), {"output": "forecast", "outputs": 4}),
        ("4 outputs, got 9", MLP(2, 4, 9), TensorDataset(x, x[:, 0]), {"output": "forecast"}),
        (r"m\(x\).mT", lambda x: x.mT, TensorDataset(x), {"output": "per_step"}),
        ("0 or 1", cnn(2, 1), TensorDataset(x, torch.arange(4)), {"output": "anomaly"}),
        ("one length", cnn(2), dicts(x=x, y=[0] * 4, length=[9, 8] * 2), {"domain": "frequency"}),
    ]:
        with pytest.raises(ValueError, match=message):
            xt.compare(model, data, "saliency", **options)
    with pytest.raises(ValueError, match="time axis"):
        xt.CaptumAdapter(cnn(2), "grad_cam").attribute(x, domain="frequency")
    with pytest.raises(ValueError, match="each horizon"):
        xt.metrics.faithfulness(MLP(2, 4, 9), x, x, output="forecast")


@pytest.mark.parametrize("n_steps", [16, 17])
def test_integrated_gradients_in_frequency_are_exact(n_steps):
    x = torch.randn(3, 2, n_steps).double()

    def maps(model, domain):
        adapter = xt.CaptumAdapter(model, "integrated_gradients", sign="signed")
        return adapter.attribute(x, 0, domain=domain)

    model = cnn(2).double()
    same(maps(model, "frequency").sum((1, 2)), maps(model, "time").sum((1, 2)), 1e-9)
    linear, drops = MLP(2, 2, n_steps, n_layers=0).double(), torch.zeros(3, 2, n_steps // 2 + 1)
    for channel, k in np.ndindex(drops.shape[1:]):
        spectrum = np.fft.rfft(x)
        spectrum[:, channel, k] = 0
        without = torch.from_numpy(np.fft.irfft(spectrum, n_steps))
        drops[:, channel, k] = (linear(x) - linear(without))[:, 0].detach()
    same(maps(linear, "frequency"), drops, 1e-6)


@pytest.mark.parametrize("name", [name for name in METHOD_NAMES if name != "grad_cam"])
def test_every_method_explains_a_spectrum(name):
    x, model = torch.randn(3, 2, 30), cnn(2)
    found = xt.CaptumAdapter(model, name, **QUICK.get(name, {})).attribute(x, domain="frequency")
    assert found.shape == (3, 2, 16)
    assert found.isfinite().all()
    if name not in (*FEW_STEPS, "untrained", "feature_permutation"):
        spectrum = torch.fft.rfft(x[:1], norm="ortho")

        def by_hand(amplitude):
            return model(torch.fft.irfft(amplitude * spectrum.sgn(), norm="ortho"))

        adapter = xt.CaptumAdapter(by_hand, name, **QUICK.get(name, {}))
        same(found[:1], adapter.attribute(spectrum.abs()), 1e-4)


def test_the_truth_in_frequency_comes_from_the_twin_or_from_the_user(monkeypatch):
    seen = {}

    def note_the_bins(e):
        seen.update(mask=e.mask, decoys=e.decoy_mask)
        return e.x[:, 0, 0]

    monkeypatch.setitem(METRICS, "note_the_bins", None)  # so that the name is gone afterwards
    del METRICS["note_the_bins"]
    xt.metrics.register_metric(note_the_bins, needs=("mask", "decoy_mask"))

    for normalization in ("none", "zscore"):
        task = xt.load_preset("low_not_high").clone(normalization=normalization)
        data = xt.SyntheticTSDataset(task, 20, seed=0)
        xt.compare(None, data, "magnitude", "note_the_bins", domain="frequency")
        assert seen["mask"].nonzero()[:, 2].tolist() == (8 + 4 * data["y"]).tolist()
        assert seen["decoys"].sum() == 20
        assert set(seen["decoys"].nonzero()[:, 2].tolist()) == {32, 44}

    x = torch.sin(torch.arange(50) * 2 * torch.pi / 10) + torch.randn(6, 1, 50) / 9
    own = xt.RecordedTSDataset(x, [0] * 6, frequency_mask=np.arange(26) == 5, sampling_rate=100)
    for data in (own, list(own)):
        options = {"domain": "frequency", "keep_attributions": True, "sampling_rate": 100}
        results = xt.compare(None, data, "magnitude", "average_precision", **options)
        same(results.scores["value"], [1] * 6)
    assert results.importance(by="frequency").set_index("frequency")["share"].idxmax() == 10
    assert results.plot_importance().axes[0].get_xlabel() == "frequency (Hz)"


def test_a_forecast_is_assessed_saved_and_reported():
    data = xt.SyntheticTSDataset("lag_second_not_first", 12, seed=0)

    def exact(x):
        return torch.tanh(2 * x[:, 2, 40:46])

    with warnings.catch_warnings():
        warnings.simplefilter("error", xt.ValidityWarning)
        results = xt.assess(exact, data, ["saliency", "occlusion"], output="forecast", n_donors=1)
    assert results.verdict().trusted
    assert results.attributions["saliency"].shape == (12, 6, 3, 48)
    table = results.importance(by=["output", "channel", "step"]).query("share > 0.99")
    assert table.iloc[:, :3].to_numpy().tolist() == [[h, 2, 40 + h] for h in range(6)]
    results.save("out")
    loaded = xt.Results.load("out")
    pd.testing.assert_frame_equal(loaded.scores, results.scores)
    assert loaded.plot_importance().axes[5].get_xlabel().startswith("lag")
    loaded.report("report.html")
    assert "second of two covariates" in Path("report.html").read_text(encoding="utf-8")
    given = {"maps": results.attributions["saliency"]}
    again = xt.compare(None, data, given, "auc_pr_norm", output="forecast")
    same(again.scores["value"], [1] * 72)


@pytest.mark.parametrize(
    ("output", "network", "label"),
    [
        ("forecast", lambda: MLP(2, 3, 8), lambda x: x[:, 1, -3:]),
        ("per_step", lambda: GRU(2, 2, readout="per_step"), lambda x: (x[:, 1] > 0).long()),
        ("anomaly", lambda: MLP(2, 1, 8), lambda x: (x[:, 1, 0] > 1).long()),
    ],
)
def test_each_kind_trains_under_the_callback(output, network, label):
    x = torch.randn(512, 2, 8)
    mask = (torch.arange(2) == 1).view(1, 2, 1).expand_as(x)
    loader = DataLoader(xt.RecordedTSDataset(x, label(x), mask=mask), 64)
    module = xt.TimeSeriesClassifier(network(), learning_rate=0.02, output=output)
    callback = xt.AttributionCallback(metrics="rma", n_samples=8, output=output, log_figures=False)
    fitted = trainer(callback, max_epochs=3, limit_val_batches=1, num_sanity_val_steps=0)
    fitted.fit(module, loader, loader)
    assert fitted.callback_metrics["xai/saliency/rma"] > 0.6
    assert len(callback.history) == 3 * 8 * {"forecast": 3, "per_step": 6, "anomaly": 1}[output]


@pytest.mark.slow
@pytest.mark.usefixtures("blank_pictures")
def test_a_study_trains_each_kind_and_follows_a_change_of_outputs():
    study = {
        "datasets": ["lag_first_not_second", {"preset": "hmm_state", "n_timesteps": 12}],
        "models": [{"model": "gru", "n_hidden": 4}],
        "splits": {"train": 16, "val": 4, "test": 4},
        "training": {"max_epochs": 1},
        "methods": "saliency",
        "metrics": "rma",
        "outputs": [0, 5],
    }
    results = xt.run_study(study, "out")
    assert results.scores["output"].tolist() == [0, 5] * 8
    measured = results.performance()[["r2", "accuracy"]].notna()
    assert measured.to_numpy().tolist() == [[True, False], [False, True]]
    assert set(xt.run_study(study | {"outputs": [1]}, "out").scores["output"]) == {1}
    with pytest.raises(ValueError, match="only gru"):
        xt.run_study(study | {"models": "fcn"})


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tones", "lags"])
@pytest.mark.usefixtures("blank_pictures")
def test_over_each_pair_only_an_explanation_is_selective(name):
    study = yaml.safe_load((ROOT / f"configs/leaderboard_{name}.yaml").read_text(encoding="utf-8"))
    study |= {"seeds": [0], "n_samples": 200, "outputs": None}
    untrained = {"method": "untrained", "of": {"method": "integrated_gradients", "n_steps": 8}}
    study |= {"methods": ["saliency", untrained], "metrics": "selectivity"}
    means = xt.run_study(study, "out").leaderboard().set_index("method")["mean"]
    assert means.pop("saliency") > 0.8
    assert len(means) == 4
    assert means.abs().max() < 0.15
    if name == "lags":
        for data, channel in (("lag_first_not_second", 1), ("lag_second_not_first", 2)):
            model, test = MLP(3, 6, 48), xt.SyntheticTSDataset(data, 32, seed=9)
            model.load_state_dict(torch.load(next(Path("out/cells").glob(f"{data}*/weights.pt"))))
            results = xt.assess(model, test, "saliency", output="forecast")
            table = results.importance(by=["output", "channel", "step"])
            top = table.loc[table.groupby("output")["share"].idxmax()].iloc[:, :3]
            assert top.to_numpy().tolist() == [[h, channel, 40 + h] for h in range(6)]
