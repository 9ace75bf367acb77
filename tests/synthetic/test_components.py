"""Drawn parameters, users' components, and the placements that xaitimesynth lacks."""

import pickle

import numpy as np
import pytest
import torch
from scipy import stats

import xts_torch as xt
from tests.helpers import BUILT_IN, run_python


def one_class(n_timesteps=20, n_samples=2000, n_dimensions=1):
    return xt.TimeSeriesBuilder(n_timesteps, n_samples, n_dimensions, "none", 0).for_class(0)


@pytest.mark.parametrize(
    ("distribution", "expected"),
    [(xt.Uniform(1, 3), stats.uniform(1, 2)), (xt.Normal(6, 2), stats.norm(6, 2))],
)
def test_a_parameter_is_drawn_for_each_sample(distribution, expected):
    data = one_class().add_signal(xt.constant(distribution)).build()
    levels = data["X"][:, 0, 0]
    assert stats.kstest(levels, expected.cdf).pvalue > 1e-3
    assert torch.equal(data.components(slice(None)).params["signal_0.value"][:, 0], levels)


def test_choices_whole_numbers_and_truncation():
    builder = one_class().add_signal(xt.gaussian_noise(xt.Choice([1, 5]), xt.Normal(0.5, 1)))
    params = (
        builder.add_signal(xt.peak(width=xt.Uniform(3, 5))).build().components(slice(None)).params
    )
    assert params["signal_0.mu"].unique().tolist() == [1, 5]
    assert params["signal_1.width"].unique().tolist() == [3, 4, 5]
    assert (
        stats.kstest(params["signal_0.sigma"][:, 0], stats.truncnorm(-0.5, np.inf, 0.5).cdf).pvalue
        > 1e-3
    )


NUMERIC = [
    (name, key, default)
    for name in BUILT_IN
    for key, default in xt.get_component_parameters(name).items()
    if default is not None
]


@pytest.mark.parametrize(("name", "key", "default"), NUMERIC)
def test_any_numeric_parameter_may_be_drawn(name, key, default):
    def series(value):
        return one_class(60, 6, 2).add_signal(xt.list_components()[name](**{key: value})).build()

    other = default + 2 if isinstance(default, int) else default / 2 + 0.01
    drawn = series(xt.Choice([default, other]))
    is_default = drawn.components(slice(None)).params[f"signal_0.{key}"] == default
    expected = torch.where(is_default[..., None], series(default)["X"], series(other)["X"])
    torch.testing.assert_close(drawn["X"], expected, atol=1e-4, rtol=1e-4)


def test_changing_an_amplitude_leaves_noise_and_windows():
    def parts(amplitude):
        builder = one_class(n_samples=9).add_signal(xt.red_noise())
        builder.add_feature(xt.seasonal(5, amplitude), random_location=True, length_pct=(0.2, 0.6))
        return builder.build().components(slice(None))

    low, high = parts(1), parts(xt.Uniform(2, 3))
    assert torch.equal(low.background, high.background)
    assert torch.equal(low.windows["feature_0"], high.windows["feature_0"])


def test_a_pulse_is_centred_by_rounding_half_up():
    assert one_class(30, 1).add_signal(xt.gaussian_pulse()).build()[0].x.argmax() == 15


def test_seasonal_takes_a_phase():
    x = one_class(8, 1).add_signal(xt.seasonal(5, 2, phase=1)).build()[0].x[0]
    np.testing.assert_allclose(x, 2 * np.sin(2 * np.pi * np.arange(8) / 5 + 1), atol=1e-5)


def test_several_features_add_up_and_their_masks_unite():
    builder = (
        one_class(6, 1)
        .add_feature(xt.constant(1), 0, 0.5)
        .add_feature(xt.constant(2), length=2, start=2)
    )
    x, _, mask = builder.build()[0]
    assert (x.tolist(), mask.int().tolist()) == ([[1, 1, 3, 2, 0, 0]], [[1, 1, 1, 1, 0, 0]])


def test_ranges_of_steps_are_inclusive_and_reported():
    data = one_class().add_feature(xt.constant(1), length=(2, 4), start=(5, 7)).build()
    start, length = data.components(slice(None)).windows["feature_0"][:, 0].T
    assert (start.unique().tolist(), length.unique().tolist()) == ([5, 6, 7], [2, 3, 4])
    assert torch.equal(data["mask"][:, 0].int().argmax(1), start)
    assert torch.equal(data["mask"][:, 0].sum(1), length)


def test_a_block_of_channels_lies_at_a_random_offset():
    mask = (
        one_class(n_dimensions=5).add_feature(xt.constant(1), 0, 0.5, n_channels=3).build()["mask"]
    )
    assert mask.any(2).int().unique(dim=0).tolist() == [
        [0, 0, 1, 1, 1],
        [0, 1, 1, 1, 0],
        [1, 1, 1, 0, 0],
    ]


