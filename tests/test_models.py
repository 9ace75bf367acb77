import copy

import pytest
import torch

from xts_torch.models import FCN, GRU, InceptionTime, LongConvolution, ResNet, Transformer


@pytest.mark.parametrize(("network", "count"), [(ResNet, 479_618), (InceptionTime, 388_610)])
def test_the_published_parameter_counts(network, count):
    assert sum(parameter.numel() for parameter in network(1, 2).parameters()) == count


@pytest.mark.parametrize("network", [FCN, ResNet, InceptionTime])
@pytest.mark.parametrize(("n_channels", "n_steps"), [(1, 7), (3, 50)])
def test_any_size_gives_logits_that_use_every_weight(network, n_channels, n_steps):
    model = network(n_channels, 4).eval()
    logits = model(torch.randn(2, n_channels, n_steps))
    logits.sum().backward()
    assert logits.shape == (2, 4)
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(("n_channels", "n_steps"), [(1, 1), (1, 50), (4, 1), (4, 50)])
def test_a_long_convolution_equals_the_plain_one_whose_weights_it_loads(n_channels, n_steps):
    torch.manual_seed(0)
    plain = torch.nn.Conv1d(n_channels, 3, 39, padding="same", bias=False)
    ours = LongConvolution(n_channels, 3, 39)
    ours.load_state_dict(plain.state_dict())
    x = torch.randn(2, n_channels, n_steps, requires_grad=True)

    def output_and_gradients(layer):
        out = layer(x)
        return out, *torch.autograd.grad(out.square().sum(), [x, layer.weight])

    torch.testing.assert_close(output_and_gradients(ours), output_and_gradients(plain))
    assert ours(x).is_contiguous()


@pytest.mark.parametrize("training", [True, False])
def test_resnets_order_in_memory_changes_nothing(training):
    torch.manual_seed(0)
    ours = ResNet(2, 3, n_filters=4).double().train(training)
    plain, seen = copy.deepcopy(ours), []
    plain.features[1].register_forward_hook(lambda _, x, out: seen.append(out.is_contiguous()))
    x = torch.randn(3, 2, 20, dtype=torch.float64, requires_grad=True)

    def outcome(model):
        out = model(x)
        gradients = torch.autograd.grad(out.square().sum(), [x, *model.parameters()])
        return out, gradients, model.state_dict()

    torch.testing.assert_close(outcome(ours), outcome(plain))
    assert seen == [True]
    assert ours._maps(x).mT.is_contiguous()


@pytest.mark.parametrize("network", [FCN, ResNet, InceptionTime])
def test_the_networks_can_be_traced_and_vectorised(network):
    torch.manual_seed(0)
    model, x = network(2, 3, n_filters=4).eval(), torch.randn(3, 2, 20)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], model(x))


@pytest.mark.parametrize("network", [FCN, ResNet, InceptionTime, GRU, Transformer])
def test_padding_is_ignored_in_training_too(network):
    small = {GRU: {}, Transformer: {"dropout": 0}}.get(network, {"n_filters": 4})
    model, x, lengths = network(2, 3, **small), torch.randn(3, 2, 20), torch.tensor([20, 9, 14])
    longer = torch.cat([x, 50 * torch.randn(3, 2, 7)], -1)
    torch.testing.assert_close(model(longer, torch.full((3,), 20)), model(x), atol=1e-5, rtol=1e-4)
    model.eval()
    alone = torch.cat([model(x[[row], :, :n]) for row, n in enumerate(lengths)])
    torch.testing.assert_close(model(longer, length=lengths), alone, atol=1e-5, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("network", [FCN, ResNet])
def test_the_plain_networks_can_be_scripted(network):
    model, x = network(2, 3, n_filters=4).eval(), torch.randn(3, 2, 20)
    torch.testing.assert_close(torch.jit.script(model)(x), model(x))


def test_the_transformer_is_timexs_predictor():
    model, x = Transformer(3, 4).eval(), torch.randn(2, 3, 50)
    angles = torch.tensor([[t / 50 ** (k / 7) for k in range(8)] for t in range(1, 51)])
    steps = torch.cat([torch.cat([angles.sin(), angles.cos()], 1).expand(2, 50, 16), x.mT], 2)
    [layer] = model.encoder.layers
    assert (layer.self_attn.num_heads, layer.norm_first, layer.linear1.weight.shape) == (
        1,
        False,
        (16, 19),
    )
    torch.testing.assert_close(model(x), model.head(layer(steps).sum(1) / 51), atol=1e-5, rtol=1e-5)

    unit, pooled = Transformer(3, 4, normalize=True).eval(), layer(steps).sum(1)
    unit.load_state_dict(model.state_dict())
    torch.testing.assert_close(unit(x), model.head(pooled / pooled.norm(dim=1, keepdim=True)))
