"""Networks from `(N, n_channels, T)` to `(N, n_classes)` outputs.

All but `MLP` take any T, and ignore the padding if given `length=`. In the convolutional ones every
activation is an `nn.ReLU` module that runs once, as DeepLift and guided backprop require.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial, reduce
from itertools import pairwise
from typing import Annotated, Any, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from xts_torch.core.errors import choose
from xts_torch.core.schema import Count, Index, NonNegative

__all__ = ["FCN", "GRU", "MLP", "InceptionTime", "ResNet", "Transformer"]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
Run = Callable[[nn.Module, Tensor], Tensor]
Readout = Literal["mean", "last", "per_step"]

_N_SCALES = 8  # of the position code, each with a sine and a cosine


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    """Do as `conv1d`, but leave the `(N, C, T)` result channels last in memory."""
    # Spelled out, since vmap refuses `memory_format=torch.channels_last`.
    image = x.mT.contiguous().unsqueeze(1).permute(0, 3, 1, 2)
    return torch.conv2d(image, weight.unsqueeze(2), bias, padding=(0, padding)).squeeze(2)


class _ChannelsLast(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        match args:
            case (Tensor(is_cpu=True, ndim=3) as x, weight, bias, (1,), (int(pad),), (1,), 1) if (
                func is torch.conv1d
            ):
                return convolve(x, weight, bias, pad)
            case (Tensor(is_cpu=True, ndim=3) as x, *rest) if func is nn.functional.batch_norm:
                return func(x.mT.flatten(0, 1), *rest, **kwargs).view(x.mT.shape).mT
        return func(*args, **(kwargs or {}))


def channels_last(layers: nn.Module) -> AbstractContextManager[Any]:
    """Use that order for a gradient, unless a hook or a user's own layer would see it."""
    private = all(
        type(layer).__module__.startswith(("torch.nn.", "xts_torch."))
        and not any(getattr(layer, hooks) for hooks in _HOOKS)
        for layer in layers.modules()
    )
    return _ChannelsLast() if private and torch.is_grad_enabled() else nullcontext()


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


class TakesLength(nn.Module):
    """A network that can be told each series' length, and that remembers whether training did.

    One that was not told has learned from the padding, so our calls do not tell it either.
    """

    trained_without_length = False

    @torch.jit.unused
    def _note_training(self, length: Tensor | None) -> None:
        if self.training and torch.is_grad_enabled():
            self.trained_without_length = length is None

    # It is kept beside the weights, where a strict load into any version lets it pass.
    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if own := getattr(destination, "_metadata", {}).get(prefix[:-1]):
            own["trained_without_length"] = self.trained_without_length

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: Any, *rest: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        stored = metadata.get("trained_without_length", self.trained_without_length)
        self.trained_without_length = stored


