import captum.attr as captum
import numpy as np
import pytest
import torch
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import r2_score, root_mean_squared_error
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import (
    FEW_STEPS,
    METHOD_NAMES,
    Masked,
    Transposed,
    cnn,
    dataset,
    dicts,
    same,
    scores_of,
)
from xts_torch.attribution.registry import METHODS
from xts_torch.metrics import degradation_score, perturbation_curves

X, Y, MASK = dataset()[:]


def test_a_predictor_takes_channels_first_and_picks_the_output():
    model, x = cnn(2).eval(), torch.randn(3, 2, 8)
    wrapped = nn.ModuleDict({"net": Transposed(model)})
    predictor = xt.Predictor(wrapped, forward=lambda m, x: m["net"](x), data_format="channels_last")
    assert torch.equal(predictor(x), model(x))
    with pytest.raises(ValueError, match=r"returned dict.*Predictor\(model, forward="):
        xt.compare(lambda x: {"logits": x}, dataset(), "saliency")
    with pytest.raises(ValueError, match="the Predictor's is 'regression'"):
        xt.compare(
            xt.Predictor(model, output="regression"), dataset(), "random", output="probabilities"
        )


@pytest.mark.parametrize("bound", [False, True])
def test_an_estimator_is_explained_by_its_probabilities(bound):
    fitted = LogisticRegression().fit(X[:, 0].numpy(), Y.numpy())
    model = fitted.predict_proba if bound else fitted
    weight, bias = torch.tensor(fitted.coef_).float(), float(fitted.intercept_[0])

    def twin(x):
        return (x[:, 0] @ weight.T + bias).sigmoid()

    expected = scores_of(twin, dataset(), "occlusion", ["rma", "ds_zero"], output="probabilities")
    same(scores_of(model, dataset(), "occlusion", ["rma", "ds_zero"]), expected, atol=1e-4)
    for method in [*(name for name, m in METHODS.items() if m.gradients), captum.LRP]:
        name = getattr(method, "__name__", method)
        with pytest.raises(ValueError, match=f"{name} needs gradients.*occlusion"):
            xt.CaptumAdapter(model, method).attribute(X)


@pytest.mark.filterwarnings("error::xts_torch.ValidityWarning", "ignore:with one fixed baseline")
@pytest.mark.parametrize("method", [*METHOD_NAMES, "own class", "own function"])
def test_further_inputs_follow_their_rows(method):
    class Own(captum.GradientShap):  # repeats each row in place, where most methods tile
        pass

    def own(model, x, target):
        return captum.IntegratedGradients(model).attribute(x, target=target, n_steps=3)

    model, seen = cnn(), []

    def forward(model, x, gain, name):
        seen.extend(zip(name, gain.tolist(), strict=True))
        return model(x) * gain[:, None]

    gains = [1.0, -1.0, 1.0, -1.0]
    data = dicts(x=X[:4], y=Y[:4], mask=MASK[:4], gain=gains, name="abcd", unused=range(4))
    entry = {
        "method": {"own class": Own, "own function": own}.get(method, method),
        "sign": "signed",
    }
    entry |= {"reference": X} if method == "augmented_occlusion" else FEW_STEPS.get(method, {})
    got = scores_of(xt.Predictor(model, forward=forward), data, entry, ["nac", "ds_zero"])
    assert set(seen) == set(zip("abcd", gains, strict=True))
    if method != "own class":  # whose draws depend on the batch
        plain = TensorDataset(X[:4], Y[:4], MASK[:4])
        for row, gain in enumerate(gains[:2]):
            alone = scores_of(
                lambda x, gain=gain: gain * model(x), plain, entry, ["nac", "ds_zero"]
            )
            same(got.reshape(4, 2)[row::2], alone.reshape(4, 2)[row::2], atol=1e-4)


def test_a_bound_explainer_is_given_the_further_inputs():
    class Optional(Masked):
        def forward(self, x, length=None):
            return super().forward(x, torch.full((len(x),), 24) if length is None else length)

    model = Optional(1)
    data = dicts(x=X, y=Y, length=[20] * 12)
    same(scores_of(model, data, [captum.Saliency(model)]), scores_of(model, data))


