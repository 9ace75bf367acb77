"""xaitimesynth is the oracle: shapes agree by value, and random things in distribution."""

import numpy as np
import pytest
import torch
import xaitimesynth as peer
import yaml
from scipy import stats

import xts_torch as xt
from tests.helpers import task

PLACEMENTS = {
    "whole": ("add_signal", {}),
    "fixed signal": ("add_signal", {"start_pct": 0.25, "end_pct": 0.75}),
    "fixed": ("add_feature", {"start_pct": 0.125, "end_pct": 0.46}),
    "one channel": ("add_feature", {"start_pct": 0.5, "end_pct": 1.0, "dim": [1]}),
}
RANDOM_PLACEMENTS = {
    "length": {"length_pct": 0.25},
    "range": {"length_pct": (0.2, 0.6)},
    "choices": {"length_pct": [0.125, 0.5]},
    "own windows": {"length_pct": (0.2, 0.6), "shared_location": False},
}
SHAPES = [
    ("constant", {"value": 2.5}),
    ("seasonal", {"period": 8, "amplitude": 2}),
    ("trend", {"slope": -0.3}),
    ("trend", {"endpoints": [1, -2]}),
    ("gaussian_pulse", {"amplitude": 2}),
    ("gaussian_pulse", {"width_ratio": 0.4, "center": 0.2}),
    ("gaussian_pulse", {"width_ratio": 0}),
    *[
        (name, {"amplitude": 2, "width": width})
        for name in ("peak", "trough")
        for width in (2, 3, 6, 7)
    ],
    ("pseudo_periodic", {"period": 7, "frequency_std": 0, "amplitude_std": 0}),
    (
        "ecg_like",
        {"sampling_rate": 30, "noise_level": 0, "hr_variability": 0, "baseline_wander": 0},
    ),
    (
        "manual",
        {
            "generator": lambda n_timesteps, rng, length, k, **_: np.arange(length) ** k / 64,
            "k": 2,
        },
    ),
]
PROCESSES = [
    ("gaussian_noise", {"mu": 1, "sigma": 2}),
    ("uniform", {"low": -1, "high": 3}),
    ("random_walk", {"step_size": 0.5}),
    ("red_noise", {"mean": 1, "std": 2, "phi": 0.8}),
    ("red_noise", {"phi": -0.5}),
    ("pseudo_periodic", {"period": 6, "frequency_std": 0.2, "amplitude_std": 0.3}),
    ("manual", {"generator": lambda n_timesteps, rng, length, **_: rng.exponential(size=length)}),
]


def both(name, params, method, placement, n_samples, n_timesteps=64, normalization="none"):
    """Return (x, mask) from us and from xaitimesynth."""
    built = []
    for library in (xt, peer):
        builder = library.TimeSeriesBuilder(
            n_timesteps, n_samples, 2, normalization, random_state=0
        ).for_class(0)
        built.append(
            getattr(builder, method)(getattr(library, name)(**params), **placement).build()
        )
    ours, theirs = built
    mask = np.zeros(theirs["X"].shape, bool)
    for key, marked in theirs["feature_masks"].items():
        mask[:, int(key.rpartition("dim")[2])] |= marked
    return (ours["X"].numpy(), ours["mask"].numpy()), (theirs["X"], mask)


def assert_same_distribution(a, b):
    assert stats.ks_2samp(a, b, method="asymp").pvalue > 1e-4


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("name", "params"), SHAPES)
def test_shapes_agree_by_value(name, params, placement):
    (x, mask), (expected, expected_mask) = both(name, params, *PLACEMENTS[placement], 2)
    np.testing.assert_allclose(x, expected, atol=2e-5)
    np.testing.assert_array_equal(mask, expected_mask)


@pytest.mark.parametrize(("name", "params"), SHAPES)
def test_shapes_agree_by_value_in_random_windows_of_mixed_length(name, params):
    placement = {"random_location": True, "length_pct": [0.25, 0.5], "shared_location": False}
    (x, mask), (theirs, their_mask) = both(name, params, "add_feature", placement, 12)
    expected = {
        marked.sum(): row[marked]
        for row, marked in zip(theirs[:, 0], their_mask[:, 0], strict=True)
    }
    for row, marked in zip(x.reshape(-1, 64), mask.reshape(-1, 64), strict=True):
        np.testing.assert_allclose(row[marked], expected[marked.sum()], atol=2e-5)
    assert not x[~mask].any()


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("name", "params"), PROCESSES)
def test_processes_agree_in_distribution(name, params, placement):
    (x, _), (theirs, _) = both(name, params, *PLACEMENTS[placement], 500, n_timesteps=32)
    np.testing.assert_array_equal(x.any(0), theirs.any(0))
    first, *_, last = np.flatnonzero(theirs[:, 1].any(0))
    for statistic in (
        lambda s: s[:, 1, first],
        lambda s: s[:, 1, last],
        lambda s: s[:, 1].mean(1),
        lambda s: s[:, 1, last] - s[:, 1, last - 1],
        lambda s: s[:, 0, last] - s[:, 1, last],
    ):
        assert_same_distribution(statistic(x), statistic(theirs))


