"""Each preset against the figures that its source publishes."""

import numpy as np
import pytest
import torch
import yaml
from scipy import stats

import xts_torch as xt
from xts_torch.synthetic.presets import PRESETS


def by_class(name, n=600):
    """Yield each class's mask, features and background."""
    data = xt.SyntheticTSDataset(name, n, seed=0)
    parts = data.components(slice(None))
    for label in range(len(data.classes)):
        rows = data["y"] == label
        assert rows.sum() == n / len(data.classes)
        yield data["mask"][rows], parts.features[rows], parts.background[rows]


def assert_noise(background, deviation):
    assert stats.kstest(background[:20].flatten() / deviation, "norm").pvalue > 1e-4


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_yaml(name):
    text = yaml.safe_dump({name: xt.load_preset(name).to_config()})
    again = xt.load_builders_from_config(config_str=text)[name]
    for ours, theirs in zip(
        *(xt.SyntheticTSDataset(s, seed=3)[:8] for s in (name, again)), strict=True
    ):
        assert torch.equal(ours, theirs)


FORMULAS = {
    "level": lambda t, length: np.ones(length),
    "pulse": lambda t, length: np.exp(-((t - length / 2) ** 2) / (2 * (length / 6) ** 2)),
    "sine": lambda t, length: np.sin(2 * np.pi * t / 10),
    "trend": lambda t, length: t / (length - 1),
}


@pytest.mark.parametrize("shape", FORMULAS)
@pytest.mark.parametrize(
    ("contrast", "classes"), [("amplitude", [(1, 60), (2, 60)]), ("length", [(2, 30), (2, 60)])]
)
def test_the_class_effects_sets(shape, contrast, classes):
    name = f"{contrast}_{shape}"
    for (mask, features, background), (amplitude, length) in zip(
        by_class(name, 2000), classes, strict=True
    ):
        expected = amplitude * FORMULAS[shape](np.arange(length), length)
        np.testing.assert_allclose(
            features[mask].view(1000, length), np.tile(expected, (1000, 1)), atol=1e-5
        )
        assert mask.shape[1:] == (1, 150)
        assert mask.any(0).all()
        assert_noise(background, 1)
    assert xt.load_preset(name).normalization == "zscore"


# Steps, channels, and for each class the first step and channel (None: random).
BOXES = {
    "middle": (30, 30, [(10, 10)] * 2),
    "small_middle": (14, 14, [(18, 18)] * 2),
    "rare_time": (6, 40, [(22, 5)] * 2),
    "rare_feature": (40, 6, [(5, 22)] * 2),
    "moving_middle": (30, 30, [(None, None)] * 2),
    "moving_small_middle": (15, 15, [(None, None)] * 2),
    "moving_rare_time": (6, 40, [(None, None)] * 2),
    "moving_rare_feature": (40, 6, [(None, None)] * 2),
    "positional_time": (20, 20, [(None, 29), (None, 1)]),
    "positional_feature": (20, 20, [(29, None), (1, None)]),
}


@pytest.mark.parametrize("layout", BOXES)
def test_ismails_boxes(layout):
    steps, channels, corners = BOXES[layout]
    levels = (1, 1) if layout.startswith("positional") else (-1, 1)
    for (mask, features, background), corner, level in zip(
        by_class(f"ismail_{layout}", 800), corners, levels, strict=True
    ):
        assert mask.shape[1:] == (50, 50)
        assert (mask.sum((1, 2)) == steps * channels).all()
        assert torch.equal(features, level * mask.float())
        assert_noise(background, 1)
        for covered, size, first in zip(
            (mask.any(1), mask.any(2)), (steps, channels), corner, strict=True
        ):
            starts = covered.int().argmax(1)
            assert covered.gather(1, starts[:, None] + torch.arange(size)).all()
            assert starts.unique().tolist() == (
                list(range(51 - size)) if first is None else [first]
            )


