import pytest
import torch

from xts_torch.models import FCN, InceptionTime, ResNet
from xts_torch.models.blocks import LongConvolution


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


@pytest.mark.parametrize("network", [FCN, ResNet, InceptionTime])
def test_the_networks_can_be_traced_and_vectorised(network):
    torch.manual_seed(0)
    model, x = network(2, 3, n_filters=4).eval(), torch.randn(3, 2, 20)
    torch.testing.assert_close(torch.fx.symbolic_trace(model)(x), model(x))
    torch.testing.assert_close(torch.vmap(model)(x[:, None])[:, 0], model(x))


@pytest.mark.parametrize("network", [FCN, ResNet, InceptionTime])
def test_padding_is_ignored_in_training_too(network):
    model, x, lengths = network(2, 3, n_filters=4), torch.randn(3, 2, 20), torch.tensor([20, 9, 14])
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
