import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, strategies as st
from scipy.fft import dct, idct

from tests.helpers import CARD, EVERY_PART, noise, same, walks
from xts_torch import Region, parts

every_part = pytest.mark.parametrize("part", EVERY_PART.values(), ids=EVERY_PART)


def slope(x):
    return np.polyfit(np.arange(x.shape[-1]), x.reshape(-1, x.shape[-1]).T, 1)[0]


VALUES = {
    parts.Level: lambda x: x.mean(-1).flatten(),
    parts.Scale: lambda x: x.std(-1).flatten(),
    parts.Slope: slope,
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_property_takes_the_others_value_and_leaves_the_level(kind):
    x, other = noise(5, 2, 40), 3 * walks(5, 2, 40, seed=1)
    swapped = kind().swap(x, other)
    same(VALUES[kind](swapped), VALUES[kind](other))
    same(kind().swap(swapped, x), x, atol=1e-4)
    if kind is not parts.Level:
        same(swapped.mean(-1), x.mean(-1))


@pytest.mark.parametrize(("own", "wanted"), [(0.1, 0.8), (0.8, 0.1)])
def test_the_noise_moves_and_the_wave_beneath_it_stays(own, wanted):
    wave = 3 * torch.sin(torch.arange(400) / 20)
    swapped = parts.Noise().swap(wave + own * noise(20, 1, 400), wanted * noise(20, 1, 400, seed=1))
    assert (swapped - wave).diff().std() / 2**0.5 == pytest.approx(wanted, abs=0.1)
    assert (swapped.mean(0) - wave).abs().mean() < 0.25


def test_gaps_move_and_a_series_own_are_filled():
    x, other = noise(1, 1, 40), noise(1, 1, 40, seed=1)
    x[..., 30:] = 0
    other[..., 5:12] = 7
    swapped = parts.Gaps().swap(x, other)[0, 0]
    assert (swapped[5:12] == 7).all()
    assert swapped[30:].equal(x[0, 0, 20:30].flip(0))
    assert swapped[12:30].equal(x[0, 0, 12:30])


@given(st.integers(0, 19), st.integers(0, 19))
def test_a_band_is_a_range_of_the_cosine_transform(a, b):
    low, high = sorted((a, b))
    x, other = noise(2, 4, 3, 20)
    change = dct((other - x).numpy()) * np.isin(range(20), range(low, high + 1))
    same(Region(frequencies=(low / 40, high / 40)).swap(x, other), x.numpy() + idct(change))


def test_a_stretch_makes_no_jump_in_smooth_series_and_changes_nothing_else_in_noise():
    part = Region(steps=(40, 60))
    x, other = walks(30, 1, 100) / 10, walks(30, 1, 100, seed=1) / 10 + 5
    swapped = part.swap(x, other)
    assert swapped[..., 40:60].equal(other[..., 40:60])
    assert swapped.diff().abs().max() < (x - other).abs().max() / 3
    x, other = noise(2, 30, 1, 100)
    assert (part.swap(x, other) != x).any(0)[0].nonzero()[:, 0].tolist() == [*range(40, 60)]


@every_part
def test_a_part_of_the_series_itself_changes_nothing(part):
    x = walks(6, 3, 48)
    same(part.swap(x, x), x, atol=1e-4)


@every_part
def test_other_channels_stay_and_a_part_can_be_stored(part):
    x, other = walks(6, 3, 48), walks(6, 3, 48, seed=1)
    assert part.swap(x, other)[:, [0, 2]].equal(x[:, [0, 2]])
    assert parts.Part.from_settings(part.settings) == pickle.loads(pickle.dumps(part)) == part


@pytest.mark.parametrize("name", sorted({*EVERY_PART} - {"gaps", "channel"}))
def test_flat_runs_stay_where_they_are(name):
    x = walks(6, 3, 48)
    x[..., 12:20] = 0
    assert (EVERY_PART[name].swap(x, 2 + 3 * noise(6, 3, 48))[..., 12:20] == 0).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Region(steps=(1, 2), frequencies=(0, 0.1)), "at most one"),
        (lambda: Region(steps=(3, 3)), "start before"),
        (lambda: Region(frequencies=(50, 60)), "0.5"),
        (lambda: Region(frequencies=(0.11, 0.12)), "widen it"),
        (lambda: parts.Level([2]), "counted from 0"),
        (lambda: parts.Level("heat"), "no names"),
        (lambda: Region(steps=(10, 12)), "only 10 steps"),
        (lambda: parts.Event(3), "no pattern yet"),
        (lambda: parts.Event(3, pattern=[1, 2]), "expected 3 numbers"),
    ],
)
def test_a_part_that_cannot_be_swapped_is_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make().swap(noise(4, 2, 10), noise(4, 2, 10))


@pytest.mark.cuda
@every_part
def test_another_device_swaps_alike(part):
    x, other = walks(6, 3, 48), 2 * noise(6, 3, 48)
    other[..., 5:12] = 0
    torch.manual_seed(0)
    expected = part.swap(x, other)
    torch.manual_seed(0)
    same(part.swap(x.to(CARD), other.to(CARD)).cpu(), expected, atol=1e-4)
