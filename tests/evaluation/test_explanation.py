import re

import numpy as np
import pytest
import torch
from captum.attr import Saliency
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import CARD, Watched, dicts, same
from xts_torch import explain

POOL = torch.randn(60, 3, 100, generator=torch.Generator().manual_seed(0))


def stretch(x):
    return 20 * x[:, 1, 40:50].mean(1)


@pytest.mark.parametrize("row", range(6))
def test_the_change_lies_where_the_model_reads(row):
    e = explain(stretch, POOL[row], donors=POOL[6:])
    channels, steps = e.changed.nonzero(as_tuple=True)
    assert set(channels.tolist()) == {1}
    assert 40 <= steps.min() <= steps.max() < 50
    assert e.counterfactual.ne(POOL[row]).equal(e.changed)
    assert e.prediction == int(stretch(POOL[row, None]) > 0) == 1 - e.alternative
    assert e.attribution[1, 40:50].abs().sum() == pytest.approx(e.attribution.abs().sum())


@pytest.mark.parametrize("seed", range(4))
def test_a_counterfactual_gets_the_stated_answer_from_one_donor(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Conv1d(3, 4, 9), nn.Tanh(), nn.Flatten(), nn.Linear(368, 3))
    model[-1].weight.data *= 30
    own = int(model(POOL[:1]).argmax())
    e = explain(model, POOL[0], donors=POOL[1:], towards=(own + 1) % 3, probability=0.8)
    [donor] = [one for one in POOL if one[e.changed].equal(e.counterfactual[e.changed])]
    got, most = model(torch.stack([e.counterfactual, donor])).softmax(1)[:, e.alternative].tolist()
    assert e.alternative == (own + 1) % 3
    assert got >= min(0.8, most) - 1e-5
    assert f"({got:.2f})" in e.text
    assert e.probability == pytest.approx(model(POOL[:1]).softmax(1).max().item(), abs=1e-6)


def test_the_text_uses_the_names_and_seconds_of_the_donors():
    labels = np.where(stretch(POOL) > 0, "up", "down")
    data = xt.RecordedTSDataset(POOL, labels, channel_names=["a", "b", "c"], sampling_rate=10)
    e = explain(stretch, data[0], donors=data)
    assert e.text.startswith(f'The answer is "{labels[0]}" (')
    assert '"b" from 4' in e.text
    assert e._repr_png_().startswith(b"\x89PNG")


def test_without_another_class_there_is_no_counterfactual():
    def model(x):
        return torch.stack([stretch(x), -stretch(x), stretch(x) * 0 - 99], 1)

    e = explain(model, POOL[0], donors=POOL, towards=2)
    assert (e.counterfactual, e.changed, e.alternative) == (None, None, None)
    assert "No change was found" in e.text
    with pytest.raises(ValueError, match="another class than the answer"):
        explain(model, POOL[0], donors=POOL, towards=e.prediction)


def test_a_real_output_passes_the_wanted_value():
    x = POOL[stretch(POOL).argmin()]
    for towards, least in ((None, stretch(POOL).median()), (5, 5)):
        e = explain(stretch, x, donors=POOL, output="regression", towards=towards)
        assert e.alternative == pytest.approx(stretch(e.counterfactual[None]).item())
        assert e.alternative > least


def test_one_horizon_of_a_forecast():
    e = explain(lambda x: x[:, 0, 90:96], POOL[0], donors=POOL, output="forecast", outputs=4)
    assert e.changed.nonzero().tolist() == e.attribution.nonzero().tolist() == [[0, 94]]


def test_an_estimator_is_explained_by_halving():
    x = POOL[:, 1].numpy()
    estimator = LogisticRegression(C=100).fit(x, x[:, 40] > 0)
    e = explain(estimator, x[0], donors=x)
    assert e.counterfactual.shape == e.attribution.shape == (100,)
    assert estimator.predict(e.counterfactual[None].numpy())[0] == e.alternative != e.prediction


