"""Inputs on which xaitimesynth 0.1.1 goes wrong."""

import math

import numpy as np
import pytest
import torch
import yaml

import xts_torch as xt
from tests.helpers import task


def one_class(n_timesteps=20, **settings):
    defaults = {"n_samples": 4, "normalization": "none", "random_state": 0}
    return xt.TimeSeriesBuilder(n_timesteps, **defaults | settings).for_class(0)


def load(text):
    return xt.load_builders_from_config(config_str=text)["a"]


def test_a_smaller_clone_shares_no_series():
    builder = task(n_samples=1000, random_state=1)
    both = torch.cat([builder.build()["X"], builder.clone(n_samples=300).build()["X"]])
    assert len(both.unique(dim=0)) == 1300


def test_building_twice_gives_the_same_data_and_says_so():
    builder = task(n_samples=5, random_state=1)
    first = builder.build()
    with pytest.warns(UserWarning, match="split="):
        assert torch.equal(builder.build()["X"], first["X"])
    assert not torch.equal(builder.build(split="test")["X"], first["X"])


@pytest.mark.parametrize("steps", [7, 29, 57, 58])
def test_shares_give_the_steps_that_were_meant(steps):
    share = steps / 100
    for placement in (
        {"random_location": True, "length_pct": share},
        {"start_pct": 0, "end_pct": share},
    ):
        assert (
            one_class(100).add_feature(xt.constant(1), **placement).build()[0].mask.sum() == steps
        )


@pytest.mark.parametrize("period", [10, 2, 7.3])
def test_seasonal_follows_the_formula(period):
    x = one_class().add_signal(xt.seasonal(period, 2, phase=0.0)).build()[0].x[0]
    assert x.tolist() == pytest.approx(
        [2 * math.sin(math.tau * t / period) for t in range(20)], abs=1e-5
    )


def test_a_period_of_two_stays_zero_under_zscore():
    assert not one_class(normalization="zscore").add_signal(xt.seasonal(2)).build()["X"].any()


def test_the_narrowest_peak_is_one_spike():
    x = one_class(5).add_feature(xt.peak(2, width=1), 0, 1).build()[0].x
    assert x.tolist() == [[0, 0, 2, 0, 0]]


@pytest.mark.parametrize("width", [9, xt.Uniform(3, 9)])
def test_a_peak_wider_than_its_window_is_refused(width):
    with pytest.raises(xt.DefinitionError, match=r"params.width: .*window's 4 steps, got 9"):
        one_class().add_feature(xt.peak(width=width), random_location=True, length_pct=(0.2, 0.9))


def test_an_unknown_parameter_is_refused():
    with pytest.raises(xt.DefinitionError, match=r"amplitude.*nearest is 'value'"):
        xt.constant(amplitude=3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: {n_timestep: 5, classes: [{id: 0}]}", r"a.n_timestep: .*nearest is 'n_timesteps'"),
        (
            "a: {classes: [{id: 0, signals: [{function: trend, param: {}}]}]}",
            r"a.classes\[0\].signals\[0\].param: .*'params'",
        ),
        (
            "a: {classes: [{id: 0, signals: [{function: trend, dim: [0]}]}]}",
            "nearest is 'dimensions'",
        ),
        ("a: {n_samples: 5, n_samples: 6, classes: [{id: 0}]}", "a.n_samples: .*given twice"),
        ("a: {classes: [{id: 0}, {id: 0}]}", r"classes\[1\].id: .*given twice"),
    ],
)
def test_misspelled_and_repeated_keys_are_refused(text, message):
    with pytest.raises(xt.DefinitionError, match=message):
        load(text)


def test_a_class_twice_in_python_is_refused():
    with pytest.raises(xt.DefinitionError, match="given twice"):
        one_class().for_class(0)


def test_numbers_in_any_spelling():
    builder = load(
        'a: {n_samples: "200", classes: [{id: 0, signals: [{function: gaussian_noise, params: {sigma: 1e-3}}]}]}'
    )
    assert len(builder.build()) == 200
    assert builder.to_config()["classes"][0]["signals"][0]["params"]["sigma"] == 0.001