class PooledClassifier(TakesLength):
    """Feature maps, their mean over time, and a linear head."""

    def __init__(self, layers: list[nn.Module], n_features: int, n_classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential(*layers)
        self.head = nn.Linear(n_features, n_classes)

    def forward(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        """Return logits for series `(N, C, T)`. The padding after each `length` is ignored."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._note_training(length)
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
        steps = valid[:, 0]
        out = torch.zeros_like(x.mT)
        return out.index_put((steps,), layer(x.mT[steps]).to(out)).mT
    return layer(x)


class FCN(PooledClassifier):
    """A small fully convolutional network, after Wang, Yan and Oates (2017).

    Args:
        n_filters: The filters in each of its three convolutions.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 32) -> None:
        super().__init__(
            [*three_convolutions(n_channels, n_filters), nn.ReLU()], n_filters, n_classes
        )


class ResNet(PooledClassifier):
    """Three residual blocks of 64, 128 and 128 filters (Wang, Yan and Oates, 2017).

    Args:
        n_filters: The filters in the first block. The other two have twice as many.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 64) -> None:
        widths = (n_channels, n_filters, 2 * n_filters, 2 * n_filters)
        blocks: list[nn.Module] = [
            Residual(three_convolutions(n_in, n_out), n_in, n_out, bias=True)
            for n_in, n_out in pairwise(widths)
        ]
        super().__init__(blocks, widths[-1], n_classes)

    def _maps(self, x: Tensor) -> Tensor:
        if torch.jit.is_scripting():  # type: ignore[attr-defined]
            maps: Tensor = self.features(x)
        else:
            with channels_last(self.features):
                maps = self.features(x)
        return maps


class InceptionTime(PooledClassifier):
    """Six Inception modules, with a shortcut round every three (Fawaz et al., 2020).

    Args:
        n_filters: The filters in each of a module's four branches.
    """

    def __init__(self, n_channels: int, n_classes: int, *, n_filters: Count = 32) -> None:
        width = 4 * n_filters
        blocks: list[nn.Module] = [
            Residual(
                [Inception(n, n_filters) for n in (n_in, width, width)], n_in, width, bias=False
            )
            for n_in in (n_channels, width)
        ]
        super().__init__(blocks, width, n_classes)


class GRU(TakesLength):
    """A gated recurrent network (Cho et al., 2014), with a linear head on its mean state.

    Args:
        n_classes: The number of outputs: the classes, a forecast's horizons, or 1 for a regression.
        readout: `last` reads only the last state, which suits a forecast. `per_step` reads each
            state, and gives logits `(N, n_classes, T)`.
    """

    readout = "mean"  # also for a network that was pickled without it

    def __init__(
        self,
        n_channels: int,
        n_classes: int,
        *,
        n_hidden: Count = 64,
        n_layers: Count = 1,
        readout: Readout = "mean",
    ) -> None:
        super().__init__()
        self.readout = choose("readout", readout, get_args(Readout))
        self.gru = nn.GRU(n_channels, n_hidden, n_layers, batch_first=True)
        self.head = nn.Linear(n_hidden, n_classes)

    def forward(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        """Return logits for series `(N, C, T)`. The padding after each `length` is ignored."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._note_training(length)
        valid = None if length is None else steps_within(length, x)
        states = self.gru((x if valid is None else x.where(valid, 0)).mT)[0]
        if self.readout == "last":
            rows = torch.arange(len(x), device=x.device)
            states = states[:, -1] if valid is None else states[rows, valid.sum((1, 2)) - 1]
        elif self.readout == "mean":
            states = states.mean(1) if valid is None else (states * valid.mT).sum(1) / valid.sum(-1)
        logits: Tensor = self.head(states)
        return logits.mT if self.readout == "per_step" else logits


class Transformer(TakesLength):
    """TimeX's predictor (Queen et al., 2023), by default as it is for FreqShapes.

    The channels and a position code of 16 values go straight into post-norm encoder layers with one
    head. Their sum over time, divided by T + 1, feeds a head of two layers; `normalize` first
    scales it to length 1, as for LowVar.

    Args:
        n_hidden: The width of their feed-forward parts.
    """

    def __init__(
        self,
        n_channels: int,
        n_classes: int,
        *,
        n_layers: Count = 1,
        n_hidden: Count = 16,
        dropout: Annotated[NonNegative, Field(lt=1)] = 0.1,
        normalize: bool = False,
    ) -> None:
        super().__init__()
        self.normalize = normalize
        width = n_channels + 2 * _N_SCALES
        layer = nn.TransformerEncoderLayer(width, 1, n_hidden, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, n_layers, enable_nested_tensor=False)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, n_classes))

    def forward(self, x: Tensor, length: Tensor | None = None) -> Tensor:
        """Return logits for series `(N, C, T)`. The padding after each `length` is ignored."""
        if not torch.jit.is_scripting():  # type: ignore[attr-defined]
            self._note_training(length)
        valid = None if length is None else steps_within(length, x)
        n_steps = x.new_full((1, 1, 1), x.shape[-1]) if valid is None else valid.sum(-1, True).to(x)
        scales = n_steps ** (torch.arange(_N_SCALES, device=x.device) / (_N_SCALES - 1))
        angles = torch.arange(1, x.shape[-1] + 1, device=x.device)[:, None] / scales
        code = torch.cat([angles.sin(), angles.cos()], -1).to(x).expand(len(x), -1, -1)
        if valid is None:
            states = self.encoder(torch.cat([code, x.mT], -1))
        else:
            steps = torch.cat([code, x.where(valid, 0).mT], -1)
            states = self.encoder(steps, src_key_padding_mask=~valid[:, 0]) * valid.mT
        pooled = states.sum(1) / (n_steps[:, 0] + 1)
        logits: Tensor = self.head(nn.functional.normalize(pooled) if self.normalize else pooled)
        return logits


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
        self.layers = nn.Sequential(nn.Flatten())
        width = n_channels * n_steps
        for _ in range(n_layers):
            self.layers.extend([nn.Linear(width, n_hidden), nn.ReLU()])
            width = n_hidden
        self.layers.append(nn.Linear(width, n_classes))

    def forward(self, x: Tensor) -> Tensor:
        """Return `(N, n_classes)` for series `(N, C, T)`."""
        outputs: Tensor = self.layers(x)
        return outputs
