"""`diagnose(model, new, compared_with=old)`."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch.utils.data import ConcatDataset, DataLoader, TensorDataset

import xts_torch as xt
from tests.helpers import CARD, dicts, flat, noise
from xts_torch import Region, diagnose, parts
from xts_torch.cli import main

NAMES = {"channel_names": ["heat", "current"], "classes": ["healthy", "faulty"]}


def model(x):
    return 3 * (x[:, 1, 20:30].mean(1) - 1)


def site(seed, offset=0.0, n=200):
    """A fault raises ten steps of the current."""
    x, y = noise(n, 2, 50, seed=seed), torch.arange(n) % 2
    x[:, 1, 20:30] += 2 * y[:, None]
    x[:, 1] += offset
    return x, y


def named(x, y, **keywords):
    return xt.RecordedTSDataset(x, np.array(NAMES["classes"])[y], **NAMES | keywords)


def test_an_offset_is_named_and_undoing_it_restores_the_accuracy():
    (x, y), old = site(1, offset=2), named(*site(0))
    diagnosis = diagnose(model, named(x, y), compared_with=old)
    [finding] = diagnosis.findings
    assert (finding.target, finding.region) == (1, parts.Level([1]))
    assert finding.share > 0.85
    assert diagnosis.accuracy == pytest.approx(((model(x) > 0) == y).float().mean().item())
    assert finding.accuracy > 0.9
    text = flat(diagnosis)
    assert 'answers "faulty" for 100% of the new series, and for 50% of the old ones' in text
    assert "about 2.2 in the new series, and 0.2 in the old ones" in text
    assert re.search(r"rises from 0.50 to 0.9\d", text)
    titles = {ax.get_title("left") for ax in diagnosis.plot().axes}
    assert {"the new series", "the old series"} <= titles


def test_the_new_series_need_no_labels_and_take_the_old_names():
    diagnosis = diagnose(model, site(1, offset=-2)[0], compared_with=named(*site(0)))
    assert 'answers "healthy"' in flat(diagnosis)
    assert 'the level of "current"' in flat(diagnosis)
    assert "accuracy" not in flat(diagnosis)


def test_two_halves_of_one_data_set_seldom_get_a_finding():
    n_found = 0
    for seed in range(100):
        x = site(seed, n=160)[0][torch.randperm(160)]
        diagnosis = diagnose(model, x[:80], compared_with=x[80:], seed=seed)
        n_found += bool(diagnosis.findings)
    assert n_found <= 5
    assert "cannot see errors that leave the rates" in flat(diagnose(model, x, compared_with=x))


def test_more_true_faults_are_not_called_an_error():
    x, y = site(1, n=400)
    diagnosis = diagnose(model, x[y == 1], compared_with=site(0)[0])
    assert diagnosis.findings[0].region.steps == pytest.approx((20, 30), abs=2)
    assert not re.search("error|wrong|fail", flat(diagnosis))


def test_a_suspicion_is_measured():
    suspicions = [parts.Scale(1), parts.Level(1)]
    found = diagnose(model, site(1, 2)[0], compared_with=site(0)[0], regions=suspicions).findings
    assert [(f.region, round(f.share)) for f in found] == [(suspicions[1], 1), (suspicions[0], 0)]


def test_a_regression_with_another_gain():
    def spread(x):
        return x[:, 1].std(1)

    old, new = noise(200, 2, 50), noise(200, 2, 50, seed=1)
    data = TensorDataset(3 * new, spread(new))
    diagnosis = diagnose(spread, data, compared_with=old, output="regression")
    assert diagnosis.findings[0].region == parts.Scale([1])
    assert diagnosis.r2 < diagnosis.findings[0].r2


def test_an_estimator():
    (x, y), new = site(0), site(1, offset=2)[0]
    estimator = LogisticRegression().fit(x[:, 1].numpy(), np.array(NAMES["classes"])[y])
    diagnosis = diagnose(estimator, new[:, 1:], compared_with=xt.RecordedTSDataset(x[:, 1:], None))
    assert diagnosis.findings[0].region == parts.Level()


def test_unequal_lengths_and_longer_recordings():
    def total(x, length):
        valid = torch.arange(x.shape[-1]) < length[:, None]
        return (x[:, 0] * valid).sum(1) - 40

    def recordings(seed, low, high, level=1):
        x = level + noise(150, 1, high, seed=seed)
        return dicts(x=x, length=torch.randint(low, high + 1, (150,)))

    old = recordings(0, 30, 50)
    for new, part in (
        (recordings(1, 60, 80), parts.Length()),
        (recordings(1, 30, 50, level=2), parts.Level()),
        (1 + noise(150, 1, 70), parts.Length()),
    ):
        assert diagnose(total, new, compared_with=old).findings[0].region == part


@pytest.mark.parametrize(
    ("old", "message"),
    [
        (lambda x, y: x[:, :1], "1 channel"),
        (lambda x, y: named(x, y, channel_names=["heat", "speed"]), "expected the channels"),
        (lambda x, y: named(x, y, sampling_rate=25), "sampling rate of 25 Hz"),
    ],
)
def test_other_channels_or_another_rate_are_refused(old, message):
    with pytest.raises(ValueError, match=message):
        diagnose(model, named(*site(1), sampling_rate=50), compared_with=old(*site(0)))


def test_channels_are_matched_by_name():
    x, y = site(0)
    old = named(x.flip(1), y, channel_names=["current", "heat"])
    text = flat(diagnose(model, named(x, y), compared_with=old))
    assert "No answer's rate differs" in text
    assert "another order" in text


def test_shuffled_takes_parts_from_donors_without_labels():
    train, new = named(*site(0)), xt.RecordedTSDataset(site(1, offset=9)[0], None)
    for donors, share in ((new, 1), (new["x"], 1), (ConcatDataset([train, new]), 0.5)):
        x, y = next(iter(DataLoader(xt.Shuffled(train, Region(1), donors=donors), 200)))
        assert (x[:, 1].mean(1) > 5).float().mean() == pytest.approx(share, abs=0.1)
        assert x[:, 0].equal(train["x"][:, 0])
        assert y.equal(train["y"])


def test_the_command(capsys):
    for name, (x, y) in (("old", site(0)), ("new", site(1, offset=2))):
        np.savez(f"{name}.npz", X=x, y=y)
    Path("reads_ten.py").write_text("def load(): return lambda x: x[:, 1, 20:30].mean(1) - 1\n")
    flags = ["--model", "reads_ten:load", "--compared-with", "old.npz"]
    assert main(["diagnose", "new.npz", *flags]) == 0
    assert "the level of channel 1 explains" in flat(capsys.readouterr().out)
    assert "<img" in Path("new.html").read_text(encoding="utf-8")


@pytest.mark.cuda
def test_another_device():
    found = diagnose(model, named(*site(1, 2)), compared_with=site(0)[0], device=CARD).findings
    assert found[0].region == parts.Level([1])


@pytest.mark.parametrize("order", [[1, 0, 2], [1, 2, 0], [2, 0, 1]])
def test_new_series_in_another_order_than_the_model_takes_are_refused(order):
    x, y = site(0)
    x = torch.cat([x, noise(200, 1, 50, seed=2)], 1)
    channels = np.array(["heat", "current", "speed"])
    old = named(x, y, channel_names=channels.tolist())
    new = xt.RecordedTSDataset(x[:, order], None, channel_names=channels[order].tolist())
    assert (model(new["x"]) > 0).float().mean() < 0.1 < (model(x) > 0).float().mean()
    with pytest.raises(ValueError, match="order 'heat', 'current' and 'speed'"):
        diagnose(model, new, compared_with=old)


def test_an_order_that_the_model_ignores_is_not_refused():
    x, y = site(0)
    new = named(x.flip(1), y, channel_names=["current", "heat"])
    diagnosis = diagnose(
        lambda x: x[:, :, 20:30].mean((1, 2)) - 0.5, new, compared_with=named(x, y)
    )
    assert "No answer's rate differs" in flat(diagnosis)
