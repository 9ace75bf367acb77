"""Spellings from xaitimesynth's manual, with only the import changed."""

import inspect
import pickle

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import xaitimesynth
from xaitimesynth import generators as peer

import xts_torch as xt
from tests.helpers import dataset
from xts_torch.metrics import auc_roc_score


@pytest.mark.parametrize("name", xt.generators.__all__)
def test_generators_have_the_same_parameters_and_defaults(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.default) for p in found if p.kind is not p.VAR_KEYWORD]

    n = 2 if name == "generate_component" else None
    assert parameters(xt.generators)[:n] == parameters(peer)[:n]


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("constant", {"value": 2.0}),
        ("trend", {"endpoints": [1, 3], "length": 7}),
        ("peak", {"amplitude": 2, "width": 5}),
        ("trough", {"length": 9}),
        ("gaussian_pulse", {"width_ratio": 0.5}),
        ("manual", {"values": np.arange(21.0)}),
        ("manual", {"generator": lambda n_timesteps, rng, length, k: k * rng.rand(length), "k": 2}),
    ],
)
def test_generators_give_the_same_series(name, params):
    ours, theirs = (
        m.generate_component(name, 21, np.random.RandomState(0), **params)
        for m in (xt.generators, peer)
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-9, strict=True)


@pytest.mark.parametrize(
    "name", ["gaussian_noise", "uniform", "red_noise", "pseudo_periodic", "random_walk"]
)
def test_random_generators_follow_their_rng_and_have_the_same_spread(name):
    def draw(module, seed):
        return getattr(module, f"generate_{name}")(20_000, rng=np.random.RandomState(seed))

    assert np.array_equal(draw(xt.generators, 1), draw(xt.generators, 1))
    assert not np.array_equal(draw(xt.generators, 1), draw(xt.generators, 2))
    assert np.diff(draw(xt.generators, 1)).std() == pytest.approx(
        np.diff(draw(peer, 1)).std(), rel=0.05
    )


def test_components_as_dicts():
    def series(signal, feature):
        task = xt.TimeSeriesBuilder(20, 3, random_state=0).for_class(0).add_signal(signal)
        return task.add_feature(feature, 0.2, 0.6).build()["X"]

    expected = series(xt.gaussian_noise(sigma=0.1), xt.peak(2))
    assert torch.equal(series({"type": "gaussian_noise"}, xaitimesynth.peak(amplitude=2)), expected)
    with pytest.raises(xt.DefinitionError, match="nearest is 'amplitude'"):
        series(xt.constant(), {"type": "peak", "amplitud": 2})


def test_columns_are_in_the_dataset():
    assert [key in dataset() for key in ("X", "y", "mask", "feature_masks")] == [
        True,
        True,
        True,
        False,
    ]


def test_a_figure_shows_itself(monkeypatch):
    shown, figure = [], xt.plot_components(dataset())
    monkeypatch.setattr(plt, "show", lambda: shown.append(plt.gcf()))
    figure.show()
    assert (shown, plt.get_fignums()) == ([figure], [])
    assert pickle.loads(pickle.dumps(xt.plot_component("peak")))._repr_png_().startswith(b"\x89PNG")


def test_maps_in_xaitimesynths_shapes():
    data, maps = dataset(n_dimensions=2), torch.rand(12, 2, 24)
    expected = auc_roc_score(maps, data["mask"], scope="channel", average=None)

    def score(values, **options):
        return auc_roc_score(values, data, scope="channel", average=None, **options)

    assert torch.equal(score(maps.mT), expected)
    assert torch.equal(score(maps[3].T, sample_indices=[3]), expected[3:4])
    assert torch.equal(score(maps[3, 1], sample_indices=[3], dim_indices=[1]), expected[3:4, 1:])
    with pytest.raises(ValueError, match=r"say which with sample_indices=\[i\]"):
        score(maps[3, 1])