def test_a_regression_explains_the_output_in_its_own_units():
    model = nn.Sequential(nn.Flatten(), nn.Linear(24, 1))
    weight, targets = model[1].weight.detach(), X[:, 0, 3] * 2.5
    maps = xt.CaptumAdapter(
        model, "input_x_gradient", output="regression", sign="signed"
    ).attribute(X)
    torch.testing.assert_close(maps, X * weight)

    ordered = maps[:, 0].gather(1, maps[:, 0].abs().argsort(descending=True))
    morf, lerf = (points[:, :12].cumsum(1).abs() for points in (ordered, ordered.flip(1)))
    curves = perturbation_curves(model, X, maps.abs(), output="regression")
    same(curves.morf, nn.functional.pad(morf, (1, 0)))
    same(
        degradation_score(model, X, maps.abs(), output="regression", average=None),
        (morf - lerf).mean(1),
    )
    assert xt.plot_curves(curves).axes[0].get_ylabel() == "change in the output"

    results = xt.compare(
        model, TensorDataset(X, targets), "input_x_gradient", "ds_zero", output="regression"
    )
    same(results.scores["value"], (morf - lerf).mean(1))
    predicted = model(X).detach()[:, 0]
    same(results.scores[["true_value", "predicted_value"]], torch.stack([targets, predicted], 1))
    assert not results.scores[["true_class", "predicted_class"]].any(axis=None)
    expected = [r2_score(targets, predicted), root_mean_squared_error(targets, predicted)]
    same(results.performance()[["r2", "rmse"]].iloc[0], np.array(expected))
    results.save("out")
    assert xt.Results.load("out").scores.equals(results.scores)
    with pytest.raises(ValueError, match="one number a sample"):
        xt.compare(cnn(), TensorDataset(X, targets), "saliency", output="regression")


def test_an_estimators_columns_follow_its_own_classes():
    which = np.arange(48) % 12
    x, labels = 5 * np.eye(12)[which], (which + 1).astype(str)  # '1', '10', '11', '12', '2', ...
    data = xt.RecordedTSDataset(x, labels)
    for y in (labels, data["y"].numpy()):
        results = xt.compare(LogisticRegression().fit(x, y), data, "occlusion", target="true")
        assert results.performance()["accuracy"].item() == 1
    with pytest.raises(ValueError, match="the estimator's classes are x1, x10"):
        xt.compare(LogisticRegression().fit(x, np.char.add("x", labels)), data, "occlusion")


def test_a_model_may_squeeze_its_output():
    model = nn.Linear(24, 3)
    same(
        scores_of(lambda x: model(x).squeeze(), dataset(3), "lime", batch_size=1),
        scores_of(lambda x: model(x)[:, 0], dataset(3), "lime", batch_size=1),
    )


@pytest.mark.parametrize(
    ("output", "steps"), [(None, [5]), ("regression", [5]), ("forecast", [5, 7])]
)
def test_a_fitted_regressor_is_explained(output, steps):
    x = np.random.default_rng(0).normal(size=(40, 12))
    y = 2 * x[:, steps].squeeze()
    data, options = xt.RecordedTSDataset(x, y), {"output": output, "keep_attributions": True}
    results = xt.compare(LinearRegression().fit(x, y), data, "occlusion", **options)
    assert results.importance(by="step").query("share > 0.01")["step"].tolist() == steps
    assert results.performance()["r2"].item() == pytest.approx(1)


def test_a_classifier_without_probabilities_is_not_taken_for_a_regressor():
    x = np.random.default_rng(0).normal(size=(40, 12))
    model, data = RidgeClassifier().fit(x, x[:, 5] > 0), xt.RecordedTSDataset(x, x[:, 5] > 0)
    accuracy = xt.compare(model, data, "occlusion").performance()["accuracy"].item()
    assert accuracy == model.score(x, x[:, 5] > 0)


@pytest.mark.slow
def test_aeons_regressors_and_forecasters_are_explained():
    forecasting = pytest.importorskip("aeon.forecasting")
    from aeon.regression.sklearn import SklearnRegressorWrapper

    series = np.sin(np.arange(200) / 3) + np.random.default_rng(0).normal(0, 0.1, 200)
    windows = np.lib.stride_tricks.sliding_window_view(series, 12)[:40, None].copy()
    for model, steps in [
        (forecasting.RegressionForecaster(window=3).fit(series), {9, 10, 11}),
        (SklearnRegressorWrapper(LinearRegression()).fit(windows, windows[:, 0, 4]), {4}),
    ]:
        maps = xt.CaptumAdapter(model, "occlusion").attribute(windows)
        assert set((maps.sum((0, 1)) > 1e-3).nonzero()[:, 0].tolist()) == steps
