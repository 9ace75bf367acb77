import numpy as np
import pytest
import torch
from scipy import stats

import xts_torch as xt
from xts_torch.core.streams import Stream, _mix


def test_the_mixer_gives_the_published_splitmix64_sequence():
    states = np.uint64(1234567) + np.arange(1, 4, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    mixed = _mix(torch.tensor(0), torch.from_numpy(states.view(np.int64))).numpy().view(np.uint64)
    assert mixed.tolist() == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.fixture
def stream():
    return Stream.for_rows(torch.arange(4000), 0)


def test_uniform_values_are_uniform_alone_and_in_pairs(stream):
    values = stream.uniform(250).numpy()
    assert 0 <= values.min() <= values.max() < 1
    assert stats.kstest(values.ravel(), "uniform").pvalue > 1e-3
    for a, b in [(values[:, ::2], values[:, 1::2]), (values[::2], values[1::2])]:
        cells = np.histogram2d(a.ravel(), b.ravel(), 32, [(0, 1), (0, 1)])[0]
        assert stats.chisquare(cells.ravel()).pvalue > 1e-3


def test_normal_values_have_normal_tails(stream):
    values = stream.normal(1001).double().numpy().ravel()
    assert stats.kstest(values[:500_000], "norm").pvalue > 1e-3
    for limit in (2, 3, 4, 4.5):
        for side in (values, -values):
            assert (
                stats.binomtest(int((side > limit).sum()), len(values), stats.norm.sf(limit)).pvalue
                > 1e-3
            )


def test_the_most_extreme_bits_give_finite_normal_values(monkeypatch, stream):
    extremes = torch.tensor([-(2**31), 2**31 - 1], dtype=torch.int32)
    monkeypatch.setattr(Stream, "_words", lambda self, n: extremes)
    assert stream.normal(2).tolist() == pytest.approx([-5.42, 5.42], abs=0.01)


def test_integers_are_uniform(stream):
    counts = stream.below(7).flatten().bincount()
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 1e-3


def noise(seed=0, epoch=0, **options):
    builder = (
        xt.TimeSeriesBuilder(200, 1000, 2, "none").for_class(0).add_signal(xt.gaussian_noise())
    )
    data = xt.SyntheticTSDataset(builder, seed=seed, **options)
    data.set_epoch(epoch)
    return data["X"]


@pytest.mark.parametrize(
    "pair",
    [
        pytest.param(lambda x: (x[1:], x[:-1]), id="indices"),
        pytest.param(lambda x: (x[..., 1:], x[..., :-1]), id="steps"),
        pytest.param(lambda x: (x[..., 2:], x[..., :-2]), id="hashes"),
        pytest.param(lambda x: (x[:, 0], x[:, 1]), id="channels"),
        pytest.param(lambda x: (x[1:, 0], x[:-1, 1]), id="index against channel"),
        pytest.param(lambda x: (x, noise(seed=1)), id="seeds"),
        pytest.param(lambda x: (x, noise(seed=2**32)), id="seeds past 32 bits"),
        pytest.param(lambda x: (x[1:], noise(seed=1)[:-1]), id="index against seed"),
        pytest.param(lambda x: (x, noise(epoch=1)), id="epochs"),
        pytest.param(lambda x: (x, noise(split="test")), id="splits"),
    ],
)
def test_neighbours_are_independent(pair):
    a, b = (side.flatten().double().numpy() for side in pair(noise()))
    for power in (1, 2):
        assert abs(np.corrcoef(a**power, b**power)[0, 1]) < 4 / len(a) ** 0.5
