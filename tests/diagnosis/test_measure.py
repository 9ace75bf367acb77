import pytest
import torch

from tests.helpers import EVERY_PART, dicts, noise, walks
from xts_torch import Region, diagnose, parts


def measured(model, data, part, **keywords):
    return next(f for f in diagnose(model, data, regions=part, **keywords).findings if f.target)


def test_the_intervals_cover_the_truth():
    def model(x):
        return x[:, 0, 0] + x[:, 0, 1]

    def first_step(x, other):
        return torch.cat([other[..., :1], x[..., 1:]], -1)

    many = noise(400_000, 1, 2)
    members, others = many[model(many) > 0][:190_000], many[model(many) <= 0][:190_000]
    moved, control = ((model(first_step(others, k)) > 0).float() for k in (members, others.flip(0)))
    truth = float(moved.mean() - control.mean())  # by symmetry, that is the share too
    transfers = shares = 0
    for seed in range(100):
        diagnosis = diagnose(model, noise(80, 1, 2, seed=seed), regions=first_step, seed=seed)
        finding, row = diagnosis.findings[0], diagnosis.table().iloc[0]
        transfers += finding.low <= truth <= finding.high
        shares += row["share_low"] <= truth <= row["share_high"]
    assert 90 <= transfers < 100
    assert 90 <= shares < 100


@pytest.mark.parametrize(
    "part", [*EVERY_PART.values(), parts.Length()], ids=[*EVERY_PART, "length"]
)
def test_an_unread_part_has_no_share_though_the_model_reacts_to_its_seams(part):
    x = walks(300, 2, 48)
    x[::3, 1, 30:36] = 0
    lengths = torch.randint(40, 49, (300,))
    real = x[:, 1].clone()

    def model(x, length):
        """Any change to channel 1 or the length gives class 1. Otherwise channel 0 decides."""
        is_real = (x[:, 1, None, :40] == real[:, :40]).all(-1) & (length[:, None] == lengths)
        return x[:, 0, 3].where(is_real.any(1), 9)

    finding = measured(model, dicts(x=x, length=lengths), part)
    assert finding.share == pytest.approx(0, abs=0.1)
    assert finding.low <= 0 <= finding.high


def test_the_whole_series_has_a_share_of_one():
    finding = measured(lambda x: x.sum((1, 2)), noise(60, 2, 10), Region())
    assert (finding.transfer, finding.removal, finding.share) == (1, 1, 1)


def test_a_part_may_be_enough_without_being_needed():
    x = noise(400, 2, 10) / 10
    x[::2, 0] += 1
    x[::2, 1] += 1
    finding = measured(lambda x: 9 * (x.mean(2).amax(1) - 0.5), x, Region(0))
    assert (finding.transfer, finding.removal, finding.share) == (1, 0, 0.5)


def test_the_shuffled_accuracy_is_that_of_a_plain_shuffle():
    y = torch.arange(900) % 3
    x = noise(900, 2, 20) + torch.tensor([1.5, 3.0])[:, None] * y[:, None, None]

    def model(x):
        return -9 * (x.mean(2).sum(1, keepdim=True) / 4.5 - torch.arange(3.0)) ** 2

    shuffled = torch.stack([x[:, 0], x[torch.randperm(900), 1]], 1)
    expected = (model(shuffled).argmax(1) == y).float().mean().item()
    findings = diagnose(model, dicts(x=x, y=y), regions=Region(1)).findings
    [accuracy] = {finding.accuracy for finding in findings}
    assert accuracy == pytest.approx(expected, abs=0.06)
