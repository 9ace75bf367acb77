"""The metrics that papers on time series report, each against something independent."""

import itertools
import time

import numpy as np
import pytest
import torch
from captum.attr import Saliency
from captum.metrics import sensitivity_max
from hypothesis import given
from scipy import stats
from sklearn.metrics import auc, precision_recall_curve
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dataset, one, same, scores_of, tied_maps
from xts_torch import metrics

X, Y, MASK = dataset(4, n_dimensions=2)[:]


@given(tied_maps())
def test_aup_and_aur_are_areas_under_scikit_learns_curves(case):
    values, mask = case
    expected = [0, 0]
    if np.ptp(values):
        *curves, thresholds = precision_recall_curve(mask, (values - values.min()) / np.ptp(values))
        expected = [auc(thresholds, curve[:-1]) for curve in curves]
    assert [one(metric, values, mask) for metric in (metrics.aup, metrics.aur)] == pytest.approx(
        expected, abs=1e-6
    )


@given(tied_maps())
def test_sparseness_and_complexity(case):
    values, mass = case[0][None], np.abs(case[0]) if case[0].any() else np.ones(len(case[0]))
    gini = np.abs(mass[:, None] - mass).mean() / (2 * mass.mean())
    assert metrics.sparseness(values).item() == pytest.approx(gini, abs=1e-6)
    assert metrics.complexity(values).item() == pytest.approx(stats.entropy(mass), abs=1e-5)


@pytest.mark.parametrize("output", ["logits", "regression"])
@torch.no_grad()
def test_the_perturbation_metrics_follow_a_plain_loop(output):
    model, maps = cnn(2, 3 if output == "logits" else 1).eval(), torch.randn_like(X)
    model[-1].weight.data *= 10

    def scores(x, points):
        changed = x.flatten().index_fill(0, points, 0.5).view(1, 2, 24)
        return model(changed)[0].softmax(0) if output == "logits" else model(changed)[0]

    expected = []
    for x, relevance in zip(X, maps.flatten(1), strict=True):
        up, by_size = relevance.argsort(), relevance.abs().argsort()
        clean = scores(x, up[:0])
        drops = [(clean - scores(x, points))[clean.argmax()] for points in (up[-9:], up[:38])]
        paths = [[scores(x, order[:k]) for k in range(5)] for order in (by_size.flip(0), by_size)]
        lengths = [sum((b - a).abs().mean() for a, b in itertools.pairwise(path)) for path in paths]
        expected.append([*(drops if output == "logits" else map(abs, drops)), *lengths])
    names = ["comprehensiveness", "sufficiency", "cpd", "cpp"]
    got = [
        getattr(metrics, name)(model, X, maps, perturbation=0.5, output=output, average=None)
        for name in names
    ]
    same(torch.stack(got, 1), torch.tensor(expected))
    entries = [{"metric": name, "perturbation": 0.5} for name in names]
    method = {"method": lambda model, x, target: maps, "sign": "signed"}
    same(
        scores_of(model, TensorDataset(X, Y), method, entries, output=output),
        torch.tensor(expected).flatten(),
    )


def test_max_sensitivity_is_captums():
    model = nn.Sequential(nn.Flatten(), nn.Linear(48, 6), nn.Tanh(), nn.Linear(6, 2))
    seen = []

    def gradient(model, x, target):
        seen.append(x.clone())
        return Saliency(model).attribute(x.requires_grad_(), target)

    scores_of(model, TensorDataset(X, Y), gradient, "max_sensitivity")
    drawn = [x - X for x in seen[1:]]
    got = scores_of(model, TensorDataset(X, Y), "saliency", "max_sensitivity")
    noise = torch.stack(drawn, 1).flatten(0, 1)
    assert stats.kstest(noise.flatten(), "uniform", (-0.02, 0.04)).pvalue > 1e-3
    target = model(X).argmax(1)
    expected = sensitivity_max(Saliency(model).attribute, X, lambda x: x + noise, target=target)
    same(got, expected)
    blind = scores_of(
        model, TensorDataset(X, Y), [lambda model, x, target: 0 * x, "random"], "max_sensitivity"
    )
    assert (blind[::2] == 0).all() and (blind[1::2] > 0.5).all()  # noqa: PT018


def test_randomisation_is_spearmans_correlation_with_the_untrained_map():
    model = cnn(2)

    def rounded(model, x, target):
        return xt.CaptumAdapter(model, "saliency").attribute(x, target).round(decimals=2)

    maps = [
        xt.CaptumAdapter(model, *entry[:1], **entry[1]).attribute(X).flatten(1)
        for entry in ((rounded, {}), ("untrained", {"of": rounded}))
    ]
    expected = [stats.spearmanr(a, b).statistic for a, b in zip(*maps, strict=True)]
    got = scores_of(
        model, TensorDataset(X, Y), [rounded, "magnitude", "random"], "randomisation"
    ).reshape(4, 3)
    same(got, np.column_stack([expected, np.ones((4, 2))]))


def test_runtime_is_the_methods_time_for_a_sample(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])

    def slow(model, x, target):
        now[0] += 3 * len(x)
        return x

    assert (
        scores_of(cnn(2), TensorDataset(X, Y), [slow, "random"], "runtime").tolist() == [3, 0] * 4
    )


@pytest.mark.slow
def test_time_interpret_and_quantus_agree():
    import quantus
    from tint.metrics import white_box

    maps = torch.randn_like(X)
    for name in ("aup", "aur"):
        expected = [getattr(white_box, name)(maps[[k]], MASK[[k]]) for k in range(4)]
        same(getattr(metrics, name)(maps, MASK, average=None), expected, 1e-4)
    for name in ("Sparseness", "Complexity"):
        theirs = getattr(quantus, name)(disable_warnings=True)
        expected = theirs(
            None, X[:, :1].numpy(), Y.numpy(), maps[:, :1].numpy(), channel_first=True
        )
        same(getattr(metrics, name.lower())(maps[:, :1], average=None), expected, 1e-4)
