"""Classifiers from `(N, n_channels, T)` to `(N, n_classes)` logits, for any T.

Each takes `length=`, and then ignores the padding. In the convolutional ones every activation is an
`nn.ReLU` module that runs once, as DeepLift and guided backprop require.
"""

from xts_torch.models.networks import FCN, InceptionTime, ResNet
from xts_torch.models.sequences import GRU, Transformer

__all__ = ["FCN", "GRU", "InceptionTime", "ResNet", "Transformer"]
