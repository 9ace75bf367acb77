import warnings

import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, Subset

import xts_torch as xt
from tests.helpers import (
    Attentive,
    Module,
    Recurrent,
    cnn,
    dataset,
    mid_training,
    same,
    scores_of,
    snapshot,
    trainer,
)
from xts_torch.metrics import Selectivity, selectivity

REFERENCES = ["random", "magnitude", "energy", "untrained"]


@pytest.mark.parametrize(("n_steps", "window"), [(5, 3), (24, 3), (100, 15), (120, 17)])
def test_energy_is_a_centred_moving_mean(n_steps, window):
    x = torch.randn(1, 1, n_steps)
    expected = pd.Series(x[0, 0].square()).rolling(window, center=True, min_periods=1).mean()
    same(xt.CaptumAdapter(cnn(), "energy").attribute(x)[0, 0], expected)
    assert torch.equal(xt.CaptumAdapter(cnn(), "magnitude", sign="signed").attribute(x), x.abs())


def normed(n_channels):
    model = cnn(n_channels)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        nn.utils.weight_norm(model[0])
    nn.utils.parametrizations.weight_norm(model[-1])
    return model


@pytest.mark.parametrize("make", [cnn, Recurrent, Attentive, normed])
def test_untrained_keeps_nothing_of_the_weights_and_leaves_them_alone(make):
    model, x, seen = mid_training(make(2)), torch.randn(6, 2, 8), []

    def spy(model, x, target):
        seen.append({name: value.clone() for name, value in model.state_dict().items()})
        return x

    for value in model.state_dict().values():
        value.add_(3)
    before = snapshot(model, x)
    xt.CaptumAdapter(model, "untrained", of=spy, batch_size=3).attribute(x)
    assert snapshot(model, x) == before
    torch.testing.assert_close(seen[0], seen[1], atol=0, rtol=0)
    assert not any((seen[0][name] == value).any() for name, value in model.state_dict().items())

    fresh = make(2)
    fresh.load_state_dict(seen[0])
    target, options = model.eval()(x).argmax(1), {"baseline": "mean", "sign": "signed"}
    expected = xt.CaptumAdapter(fresh, "integrated_gradients", **options).attribute(x, target)
    same(xt.CaptumAdapter(model, "untrained", **options).attribute(x), expected)


def test_references_are_added_once_and_set_apart():
    results = xt.compare(cnn(), dataset(), ["random", "saliency"], "rma", references=True)
    assert results.settings["references"] == REFERENCES
    rows = ["saliency", *(f"{name} (reference)" for name in REFERENCES)]
    assert {line.split("  ")[0] for line in repr(results).splitlines()} >= set(rows)
    assert [tick.get_text() for tick in results.plot().axes[0].get_yticklabels()] == rows
    estimator = LogisticRegression().fit(dataset()["X"][:, 0], dataset()["y"])
    blind = xt.compare(estimator, dataset(), "occlusion", "rma", references=True).settings
    assert (list(blind["methods"]), blind["warnings"]) == (["occlusion", *REFERENCES[:3]], [])


def test_selectivity_is_scikit_learns_auc_on_the_two_windows():
    maps, mask, decoys = torch.randn(20, 2, 15).round(), *(torch.rand(2, 20, 2, 15) < 0.3)
    decoys[0] = False
    expected = [
        2 * roc_auc_score(m[m | d], a[m | d]) - 1
        for a, m, d in zip(maps[1:], mask[1:], decoys[1:], strict=True)
    ]
    same(selectivity(maps, mask, decoys, average=None), [torch.nan, *expected])
    metric = Selectivity()
    for rows in (slice(7), slice(7, None)):
        metric.update(maps[rows], mask[rows], decoys[rows])
    assert metric.compute() == pytest.approx(torch.tensor(expected).nanmean().item(), abs=1e-6)
    assert selectivity(torch.ones_like(maps), mask, decoys) == 0


@pytest.mark.filterwarnings("ignore")
def test_compare_and_the_callback_find_the_decoys_through_a_subset():
    data, module = xt.SyntheticTSDataset("sine_not_pulse", 9, seed=0), Module()
    part = Subset(data, [7, 2, 4])
    expected = selectivity(data["X"].abs(), data["mask"], data["decoy_mask"], average=None)[
        [7, 2, 4]
    ]
    same(scores_of(module, part, "magnitude", "selectivity"), expected)
    watcher = xt.AttributionCallback(methods="magnitude", metrics="selectivity")
    trainer(watcher).validate(module, DataLoader(part, 2), verbose=False)
    same(watcher.history["value"], expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    "pair", [("pulse_not_sine", "sine_not_pulse"), ("first_not_second", "second_not_first")]
)
def test_only_an_explanation_wins_a_pair(pair):
    means = []
    for name in pair:
        train, test = xt.SyntheticTSDataset(name, seed=0).splits(train=8000, test=200).values()
        model = xt.models.FCN(train.n_channels, 2)
        optimizer = torch.optim.Adam(model.parameters(), 3e-3)
        for x, y, _ in DataLoader(train, 64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
        results = xt.compare(model, test, "saliency", "selectivity", references=True)
        assert results.performance()["accuracy"].item() > 0.95
        means.append(results.summary().set_index("method")["mean"])
    print(over_pair := sum(means) / 2)
    assert over_pair[REFERENCES].abs().max() < 0.15
    assert over_pair["saliency"] > 0.6
