"""The parts that the networks share."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn

from xts_torch.models.memory import convolve

Run = Callable[[nn.Module, Tensor], Tensor]


def convolution(n_in: int, n_out: int, width: int, bias: bool = True) -> nn.Conv1d:
    """Return a convolution of odd `width` that keeps the length."""
    return nn.Conv1d(n_in, n_out, width, padding=width // 2, bias=bias)


class LongConvolution(nn.Conv1d):
    """A convolution of a large, odd `width` that keeps the length, without bias.

    It runs channels last, since a CPU takes twice as long over so much padding otherwise.
    """

    computes_as_its_base = True  # so incremental passes may take it for a Conv1d

    def __init__(self, n_in: int, n_out: int, width: int) -> None:
        super().__init__(n_in, n_out, width, padding=width // 2, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return convolve(input, self.weight, self.bias, self.kernel_size[0] // 2).contiguous()


def three_convolutions(n_in: int, n_filters: int) -> list[nn.Module]:
    """Return convolutions of width 7, 5 and 3 with BatchNorm, and ReLUs between them."""
    layers: list[nn.Module] = []
    for n_before, width in ((n_in, 7), (n_filters, 5), (n_filters, 3)):
        layers += [convolution(n_before, n_filters, width), nn.BatchNorm1d(n_filters), nn.ReLU()]
    return layers[:-1]


class Residual(nn.Module):
    """ReLU(body + shortcut). The shortcut is a BatchNorm, after any needed 1x1 convolution."""

    def __init__(self, body: list[nn.Module], n_in: int, n_out: int, bias: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(*body)
        resize = [] if n_in == n_out else [convolution(n_in, n_out, 1, bias)]
        self.shortcut = nn.Sequential(*resize, nn.BatchNorm1d(n_out))
        self.relu = nn.ReLU()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.relu(self.body(x) + self.shortcut(x))
        return out

    def wired(self, x: Tensor, run: Run) -> Tensor:
        """Do as `forward`, with `run` calling each part."""
        return run(self.relu, run(self.body, x) + run(self.shortcut, x))


class Inception(nn.Module):
    """Convolutions of width 39, 19 and 9 and a max-pool branch, side by side."""

    def __init__(self, n_in: int, n_filters: int) -> None:
        super().__init__()
        self.bottleneck = convolution(n_in, n_filters, 1, bias=False) if n_in > 1 else nn.Identity()
        n_narrow = n_filters if n_in > 1 else 1
        self.branches = nn.ModuleList(
            LongConvolution(n_narrow, n_filters, width) for width in (39, 19, 9)
        )
        self.pool = nn.Sequential(
            nn.MaxPool1d(3, 1, 1), convolution(n_in, n_filters, 1, bias=False)
        )
        self.finish = nn.Sequential(nn.BatchNorm1d(4 * n_filters), nn.ReLU())

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.bottleneck(x)
        branches = [*(branch(narrow) for branch in self.branches), self.pool(x)]
        out: Tensor = self.finish(torch.cat(branches, 1))
        return out

    def wired(self, x: Tensor, run: Run) -> Tensor:
        """Do as `forward`, with `run` calling each part."""
        narrow = run(self.bottleneck, x)
        branches = [*(run(branch, narrow) for branch in self.branches), run(self.pool, x)]
        return run(self.finish, torch.cat(branches, 1))


class PooledClassifier(nn.Module):
    """Feature maps, their mean over time, and a linear head."""

    def __init__(self, layers: list[nn.Module], n_features: int, n_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(n_features, n_classes)

    def forward(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        """Return logits for series `(N, C, T)`. The padding after each `length` is ignored."""
        if isinstance(length, Tensor):
            if not torch.jit.is_scripting():  # type: ignore[attr-defined]
                return self._without_padding(x, length)
            each = [self._maps(x[k : k + 1, :, : int(length[k])]).mean(-1) for k in range(len(x))]
            return self.head(torch.cat(each))  # type: ignore[no-any-return]
        # A plain mean: the backward pass of adaptive pooling is not repeatable on CUDA.
        logits: Tensor = self.head(self._maps(x).mean(-1))
        return logits

    def _maps(self, x: Tensor) -> Tensor:
        maps: Tensor = self.features(x)
        return maps

    @torch.jit.unused
    def _without_padding(self, x: Tensor, length: Tensor) -> Tensor:
        valid = steps_within(length, x)
        features = _masked(self.features, x, valid).where(valid, 0)
        logits: Tensor = self.head(features.sum(-1) / valid.sum(-1))
        return logits


def steps_within(length: Tensor, x: Tensor) -> Tensor:
    """Return `(N, 1, T)`, False in the padding."""
    return torch.arange(x.shape[-1], device=x.device) < length.to(x.device).view(-1, 1, 1)


def _masked(layer: nn.Module, x: Tensor, valid: Tensor) -> Any:
    """Run a layer so that each series seems to end at its length."""
    run = partial(_masked, valid=valid)
    if isinstance(layer, nn.Sequential):
        return reduce(lambda out, child: run(child, out), layer, x)
    if isinstance(layer, Residual | Inception):
        return layer.wired(x, run)
    if isinstance(layer, nn.Conv1d):
        return layer(x.where(valid, 0))
    if isinstance(layer, nn.MaxPool1d):
        return layer(x.where(valid, torch.finfo(x.dtype).min))
    if isinstance(layer, nn.BatchNorm1d) and layer.training:  # whose statistics must skip it too
        steps, out = valid[:, 0], torch.zeros_like(x.mT)
        return out.index_put((steps,), layer(x.mT[steps]).to(out)).mT
    return layer(x)