def test_empty_keys_and_a_bare_channel():
    builder = load(
        "a: {n_dimensions: 2, classes: [{id: 0, features: , signals: [{function: trend, params: , dimensions: 0}]}]}"
    )
    assert builder.build()[0].x.any(1).tolist() == [True, False]


@pytest.mark.parametrize("shared", [True, False])
def test_a_feature_can_share_its_randomness(shared):
    builder = one_class(n_dimensions=2).add_feature(
        xt.gaussian_noise(), 0, 0.5, shared_randomness=shared
    )
    x = builder.build()["X"]
    assert torch.equal(x[:, 0], x[:, 1]) == shared


def test_a_registered_component_works_in_yaml():
    @xt.register_component
    def parabola(window, scale: float = 1.0):
        return scale * window.t**2

    text = "a: {n_timesteps: 3, normalization: none, classes: [{id: 0, signals: [{function: parabola, params: {scale: 2}}]}]}"
    assert load(text).build()[0].x.tolist() == [[0, 2, 8]]


def test_tuples_and_numpy_values_survive_yaml():
    builder = one_class(
        np.int64(20), normalization_kwargs={"feature_range": (-1, 1)}, normalization="minmax"
    )
    builder.add_signal(xt.trend(endpoints=(np.float32(1), 2)), dim=np.array([0]))
    builder.add_signal(xt.manual(np.arange(20.0)))
    builder.add_feature(xt.constant(np.float64(2)), random_location=True, length_pct=(0.1, 0.5))
    again = load(yaml.dump({"a": builder.to_config()}))
    assert torch.equal(again.build()["X"], builder.build()["X"])


def test_a_function_cannot_be_written_out():
    builder = one_class().add_signal(
        xt.manual(generator=lambda n_timesteps, rng, length: np.ones(length))
    )
    with pytest.raises(xt.DefinitionError, match="a function, which a data file cannot hold"):
        builder.to_config()


def test_ecg_like_works_with_its_defaults():
    x = one_class(500, n_samples=200).add_signal(xt.ecg_like()).build()["X"]
    assert ((x.amax(-1) - 1).abs() < 0.2).all()


@pytest.mark.parametrize("normalization", ["zscore", "background", "minmax"])
@pytest.mark.parametrize("level", [0.1, 1234.567])
def test_a_constant_series_becomes_zeros(normalization, level):
    assert (
        not one_class(97, normalization=normalization)
        .add_signal(xt.constant(level))
        .build()["X"]
        .any()
    )


def test_fixed_and_random_placement_together_are_refused():
    with pytest.raises(xt.DefinitionError, match="expected one placement"):
        one_class().add_feature(xt.constant(1), 0.1, 0.5, 0.2, random_location=True)


def test_nan_in_manual_is_refused():
    with pytest.raises(xt.DefinitionError, match=r"values\[1\]: expected a finite number"):
        xt.manual(np.array([1, np.nan]))
    builder = one_class().add_signal(
        xt.manual(generator=lambda length, **_: np.full(length, np.nan))
    )
    with pytest.raises(ValueError, match="20 NaN"):
        builder.build()[0]


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_to_df_keeps_time_and_channel_apart(data_format):
    builder = task(n_dimensions=2, n_samples=4, data_format=data_format, normalization="none")
    data = builder.build()
    frame = builder.to_df(data).set_index(["component", "sample", "dim", "time"])
    x, y, mask = data[3]
    x, mask = (x, mask) if data_format == "channels_first" else (x.T, mask.T)
    rows = frame.sort_index().loc["aggregated", 3, 1]
    assert rows["value"].tolist() == x[1].tolist()
    assert set(rows["class"]) == {int(y)}
    assert frame.sort_index().loc["features", 3, 1]["value"].notna().tolist() == mask[1].tolist()
    part = builder.to_df(
        data, classes=[1], dimensions=[1], components=["background"], format_classes=True
    )
    assert (len(part), set(part["class"])) == (2 * 24, {"Class 1"})
