"""A model with newly drawn weights, for the length of a block."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from xts_torch.core.errors import muted
from xts_torch.core.streams import digest
from xts_torch.core.tensors import HOST
from xts_torch.predict.isolation import isolated
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.state import is_writable


def has_weights(model: PreparedModel) -> bool:
    """Tell whether the model has weights, and all of them can be drawn anew."""
    whole = nn.ModuleList(model.traits.parts)
    # Quantised weights are packed away, where no reset reaches them.
    packed = any(
        hasattr(module, "_packed_params") or hasattr(module, "_all_weight_values")
        for module in whole.modules()
    )
    return not packed and any(True for _ in whole.parameters())


def _tensors(parts: Sequence[nn.Module]) -> list[Tensor]:
    whole = nn.ModuleList(parts)
    return [tensor for tensor in (*whole.parameters(), *whole.buffers()) if is_writable(tensor)]


def _fresh_values(parts: Sequence[nn.Module], seed: int) -> list[Tensor]:
    """Draw on the host, so that every device gets the same network."""
    with isolated(HOST) as isolation, private_generators(digest(seed, "untrained"), HOST):
        for part in parts:
            isolation.adopt(part)
        weights = [
            t for t in _tensors(parts) if isinstance(t, nn.Parameter) and t.is_floating_point()
        ]
        sizes = [weight.float().square().mean().sqrt() for weight in weights]
        for weight in weights:
            weight.data.fill_(torch.nan)
        # Children first, as a constructor does: attention resets its own output layer.
        for module in reversed(list(nn.ModuleList(parts).modules())):
            # `weight_norm` leaves a plain tensor where the reset expects its parameter.
            vars(module).update(
                {k: v.clone() for k, v in vars(module).items() if isinstance(v, Tensor)}
            )
            for name in ("reset_parameters", "_reset_parameters"):
                getattr(module, name, lambda: None)()
        for weight, size in zip(weights, sizes, strict=True):
            if weight.isnan().any():  # no module claims it, so noise of its size has to do
                weight.data.copy_(torch.randn(weight.shape, device=HOST) * size)
        return [tensor.detach().clone() for tensor in _tensors(parts)]


@contextmanager
def reinitialised(model: PreparedModel, seed: int) -> Iterator[None]:
    """Give the model new weights for the block: the same ones for a seed, and every one of them."""
    if not has_weights(model):
        raise ValueError(
            "this needs a model with torch weights that are not quantised, since it draws them anew"
        )
    if seed not in model.notes.fresh_weights:
        model.notes.fresh_weights[seed] = _fresh_values(model.traits.parts, seed)
    with model.isolation.undoing(), muted(), ExitStack() as undo:
        undo.callback(setattr, model.notes, "plans", model.notes.plans)
        model.notes.plans = {}
        for tensor, values in zip(
            _tensors(model.traits.parts), model.notes.fresh_weights[seed], strict=True
        ):
            tensor.data.copy_(values)
        yield
