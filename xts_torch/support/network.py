"""A user's model, seen as a classifier with one column per class."""

import itertools
from collections.abc import Callable
from typing import Literal, get_args

import torch
from torch import Tensor, nn

from xts_torch.support.errors import choose
from xts_torch.support.inputs import as_float, require_finite, whole_numbers
from xts_torch.support.layout import TensorLike

Model = nn.Module | Callable[[Tensor], Tensor]
Output = Literal["logits", "probabilities"]


class Network(nn.Module):
    """Feeds a model copies of the input, in its own precision, and checks what comes back.

    A single output z is a two-class model, with the columns (-z, z), or (1 - z, z) for a
    probability.
    """

    def __init__(self, model: Model, output: str = "logits") -> None:
        super().__init__()
        if not callable(model):
            raise TypeError(f"model: expected a torch.nn.Module, got {type(model).__name__}")
        # DDP's forward is collective, and would hang on shards of unequal size.
        self.model = (
            model.module if isinstance(model, nn.parallel.DistributedDataParallel) else model
        )
        self.kind = choose("output", output, get_args(Output))
        self.single_output = self.sums_to_one = False  # of the outputs seen so far
        tensors = itertools.chain(self.parameters(), self.buffers())
        self._like = next((t.new_empty(0) for t in tensors if t.is_floating_point()), None)

    def device_for(self, x: Tensor) -> torch.device:
        """Return where the work on `x` is done: with the model's weights, if it has any."""
        return x.device if self._like is None else self._like.device

    def native(self, x: Tensor) -> Tensor:
        """Return a copy of `x` that the model can take, and may edit in place."""
        return x.to(x if self._like is None else self._like, copy=True)

    def forward(self, x: Tensor) -> Tensor:
        """Return `(N, K)` outputs in float32 or wider."""
        out = self.model(self.native(x))
        if not isinstance(out, Tensor) or out.ndim not in (1, 2) or len(out) != len(x):
            got = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"the model must return one tensor (N, classes) or (N,); for N = {len(x)} "
                f"it returned {got}"
            )
        out = as_float(out).reshape(len(x), -1)
        self.single_output = out.shape[1] == 1
        if self.single_output:
            return torch.cat([-out if self.kind == "logits" else 1 - out, out], 1)
        return out

    def probabilities(self, x: Tensor) -> Tensor:
        """Return `(N, K)` class probabilities."""
        out: Tensor = self(x)
        if self.kind == "probabilities":
            return out
        return out.sigmoid() if self.single_output else out.softmax(1)

    @torch.no_grad()
    def targets(self, x: Tensor, target: TensorLike | None, ids: Tensor, rows: int) -> Tensor:
        """Return `(N,)` classes: `target` after checking it, or else the predicted ones."""
        # One row is enough to learn the number of classes.
        out = torch.cat([self(part) for part in (x if target is None else x[:1]).split(rows)])
        require_finite(out, "the model's output", ids)
        if self.kind == "probabilities" and ((out < 0) | (out > 1)).any():
            raise ValueError("output='probabilities', but the model returns values outside [0, 1]")
        self.sums_to_one = bool(((out.sum(1) - 1).abs() < 1e-5).all() & (out >= 0).all())
        if target is None:
            return out.argmax(1)
        classes = whole_numbers(target, len(x), "target").to(out.device, copy=True)
        if (outside := (classes < 0) | (classes >= out.shape[1])).any():
            raise ValueError(
                f"target: expected classes 0..{out.shape[1] - 1}, got {classes[outside][0].item()}"
            )
        return classes
