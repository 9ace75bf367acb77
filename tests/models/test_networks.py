import pytest
import torch

from xts_torch.models import FCN, InceptionTime, ResNet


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
