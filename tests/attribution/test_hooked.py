"""Grad-CAM and DeepLift, which depend on how a model is put together."""

import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import noise, same
from xts_torch.core.errors import NotApplicableError

X = noise(4, 2, 32)


def signed(model, method, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **options).attribute(X, target=1)


class Pooled(nn.Module):
    def __init__(self, features, n_filters=8):
        super().__init__()
        self.body, self.shortcut = nn.Conv1d(2, n_filters, 5, padding=2), nn.Conv1d(2, n_filters, 1)
        self.relu, self.head = nn.ReLU(), nn.Linear(n_filters, 2)
        self.features = features

    def forward(self, x):
        return self.head(self.features(self, x).mT.mean(1))


@pytest.mark.parametrize("n_filters", [8, 32])
@pytest.mark.parametrize(
    "features",
    [
        lambda net, x: torch.relu(net.body(x) + net.shortcut(x)),
        lambda net, x: net.body(x).add_(net.shortcut(x)).relu_(),
        lambda net, x: nn.functional.gelu(net.body(x)),
        lambda net, x: net.relu(net.relu(net.body(x)) + net.shortcut(x)),
        lambda net, x: net.body(x).tanh() * net.shortcut(x).sigmoid(),
    ],
)
def test_grad_cam_is_the_class_activation_map(features, n_filters):
    model = Pooled(features, n_filters)
    cam = torch.einsum("f,nft->nt", model.head.weight[1], features(model, X)) / 32
    same(signed(model, "grad_cam")[:, 0], cam.detach())


def test_grad_cam_asks_for_a_layer_if_two_branches_are_pooled_apart():
    model = Pooled(lambda net, x: net.body(x).mean(2, True) + net.shortcut(x).amax(2, True))
    with pytest.raises(NotApplicableError, match="layer="):
        signed(model, "grad_cam")
    assert signed(model, "grad_cam", layer="body").any()


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    "middle",
    [
        [nn.MaxPool1d(2), nn.ReLU()],
        [nn.ReLU(), nn.MaxPool1d(2)],
        [nn.ReLU(inplace=True), nn.Tanh(), nn.Sigmoid()],
        [nn.MaxPool1d(3, 1, 1), nn.ReLU()],
        [Skip(nn.ReLU(), nn.Conv1d(8, 8, 1))],
    ],
)
def test_deep_lift_adds_up_where_hooked_modules_meet(middle):
    model = nn.Sequential(nn.Conv1d(2, 8, 5), *middle, nn.Flatten(), nn.LazyLinear(2))
    change = (model(X) - model(0 * X))[:, 1].detach()
    same(signed(model, "deep_lift").sum((1, 2)), change)


def test_deep_lift_serves_a_model_in_bfloat16():
    model = xt.models.FCN(2, 2, n_filters=8).eval()
    exact, rounded = signed(model, "deep_lift"), signed(model.bfloat16(), "deep_lift")
    assert torch.cosine_similarity(exact.flatten(), rounded.flatten(), 0) > 0.95


@pytest.mark.parametrize(
    ("features", "cause"),
    [
        (lambda net, x: nn.functional.gelu(3 * net.body(x)), "calls gelu where"),
        (lambda net, x: net.relu(net.relu(net.body(x)) - 1), "'relu' .ReLU., which runs more"),
        (lambda net, x: net.relu(net.body(x)) * net.shortcut(x), "multiplying two features"),
    ],
)
def test_deep_lift_names_what_it_cannot_follow(features, cause):
    with pytest.raises(NotApplicableError, match=cause):
        signed(Pooled(features), "deep_lift")
