"""A few passes that look for what would make a score plausible and wrong."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from xts_torch.batch import Batch
from xts_torch.predict.isolation import calls
from xts_torch.predict.predictor import Predictor, further_parameters
from xts_torch.predict.prepared import BatchModel, PreparedModel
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


def spread_rows(n: int, count: int = N_ROWS) -> list[int]:
    """Return a few of n rows, from first to last. In sorted data, neighbours are too alike."""
    return sorted({k * (n - 1) // max(1, count - 1) for k in range(count)})


def probe(model: PreparedModel, batch: Batch) -> None:
    """Warn of a model that is random, mixes the rows of a batch, or is described wrongly."""
    rows = torch.tensor(spread_rows(len(batch), min(N_ROWS, model.rows)), device="cpu")
    few = batch[rows].to(model.device)
    outputs = BatchModel(model, few)
    _probe_arguments(model, few)
    if (
        model.kind.has_classes
        and not model.kind.has_positions
        and model.n_outputs == few.x.shape[-1] > 2
    ):
        warn(
            "per_step",
            f"the model's output is read as {model.n_outputs} classes, which is also the number of "
            "steps. If it labels each step, pass output='per_step'",
        )
    # A model may fail, or draw, in a pass that the call itself never asked for.
    with private_generators(0, model.device), suppress(Exception):
        x = few.x if len(few) > 1 or model.rows < 2 else torch.cat([few.x, few.x / 2])

        def alone(row: int) -> Tensor:
            copies = torch.full((min(2, model.rows),), row, device=x.device)
            return outputs.raw(few.x[copies], copies)

        once = alone(0)
        if _gap(once, alone(0), model):
            model.keeps_state = True  # if that is the cause, it is also the cure
            once = alone(0)
        gap = _gap(once, alone(0), model) if model.keeps_state else 0
        together, model.may_draw = outputs.raw(x), model.keeps_state
        if gap:
            model.keeps_state = False
            warn(
                "random",
                f"the model stays random in eval mode: two passes over the same rows differ by "
                f"{gap:.2g}, so the scores hold that noise. Look for F.dropout without "
                "training=self.training, for sampling, or for a state that one pass leaves to the "
                "next; a Predictor's forward= can go round it",
            )
        elif model.rows > 1:
            last = alone(len(few) - 1) if len(few) > 1 else once
            _warn_batch_dependence(
                _gap(together[[0, len(few) - 1]], torch.stack([once[0], last[0]]), model)
            )
        if model.kind.name == "logits" and (sign := _signs_of_probabilities(outputs, together)):
            warn(
                "probabilities",
                f"the model's outputs {sign}, but are read as logits; pass output='probabilities'",
            )


def _probe_arguments(model: PreparedModel, few: Batch) -> None:
    """Warn if the model seems to ask where the padding is, and is not told."""
    unused = [p.name for p in further_parameters(model.predictor) if p.name not in model.extras]
    asking = [name for name in unused if re.search(r"(^|_)len|pad|mask", name)]
    if "mask" in unused and few.mask is not None and _looks_like_padding(few.mask):
        warn(
            "padding_mask",
            "the samples' `mask` looks like a padding mask, and the model has an argument of that "
            "name. Here `mask` is the ground truth, and never reaches the model. Give the samples "
            "a `length` in its place, and build the model's mask in a Predictor's forward=",
        )
    elif few.valid is not None and asking and not model.extras:
        warn(
            "padding",
            f"the series are padded, and the model's argument {asking[0]} is not given, so it "
            "reads the padding as data. Pass it on with Predictor(model, forward=lambda model, x, "
            f"length: model(x, {asking[0]}=...))",
        )


def _looks_like_padding(mask: Tensor) -> bool:
    """Tell whether every mask is one run from the start, or every mask one run to the end."""
    changes = mask.to(torch.int8).diff()
    return bool((changes <= 0).all() | (changes >= 0).all())


def _gap(a: Tensor, b: Tensor, model: PreparedModel) -> float:
    """Return the largest difference, or 0 if rounding explains it."""
    rounding = max(2e-4, 8 * torch.finfo(model.dtype or a.dtype).eps)
    gap = float((a - b).detach().abs().max())
    return gap if gap > rounding * float(a.detach().abs().max()) + 2e-6 else 0


def _warn_batch_dependence(gap: float) -> None:
    if gap:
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