@pytest.mark.parametrize(
    ("mask", "values", "marked"),
    [("window", [7, 2, 0, 3, 7], [0, 1, 1, 1, 0]), ("support", [7, 2, 7, 3, 7], [0, 1, 0, 1, 0])],
)
def test_replacing_and_masking_the_support(mask, values, marked):
    builder = one_class(5, 1).add_signal(xt.constant(7))
    sample = builder.add_feature(
        xt.manual([2, 0, 3]), length=3, start=1, mode="replace", mask=mask
    ).build()[0]
    assert (sample.x[0].tolist(), sample.mask[0].int().tolist()) == (values, marked)


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({}, "expected one placement"),
        ({"length": 3}, "expected one placement"),
        ({"start": 2, "length": 3, "random_location": True}, "expected one placement"),
        ({"start": (0, 18), "length": 3}, "needs 21"),
        ({"length": 21, "random_location": True}, "needs 21"),
        ({"start_pct": 0.5, "end_pct": 0.5}, "end_pct: expected more than start_pct"),
        ({"length_pct": 30, "random_location": True}, "length_pct: expected at most 1"),
        ({"length_pct": (0.5, 0.2), "random_location": True}, "from low to high"),
        ({"start": 0, "length": 3, "dim": [1]}, r"below n_dimensions \(1\)"),
        ({"start": 0, "length": 3, "dim": [0, 0]}, "listed twice"),
        ({"start": 0, "length": 3, "n_channels": 2}, "n_channels: expected at most"),
        ({"start": 0, "length": 3, "mode": "replce"}, "nearest is 'replace'"),
    ],
)
def test_bad_placements_fail_at_once_and_leave_the_builder_usable(placement, message):
    builder = one_class()
    with pytest.raises(xt.DefinitionError, match=message):
        builder.add_feature(xt.constant(1), **placement)
    assert not builder.build()[0].mask.any()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: xt.red_noise(phi=1), "phi: expected less than 1"),
        (lambda: xt.gaussian_noise(sigma=xt.Uniform(-1, 1)), "sigma: expected at least 0"),
        (lambda: xt.seasonal(period=0), "period: expected at least 1e-09"),
        (lambda: xt.peak(width=2.5), "width: expected a valid integer"),
        (lambda: xt.constant(xt.Normal(1, 1e300)), "expected at most 1e"),
        (lambda: xt.constant(True), "expected a number"),
        (lambda: one_class().add_signal(xt.manual([1, 2])), "window's 20 steps, got 2"),
        (lambda: one_class().add_signal(xt.manual(generator=lambda: 0)), "expected a function"),
        (lambda: one_class().add_signal(xt.constant), "expected a component"),
        (lambda: xt.TimeSeriesBuilder().add_signal(xt.constant()), "call for_class"),
        (lambda: xt.TimeSeriesBuilder().build(), "at least one class"),
        (lambda: xt.TimeSeriesBuilder(10**6, n_dimensions=11), "over the limit"),
        (lambda: xt.register_component(name="peak")(lambda window: window.t), "already"),
    ],
)
def test_bad_components_and_builders(make, message):
    with pytest.raises(xt.DefinitionError, match=message):
        make()


def test_each_draw_of_a_window_is_new_and_a_wrong_shape_is_named():
    @xt.register_component
    def difference(window, extra: int = 0):
        return window.normal(len(window.t) + extra) - window.normal(len(window.t) + extra)

    assert one_class().add_signal(difference()).build()["X"].var() == pytest.approx(2, rel=0.05)
    with pytest.raises(ValueError, match="the component difference must return"):
        one_class().add_signal(difference(1)).build()[0]


def test_a_numpy_generator_registers_as_in_xaitimesynth():
    @xt.register_component_generator(height=2)
    def generate_stairs(n_timesteps, rng, length=None, height=1.0, n_stairs=2, **kwargs):
        return height * np.repeat(range(n_stairs), length // n_stairs) + rng.uniform(0, 1e-3)

    stairs = globals()["stairs"]
    data = one_class(6, 5).add_signal(stairs(n_stairs="3")).build()
    assert data[0].x.round().tolist() == [[0, 0, 2, 2, 4, 4]]
    assert len(data["X"].unique(dim=0)) == 5
    assert torch.equal(data[3].x, data["X"][3])
    drawn = one_class(2, 50).add_signal(stairs(height=xt.Choice([1, 4]))).build()
    assert drawn["X"][..., 1].round().unique().tolist() == [1, 4]


@pytest.mark.slow
def test_a_new_process_finds_a_users_component(tmp_path, monkeypatch):
    source = "import xts_torch\n@xts_torch.register_component\ndef cubes(window):\n    return window.t**3\n"
    (tmp_path / "own_shapes.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    data = one_class(3).add_signal(__import__("own_shapes").cubes()).build()
    (tmp_path / "data").write_bytes(pickle.dumps(data))
    out, _ = run_python("-c", "import pickle; print(pickle.load(open('data', 'rb'))[0].x.tolist())")
    assert out.strip() == "[[0.0, 1.0, 8.0]]"


def test_a_generator_learns_the_length_of_the_series_and_of_its_window():
    sizes = xt.manual(generator=lambda n_timesteps, rng, length: [n_timesteps, length])
    assert one_class(4, 1).add_signal(sizes, start_pct=0, end_pct=0.5).build()[0].x.tolist() == [
        [4, 2, 0, 0]
    ]
