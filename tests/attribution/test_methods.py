import copy
import traceback
import warnings
from itertools import product

import captum.attr as captum
import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import (
    FEW_STEPS,
    METHOD_NAMES,
    MODELS,
    Transposed,
    Watched,
    cnn,
    mid_training,
    snapshot,
)
from xts_torch.metrics import auc_pr_score, average_precision_score, relevance_mass_accuracy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

POOL = torch.linspace(-1, 1, 48).view(3, 2, 8)
FEW = {"n_samples": 6}
OPTIONS = {
    **FEW_STEPS,
    "deep_lift_shap": {"baselines": POOL},
    "shapley_value_sampling": {"n_samples": 2, "segment": 4},
    "kernel_shap": FEW,
    "lime": FEW,
    "gradient_shap": FEW,
    "smoothgrad": {"nt_samples": 6},
}
PLAIN = {
    "saliency": lambda m, x, t: captum.Saliency(m).attribute(x, t, abs=False),
    "input_x_gradient": lambda m, x, t: captum.InputXGradient(m).attribute(x, t),
    "integrated_gradients": lambda m, x, t: captum.IntegratedGradients(m).attribute(x, target=t),
    "deep_lift": lambda m, x, t: captum.DeepLift(m).attribute(x, target=t),
    "deep_lift_shap": lambda m, x, t: captum.DeepLiftShap(m).attribute(x, POOL, t),
    "guided_backprop": lambda m, x, t: captum.GuidedBackprop(m).attribute(x, t),
    "deconvolution": lambda m, x, t: captum.Deconvolution(m).attribute(x, t),
    "grad_cam": lambda m, x, t: captum.LayerGradCam(m, m[2]).attribute(x, t).expand_as(x),
    "occlusion": lambda m, x, t: captum.Occlusion(m).attribute(x, (1, 1), target=t),
    "feature_ablation": lambda m, x, t: captum.FeatureAblation(m).attribute(x, target=t),
}


def adapter(model, method, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **OPTIONS.get(method, {}) | options)


def close(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize(("method", "kind"), list(product(METHOD_NAMES, MODELS)))
def test_every_method_on_every_model(method, kind):
    model, x = mid_training(MODELS[kind](2)), torch.randn(5, 2, 8)
    before = snapshot(model, x)
    by_hooks = ("grad_cam", "deep_lift", "deep_lift_shap", "guided_backprop", "deconvolution")
    if method in by_hooks and kind in ("lstm", "transformer"):
        with pytest.raises(ValueError, match=r"this model has none|do not add up"):
            adapter(model, method).attribute(x)
        assert snapshot(model, x) == before
        return

    got = adapter(model, method).attribute(x)
    assert snapshot(model, x) == before
    assert (got.shape, got.dtype, got.requires_grad) == (x.shape, x.dtype, False)
    assert got.isfinite().all()
    assert got.any()
    with torch.inference_mode(), torch.autocast("cpu"):
        assert torch.equal(adapter(model, method).attribute(x.clone()), got)

    if method in PLAIN and kind == "single logit":
        expected = PLAIN[method](copy.deepcopy(model).eval(), x.clone(), 0)
        close(adapter(model, method).attribute(x, target=1), expected)
    elif method in PLAIN:
        plain = copy.deepcopy(model).eval()
        close(got, PLAIN[method](plain, x.clone(), plain(x).argmax(1)))


@pytest.mark.parametrize(
    "method", [name for name in METHOD_NAMES if name not in ("random", "magnitude", "energy")]
)
def test_a_failed_call_leaves_no_trace(method):
    class Failing(nn.Module):
        """Fails in the first pass that the method makes."""

        def forward(self, x):
            if any(frame.name == method for frame in traceback.extract_stack()):
                raise ZeroDivisionError
            return x

    model, x = mid_training(cnn(2).append(Failing())), torch.randn(5, 2, 8)
    before = snapshot(model, x)
    with pytest.raises(ZeroDivisionError):
        adapter(model, method).attribute(x)
    assert snapshot(model, x) == before


@pytest.mark.parametrize("method", METHOD_NAMES)
def test_the_cap_on_rows_holds(method):
    model = Watched(cnn(2))
    adapter(model, method, batch_size=4).attribute(torch.randn(9, 2, 8))
    assert max(model.rows) <= 4


@pytest.mark.parametrize("method", [name for name in METHOD_NAMES if name != "feature_permutation"])
def test_attributions_follow_the_sample_not_the_batch(method):
    model, x = cnn(2), torch.randn(5, 2, 8)
    whole = adapter(model, method, baseline="gaussian").attribute(x)
    part = adapter(model, method, baseline="gaussian", batch_size=7).attribute(
        x[[3, 1]], sample_ids=[3, 1]
    )
    close(part, whole[[3, 1]])


@pytest.mark.parametrize(
    "method", ["integrated_gradients", "occlusion", "grad_cam", "kernel_shap", "random"]
)
def test_other_layouts_give_the_same_attributions(method):
    options = {"baseline": "gaussian"} | {"occlusion": {"window": 3}}.get(method, {})
    model, x = cnn(2), torch.randn(4, 2, 30)
    last = adapter(Transposed(model), method, data_format="channels_last", **options).attribute(
        x.mT
    )
    close(last.mT, adapter(model, method, **options).attribute(x))
    model, x = cnn(1), x[:, :1]
    flat = adapter(nn.Sequential(nn.Unflatten(1, (1, 30)), model), method, **options).attribute(
        x[:, 0]
    )
    close(flat, adapter(model, method, **options).attribute(x)[:, 0])


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("kernel_shap", {}),
        ("lime", {"alpha": 0}),
        ("shapley_value_sampling", {}),
        ("feature_ablation", {"segment": 2}),
    ],
)
def test_segment_methods_recover_a_linear_model(method, options):
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(60, 2)), torch.randn(2, 2, 30)
    expected = (
        (model[1].weight[1].detach().view(2, 30) * x)
        .view(2, 2, 15, 2)
        .sum(-1)
        .repeat_interleave(2, -1)
    )
    got = xt.CaptumAdapter(model, method, sign="signed", **options).attribute(x, target=1)
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=0)


