"""A network with a weight for each step, as simple forecasters have."""

from torch import Tensor, nn

from xts_torch.core.schema import Count, Index


class MLP(nn.Module):
    """Linear layers with ReLU between them, on all points of a series.

    Args:
        n_classes: The number of outputs: a forecast's horizons, the classes, or 1.
        n_steps: The steps of a series. It takes no other length.
        n_layers: The number of hidden layers. With 0 the model is linear.
    """

    def __init__(
        self,
        n_channels: int,
        n_classes: int,
        n_steps: int,
        *,
        n_hidden: Count = 64,
        n_layers: Index = 1,
    ) -> None:
        super().__init__()
        self.layers, width = nn.Sequential(nn.Flatten()), n_channels * n_steps
        for _ in range(n_layers):
            self.layers.extend([nn.Linear(width, n_hidden), nn.ReLU()])
            width = n_hidden
        self.layers.append(nn.Linear(width, n_classes))

    def forward(self, x: Tensor) -> Tensor:
        """Return `(N, n_classes)` for series `(N, C, T)`."""
        outputs: Tensor = self.layers(x)
        return outputs