def test_ecg_jitter_wander_and_noise_agree_in_distribution():
    def pair(**params):
        (x, _), (theirs, _) = both(
            "ecg_like", {"noise_level": 0} | params, "add_signal", {}, 300, 900
        )
        return x[:, 0], theirs[:, 0]

    assert_same_distribution(*(s[:, 220:320].argmax(1) for s in pair(baseline_wander=0)))
    assert_same_distribution(*(s[:, 830] for s in pair(hr_variability=0, baseline_wander=0.5)))
    # xaitimesynth's noise crashes most builds, so the formula stands in for it.
    noisy = xt.TimeSeriesBuilder(900, 50, normalization="none").for_class(0)
    noisy.add_signal(xt.ecg_like(hr_variability=0, baseline_wander=0))
    assert noisy.build()["X"].var(0).mean().sqrt() == pytest.approx(0.03, rel=0.02)


@pytest.mark.parametrize("placement", RANDOM_PLACEMENTS)
def test_windows_agree_in_distribution(placement):
    options = RANDOM_PLACEMENTS[placement] | {"random_location": True}
    (_, mask), (_, theirs) = both("constant", {"value": 1}, "add_feature", options, 1500, 24)
    for statistic in (
        lambda m: m[:, 0].sum(1),
        lambda m: m[:, 0].argmax(1),
        lambda m: (m[:, 0] != m[:, 1]).sum(1),
    ):
        assert_same_distribution(statistic(mask), statistic(theirs))
    assert set(mask.sum(2).ravel()) == set(theirs.sum(2).ravel())
    assert mask[..., 0].any()
    assert mask[..., -1].any()


@pytest.mark.parametrize("shared", [True, False])
def test_signals_in_random_windows_agree_in_distribution(shared):
    options = {"random_location": True, "length_pct": 0.25, "shared_location": shared}
    (x, mask), (theirs, _) = both("constant", {"value": 1}, "add_signal", options, 600, 24)
    assert_same_distribution(x[:, 0].argmax(1), theirs[:, 0].argmax(1))
    assert (x[:, 0] == x[:, 1]).all() == (theirs[:, 0] == theirs[:, 1]).all() == shared
    assert not mask.any()


@pytest.mark.parametrize("normalization", ["zscore", "minmax"])
def test_normalisations_agree(normalization):
    (x, _), (expected, _) = both("trend", {}, *PLACEMENTS["fixed"], 1, normalization=normalization)
    np.testing.assert_allclose(x, expected, atol=1e-5)


def test_cylinder_bell_funnel_agrees_in_distribution():
    ours, theirs = (
        lib.generate_cylinder_bell_funnel(1200, weights=[2, 1, 1], random_state=0)
        for lib in (xt, peer)
    )
    assert ours["y"].bincount().tolist() == np.bincount(theirs["y"]).tolist()
    for label in range(3):
        a, b = ours["X"][ours["y"] == label, 0].numpy(), theirs["X"][theirs["y"] == label, 0]
        for statistic in (lambda s: s.mean(1), lambda s: s.max(1), lambda s: s.argmax(1)):
            assert_same_distribution(statistic(a), statistic(b))


def test_defaults_are_the_same():
    for name in peer.list_components():
        assert xt.get_component_parameters(name) == peer.get_component_parameters(name)
    assert set(peer.list_signal_components()) <= set(xt.list_signal_components())
    assert set(peer.list_feature_components()) <= set(xt.list_feature_components())


def test_each_library_reads_what_the_other_writes():
    ours = task(n_dimensions=2, n_samples=6)
    theirs = peer.load_builders_from_config(config_str=yaml.safe_dump({"a": ours.to_config()}))["a"]
    again = xt.load_builders_from_config(config_dict={"a": theirs.to_config()})["a"]
    assert torch.equal(*(xt.SyntheticTSDataset(b, seed=0)["mask"] for b in (ours, again)))


def test_listing_1_of_the_paper():
    from xts_torch import TimeSeriesBuilder, gaussian_noise, gaussian_pulse, seasonal
    from xts_torch.metrics import auc_pr_score, relevance_mass_accuracy

    base_builder = (
        TimeSeriesBuilder(n_timesteps=100, normalization="zscore")
        .for_class(0)
        .add_signal(gaussian_noise(sigma=1.0))
        .add_feature(gaussian_pulse(amplitude=3.0), random_location=True, length_pct=0.3)
        .for_class(1)
        .add_signal(gaussian_noise(sigma=1.0))
        .add_feature(seasonal(period=10, amplitude=3.0), random_location=True, length_pct=0.3)
    )
    train = base_builder.clone(n_samples=200, random_state=42).build()
    test = base_builder.clone(n_samples=50, random_state=43).build()
    attributions = xt.CaptumAdapter(xt.models.FCN(1, 2), "input_x_gradient").attribute(test["X"])

    assert len(train) == 200
    assert auc_pr_score(attributions, test, normalize=True) > 0.1
    assert relevance_mass_accuracy(attributions, test) > 0.35
