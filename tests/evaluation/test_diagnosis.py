import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch import nn

import xts_torch as xt
from tests.helpers import CARD, cnn, dicts, mid_training, snapshot
from xts_torch import Region, diagnose

STEPS = torch.arange(100.0)


def noise(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def first(model, data, target=1, **keywords):
    return next(f for f in diagnose(model, data, **keywords).findings if f.target == target)


def stretch(x):
    return 9 * x[:, 1, 40:50].mean(1)


def in_class_1(added, n=120):
    x = noise(n, 3, 100)
    x[1::2, 1] += added
    return x


def tones(n):
    return torch.sin(2 * torch.pi * (0.2 * STEPS + torch.rand(n, 1)))


def amplitude(x):
    return torch.fft.rfft(x[:, 1])[:, 20].abs() - 30


@pytest.mark.parametrize(("start", "stop"), [(40, 50), (0, 3), (55, 90)])
def test_a_model_that_reads_one_stretch(start, stop):
    region = first(lambda x: 9 * x[:, 1, start:stop].mean(1), noise(200, 3, 100)).region
    assert region.channels == (1,)
    assert region.steps == pytest.approx((start, stop), abs=1 + (stop - start) / 5)


@pytest.mark.parametrize(
    ("model", "x", "frequency"),
    [
        (amplitude, lambda: in_class_1(1.5 * tones(60)), 0.2),
        (lambda x: torch.fft.rfft(x[:, 1])[:, 7].imag, lambda: noise(200, 3, 100), 0.07),
        (lambda x: 9 * x[:, 1].mean(1), lambda: noise(200, 3, 100), 0),
    ],
    ids=["band", "phase", "level"],
)
def test_a_model_that_reads_one_frequency(model, x, frequency):
    assert first(model, x()).region == Region([1], frequencies=(frequency, frequency))


def test_in_smooth_series_a_stretch_is_not_called_slow_waves():
    region = first(stretch, noise(160, 3, 100).cumsum(-1) / 7).region
    assert region.steps == pytest.approx((40, 50), abs=3)


def test_a_model_that_reads_all_of_one_channel():
    weights = noise(100, seed=9).sign()
    finding = first(lambda x: x[:, 2] @ weights, noise(200, 4, 100))
    assert finding.region == Region([2])


def test_a_tone_is_not_called_a_stretch_or_an_event():
    def loudest(x):  # any 20 steps of the tone are enough for it
        return nn.functional.avg_pool1d(x[:, 1:2].diff().square(), 20, 1).amax((1, 2)) - 1

    x = 0.1 * noise(120, 3, 100)
    x[1::2, 1] += 2 * tones(60)
    tone, absence = diagnose(loudest, x).findings[:2]
    assert (tone.target, tone.region.frequencies) == (1, (0.2, 0.2))
    assert "the absence of a wave" in absence.text


@pytest.mark.parametrize("seed", range(3))
def test_a_tone_comes_before_the_stretch_in_which_a_model_reads_it(seed):
    x = 0.1 * noise(120, 3, 100)
    x[1::2, 1] += torch.sin(2 * torch.pi * (0.233 * STEPS + torch.rand(60, 1)))
    finding = first(lambda x: 9 * x[:, 1, :12].diff().abs().mean(1) - 4, x, seed=seed)
    assert finding.region.frequencies == pytest.approx((0.233, 0.233), abs=0.07)
    assert "a wave that repeats about every 4." in finding.text


@pytest.mark.parametrize(
    "shape", [(12, 200), pytest.param((12, 1000), marks=pytest.mark.slow), (64, 256)]
)
def test_a_moving_event_in_two_channels(shape):
    x, passes = noise(120, *shape), []
    for row in range(1, 120, 2):
        start = int(torch.randint(shape[1] - 30, ()))
        x[row, [3, 7], start : start + 30] += 3

    def model(x):
        passes.append(len(x))
        return 9 * (nn.functional.avg_pool1d(x[:, [3, 7]], 30, 1).mean(1).amax(1) - 1.9)

    finding, absence, *_ = diagnose(model, x).findings
    assert (finding.target, "the absence of an event" in absence.text) == (1, True)
    assert (finding.region.channels, 15 <= finding.region.width <= 45) == ((3, 7), True)
    assert sum(passes) < 2 * 15_000


def test_the_interval_covers_the_true_transfer():
    def model(x):
        return x[:, 0, 0] + x[:, 0, 1]

    many = noise(200_000, 1, 2)
    members, others = many[model(many) > 0][:90_000], many[model(many) <= 0][:90_000]
    truth = (members[:, 0, 0] + others[:, 0, 1] > 0).float().mean().item()
    found = [
        first(model, noise(80, 1, 2, seed=k), regions=Region(steps=(0, 1)), seed=k)
        for k in range(100)
    ]
    assert 90 <= sum(f.low <= truth <= f.high for f in found) < 100


def test_given_regions_are_measured_and_not_searched():
    x = noise(200, 3, 100)
    data = xt.RecordedTSDataset(x, stretch(x) > 0, channel_names=["a", "b", "c"], sampling_rate=50)
    wrong, right = Region([0]), Region([1], steps=(40, 50))
    findings = [f for f in diagnose(stretch, data, regions=[wrong, right]).findings if f.target]
    assert [(f.region, f.transfer) for f in findings] == [(right, 1), (wrong, 0)]
    assert findings[0].accuracy == pytest.approx(0.5, abs=0.15)
    assert findings[1].accuracy == 1
    assert '"b" from 0.8 s to 1 s' in findings[0].text


def test_a_class_that_needs_the_whole_series_gets_a_sentence():
    weights = noise(100, seed=9).sign()
    diagnosis = diagnose(lambda x: x[:, 0] @ weights, noise(200, 1, 100))
    assert not diagnosis.findings
    assert str(diagnosis).count("No small part of a series") == 2


def test_too_few_series_are_refused():
    with pytest.raises(ValueError, match="Pass more series"):
        diagnose(stretch, noise(9, 3, 100))
    with pytest.raises(ValueError, match="each of two classes"):
        diagnose(lambda x: x[:, 0, 0].abs() + 1, noise(99, 3, 100))


def test_a_pipeline_and_a_regression():
    x, y = in_class_1(2), np.array(["ok", "faulty"] * 60)
    means = FunctionTransformer(lambda x: x.mean(2))
    pipeline = make_pipeline(means, LogisticRegression()).fit(x.numpy(), y)
    diagnosis = diagnose(pipeline, xt.RecordedTSDataset(x, y))
    assert diagnosis.accuracy == 1
    assert 'The answer "faulty" rests on the mean level of' in str(diagnosis)
    finding = first(stretch, noise(200, 3, 100), output="regression")
    assert finding.region.steps == pytest.approx((40, 50), abs=2)
    assert 'The answer "above ' in finding.text


def test_unequal_lengths_leave_bands_out():
    x, lengths = noise(200, 3, 100), torch.randint(60, 101, (200,))
    samples = dicts(x=x, y=(stretch(x) > 0).long(), length=lengths)
    diagnosis = diagnose(lambda x, length: stretch(x), samples)
    assert diagnosis.findings[0].region.steps == pytest.approx((40, 50), abs=2)
    assert "bands of frequencies were left out" in str(diagnosis)


def balanced(model, x):
    with torch.no_grad():
        model[-1].bias.sub_(model.eval()(x).median(0).values)
    return model.train()


def test_the_model_is_unchanged_and_a_seed_repeats():
    x = noise(60, 1, 24)
    model = mid_training(balanced(cnn(), x))
    before = snapshot(model, x)
    assert str(diagnose(model, x)) == str(diagnose(model, x, batch_size=7))
    assert snapshot(model, x) == before


def test_assess_stores_the_findings_and_their_pictures():
    x = noise(120, 3, 100)
    data = xt.RecordedTSDataset(x, np.where(stretch(x) > 0, "<b>$up$", "down"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = xt.assess(lambda x: -stretch(x), data, "saliency", n_samples=8)
    results.save("out")
    loaded = xt.Results.load("out")
    assert loaded.diagnosis.findings == results.diagnosis.findings != []
    loaded.report("page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.partition("Which method to trust")[0].count("<img") == 2
    assert "<b>" not in page


@pytest.mark.cuda
@pytest.mark.parametrize("model", [stretch, lambda x: 9 * x[:, 1].mean(1)])
def test_another_device_finds_the_same(model):
    x = noise(120, 3, 100)
    diagnosis = diagnose(model, x, device=CARD)
    assert [f.region for f in diagnosis.findings] == [f.region for f in diagnose(model, x).findings]
    assert diagnosis.plot().axes
