"""Models that were made by hand, so that the right finding is known."""

import pytest
import torch
from torch import nn

from tests.helpers import CARD, dicts, noise, walks
from xts_torch import Region, diagnose, parts

STEPS = torch.arange(100.0)


def found(model, data, **keywords):
    return [one.region for one in diagnose(model, data, **keywords).findings if one.target == 1]


def stretch(x):
    return 9 * x[:, 1, 40:50].mean(1)


def cue(x, channel, start):
    return 5 * (x[:, channel, start : start + 5].mean(1) - 1.5)


def tones(n, frequency=0.2):
    return torch.sin(2 * torch.pi * (frequency * STEPS + torch.rand(n, 1)))


@pytest.mark.parametrize(("start", "stop"), [(40, 50), (0, 3), (55, 90)])
def test_one_stretch(start, stop):
    [region] = found(lambda x: 9 * x[:, 1, start:stop].mean(1), noise(200, 3, 100))
    assert region.channels == (1,)
    assert region.steps == pytest.approx((start, stop), abs=1 + (stop - start) / 10)


@pytest.mark.parametrize("start", [10, 80])
def test_two_stretches(start):
    def model(x):
        return stretch(x) + 9 * x[:, 1, start : start + 10].mean(1)

    ends = sorted(end for region in found(model, noise(200, 3, 100)) for end in region.steps)
    assert ends == pytest.approx(sorted([40, 50, start, start + 10]), abs=1)


def test_a_spike_is_named_and_not_the_scale_that_it_raises():
    x = noise(120, 1, 100) / 3
    x[1::2, 0, 70:72] += 6
    [region] = found(lambda x: 9 * (x.abs().amax((1, 2)) / 3 + x.std((1, 2)) - 1.6), x)
    assert region.steps == (70, 72)


def test_no_channel_is_named_that_is_unread_at_those_steps():
    x = noise(200, 3, 60)
    x[1::2, 0, 5:10] += 3
    x[1::2, 2, 45:50] += 3
    regions = found(lambda x: torch.maximum(cue(x, 0, 5), cue(x, 2, 45)), x)
    assert {(region.channels, round(region.steps[0] / 5)) for region in regions} == {
        ((0,), 1),
        ((2,), 9),
    }


def test_one_band():
    x = noise(120, 3, 100)
    x[1::2, 1] += 1.5 * tones(60)
    [region] = found(lambda x: torch.fft.rfft(x[:, 1])[:, 20].abs() - 30, x)
    assert region.channels == (1,)
    assert region.frequencies == pytest.approx((0.2, 0.2), abs=0.02)


@pytest.mark.parametrize(
    ("kind", "model"),
    [
        (parts.Level, lambda x: 9 * x[:, 1].mean(1)),
        (parts.Scale, lambda x: 20 * (x[:, 1].std(1) - 1)),
        (parts.Slope, lambda x: x[:, 1] @ (STEPS - 49.5) / 100),
    ],
)
def test_one_property(kind, model):
    assert found(model, noise(200, 3, 100)) == [kind([1])]


def test_the_noise_and_the_gaps():
    x = 3 * tones(120, 0.02)[:, None] + 0.1 * noise(120, 1, 100)
    rough, broken = x.clone(), x.clone()
    rough[1::2] += 0.5 * noise(60, 1, 100, seed=1)
    for row in range(1, 120, 2):
        broken[row, :, row // 2 : row // 2 + 15] = 0
    assert found(lambda x: 9 * x.diff(2).abs().mean((1, 2)) - 5, rough) == [parts.Noise()]
    assert found(lambda x: (x == 0).sum((1, 2)) - 7.5, broken) == [parts.Gaps()]


@pytest.mark.parametrize(
    "model",
    [lambda x, length: length - 50.5, lambda x: (x[:, 0] != 0).sum(1) - 50.5],
    ids=["told", "from the padding"],
)
def test_the_length(model):
    lengths = torch.randint(30, 71, (120,))
    x = noise(120, 1, 70) * (torch.arange(70) < lengths[:, None, None])
    assert found(model, dicts(x=x, length=lengths)) == [parts.Length()]


def test_one_channel():
    weights = noise(100, seed=9).sign()
    assert found(lambda x: x[:, 2] @ weights, noise(200, 4, 100)) == [Region([2])]


def test_in_smooth_series_a_stretch_is_not_called_slow_waves():
    def model(x):
        return stretch(x) - 9 * x[:, 1, 30:40].mean(1)

    assert found(model, walks(160, 3, 100) / 7)[0].steps == pytest.approx((30, 50), abs=5)


def test_a_bump_for_each_class_is_not_called_waves():
    x, starts = noise(180, 1, 60), (2, 22, 42)
    for k, start in enumerate(starts):
        x[k::3, 0, start : start + 5] += 3
    findings = diagnose(lambda x: torch.stack([cue(x, 0, k) for k in starts], 1), x).findings
    assert {one.target: one.region.steps[0] for one in findings[:3]} == dict(enumerate(starts))
    assert not any(getattr(one.region, "frequencies", None) for one in findings)


def test_a_moving_bump_whose_sign_is_the_class_is_one_event():
    def taller_than_deep(x):
        means = nn.functional.avg_pool1d(x[:, 1:2], 12, 1)
        return 3 * (means.amax((1, 2)) + means.amin((1, 2)))

    x = noise(160, 3, 200)
    for k in range(160):
        start = 37 * k % 188
        x[k, 1, start : start + 12] += 3 if k % 2 else -3
    [event] = found(taller_than_deep, x)
    assert (type(event), event.channels, event.either_sign) == (parts.Event, (1,), True)


def test_a_tone_is_not_called_a_stretch_or_an_event():
    def loudest(x):  # any 20 steps of the tone are enough for it
        return nn.functional.avg_pool1d(x[:, 1:2].diff().square(), 20, 1).amax((1, 2)) - 1

    x = 0.1 * noise(120, 3, 100) + 3 * tones(120, 0.01)[:, None]
    x[1::2, 1] += 2 * tones(60)
    low, high = found(loudest, x)[0].frequencies
    assert 0.1 < low <= 0.2 <= high < 0.3


@pytest.mark.parametrize(
    "shape", [(12, 200), pytest.param((12, 1000), marks=pytest.mark.slow), (64, 256)]
)
def test_a_moving_event_in_two_channels_is_one_finding(shape):
    x, passes = noise(120, *shape), []
    for row in range(1, 120, 2):
        start = int(torch.randint(shape[1] - 30, ()))
        x[row, [3, 7], start : start + 30] += 3

    def model(x):
        passes.append(len(x))
        return 9 * (nn.functional.avg_pool1d(x[:, [3, 7]], 30, 1).mean(1).amax(1) - 1.9)

    [event] = found(model, x)
    assert (type(event), event.channels) == (parts.Event, (3, 7))
    assert sum(passes) < 20_000


def test_a_rare_answer_is_drawn():
    x = noise(6000, 1, 40)
    x[:24, 0, 10:15] += 6
    assert found(lambda x: 3 * (x[:, 0, 10:15].mean(1) - 3), x)[0].steps == (10, 15)


@pytest.mark.cuda
@pytest.mark.parametrize("model", [stretch, lambda x: 9 * x[:, 1].mean(1)])
def test_another_device_finds_the_same(model):
    x = noise(120, 3, 100)
    diagnosis = diagnose(model, x, device=CARD)
    assert [f.region for f in diagnosis.findings] == [f.region for f in diagnose(model, x).findings]
    assert diagnosis.plot().axes
