"""Networks from `(N, n_channels, T)` to `(N, n_classes)` outputs.

All but `MLP` take any T, and ignore the padding if given `length=`. In the convolutional ones every
activation is an `nn.ReLU` module that runs once, as DeepLift and guided backprop require.
"""

from xts_torch.models.mlp import MLP
from xts_torch.models.networks import FCN, InceptionTime, ResNet
from xts_torch.models.sequences import GRU, Transformer

__all__ = ["FCN", "GRU", "MLP", "InceptionTime", "ResNet", "Transformer"]
