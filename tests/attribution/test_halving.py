"""`halving`, and the baseline `typical`."""

import numpy as np
import pytest
import torch

import xts_torch as xt
from tests.helpers import Watched, cnn, same


def level(x):
    return x.mean((1, 2))


def typical_of(model, x, donors, **options):
    """A method that returns its baseline shows what that is."""

    def baseline_itself(model, x, target, baseline):
        return baseline

    adapter = xt.CaptumAdapter(model, baseline_itself, baseline="typical", donors=donors, **options)
    return adapter.attribute(x)


@pytest.mark.parametrize("output", ["logits", "regression"])
def test_typical_is_the_median_of_the_series_that_may_be_donors(output):
    pool = torch.randn(40, 2, 9) + torch.tensor([-2, 2]).repeat(20).view(-1, 1, 1)
    found = typical_of(level, pool[:2], pool, output=output)
    same(found, np.stack([np.median(pool[1::2], 0), np.median(pool[::2], 0)]))


def test_typical_is_the_nearest_series_if_the_median_has_the_targets_class():
    """A spike anywhere makes class 1, and the median has none."""
    pool = torch.eye(5)[:, None] * torch.tensor([4.0, 3, 2, 5, 6])
    found = typical_of(lambda x: x.amax((1, 2)) - 1, torch.zeros(1, 1, 5), pool)
    assert torch.equal(found[0], pool[2])


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (3, 50), (13, 17)])
@pytest.mark.parametrize("n_outputs", [1, 3])
def test_halving_adds_up_to_the_difference_in_log_odds(shape, n_outputs):
    x, baseline = torch.randn(2, 5, *shape).double()
    model = cnn(shape[0], n_outputs).double().eval()
    maps = xt.CaptumAdapter(model, "halving", baseline=baseline, n_passes=90).attribute(x, 1)

    @torch.no_grad()
    def log_odds(series):
        out = model(series)
        return out[:, 0] if n_outputs == 1 else out.softmax(1)[:, 1].logit()

    same(maps.sum((1, 2)), log_odds(x) - log_odds(baseline), 1e-9)


def test_halving_is_exact_for_a_linear_model_if_it_reaches_every_point():
    x, weights = torch.randn(4, 3, 11), torch.randn(3, 11)
    adapter = xt.CaptumAdapter(lambda z: (z * weights).sum((1, 2)), "halving", baseline="zero")
    same(adapter.attribute(x, 1), x * weights)


def test_halving_depends_on_neither_the_batch_nor_its_size():
    x, model = torch.randn(7, 4, 60).double(), cnn(4).double()
    whole = xt.CaptumAdapter(model, "halving", baseline="mean").attribute(x)
    small = xt.CaptumAdapter(model, "halving", baseline="mean", batch_size=3)
    same(small.attribute(x), whole, 1e-9)
    same(small.attribute(x[4:5]), whole[4:5], 1e-9)


def test_halving_finds_an_event_in_a_wide_series_within_its_passes():
    x = torch.randn(1, 64, 1000).abs()
    model = Watched(lambda z: (z[:, 5, 300:330].mean(1) * z[:, 40, 300:330].mean(1)).detach())
    adapter = xt.CaptumAdapter(model, "halving", baseline="zero")
    adapter.attribute(x)
    model.rows.clear()
    maps = adapter.attribute(x)[0]
    assert sum(model.rows) <= 401
    assert maps[[5, 40], 300:330].sum() > 0.9 * maps.abs().sum()


def test_halving_reads_probabilities_as_it_reads_logits():
    x, model = torch.randn(3, 2, 20).double(), cnn(2, 3).double().eval()
    maps = [
        xt.CaptumAdapter(each, "halving", baseline="zero").attribute(x)
        for each in (model, lambda z: model(z).softmax(1))
    ]
    same(*maps, 1e-8)


def test_halving_by_edited_passes_equals_whole_passes():
    model, x = xt.models.FCN(2, 2).double(), torch.randn(3, 2, 200, dtype=torch.float64)
    data = torch.utils.data.TensorDataset(x, torch.zeros(3).long())
    method = {"method": "halving", "baseline": "zero"}
    fast, plain = (
        xt.compare(
            xt.Predictor(model, incremental=flag),
            data,
            method,
            "sparseness",
            keep_attributions=True,
        )
        for flag in (True, False)
    )
    assert fast.settings["incremental"] > plain.settings["incremental"]
    torch.testing.assert_close(fast.attributions, plain.attributions)
