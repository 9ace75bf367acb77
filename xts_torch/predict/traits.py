"""What the probe finds out about a model."""

from dataclasses import dataclass

import torch
from torch import nn

from xts_torch.predict.outputs import OutputKind


@dataclass(frozen=True)
class Traits:
    """How a model has to be run and read.

    Attributes:
        device: Where the work is done. `dtype` is that of the weights, if there are any.
        extras: The names of the further inputs that it is given.
        parts: Its outermost modules: itself, or those behind a function.
        n_outputs: Its own columns.
        n_positions: The horizons or steps that it answers for; otherwise 1.
        gives_tensors: False if it answers with an array.
        keeps_state: A pass leaves something in its modules, so each has to start afresh.
        writes_weights: A pass may write to its parameters or buffers.
        draws: A pass uses or seeds a global generator.
        autocasts: Its own code switches autocast on, and it also runs without.
        mixes_rows: An answer depends on the rest of the batch, so each series runs alone.
    """

    kind: OutputKind
    device: torch.device
    extras: tuple[str, ...]
    dtype: torch.dtype | None = None
    parts: tuple[nn.Module, ...] = ()
    n_outputs: int = 0
    n_positions: int = 1
    gives_tensors: bool = True
    keeps_state: bool = False
    writes_weights: bool = False
    draws: bool = False
    autocasts: bool = False
    mixes_rows: bool = False
