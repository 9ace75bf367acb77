import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from torch.utils.data import TensorDataset

import xts_torch as xt
from tests.helpers import cnn, dicts, flat, mid_training, noise, snapshot
from xts_torch import Region, diagnose, parts


def stretch(x):
    return 9 * x[:, 1, 40:50].mean(1)


def test_the_text_gives_the_property_on_both_sides():
    x, labels = noise(200, 1, 100), np.array(["calm", "seizure"] * 100)
    x[1::2] *= 6
    data = xt.RecordedTSDataset(x, labels, channel_names=["eeg"])
    diagnosis = diagnose(lambda x: 5 * (x.std((1, 2)) - 3), data)
    text = flat(diagnosis)
    assert text.count("rests on") == text.count("accuracy is 1.00") == 1
    assert re.search(r'"seizure" rests on the scale of "eeg": such series vary about (6|5.9)', text)
    assert diagnosis.findings[0].accuracy == pytest.approx(0.5, abs=0.05)
    table = diagnosis.table().query("`class` == 'seizure'")
    shares = dict(zip(table["part"].str.split().str[1], table["share"].round(), strict=True))
    assert shares == {"scale": 1, "level": 0, "slope": 0, "noise": 1}  # these series are all noise


def test_given_parts_are_measured_and_not_searched():
    x = noise(200, 3, 100)
    data = xt.RecordedTSDataset(x, stretch(x) > 0, channel_names=["a", "b", "c"], sampling_rate=50)
    wrong, right = Region("a"), Region("b", steps=(40, 50))
    findings = [f for f in diagnose(stretch, data, regions=[wrong, right]).findings if f.target]
    assert [(f.region, f.transfer) for f in findings] == [(right, 1), (wrong, 0)]
    assert findings[1].accuracy == 1
    assert 'from 0.8 s to 1 s in "b"' in findings[0].text
    assert findings[1].text.startswith("Nothing here shows")


def test_an_event_without_a_pattern_gets_one():
    x = noise(120, 1, 60)
    x[torch.arange(1, 120, 2), 0, torch.randint(60, (60,))] += 9
    finding = diagnose(lambda x: x.amax((1, 2)) - 5, x, regions=parts.Event(1)).findings[0]
    assert (finding.share, finding.region.pattern[0][0] > 0) == (1, True)


def test_if_nothing_is_found_the_text_says_what_was_tried():
    weights = noise(100, seed=9).sign()
    diagnosis = diagnose(lambda x: x[:, 0] @ weights, noise(200, 1, 100))
    assert not diagnosis.findings
    assert "We tried the level, the scale, the slope, the noise, stretches" in flat(diagnosis)
    assert len(diagnosis.table()) == 8
    assert diagnosis.plot().axes


def test_a_part_that_hardly_varies_is_not_cleared():
    x = noise(200, 3, 100)
    text = flat(diagnose(stretch, x - x.mean(-1, keepdim=True)))
    assert "hardly differ in the level" in text


def test_one_answer_for_all_is_the_finding():
    text = flat(diagnose(lambda x: x[:, 0, 0].abs() + 1, noise(99, 3, 100)))
    assert 'answers "class 1" for all series' in text
    assert "compared_with=" in text
    with pytest.raises(ValueError, match="Pass more series"):
        diagnose(stretch, noise(9, 3, 100))


@pytest.mark.parametrize("raises", [False, True])
def test_a_part_that_the_model_cannot_take_is_not_measured(raises):
    def model(x):
        if raises and (x < 0).any():
            raise ValueError("negative counts")
        return 3 * (x.log()[:, 0, 20:26].mean(1) - 1.5)

    x = noise(96, 1, 64).exp()
    x[1::2, :, 20:26] *= 20
    diagnosis = diagnose(model, x)
    assert diagnosis.findings[0].region.steps == pytest.approx((20, 26), abs=1)
    assert "We could not measure the level" in flat(diagnosis)
    assert diagnosis.table().query("part == 'the level'")["share"].isna().all()


def test_a_real_output_has_r2_and_a_threshold_that_divides_it():
    x = noise(200, 3, 100)
    data = TensorDataset(x, stretch(x) + 16)
    diagnosis = diagnose(lambda x: stretch(x) + 1016, data, output="regression")
    assert diagnosis.findings[0].region.steps == pytest.approx((40, 50), abs=1)
    assert np.isnan(diagnosis.accuracy)
    assert diagnosis.r2 == pytest.approx(1 - 1e6 / stretch(x).var(correction=0).item(), rel=1e-3)
    printed = re.search(r'"above ([^"]+)"', flat(diagnosis.findings))[1].replace(",", "")
    assert 0.45 < (stretch(x) + 1016 > float(printed)).float().mean() < 0.55


def test_a_daily_cycle_is_named_in_hours():
    x = torch.sin(2 * torch.pi * (torch.arange(54) / 24 + torch.rand(200, 1, 1)))
    data = xt.RecordedTSDataset(x[..., :48], x[:, 0, 48:], sampling_rate=1 / 3600)
    band = Region(frequencies=(1 / 32, 1 / 16))
    text = flat(diagnose(lambda x: x[:, 0, 24:30], data, output="forecast", regions=band))
    assert "repeat every 16 to 32 hours" in text
    assert "R² is 1.00" in text


def test_a_pipeline():
    x, y = noise(120, 3, 100), np.array(["ok", "faulty"] * 60)
    x[1::2, 1] += 2
    means = FunctionTransformer(lambda x: x.mean(2))
    pipeline = make_pipeline(means, LogisticRegression()).fit(x.numpy(), y)
    diagnosis = diagnose(pipeline, xt.RecordedTSDataset(x, y))
    assert diagnosis.accuracy == 1
    assert 'The answer "faulty" rests on the level of channel 1' in flat(diagnosis)


def test_unequal_lengths_and_a_further_input():
    x, lengths = noise(200, 3, 100), torch.randint(60, 101, (200,))
    samples = dicts(x=x, length=lengths, gain=1 + torch.rand(200))
    diagnosis = diagnose(lambda x, length, gain: gain * stretch(x), samples)
    assert diagnosis.findings[0].region.steps == pytest.approx((40, 50), abs=1)
    assert "also gets gain" in flat(diagnosis)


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


def test_assess_stores_the_findings_and_the_picture():
    x = noise(120, 3, 100)
    data = xt.RecordedTSDataset(x, np.where(stretch(x) > 0, "<b>$up$", "down"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        results = xt.assess(lambda x: -stretch(x), data, "saliency", n_samples=8)
    results.save("out")
    loaded = xt.Results.load("out")
    assert repr(loaded.diagnosis.findings) == repr(results.diagnosis.findings) != "[]"
    assert loaded.diagnosis.table().equals(results.diagnosis.table())
    assert loaded.diagnosis.plot().axes
    loaded.report("page.html")
    page = Path("page.html").read_text(encoding="utf-8")
    assert page.partition("Which method to trust")[0].count("<img") == 1
    assert "<b>" not in page
