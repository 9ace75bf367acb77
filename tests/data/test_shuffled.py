import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import xts_torch as xt
from tests.helpers import CARD, EVERY_PART, Operations, dicts, noise
from xts_torch import Region, Shuffled, parts


def whole(data):
    return next(iter(DataLoader(data, len(data))))


def numbered(n=200, **keywords):
    """Each series is its own number, with a ripple. The first half is class 0."""
    x = torch.arange(float(n)).view(-1, 1, 1) + noise(n, 6, 6) / 100
    return xt.RecordedTSDataset(x, torch.arange(n) // 100, **keywords)


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_a_part_comes_from_any_class_and_the_rest_stays(data_format):
    x, y = whole(Shuffled(numbered(data_format=data_format), parts.Level(1)))
    levels = (x.mT if data_format == "channels_last" else x).mean(-1).round()
    assert (levels != torch.arange(200)[:, None]).any(0).nonzero().tolist() == [[1]]
    assert y.tolist() == [0] * 100 + [1] * 100
    assert 0.4 < (levels[:, 1] // 100 == y).float().mean() < 0.6


def test_a_marker_at_the_edge_of_a_stretch_leaves_no_trace_outside():
    torch.manual_seed(0)
    x, y = noise(400, 1, 100).cumsum(-1) / 10, torch.arange(400) % 2
    x[y == 1, :, 47:50] += 4
    shuffled, _ = whole(Shuffled(TensorDataset(x, y), Region(steps=(47, 50))))
    gap = shuffled[y == 1].mean(0) - shuffled[y == 0].mean(0)
    assert gap[..., 50:].abs().max() < 0.3


def test_a_function_and_a_channels_name_are_parts():
    def last_step(x, other):
        x[..., -1] = other[..., -1]
        return x

    data = numbered(channel_names=list("abcdef"))
    changed = (whole(Shuffled(data, last_step, Region("c")))[0] != data["x"]).any(0)
    assert changed.equal((torch.arange(6) == 5) | (torch.arange(6) == 2)[:, None])


@pytest.mark.slow
def test_workers_and_epochs_draw_anew_and_a_seed_repeats_them():
    loader = DataLoader(Shuffled(numbered(), Region()), 50, num_workers=2)

    def epoch():
        return [tuple(x[:, 0, 0].tolist()) for x, _ in loader]

    torch.manual_seed(0)
    first, second = epoch(), epoch()
    assert len({*first, *second}) == 8
    torch.manual_seed(0)
    assert epoch() == first


def padded():
    lengths = torch.tensor([12, 40] * 50)
    x = (torch.arange(40) < lengths[:, None, None]) * (9 + noise(100, 2, 40))
    return dicts(x=x, y=lengths // 40, length=lengths)


@pytest.mark.parametrize("part", EVERY_PART.values(), ids=EVERY_PART)
def test_padding_is_neither_changed_nor_passed_on(part):
    assert (whole(Shuffled(padded(), part))["x"] > 0).equal(whole(padded())["x"] > 0)


def test_a_shuffled_length_is_declared():
    batch = whole(Shuffled(padded(), parts.Length()))
    assert (batch["x"][:, 0] > 0).sum(1).equal(batch["length"])
    assert 0.35 < (batch["length"] // 40 == batch["y"]).float().mean() < 0.65


def test_steps_are_not_taken_for_channels():
    with pytest.raises(ValueError, match="channels_last"):
        Shuffled(TensorDataset(noise(50, 40, 2), torch.zeros(50)), parts.Level(0))
    data = xt.RecordedTSDataset(noise(50, 40, 2), [0, 1] * 25, data_format="channels_last")
    changed = whole(Shuffled(Shuffled(data, Region(0)), Region(1)))[0] != whole(data)[0]
    assert changed.float().mean((0, 1)).min() > 0.9


@pytest.mark.parametrize("part", EVERY_PART.values(), ids=EVERY_PART)
def test_a_batch_is_made_at_once(part):
    counts = []
    data = Shuffled(xt.RecordedTSDataset(noise(64, 2, 40), [0, 1] * 32), part)
    for size in (2, 2, 64):
        with Operations() as used:
            next(iter(DataLoader(data, size)))
        counts.append(len(used.names))
    assert counts[2] < 2 * counts[1]


@pytest.mark.parametrize("device", ["cpu", pytest.param(CARD, marks=pytest.mark.cuda)])
def test_it_stays_shuffled_on_another_device(device):
    plain = xt.SyntheticTSDataset("amplitude_sine", 16, seed=0)
    batch = whole(Shuffled(plain, Region(steps=(0, 75))).to(device))
    assert batch.x.device.type == device
    assert (batch.x.cpu() - plain["x"]).abs().max() > 1
    assert batch.mask.cpu().equal(plain["mask"])