@pytest.mark.slow
def test_sampling_methods_converge_to_their_limits():
    model, x = cnn(2), torch.randn(2, 2, 8)
    expected = adapter(model, "integrated_gradients", n_steps=500).attribute(x)
    sampled = adapter(model, "gradient_shap", n_samples=5000, batch_size=1500).attribute(x)
    assert (sampled - expected).norm() < 0.05 * expected.norm()
    close(
        adapter(model, "smoothgrad", stdevs=0).attribute(x), adapter(model, "saliency").attribute(x)
    )


def test_on_a_model_that_reads_only_the_mask_occlusion_is_perfect_and_random_is_chance():
    builder = (
        xt.TimeSeriesBuilder(100, 300, random_state=0).for_class(0).add_signal(xt.gaussian_noise())
    )
    x, _, mask = builder.add_feature(xt.constant(2), 0.2, 0.5).build()[:]

    def model(x):
        return x[:, 0, 20:50].sum(1)

    occluded, noise = (
        xt.CaptumAdapter(model, "occlusion", window=1, sign="abs").attribute(x),
        xt.CaptumAdapter(model, "random").attribute(x),
    )
    assert auc_pr_score(occluded, mask, normalize=True) == pytest.approx(1)
    assert relevance_mass_accuracy(occluded, mask) == pytest.approx(1)
    assert relevance_mass_accuracy(noise, mask) == pytest.approx(0.3, abs=0.01)
    assert average_precision_score(noise, mask) == pytest.approx(0.33, abs=0.02)


@pytest.mark.parametrize("network", [xt.models.FCN, xt.models.ResNet, xt.models.InceptionTime])
def test_the_built_in_networks_suit_the_hooked_methods(network):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for method in ("deep_lift", "guided_backprop", "grad_cam"):
            assert (
                xt.CaptumAdapter(network(2, 2, n_filters=4), method)
                .attribute(torch.randn(2, 2, 16))
                .any()
            )


