"""Users' own methods, and what goes wrong with ours on users' own models."""

import captum.attr as captum
import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

import xts_torch as xt
from tests.helpers import cnn, dataset, same, scores_of
from xts_torch.attribution import surrogates

X = dataset()["X"]


def signed(model, method, x=X, target=None, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **options).attribute(x, target)


def test_a_function_gets_the_baseline_or_is_refused():
    assert torch.equal(
        signed(cnn(), lambda model, x, target, baseline: baseline, baseline="opposite"), -X
    )
    with pytest.raises(ValueError, match="no parameter `baseline`"):
        signed(cnn(), lambda model, x, target: x, baseline="gaussian")


def test_a_functions_options_keep_their_case_and_an_explainer_needs_no_target():
    class Untargeted:
        def attribute(self, inputs):
            return inputs

    methods = [
        {"Method": lambda model, x, target, K, k: x * K + k, "K": 2, "k": 0, "SIGN": "abs"},
        Untargeted(),
    ]
    expected = xt.metrics.relevance_mass_accuracy(X, dataset(), average=None)
    same(scores_of(cnn(), dataset(), methods, "rma"), expected.repeat_interleave(2))


@pytest.mark.parametrize("fault", [lambda x: x / 0, lambda x: x.view(-1, 7), lambda x: 1 / 0])
def test_a_failing_method_costs_only_its_own_scores(fault):
    calls = []

    def broken(model, x, target):
        calls.append(1)
        return fault(x) if len(calls) > 1 else x

    model = cnn()
    with pytest.warns(xt.ValidityWarning, match="broken failed on 8 of 12") as caught:
        got = scores_of(model, dataset(), [broken, "saliency"], batch_size=4)
    assert len(caught) == 1
    assert torch.tensor(got[::2]).isnan().tolist() == [False] * 4 + [True] * 8
    same(got[1::2], scores_of(model, dataset()))


def test_the_table_says_what_was_done_to_the_maps():
    model, both = (
        cnn(),
        {"a": {"method": "saliency", "sign": "abs"}, "b": {"method": "saliency", "sign": "signed"}},
    )
    assert "Maps were made absolute" in repr(xt.compare(model, dataset(), both["a"]))
    assert "The maps of a were made absolute" in repr(xt.compare(model, dataset(), both))
    assert "absolute" not in repr(xt.compare(model, dataset(), both["b"]))


def test_a_name_is_suggested_only_if_it_is_near():
    with pytest.raises(xt.DefinitionError, match="unknown method 'attention'; expected one of"):
        xt.CaptumAdapter(cnn(), "attention")


def test_a_reused_relu_is_named():
    relu = nn.ReLU()
    block = nn.Sequential(nn.Conv1d(1, 2, 1), relu, nn.Conv1d(2, 2, 1), relu)
    with pytest.raises(ValueError, match=r"the module '0\.1' \(ReLU\), which runs more than once"):
        signed(nn.Sequential(block, nn.Flatten(), nn.Linear(48, 2)), "deep_lift")


class Turn(nn.Module):
    def forward(self, x):
        return x.mT.contiguous()


@pytest.mark.parametrize(
    "tail",
    [
        [nn.AdaptiveAvgPool1d(1), nn.Conv1d(8, 2, 1), nn.Flatten()],
        [Turn(), nn.Linear(8, 24), nn.Tanh(), nn.Flatten(), nn.Linear(576, 2)],
        [nn.Linear(24, 24), nn.Tanh(), nn.Flatten(), nn.Linear(192, 2)],
        [Turn(), nn.Conv1d(24, 3, 1), nn.Flatten(), nn.Linear(24, 2)],
    ],
    ids=["pooled", "as wide as T", "mixed over time", "time as channels"],
)
def test_grad_cam_takes_the_last_layer_whose_last_axis_is_time(tail):
    model = nn.Sequential(nn.Conv1d(1, 8, 5, padding=2), nn.ReLU(), *tail)
    same(
        signed(model, "grad_cam", target=1),
        captum.LayerGradCam(model, model[1]).attribute(X, 1).detach(),
    )
    with pytest.raises(ValueError, match="the chosen layer does not"):
        signed(model, "grad_cam", layer="3")


