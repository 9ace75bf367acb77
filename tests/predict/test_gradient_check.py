"""A gradient method explains the model's true gradient, or is refused."""

import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import CARD, MODELS, dataset, noise, same
from xts_torch.core.errors import NotApplicableError

X = 2 + noise(6, 2, 16)


def signed(model, method="saliency", x=X, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **options).attribute(x, target=1)


def gradient(model, x=X):
    x = x.clone().requires_grad_()
    return torch.autograd.grad(model(x)[:, 1].sum(), x)[0]


def under(context):
    def run(function, x):
        with context():
            return function(x)

    return run


HIDDEN = {
    "detach": lambda function, x: function(x).detach(),
    "data": lambda function, x: function(x.data),
    "no_grad": under(torch.no_grad),
    "inference_mode": under(torch.inference_mode),
}


class TwoBranches(nn.Module):
    def __init__(self, weight=1.0):
        super().__init__()
        self.open, self.other = (nn.Sequential(nn.Flatten(), nn.Linear(32, 2)) for _ in range(2))
        self.weight = weight
        self.run = lambda function, x: function(x)

    def forward(self, x):
        return self.open(x).tanh() + self.weight * self.run(self.other, x)


@pytest.mark.parametrize("weight", [0.1, 3])
@pytest.mark.parametrize("way", HIDDEN)
def test_a_frozen_branch_is_followed(way, weight):
    model = TwoBranches(weight)
    truth = gradient(model)
    model.run = HIDDEN[way]
    same(signed(model), truth)
    assert torch.is_grad_enabled()
    assert (signed(xt.Predictor(model, check_gradient=False)) - truth).abs().max() > 0.01


def test_integrated_gradients_add_up_behind_a_detached_mean():
    head = nn.Linear(16, 2)

    def revin(x):
        mean = x.mean(-1, keepdim=True).detach()
        return (head(x - mean) + mean).sum(1)

    same(
        signed(revin, "integrated_gradients").sum((1, 2)), (revin(X) - revin(0 * X))[:, 1].detach()
    )
    results = xt.compare(revin, xt.RecordedTSDataset(X, None), "saliency", "sparseness")
    assert "followed that path" in results.settings["notes"][0]


class Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return (x > 2).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


@pytest.mark.parametrize("step", [Spike.apply, lambda x: x + ((x > 2).float() - x).detach()])
def test_a_surrogate_gradient_is_refused_unless_it_is_asked_for(step):
    head = nn.Linear(32, 2)

    def model(x):
        return head(step(x).flatten(1))

    with pytest.raises(NotApplicableError, match="check_gradient=False"):
        signed(model)
    for method in ("saliency", "integrated_gradients"):
        assert signed(xt.Predictor(model, check_gradient=False), method).isfinite().all()
    same(signed(xt.Predictor(model, check_gradient=False)), gradient(model))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("weight", [0.3, 3])
@pytest.mark.parametrize("way", ["quantised", "numpy"])
def test_a_branch_that_no_graph_can_follow_is_refused(way, weight):
    model = TwoBranches(weight)
    if way == "quantised":
        model.other = torch.ao.quantization.quantize_dynamic(model.other, {nn.Linear})
    else:
        model.run = lambda function, x: torch.from_numpy(function(x).detach().numpy())
    with pytest.raises(NotApplicableError, match="does not say how its output changes"):
        signed(model)
    assert signed(model, "occlusion").any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", [*MODELS, "FCN", "GRU", "Transformer", "InceptionTime"])
def test_sound_networks_pass_on_awkward_data(name, dtype):
    model = MODELS[name](2) if name in MODELS else getattr(xt.models, name)(2, 2)
    for x in (X, X.round(), 1e4 + X, 1e-4 * X, X[:1], 0 * X):
        assert signed(model.to(dtype), x=x).isfinite().all()


def test_a_logarithm_and_a_jump_in_one_sample_are_no_reason_to_refuse():
    x = X.exp() / 1000
    x[0, 0, 0] = 0.5

    def model(x):
        total = x.log().sum((1, 2)) + 1000 * (x[:, 0, 0] > 0.5)
        return torch.stack([-total, total], 1)

    same(signed(model, x=x), 1 / x)


@pytest.mark.cuda
def test_another_device_follows_a_frozen_branch():
    model = nn.Sequential(nn.Flatten(), nn.Linear(24, 2))
    found = xt.CaptumAdapter(lambda x: model(x.detach()), "saliency", sign="signed")
    model.to(CARD)
    same(found.attribute(dataset()["X"].to(CARD), 1)[0, 0].cpu(), model[1].weight[1].detach().cpu())