def test_freq_shapes():
    for (mask, features, background), (sign, period) in zip(
        by_class("freq_shapes", 2400), [(-1, 10), (1, 10), (-1, 17), (1, 17)], strict=True
    ):
        expected = set()
        for first in range(50 - period):
            series = np.zeros(50)
            for centre in range(first, 49, period):
                if centre:
                    series[centre - 1 : centre + 2] = sign * np.array([1.75, 2, 1.75])
            expected.add(tuple(series))
        assert {tuple(row) for row in features[:, 0].tolist()} == expected
        assert torch.equal(mask, features != 0)
        assert_noise(background, 0.25)


def test_low_var():
    data = xt.SyntheticTSDataset("low_var", 4000, seed=0)
    x, y, mask = data[:]
    assert x.shape[1:] == (2, 200)
    for label, (channel, mean) in enumerate([(0, -1.5), (0, 1.5), (1, -1.5), (1, 1.5)]):
        assert not mask[y == label, 1 - channel].any()
        assert (
            stats.kstest(x[y == label][mask[y == label]], stats.norm(mean, 0.1).cdf).pvalue > 1e-3
        )
    assert mask.sum((1, 2)).unique().tolist() == list(range(10, 20))
    assert mask.any(1).int().argmax(1).unique().tolist() == list(range(20, 160))
    assert x[~mask].mean() == pytest.approx((1.5 / 16 + 0.1) / 0.7, abs=0.005)
    assert x[~mask].std() == pytest.approx(1, abs=0.01)


def test_narma_agrees_with_its_recursion():
    u, y = np.random.default_rng(0).uniform(0, 0.5, (40, 3000)), np.zeros((40, 3000))
    for t in range(2, 40):
        y[t] = 0.3 * y[t - 1] + 1.5 * u[t - 2] * u[t] + 0.1
    x = (
        xt.TimeSeriesBuilder(40, 3000, 1, "none", 0)
        .for_class(0)
        .add_signal(xt.narma())
        .build()["X"][:, 0]
        .T
    )
    for statistic in (lambda s: s[-1], lambda s: s[-1] - s[-2], lambda s: s[-1] - s[-3]):
        assert stats.ks_2samp(statistic(x), statistic(y)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("name", "lengths", "mean"), [("seq_comb_uv", (10, 19), 10), ("seq_comb_mv", (15, 29), 5)]
)
def test_seq_comb(name, lengths, mean):
    data = xt.SyntheticTSDataset(name, 4000, seed=0)
    (x, y, mask), parts = data[:], data.components(slice(None))
    assert not mask[y == 0].any()
    windows = torch.stack([parts.windows[f"feature_{k}"][y > 0] for k in (0, 1)])
    (length, channel), start = windows[..., 1].max(-1), windows[..., 0].amax(-1)
    assert (length.aminmax(), start[0].aminmax()) == (lengths, (0, 99))
    assert ((start[1] - start[0] - length[0]).min(), (start[1] + length[1]).max()) == (0, 200)
    pairs = channel.T.unique(dim=0).tolist()
    assert pairs == (
        [[a, b] for a in range(4) for b in range(4) if a != b] if "mv" in name else [[0, 0]]
    )
    frequency = torch.stack(
        [parts.params[f"feature_{k}.frequency"][y > 0].nansum(-1) for k in (0, 1)]
    )
    assert (
        stats.kstest(
            frequency.flatten() + torch.rand(6000),
            lambda v: stats.poisson.cdf(v // 1 - 1, mean) + v % 1 * stats.poisson.pmf(v // 1, mean),
        ).pvalue
        > 1e-3
    )
    for row, sample in enumerate((y > 0).nonzero().flatten().tolist()[:12]):
        extremes = parts.background[sample].min().abs() + parts.background[sample].max().abs()
        for k, sign in enumerate([(-1, -1), (1, 1), (1, -1)][y[sample] - 1]):
            n, first = int(length[k, row]), int(start[k, row])
            u = torch.arange(-(n // 2), (n + 1) // 2)
            expected = sign * 5 * extremes / n * u + torch.sin(frequency[k, row] * u)
            torch.testing.assert_close(
                x[sample, channel[k, row], first : first + n], expected, atol=1e-4, rtol=0
            )
