"""A few passes that look for what would make a score plausible and wrong."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from xts_torch.batch import Batch
from xts_torch.predict.isolation import calls
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.runner import BatchModel, ModelRunner
from xts_torch.predict.seeding import private_generators
from xts_torch.support.validity import warn

N_ROWS = 4
# Steps of a backward graph that only move or pick values.
_RESHAPES = (
    "View",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Select",
    "Slice",
    "ToCopy",
    "Clone",
    "Index",
)


def probe(model: ModelRunner, batch: Batch) -> None:
    """Warn of a model that is random, mixes its rows, or returns probabilities as logits."""
    few = batch[: min(N_ROWS, model.rows)].to(model.device)
    outputs = BatchModel(model, few)
    # A model may refuse a pass that the call itself never asks for, and that is no fault.
    with private_generators(0, model.device), suppress(Exception):
        first = outputs.raw(few.x)
        if gap := _gap(first, outputs.raw(few.x), model):
            warn(
                "random",
                f"the model stays random in eval mode: two passes over the same rows differ by "
                f"{gap:.2g}, so the scores hold that noise. Look for F.dropout without "
                "training=self.training, or for sampling; a Predictor's forward= can go round it",
            )
        elif model.rows > 1:
            _probe_batch_dependence(outputs, first)
        if model.kind.name == "logits" and (sign := _signs_of_probabilities(outputs, first)):
            warn(
                "probabilities",
                f"the model's outputs {sign}, but are read as logits; pass output='probabilities'",
            )


def _gap(a: Tensor, b: Tensor, model: ModelRunner) -> float:
    """Return the largest difference, or 0 if rounding explains it."""
    rounding = max(2e-4, 8 * torch.finfo(model.dtype or a.dtype).eps)
    gap = float((a - b).detach().abs().max())
    return gap if gap > rounding * float(a.detach().abs().max()) + 2e-6 else 0


def _probe_batch_dependence(outputs: BatchModel, among_others: Tensor) -> None:
    x = outputs.batch.x
    twice = torch.zeros(2, dtype=torch.long, device=x.device)
    if len(x) == 1:
        among_others = outputs.raw(torch.cat([x, x / 2]), twice)
    if gap := _gap(among_others[:1], outputs.raw(x[twice], twice)[:1], outputs.model):
        warn(
            "batch_dependent",
            f"the model's output for a sample changes by {gap:.2g} with the other rows of its "
            "batch, so the scores depend on batch_size. Look for a BatchNorm without running "
            "statistics, or a recurrent or attention layer without batch_first=True; "
            "batch_size=1 keeps the samples apart",
        )


def _signs_of_probabilities(outputs: BatchModel, out: Tensor) -> str:
    def in_range(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if not in_range(out):
        return ""
    if out.shape[1] > 1 and (out.sum(1) - 1).abs().max() < 1e-5:
        return "sum to 1"
    # An untrained network's logits lie in [0, 1] by chance too, so the range is not enough.
    x = outputs.batch.x
    with outputs.model.isolation.gradients():
        step: Any = outputs.raw(x.clone().requires_grad_()).grad_fn
    while step is not None and step.name().startswith(_RESHAPES):
        step = step.next_functions[0][0]
    if step is not None and step.name().startswith(("Sigmoid", "Softmax")):
        return "come from a sigmoid or a softmax"
    far = torch.cat([outputs.raw(x * scale) for scale in (1e4, -1e4)])
    saturates = in_range(far) and bool(((far - 0.5).abs() > 0.4999).any() & (out > 0).all())
    return "stay within [0, 1] and reach its ends" if saturates else ""


def is_same_model(outputs: BatchModel, other: Callable[..., Any]) -> bool:
    """Tell whether `other`, to which an explainer is bound, uses or equals the batch's model."""
    model = outputs.model
    bare = other.model if isinstance(other, Predictor) else other
    if bare is model.predictor.model or model.owns(getattr(bare, "__self__", bare)):
        return True
    few = outputs.batch[: min(N_ROWS, model.rows)]
    with (
        calls() as called,
        model.isolation.watching(),
        private_generators(0, model.device),
        suppress(Exception),
    ):
        theirs = other(few.x.clone() if isinstance(other, Predictor) else model.native(few.x))
    if any(map(model.owns, called)):
        return True
    with suppress(Exception):
        ours = BatchModel(model, few).raw(few.x)
        return not _gap(ours, theirs.reshape(ours.shape).to(ours), model)
    return False
