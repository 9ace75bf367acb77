import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch

import xts_torch as xt
from tests.helpers import cnn, dataset
from xts_torch.metrics import perturbation_curves


@pytest.fixture(autouse=True)
def pyplot_stays_empty():
    yield
    assert not plt.get_fignums()


def shaded(ax):
    return [
        t
        for patch in ax.patches
        if hasattr(patch, "get_width")
        for t in range(round(patch.get_x() + 0.5), round(patch.get_x() + patch.get_width() + 0.5))
    ]


def test_a_component_is_plotted_from_itself_its_name_or_values():
    line = [0, 2, 4]
    for figure in (
        xt.plot_component(xt.trend(2), n_timesteps=3),
        xt.plot_component(component_type="trend", n_timesteps=3, slope=2),
        xt.plot_component(np.array(line)),
    ):
        assert figure.axes[0].lines[0].get_ydata().tolist() == line


@pytest.mark.parametrize("data_format", ["channels_first", "channels_last"])
def test_components_show_background_feature_and_sum_for_each_class(data_format):
    data = dataset(normalization="none", data_format=data_format)
    axes = np.reshape(xt.plot_components(data).axes, (2, 3))
    for label, row in enumerate(axes):
        background, feature, total = (ax.lines[0].get_ydata() for ax in row)
        x, _, mask = data[data["y"].tolist().index(label)]
        np.testing.assert_allclose([background + feature, total], [x.flatten()] * 2, atol=1e-6)
        assert shaded(row[2]) == mask.flatten().nonzero().flatten().tolist()
        assert row[0].get_ylabel() == f"class {label}"


def test_a_sample_is_plotted_from_a_dataset_a_sample_or_columns():
    data = dataset()
    for figure in (
        xt.plot_sample(data, 3),
        xt.plot_sample(*data[3]),
        xt.plot_sample(*data[:], sample_idx=3),
    ):
        assert figure.axes[-1].lines[0].get_ydata().tolist() == data[3].x[0].tolist()
        assert shaded(figure.axes[-1]) == data[3].mask[0].nonzero().flatten().tolist()


def test_many_channels_become_heat_maps_with_the_mask_outlined():
    x, _, mask = xt.SyntheticTSDataset("ismail_rare_time", seed=0)[:2]
    figure = xt.plot_attributions(x, {r"$\bad{ 名前$": x.abs()}, mask, sample_indices=[1])
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), x[1].abs())
    corners = np.concatenate(figure.axes[1].collections[0].get_segments())
    assert (corners.min(0).tolist(), corners.max(0).tolist()) == ([21.5, 4.5], [27.5, 44.5])
    assert figure._repr_png_().startswith(b"\x89PNG")


def test_curves_run_from_the_clean_mean_to_the_mean_at_each_budget():
    data = dataset()
    curves = perturbation_curves(cnn(), data["X"], torch.rand(12, 1, 24), data)
    morf = xt.plot_curves(curves).axes[0].lines[0].get_ydata()
    assert morf[0] == pytest.approx(curves.morf[:, 0].mean())
    assert morf[-1] == pytest.approx(curves.morf.gather(1, curves.n_points[:, -1:]).mean())