def test_grad_cam_stretches_a_named_layer_and_refuses_one_without_time():
    model = nn.Sequential(nn.Conv1d(1, 3, 2, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(12, 2))
    x = torch.randn(2, 1, 8)
    coarse = captum.LayerGradCam(model, model[0]).attribute(x, 1)
    close(
        adapter(model, "grad_cam", layer="0").attribute(x, 1),
        captum.LayerAttribution.interpolate(coarse, (8,), "linear"),
    )
    with pytest.raises(ValueError, match="the chosen layer does not"):
        adapter(model, "grad_cam", layer=model[3]).attribute(x)


def test_permutation_refuses_a_lone_sample():
    with pytest.raises(ValueError, match="two or more"):
        adapter(cnn(), "feature_permutation").attribute(torch.randn(1, 1, 8))


def test_integrated_gradients_that_add_up_for_no_sample_are_refused():
    adapter = xt.CaptumAdapter(lambda x: x[:, 0, 0] + 50 * (x[:, 0, 1] > 1), "integrated_gradients")
    with pytest.raises(ValueError, match="do not add up"):
        adapter.attribute(torch.randn(6, 1, 16) + 5)


def test_augmented_occlusion_fills_from_the_donors_and_never_from_the_series_itself():
    x, donors = torch.randn(2, 1, 4), torch.full((3, 1, 4), 7.0)
    for pool, fill in ((donors, 7), (None, x.flip(0))):
        found = xt.CaptumAdapter(lambda x: x.sum((1, 2)), "augmented_occlusion", donors=pool)
        close(found.attribute(x, 1), x - fill)


def test_integrated_gradients_find_a_very_steep_rise():
    def model(x):
        return torch.sigmoid(1e5 * (x[:, 0, 0] - 0.3))

    maps = xt.CaptumAdapter(model, "integrated_gradients", output="regression").attribute(
        torch.ones(1, 1, 3)
    )
    assert maps.flatten().tolist() == pytest.approx([1, 0, 0], abs=0.07)


def test_constant_maps_give_a_warning():
    model, x = (
        xt.Predictor(lambda x: 1.0 * (x.sum((1, 2)) > 0), output="probabilities"),
        torch.rand(4, 1, 9),
    )
    with pytest.warns(xt.ValidityWarning, match="occlusion are constant.* 4 of 4 samples"):
        xt.CaptumAdapter(model, "occlusion").attribute(x + 1)
    with pytest.warns(xt.ValidityWarning, match="occlusion are constant.* 4 of 4 samples"):
        xt.compare(model, [(one + 1, 1) for one in x], "occlusion", batch_size=1)


def test_dynamask_favours_no_channel_where_the_model_is_indifferent():
    adapter = xt.CaptumAdapter(lambda x: 0 * x[:, :, 0], "dynamask", n_steps=100, area=0.5)
    first, second = adapter.attribute(torch.randn(1, 2, 20))[0].mean(1).tolist()
    assert 0.2 < first == pytest.approx(second, abs=0.06)


def test_deep_lift_shap_with_one_baseline_says_that_it_is_deep_lift():
    with pytest.warns(UserWarning, match="is deep_lift"):
        xt.CaptumAdapter(MODELS["cnn"](2), "deep_lift_shap").attribute(3 * torch.randn(4, 2, 8))


@pytest.mark.parametrize("sharpness", [5, 100, 500])
def test_integrated_gradients_take_the_steps_that_they_need(sharpness):
    def model(x):
        return 10 * torch.tanh(sharpness * (x[:, 0, 0] - 1)) + 0.1 * x[:, 0, 1]

    x = torch.tensor([2.0, 0.5, 1.3]).view(3, 1, 1).expand(3, 1, 4)
    maps = xt.CaptumAdapter(model, "integrated_gradients").attribute(x, 1)
    torch.testing.assert_close(maps.sum((1, 2)), model(x) - model(0 * x), rtol=0.07, atol=1e-3)


@pytest.mark.parametrize(
    ("method", "gain", "metric"), [("dynamask", 1, "rma"), ("extremal_mask", 6, "aur")]
)
def test_a_learned_mask_fits_the_feature(method, gain, metric):
    x, y = torch.randn(8, 1, 60), torch.arange(8) % 2
    mask = ((torch.arange(60) >= 10) & (torch.arange(60) < 16)).expand_as(x)
    data = torch.utils.data.TensorDataset(x + 3 * mask * (2 * y - 1).view(-1, 1, 1), y, mask)
    results = xt.compare(lambda x: gain * x[:, 0, 10:16].mean(1), data, method, metric)
    assert results.scores["value"].mean() > 0.9


def test_occlusion_finds_a_plateau_under_max_pooling():
    x = 0.1 * torch.randn(4, 1, 60)
    x[..., 20:23] = 3
    maps = xt.CaptumAdapter(lambda x: x[:, 0].amax(1) - 1.5, "occlusion").attribute(x)
    assert (maps[:, 0].topk(3).indices.sort().values == torch.arange(20, 23)).all()


def test_feature_permutation_mixes_the_classes_of_sorted_data():
    y = (torch.arange(64) >= 32).long()
    x = 0.01 * torch.randn(64, 1, 8) + (2 * y - 1).view(-1, 1, 1)
    options = {"batch_size": 16, "sign": "abs"}
    alone = xt.CaptumAdapter(lambda x: x[:, 0, 0], "feature_permutation", **options).attribute(x)
    data, options = xt.RecordedTSDataset(x, y), options | {"keep_attributions": True}
    results = xt.compare(lambda x: x[:, 0, 0], data, "feature_permutation", "sparseness", **options)
    for maps in (alone, results.attributions["feature_permutation"]):
        assert maps[:, 0, 0].mean() == pytest.approx(1, abs=0.35)  # half the swaps change it by 2
