"""The lagged, seasonal and hidden-state tasks, against their definitions."""

import numpy as np
import pytest
import torch
import yaml

import xts_torch as xt
from tests.helpers import CARD, same
from xts_torch.synthetic.processes import PROCESSES


@pytest.mark.parametrize("name", PROCESSES)
def test_a_sample_is_a_function_of_its_key(name):
    data = xt.SyntheticTSDataset(name, 9, seed=3)
    text = yaml.safe_dump({"own": data.to_config()})
    again = xt.load_builders_from_config(config_str=text)["own"].build()
    for whole, part, one in zip(data[:], again[[7, 2]], data[7], strict=True):
        same(whole[[7, 2]].float(), part.float(), 1e-6)
        same(whole[7].float(), one.float(), 1e-6)
    assert not torch.equal(data["x"], xt.SyntheticTSDataset(name, 9, seed=4)["x"])
    turned = xt.load_preset(name).clone(data_format="channels_last", n_samples=9, random_state=3)
    assert torch.equal(turned.build()["mask"], data["mask"].mT)
    with pytest.raises(ValueError, match="needs none"):
        xt.load_preset(name).clone(normalization="zscore")
    with pytest.raises(ValueError, match="no background or twin"):
        data.background(0)


@pytest.mark.cuda
@pytest.mark.parametrize("name", PROCESSES)
def test_every_device_gives_the_same_samples(name):
    data = xt.SyntheticTSDataset(name, 4, seed=3)
    for here, there in zip(data[:], data.to(CARD)[:], strict=True):
        same(there.cpu().float(), here.float())


@pytest.mark.parametrize(("name", "u"), [("lag_first_not_second", 1), ("lag_second_not_first", 2)])
def test_the_target_follows_one_covariate_eight_steps_later(name, u):
    data = xt.SyntheticTSDataset(name, 300, seed=0)
    x, y, mask = data[:]
    noise = torch.cat([x[:, 0, 8:], y], 1) - torch.tanh(2 * x[:, u, :46])
    same([noise.mean(), noise.std(), x[:, 1:].std()], [0, 0.1, 1], 0.01)
    assert mask[5].nonzero().tolist() == [[h, u, 40 + h] for h in range(6)]
    assert data["decoy_mask"][5].nonzero().tolist() == [[h, 3 - u, 40 + h] for h in range(6)]


def test_the_seasonal_mask_marks_whole_periods():
    x, y, mask = xt.SyntheticTSDataset("seasonal_forecast", 200, seed=0)[:]
    assert {int(one[0, 0].nonzero()[:, 0].diff().unique()) for one in mask} == {20, 24, 28}
    same((y[..., None, None] - x[:, None])[mask].std(), 0.2 * 2**0.5, 0.01)
    same(x.std(), 1.04**0.5, 0.03)


def test_the_hidden_state_has_its_published_law():
    x, y, mask = xt.SyntheticTSDataset("hmm_state", 400, seed=0)[:]
    active = mask.diagonal(dim1=1, dim2=3)
    assert mask.sum() == active.sum() == 400 * 200
    state = active[:, 2]
    for chosen, means in ((~state, [0.1, 1.6, 0.5]), (state, [-0.1, -0.4, -1.5])):
        same(x.mT[chosen].mean(0), means, 0.03)
        same(x.mT[chosen].var(0), [0.801] * 3, 0.03)
    same(state[:, 1:][~state[:, :-1]].float().mean(), 0.05, 0.005)
    stays, expected = [], []
    for row in state.tolist():
        spent = 0
        for now, then in zip(row, row[1:], strict=False):  # noqa: RUF007
            stays += [then] * now
            expected += [0.95 - spent / 500] * now
            spent = spent + 1 if now == then else 0
    same(np.mean(stays), np.mean(expected), 0.005)
    chance = torch.sigmoid(2 * (x * active).sum(1))
    same([y[chance > 0.5].float().mean()], [chance[chance > 0.5].mean()], 0.01)