def test_padding_and_further_inputs_stay_the_series_own():
    def model(x, length, sign):
        return sign * 9 * x[range(len(x)), 0, length - 1]

    samples = dicts(x=POOL, length=torch.arange(40, 100), sign=torch.tensor([1, -1] * 30))
    e = explain(model, samples[11], donors=samples)
    assert e.changed.nonzero().tolist() == [[0, 50]]
    assert int(model(e.counterfactual[None], torch.tensor([51]), -1) > 0) == e.alternative


def test_channels_last_gives_the_same_transposed():
    plain = explain(stretch, POOL[0], donors=POOL)
    turned = explain(
        lambda x: stretch(x.mT), POOL[0].T, donors=POOL.mT, data_format="channels_last"
    )
    same(turned.attribution, plain.attribution.T)
    assert turned.counterfactual.equal(plain.counterfactual.T)


def test_any_method_of_assess_and_a_pool_that_is_run_once():
    model, pool = Watched(stretch), torch.randn(200, 3, 100)
    e = explain(model, POOL[0], donors=pool, method="occlusion_typical")
    first = sum(model.rows)
    model.rows.clear()
    again = explain(model, POOL[0], donors=e.donors, method="occlusion_typical")
    assert sum(model.rows) < first - 150
    assert again.counterfactual.equal(e.counterfactual)
    expected = xt.CaptumAdapter(stretch, "occlusion_typical", donors=pool).attribute(POOL[:1])
    same(e.attribution, expected[0])


@pytest.mark.cuda
@pytest.mark.parametrize("method", [None, "halving"])
def test_another_device_gives_the_same(method):
    here, there = (
        explain(stretch, POOL[0].to(device), donors=POOL, method=method, device=device)
        for device in ("cpu", CARD)
    )
    assert there.changed.cpu().equal(here.changed)
    same(there.attribution.cpu(), here.attribution, atol=1e-4)
    assert there.plot().axes


def test_the_answer_rests_on_what_the_map_shows():
    e = explain(stretch, POOL[0], donors=POOL, output="regression")
    start, stop = map(
        int, re.search(r"rests on channel 1 from step (\d+) to step (\d+)", e.text).groups()
    )
    share = e.attribution[1, start : stop + 1].abs().sum() / e.attribution.abs().sum()
    assert 40 <= start < start + 6 < stop < 50
    assert f"holds {share:.0%} of the map" in e.text
    apart = explain(lambda x: x[:, 0, 9] + x[:, 0, 40], 3 + 0 * POOL[0, :1], donors=POOL[:, :1] / 9)
    assert "rests on the stretches at step 9 and at step 40, which hold 100%" in apart.text
    assert "spread out" in explain(lambda x: x.sum((1, 2)), POOL[0], donors=POOL).text


def test_a_stretch_that_speaks_against_the_answer_is_not_what_it_rests_on():
    x = 0 * POOL[0]
    x[0, 10:20], x[2, 60:70] = 5, 3
    e = explain(lambda x: x[:, 0, 10:20].mean(1) - x[:, 2, 60:70].mean(1), x, donors=POOL / 9)
    assert "rests on channel 0 from step 10 to step 19, which" in e.text
    assert re.search(
        r"Another 3\d% speaks against it, in channel 2 from step 60 to step 69", e.text
    )


@pytest.mark.parametrize(
    "method", [None, "saliency", "deep_lift", "occlusion", "halving", Saliency]
)
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_map_ignores_what_moves_all_logits_alike(method, n_classes):
    def model(x):
        return stretch(x)[:, None] * torch.arange(n_classes) / 9 + x[:, 0].sum(1, keepdim=True)

    sums = explain(model, POOL[0], donors=POOL, method=method).attribution.abs().sum(1)
    assert sums[0] < 0.01 * sums[1]


@pytest.mark.parametrize("squash", [nn.Identity(), nn.Softmax(1)])
def test_the_map_adds_up_to_the_log_odds(squash):
    linear = nn.Sequential(nn.Flatten(), nn.Linear(300, 3))
    e = explain(nn.Sequential(linear, squash), POOL[0], donors=POOL, method="integrated_gradients")
    odds = linear(torch.stack([POOL[0], 0 * POOL[0]])).softmax(1)[:, e.prediction].logit()
    assert e.attribution.sum().item() == pytest.approx((odds[0] - odds[1]).item(), abs=1e-3)


