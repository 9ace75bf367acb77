"""Convolutional classifiers from `(N, n_channels, T)` to `(N, n_classes)` logits, for any T.

Every activation is an `nn.ReLU` module that runs once, as DeepLift and guided backprop require.
"""

from xts_torch.models.networks import FCN, InceptionTime, ResNet

__all__ = ["FCN", "InceptionTime", "ResNet"]
