"""Classifiers that read a series step by step, or attend over it."""

from typing import Annotated, Literal, get_args

import torch
from pydantic import Field
from torch import Tensor, nn

from xts_torch.core.errors import choose
from xts_torch.core.schema import Count, NonNegative
from xts_torch.models.blocks import steps_within

Readout = Literal["mean", "last", "per_step"]

_N_SCALES = 8  # of the position code, each with a sine and a cosine


class GRU(nn.Module):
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
        valid = None if length is None else steps_within(length, x)
        states = self.gru((x if valid is None else x.where(valid, 0)).mT)[0]
        if self.readout == "last":
            rows = torch.arange(len(x), device=x.device)
            states = states[:, -1] if valid is None else states[rows, valid.sum((1, 2)) - 1]
        elif self.readout == "mean":
            states = states.mean(1) if valid is None else (states * valid.mT).sum(1) / valid.sum(-1)
        logits: Tensor = self.head(states)
        return logits.mT if self.readout == "per_step" else logits


class Transformer(nn.Module):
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