@pytest.mark.parametrize("row", range(4))
def test_a_smooth_series_gets_a_smooth_counterfactual(row):
    pool = torch.sin(torch.arange(100) / 15 + 6 * torch.rand(60, 1, 1))
    e = explain(lambda x: 9 * x[:, 0, 45:50].mean(1), pool[row], donors=pool)
    largest = pool[row].diff().abs().max()
    assert e.counterfactual.diff().abs().max() <= 2 * largest
    assert e.changed.equal(e.counterfactual != pool[row])
    assert int(e.counterfactual[0, 45:50].mean() > 0) == e.alternative != e.prediction


def test_two_answers_get_the_digits_that_tell_them_apart():
    e = explain(lambda x: stretch(x) + 101_325, POOL[0], donors=POOL, output="regression")
    before, after = re.findall(r"answer is (\S+?)\.(?: |$)", e.text)
    assert before != after
    assert float(after.replace(",", "")) == pytest.approx(e.alternative, abs=0.6)
    again = explain(
        lambda x: stretch(x) + 101_325, POOL[0], donors=POOL, output="regression", towards=after
    )
    assert again.alternative == pytest.approx(e.alternative, abs=5)


@pytest.mark.parametrize("as_ours", [True, False])
@pytest.mark.parametrize("towards", [2, "3", "class 2"])
def test_towards_takes_the_label_that_the_text_prints(towards, as_ours):
    y = torch.arange(60) % 3
    x = POOL + 4 * y[:, None, None]

    def model(x):
        return -((x[:, 0, 10:20].mean(1, keepdim=True) - 4 * torch.arange(3)) ** 2)

    donors = xt.RecordedTSDataset(x, y + 1) if as_ours else TensorDataset(x, y + 1)
    e = explain(model, x[0], donors=donors, towards=towards)
    assert e.text.startswith("The answer is class 1 ")
    assert f"the answer is class {str(towards)[-1]} " in e.text
    with pytest.raises(ValueError, match="class 2, class 3"):
        explain(model, x[0], donors=donors, towards=0)


def test_the_kind_of_output_is_learned_as_compare_learns_it():
    with pytest.raises(ValueError, match="output='regression'"):
        explain(stretch, POOL[0], donors=xt.RecordedTSDataset(POOL, stretch(POOL)))
    with pytest.raises(ValueError, match="class labels"):
        explain(lambda x: (stretch(x) > -1).long() + (stretch(x) > 1), POOL[0], donors=POOL)


def test_the_whole_pool_is_searched_for_a_rare_class():
    x = torch.randn(30_000, 1, 8) / 9
    x[0, 0, 5] += 6
    x[1:15_000, 0, 0] += 6

    def model(x):
        return torch.stack([3 + 0 * x[:, 0, 0], x[:, 0, 0], x[:, 0, 5]], 1)

    assert explain(model, x[-1], donors=x, towards=2).alternative == 2
    assert "We tried 29,999 donors" in explain(model, x[-1], donors=x[1:], towards=2).text


def test_a_donor_counts_with_the_series_own_further_inputs():
    samples = dicts(x=POOL, age=torch.where(stretch(POOL) > 0, -9.0, 9.0))
    x = {"x": POOL[stretch(POOL).argmax()], "age": torch.tensor(0.0)}
    assert explain(lambda x, age: 9 * age + stretch(x), x, donors=samples).alternative == 0


@pytest.mark.parametrize("n_channels", [1, 3])
def test_a_forecast_is_drawn_after_its_history(n_channels):
    pool = POOL[:, :n_channels]
    e = explain(lambda x: x[:, 0, 90:96], pool[0], donors=pool, output="forecast", outputs=4)
    lines = {line.get_label(): line for line in e.plot().axes[-1].lines}
    assert lines["forecast"].get_xdata().tolist() == [*range(100, 106)]
    same(lines["forecast"].get_ydata(), pool[0, 0, 90:96])
    same(lines["changed forecast"].get_ydata(), e.counterfactual[0, 90:96])
