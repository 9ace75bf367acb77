import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from torch.utils.data import DataLoader, TensorDataset

import xts_torch as xt
from tests.helpers import dicts, same
from xts_torch import Region, Shuffled


@st.composite
def regions(draw):
    channels = draw(st.sampled_from([None, [0], [0, 2]]))
    low = draw(st.integers(0, 9))
    high = draw(st.integers(low, 10))
    parts = [{}, {"steps": (low, high + 1)}, {"frequencies": (low / 20, high / 20)}]
    return Region(channels, **draw(st.sampled_from(parts)))


@given(regions())
def test_a_swap_is_the_projection_that_its_definition_gives(region):
    x, other = torch.randn(2, 4, 3, 20, generator=torch.Generator().manual_seed(0))
    change = (other - x).numpy()
    if region.frequencies:
        frequencies, (low, high) = np.abs(np.fft.fftfreq(20)).round(9), region.frequencies
        change = np.fft.ifft(np.fft.fft(change) * (low <= frequencies) * (frequencies <= high)).real
    change = change * np.isin(range(20), range(*region.steps or [20]))
    change = change * np.isin(range(3), region.channels or range(3))[:, None]
    swapped = region.swap(x, other)
    same(swapped, x.numpy() + change)
    same(region.swap(swapped, x), x)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"steps": (1, 2), "width": 3}, "at most one"),
        ({"steps": (3, 3)}, "start before"),
        ({"frequencies": (50, 60)}, "0.5"),
        ({"frequencies": (0.11, 0.12)}, "widen it"),
        ({"channels": [2]}, "counted from 0"),
        ({"steps": (10, 12)}, "only 10 steps"),
        ({"width": 3}, "no fixed place"),
    ],
)
def test_a_region_that_cannot_be_swapped_is_refused(keywords, message):
    with pytest.raises(ValueError, match=message):
        Shuffled(TensorDataset(torch.zeros(4, 2, 10), torch.zeros(4)), Region(**keywords))


def numbered(**keywords):
    """Each series is its own number throughout. The first half is class 0."""
    x = torch.arange(200.0).view(-1, 1, 1).expand(-1, 6, 6)
    return xt.RecordedTSDataset(x, torch.arange(200) // 100, **keywords)


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_a_shuffled_region_comes_from_any_class_and_the_rest_stays(data_format):
    data = Shuffled(numbered(data_format=data_format), Region([1], steps=(2, 4)))
    x, y = next(iter(DataLoader(data, 200)))
    x = x.mT if data_format == "channels_last" else x
    changed = x != torch.arange(200).view(-1, 1, 1)
    assert changed.any(0).nonzero().tolist() == [[1, 2], [1, 3]]
    assert y.tolist() == [0] * 100 + [1] * 100
    assert 0.4 < (x[:, 1, 2] // 100 == y).float().mean() < 0.6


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


def test_padding_is_neither_changed_nor_passed_on():
    lengths = torch.tensor([3, 8] * 5)
    x = (torch.arange(8) < lengths[:, None, None]) * torch.arange(1.0, 11).view(-1, 1, 1)
    data = Shuffled(dicts(x=x, y=lengths // 8, length=lengths), Region(steps=(2, 8)))
    assert (next(iter(DataLoader(data, 10)))["x"] > 0).equal(x > 0)
