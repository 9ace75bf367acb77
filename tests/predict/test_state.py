"""Every pass starts from the state that the user passed, and leaves ours alone."""

import random
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import dicts, noise, same, scores_of

X = noise(6, 2, 10)


def signed(model, method="saliency", x=X, **options):
    return xt.CaptumAdapter(model, method, sign="signed", **options).attribute(x, target=1)


def in_place(holder, value):
    holder.copy_(holder + value.mean(0))
    return holder + value - value.mean(0)


# How the state is made, and how a pass adds to it and reads it.
STATES = {
    "number": (lambda: 0.0, lambda net, v: setattr(net, "state", net.state + v) or net.state),
    "list": (list, lambda net, v: net.state.append(v) or sum(net.state)),
    "deque": (deque, lambda net, v: net.state.append(v) or sum(net.state)),
    "nested": (
        lambda: {"a": [[]]},
        lambda net, v: net.state["a"][0].append(v) or sum(net.state["a"][0]),
    ),
    "namespace": (
        lambda: SimpleNamespace(v=0),
        lambda net, v: setattr(net.state, "v", net.state.v + v) or net.state.v,
    ),
    "tensor": (lambda: torch.zeros(5), lambda net, v: in_place(net.state, v)),
    "buffer": (lambda: nn.Buffer(torch.zeros(5)), lambda net, v: in_place(net.state, v)),
    "tuple": (lambda: (torch.zeros(5), 1), lambda net, v: in_place(net.state[0], v)),
}


class Remembering(nn.Module):
    def __init__(self, make, add):
        super().__init__()
        torch.manual_seed(0)
        self.into, self.head = nn.Linear(20, 5), nn.Linear(5, 2)
        self.state, self.add = make(), add

    def forward(self, x):
        return self.head(self.add(self, self.into(x.flatten(1))).tanh())


def own_saliency(model, x, target):
    model(x)
    return torch.autograd.grad(model(x.requires_grad_())[:, 1].sum(), x)[0]


@pytest.mark.parametrize("kind", STATES)
def test_a_state_is_neither_carried_on_nor_left_behind(kind):
    model, stateless = Remembering(*STATES[kind]), Remembering(lambda: None, lambda _, v: v)
    before = model.state, repr(model.state)
    for method in ("saliency", "integrated_gradients", "occlusion", own_saliency):
        same(signed(model, method), signed(stateless, method))
    assert model.state is before[0]
    assert repr(model.state) == before[1]


def test_a_kept_adapter_starts_afresh_too():
    adapter = xt.CaptumAdapter(Remembering(*STATES["list"]), "saliency")
    assert adapter.attribute(X).equal(adapter.attribute(X))
    assert adapter.model.state == []


def test_autocast_inside_forward_is_switched_off():
    class Mixed(nn.Sequential):
        @torch.autocast("cpu", dtype=torch.bfloat16)
        def forward(self, x):
            return super().forward(x)

    layers = nn.Conv1d(2, 8, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(8, 2)
    for method in ("feature_ablation", "saliency", own_saliency):
        same(signed(Mixed(*layers), method), signed(nn.Sequential(*layers), method), 1e-6)
    assert not torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("seed", [torch.manual_seed, np.random.seed, random.seed])
@pytest.mark.parametrize("method", ["smoothgrad", "gradient_shap"])
def test_a_model_that_seeds_a_generator_leaves_our_noise_alone(method, seed):
    def seeding(model, x):
        seed(0)
        return model(x)

    model = Remembering(lambda: None, lambda _, v: v)
    seeded = xt.Predictor(model, forward=seeding)
    same(signed(seeded, method, batch_size=4), signed(model, method, batch_size=4))


@pytest.mark.parametrize("name", ["FCN", "GRU", "Transformer"])
@pytest.mark.parametrize("is_told", [False, True])
def test_our_networks_get_length_only_if_training_gave_it(name, is_told):
    lengths = torch.tensor([4, 10] * 3)
    x = X * (torch.arange(10) < lengths[:, None, None])
    trained, model = (getattr(xt.models, name)(2, 2) for _ in range(2))
    trained(x, lengths if is_told else None)
    torch.save(trained.state_dict(), "weights.pt")
    model.load_state_dict(torch.load("weights.pt"))
    as_trained = xt.Predictor(model, forward=lambda m, x, length: m(x, length if is_told else None))
    data = dicts(x=x, length=lengths)
    for given in (trained, model, xt.TimeSeriesClassifier(model)):
        same(scores_of(given, data), scores_of(as_trained, data))
