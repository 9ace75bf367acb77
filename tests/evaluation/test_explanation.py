import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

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
