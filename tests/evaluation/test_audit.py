import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import xts_torch as xt
from tests.helpers import task
from xts_torch.synthetic.presets import PRESETS

STUDY = [name for name in PRESETS if name.startswith(("amplitude", "length"))]


@pytest.mark.parametrize("name", STUDY)
def test_the_study_sets_leak_through_their_normalisation_alone(name):
    found = xt.audit(xt.SyntheticTSDataset(name, seed=0))
    assert found.leaks
    assert found.chance == 0.5 < found.interval[0] < found.probe_accuracy < found.interval[1] + 1e-9
    assert 'normalization="zscore" rescales' in found.explanation
    for normalization in ("background", "none"):
        assert not xt.audit(xt.load_preset(name).clone(normalization=normalization)).leaks


def test_the_probe_is_as_good_as_scikit_learns():
    sets = xt.SyntheticTSDataset("amplitude_sine", seed=0).splits(a=4000, b=4000).values()
    fit, test = (
        (torch.cat(torch.std_mean(s.background(slice(None)), -1), 1), s["y"]) for s in sets
    )
    expected = make_pipeline(StandardScaler(), LogisticRegression()).fit(*fit).score(*test)
    assert xt.audit("amplitude_sine").probe_accuracy == pytest.approx(expected, abs=0.015)


@pytest.mark.parametrize(
    ("noise", "normalization", "statistic"),
    [
        (xt.gaussian_noise(sigma=1.2), "none", "spread"),
        (xt.red_noise(phi=0.3), "zscore", "autocorrelation"),
    ],
)
def test_other_noise_in_one_channel_of_eight_is_found_and_named(noise, normalization, statistic):
    builder = xt.TimeSeriesBuilder(50, 10, 8, normalization)
    for label, (weight, fifth) in enumerate([(99, xt.gaussian_noise()), (1, noise)]):
        builder.for_class(label, weight).add_signal(fifth, dim=5).add_signal(
            xt.gaussian_noise(), dim=[0, 1, 2, 3, 4, 6, 7]
        )
    found = xt.audit(builder)
    assert found.leaks
    assert f"the {statistic} of channel 5" in found.explanation


@pytest.mark.slow
def test_false_alarms_are_rare():
    builder = (
        task(normalization="background", n_dimensions=2)
        .for_class(2, 0.1)
        .add_signal(xt.gaussian_noise())
    )
    alarms = sum(xt.audit(xt.SyntheticTSDataset(builder, seed=seed)).leaks for seed in range(100))
    assert alarms <= 5


def test_a_model_is_tried_on_samples_and_twins():
    builder = xt.TimeSeriesBuilder(20, 200, normalization="none")
    for label in (0, 1):
        builder.for_class(label).add_feature(xt.constant(2 * label - 1), 0, 0.5)
    found = xt.audit(builder, lambda x: x.mean((1, 2)))
    assert (found.leaks, found.model_accuracy, found.twin_accuracy) == (False, 1, 0.5)
    assert "No leak found" in str(found)
    assert "right on 100.0% of the samples, and on 50.0%" in str(found)


def test_the_default_normalization_keeps_the_class_inside_the_mask():
    task = xt.TimeSeriesBuilder(60)
    for label, height in enumerate((1, 3)):
        task.for_class(label).add_signal(xt.gaussian_noise())
        task.add_feature(xt.constant(height), random_location=True, length=20)
    assert not xt.audit(task).leaks
    assert xt.audit(task.clone(normalization="zscore")).leaks
