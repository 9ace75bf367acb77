import warnings

import captum.attr as captum
import pytest
import torch
from captum.attr._utils.lrp_rules import EpsilonRule
from torch import nn

import xts_torch as xt
from tests.helpers import CARD, Recurrent, cnn, dataset, mid_training, same, scores_of, snapshot
from xts_torch.predict.precision import full_precision

X = dataset()["X"]


@pytest.mark.parametrize(
    "hide",
    [
        lambda m: lambda x: m(x),
        lambda m: m.forward,
        lambda m: lambda x: m[4:](m[:4](x)),
        lambda m: xt.Predictor(nn.Identity(), forward=lambda _, x: m(x)),
    ],
    ids=["lambda", "bound", "pieces", "forward"],
)
def test_hidden_modules_run_in_eval_mode_and_are_left_alone(hide):
    model = mid_training(cnn())
    model[1].train()
    before, methods = snapshot(model, X), ["saliency", "guided_backprop", "grad_cam"]
    same(scores_of(hide(model), dataset(), methods), scores_of(model, dataset(), methods))
    assert snapshot(model, X) == before


def test_a_hidden_module_gets_its_own_precision():
    model = cnn().double()
    same(scores_of(lambda x: model(x), dataset()), scores_of(model, dataset()))


def test_a_models_own_eval_is_called_and_undone():
    class Merging(nn.Linear):
        """Folds a correction into its weights for inference, as low-rank adapters do."""

        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -0.1 if mode else 0.1
                self.notes["merged"] = not mode
            return super().train(mode)

    model = nn.Sequential(nn.Flatten(), Merging(24, 2), nn.BatchNorm1d(2).eval())
    model[1].notes, weight = {}, model[1].weight.detach().clone()
    got = scores_of(model, dataset())
    assert torch.equal(model[1].weight, weight)
    assert (model[1].notes, model[1].training, model[2].training) == (
        {},
        True,
        False,
    )
    same(got, scores_of(model.eval(), dataset()))


def test_what_one_method_does_to_the_model_reaches_neither_the_next_nor_the_user():
    def careless(model, x, target):
        model[0].weight.data.zero_()
        model[-1].weight = nn.Parameter(-model[-1].weight)
        model[-1].bias.data = model[-1].bias.data + 1
        model.train().requires_grad_(False)
        return x

    model = mid_training(cnn())
    before = snapshot(model, X)
    got = scores_of(model, dataset(), [careless, "saliency"], batch_size=5)
    same(got, scores_of(model, dataset(), [lambda model, x, target: x, "saliency"]))
    assert snapshot(model, X) == before
    assert all(parameter.requires_grad for parameter in model.parameters())


@pytest.mark.filterwarnings("ignore:Setting")
def test_lrp_rules_serve_every_batch():
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.relu, self.head = nn.Conv1d(1, 3, 24), nn.ReLU(), nn.Linear(3, 2)
            self.conv.rule = EpsilonRule()

        def forward(self, x):
            return self.head(self.relu(self.conv(x)).flatten(1))

    model = Net()
    got = xt.CaptumAdapter(model, captum.LRP, sign="signed", batch_size=5).attribute(X, 1)
    torch.testing.assert_close(got, captum.LRP(model).attribute(X.clone().requires_grad_(), 1))


def test_a_comparison_switches_the_models_mode_once_each_way():
    modes = []

    class Noting(nn.Sequential):
        def train(self, mode=True):
            modes.append(mode)
            return super().train(mode)

    model = Noting(cnn())
    methods = ["saliency", "occlusion", xt.CaptumAdapter(model, "random")]
    xt.compare(model, dataset(), methods, ["ds_zero", "ds_gaussian"], batch_size=4)
    assert modes == [False, True]


def with_weight_norm():
    model = cnn()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        nn.utils.weight_norm(model[0])
    return model


def test_a_device_moves_whatever_holds_the_model_and_puts_it_back():
    """`meta` has no values, so the run stops at its first check; by then the model has run there."""
    model, devices = with_weight_norm(), []
    model[0].register_forward_hook(lambda m, _, out: devices.append(m.weight.device.type))
    weights = list(model.parameters())
    for given in (model, lambda x: model(x)):
        with pytest.raises((RuntimeError, NotImplementedError), match="meta"):
            xt.compare(given, dataset(), "saliency", device="meta")
    assert set(devices) == {"meta"}
    assert all(a is b for a, b in zip(weights, model.parameters(), strict=True))
    assert model[0].weight.is_cpu


@pytest.mark.cuda
def test_cuda_runs_functions_bound_explainers_and_layers():
    model = with_weight_norm()
    methods = [captum.Saliency(model), {"method": "grad_cam", "layer": model[2]}]
    for given in (model, lambda x: model(x)):
        results = xt.compare(given, dataset(), methods, "rma", device=CARD)
        same(results.scores["value"], scores_of(model, dataset(), methods, "rma"), atol=1e-4)
        assert (results.settings["device"], results.settings["warnings"]) == (CARD, [])
    assert all(parameter.is_cpu for parameter in model.parameters())


def test_cudnn_is_off_for_the_backward_pass_of_a_hidden_rnn():
    model, flags = Recurrent(1), set()

    def function(x):
        flags.add((x.requires_grad, torch.backends.cudnn.enabled))
        return model(x)

    xt.compare(function, dataset(), "saliency")
    assert flags == {(False, True), (True, False)}
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize("precision", ["highest", "high", "medium"])
def test_the_matmul_precision_comes_back(precision):
    torch.set_float32_matmul_precision(precision)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*CUDA is not available")
            with full_precision(torch.device("cuda")):
                assert torch.get_float32_matmul_precision() == "highest"
                assert not torch.backends.cudnn.allow_tf32
        assert torch.get_float32_matmul_precision() == precision
        assert torch.backends.cudnn.allow_tf32
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_lazy_module_keeps_the_weights_that_its_first_pass_made():
    model = nn.Sequential(nn.Flatten(), nn.LazyLinear(2))
    same(scores_of(model, dataset()), scores_of(model, dataset()))
    assert model(X).shape == (12, 2)


def test_no_pass_runs_under_the_callers_autocast():
    model, seen = cnn(), set()
    model.register_forward_pre_hook(lambda *_: seen.add(torch.is_autocast_enabled("cpu")))
    with torch.autocast("cpu"):
        xt.CaptumAdapter(model, "saliency").attribute(dataset()["X"])
    assert seen == {False}
