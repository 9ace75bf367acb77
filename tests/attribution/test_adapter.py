import captum.attr as captum
import numpy as np
import pytest
import torch
from torch import nn

import xts_torch as xt
from tests.helpers import Watched, cnn, mid_training, snapshot
from xts_torch import CaptumAdapter

X = torch.linspace(-9, 9, 64).sin().view(4, 2, 8)


def signed(model, method, x=X, target=None, **options):
    return CaptumAdapter(model, method, sign="signed", **options).attribute(x, target)


def test_signs():
    model = cnn(2)
    values = signed(model, "saliency")
    assert (values < 0).any()
    assert torch.equal(CaptumAdapter(model, "saliency").attribute(X), values.abs())
    assert torch.equal(
        CaptumAdapter(model, "Saliency", sign="positive").attribute(X), values.relu()
    )


@pytest.mark.parametrize(
    "target", [1, 1.0, [1] * 4, np.ones(4, "int32"), torch.ones(4, 1), torch.ones(4).bool()]
)
def test_targets_in_any_form(target):
    model = cnn(2)
    assert torch.equal(
        signed(model, "saliency", target=target),
        signed(model, "saliency", target=torch.ones(4).long()),
    )


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_classes_objects_and_functions_stand_for_names(n_outputs):
    class Own(captum.IntegratedGradients):
        pass

    model, target = cnn(2, n_outputs), [0, 1, 1, 0]
    expected = signed(model, "integrated_gradients", target=target, baseline=0.5, n_steps=5)
    for method in (captum.IntegratedGradients, Own, captum.IntegratedGradients(model)):
        torch.testing.assert_close(
            signed(model, method, target=target, baselines=0.5, n_steps=5), expected
        )
    torch.testing.assert_close(
        signed(model, captum.Saliency(model), target=target),
        signed(model, "saliency", target=target),
    )
    assert torch.equal(signed(model, lambda model, x, target, power: x**power, power=2), X**2)


def test_a_method_that_calls_backward_and_a_model_that_edits_things_leave_no_trace():
    class Careless(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x.mul_(2)

    def by_backward(model, x, target):
        model(x.requires_grad_().clone()).sum().backward()
        return x.grad

    model, x = mid_training(cnn(2).insert(0, Careless())), X.clone()
    before = snapshot(model, x)
    for method in (by_backward, "saliency", "occlusion"):
        assert signed(model, method, x).any()
    assert snapshot(model, x) == before


def test_a_pending_backward_pass_still_works():
    model = cnn(2)
    loss = model(X).sum()
    signed(model, "saliency")
    loss.backward()
    assert model[0].weight.grad.any()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("method", ["saliency", "integrated_gradients", "occlusion"])
def test_inputs_are_cast_to_the_models_precision(dtype, method):
    model = cnn(2)
    expected = signed(model, method, target=0)
    torch.testing.assert_close(
        signed(model.to(dtype), method, target=0),
        expected,
        atol=0.03 if dtype.itemsize == 2 else 1e-6,
        rtol=0,
    )


@pytest.mark.slow
def test_a_compiled_model_still_runs_captums_hooks():
    model = cnn(2).eval()
    compiled = torch.compile(model, backend="aot_eager")
    compiled(X.clone().requires_grad_())
    assert torch.equal(signed(compiled, "guided_backprop"), signed(model, "guided_backprop"))
    assert not torch.equal(signed(model, "saliency"), signed(model, "guided_backprop"))


def test_the_seed_decides_random_methods():
    model = cnn(2)
    for method in ("random", "gradient_shap"):
        assert not torch.equal(signed(model, method, seed=1), signed(model, method, seed=2))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("integrated_gradient", {}, "nearest is 'integrated_gradients'"),
        ("integrated_gradients", {"nsteps": 5}, "nearest is 'n_steps'"),
        ("integrated_gradients", {"n_steps": 0}, "n_steps: expected greater than or equal to 1"),
        ("occlusion", {"baseline": "background"}, "even an untrained network"),
        ("occlusion", {"window": 9}, "window within a sample"),
        ("lime", {"feature_mask": torch.zeros(3)}, "shape of one sample"),
        ("saliency", {"x": X.log()}, "x: NaN or infinity in sample 0"),
        ("saliency", {"target": [0, 1]}, "one value or 4"),
        ("saliency", {"target": 0.5}, "whole numbers"),
        (lambda model, x, target: x[:, 0], {}, "shaped like x"),
    ],
)
def test_bad_input(method, options, message):
    with pytest.raises(ValueError, match=message):
        signed(cnn(2), method, **options)


def test_a_model_must_return_one_tensor():
    with pytest.raises(ValueError, match="it returned tuple"):
        signed(nn.LSTM(8, 2), "saliency")


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_scripted_models_and_unusual_buffers():
    model = cnn(2)
    expected = signed(model, "saliency")
    torch.testing.assert_close(signed(torch.jit.script(model), "saliency"), expected)
    model.register_buffer("expanded", torch.ones(3).expand(2, 3))
    model.register_buffer("sparse", torch.eye(2).to_sparse())
    assert torch.equal(signed(model, "saliency"), expected)


def test_a_second_call_runs_the_model_only_for_the_map():
    model, x = Watched(torch.nn.Sequential(cnn(), torch.nn.Softmax(1))), torch.randn(1, 1, 24)
    adapter = xt.CaptumAdapter(model, "saliency")
    for _ in range(2):
        model.rows.clear()
        adapter.attribute(x, 0)
    assert model.rows == [1]
    model.model = cnn(1, 3).double()  # another model, in the same object
    expected = xt.CaptumAdapter(model, "saliency").attribute(x, 2)
    assert torch.equal(adapter.attribute(x, 2), expected)


@pytest.mark.parametrize("through_data", [False, True])
def test_weights_that_a_pass_may_write_to_are_restored_in_every_call(through_data):
    class Constrained(torch.nn.Linear):
        def forward(self, x):
            with torch.no_grad():
                (self.weight.data if through_data else self.weight).clamp_(-1, 1)
            return x[:, 0] @ self.weight.clone().T

    model = Constrained(24, 2)
    adapter = xt.CaptumAdapter(model, "saliency")
    adapter.attribute(torch.randn(1, 1, 24))
    model.weight.data.fill_(5)
    adapter.attribute(torch.randn(1, 1, 24))
    assert model.weight.unique().tolist() == [5]