def test_grad_cam_takes_a_layer_after_a_pooling():
    model = nn.Sequential(
        nn.Conv1d(1, 3, 5), nn.MaxPool1d(2), nn.ReLU(), nn.Flatten(), nn.Linear(30, 2)
    )
    coarse = captum.LayerGradCam(model, model[2]).attribute(X, 1).detach()
    same(
        signed(model, "grad_cam", target=1, layer="2"),
        # The convolution has no padding, so two steps at each end have no position of their own.
        nn.functional.interpolate(
            nn.functional.pad(coarse, (1, 1), "replicate"), 24, mode="linear"
        ),
    )


def test_kernel_shap_of_one_segment_is_the_whole_difference():
    model = cnn().eval()
    expected = (model(X) - model(0 * X))[:, :1, None].expand_as(X)
    same(signed(model, "kernel_shap", target=0, segment=24), expected.detach())


@pytest.mark.parametrize("alpha", [0, 1])
@pytest.mark.parametrize("d", [7, 520])
@pytest.mark.slow
def test_the_surrogate_is_scikit_learns_ridge_regression(d, alpha):
    bits, y, weights = (
        torch.rand(3 * d, d) < 0.4,
        torch.randn(3 * d).double(),
        torch.rand(3 * d).double() + 0.5,
    )
    bits[0], bits[1], weights[:2] = True, False, 1e6
    expected = (
        Ridge(alpha, solver="svd").fit(bits.double().numpy(), y.numpy(), weights.numpy()).coef_
    )
    same(surrogates.ridge(bits, y, weights, alpha), expected)


@pytest.mark.parametrize(
    ("method", "shape", "message"),
    [
        ({"method": "integrated_gradients", "n_steps": 5_000_000}, (1, 8), "rule='riemann_middle'"),
        ({"method": "lime", "segment": 1}, (1000, 3000), "longer segment="),
        ({"method": "deep_lift_shap", "n_baselines": 10**12}, (1, 8), "n_baselines"),
    ],
)
def test_what_cannot_fit_is_refused_before_the_model_runs(method, shape, message):
    with pytest.raises(MemoryError, match=message):
        xt.compare(lambda x: 1 / 0, [(torch.zeros(shape), 0)], ["saliency", method])


def test_a_costly_surrogate_is_announced_before_it_starts():
    with (
        pytest.warns(UserWarning, match="will be slow.*segment="),
        pytest.raises(ZeroDivisionError),
    ):
        xt.CaptumAdapter(lambda x: 1 / 0, "kernel_shap").attribute(torch.zeros(1, 500, 1500))


class Causal(nn.Module):
    """Reads the present step, and cuts off what its padding adds."""

    def __init__(self, reach):
        super().__init__()
        self.conv, self.reach = nn.Conv1d(1, 1, 2, dilation=reach, padding=reach, bias=False), reach
        self.conv.weight.data = torch.tensor([[[0.0, 1.0]]])

    def forward(self, x):
        return self.conv(x)[..., : -self.reach]


def unpadded(width):
    conv = nn.Conv1d(1, 1, width, bias=False)
    conv.weight.data = torch.eye(width)[width // 2].view(1, 1, -1)
    return conv


@pytest.mark.parametrize("layer", [Causal(4), Causal(16), Causal(64), unpadded(9), unpadded(13)])
@pytest.mark.parametrize("step", [8, 32])
def test_grad_cam_finds_a_spike_where_it_is(layer, step):
    model = nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten())
    x = 5 * torch.eye(40)[step].view(1, 1, -1)
    assert xt.CaptumAdapter(model, "grad_cam").attribute(x).argmax() == step


def test_a_captum_class_takes_options_that_ours_lacks():
    model = cnn().eval()
    expected = captum.IntegratedGradients(model).attribute(X, target=1)
    same(signed(model, captum.IntegratedGradients, target=1, internal_batch_size=16), expected)


def test_a_baseline_that_a_method_does_not_read_is_not_recorded():
    results = xt.compare(cnn(), dataset(), {"method": "saliency", "baseline": "mean"}, "rma")
    assert results.settings["methods"]["saliency"]["baseline"] == "zero"
