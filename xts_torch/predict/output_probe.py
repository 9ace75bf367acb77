"""Tell logits from probabilities and from class labels, or else ask the user."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.outputs import OutputKind, output_kind
from xts_torch.predict.predictor import estimator_classes

# Steps of a backward graph that move, pick, scale or average values.
_PASSED_OVER = re.compile(
    "(Unsafe)?View|Reshape|Squeeze|Unsqueeze|Select|Slice|ToCopy|Clone|Index|Gather|Stack|Cat|"
    "Transpose|Permute|TBack|Unbind|Expand|Mean|Median|Sum|Amax|Max|Clamp|Mul|Div|Add[B_]|Rsub"
)
_WEIGHS = re.compile("Mm|Mv|Bmm")
_SQUASHES = re.compile("Sigmoid|Softmax")
_IS_LAYER = re.compile("Addmm|Linear|Conv|Mm|Mv|Bmm")
_SCALES = (0.37, -1.13, 31.7, -29.3, 10_007.3, -9_973.1)


def kind_of(outputs: BatchModel, out: Tensor) -> OutputKind:
    """Return the kind of a model that gave `out` for the batch of `outputs`."""
    model = outputs.model
    if model.kind.name not in ("logits", "per_step") or estimator_classes(model.predictor):
        return model.kind
    is_stated = bool(model.predictor.declared or model.options.output)
    if not is_stated:
        _require_classes(outputs, out)
    if not _are_probabilities(outputs, out, is_stated):
        return model.kind
    if model.kind.has_positions:
        raise ValueError(
            "output='per_step' expects logits, and the model returns probabilities. Leave "
            "out its last sigmoid or softmax, or undo that in a Predictor's forward="
        )
    return output_kind("probabilities")


def _require_classes(outputs: BatchModel, out: Tensor) -> None:
    """Refuse outputs that may be steps, or that are class labels."""
    few = outputs.batch
    if out.shape[1] == few.x.shape[-1] > 2 and few.y is None:
        raise ValueError(
            f"the model has {out.shape[1]} outputs, which is also the number of steps. Pass "
            "output='per_step' if it labels each step, or output='logits' if they are classes"
        )
    if out.shape[1] == 1 and _are_whole(out):
        seen = torch.cat([out, *_on_scaled_copies(outputs)])
        is_signed = set(seen.unique().tolist()) == {-1, 1}  # which reads rightly as a logit
        if _are_whole(seen) and seen.min() < seen.max() and seen.max() > 1 and not is_signed:
            raise ValueError(
                "the model returns whole numbers, which look like class labels. Pass one that "
                "returns logits or probabilities, such as predict_proba, or else the labels as "
                "one-hot rows. If the numbers are something else, say so with output="
            )


def _are_whole(values: Tensor) -> bool:
    return bool((values == values.round()).all())


def _in_range(values: Tensor) -> bool:
    return bool(((values >= -1e-6) & (values <= 1 + 1e-6)).all())


def _on_scaled_copies(outputs: BatchModel) -> Iterator[Tensor]:
    for scale in _SCALES:
        try:
            out = outputs.raw(outputs.batch.x * scale)
        except Exception:  # a model may refuse series that nobody gave it before
            continue
        if out.isfinite().all():
            yield out


def _are_probabilities(outputs: BatchModel, out: Tensor, is_stated: bool) -> bool:
    if not _in_range(out):
        return False
    if out.shape[1] > 1 and (out.sum(1) - 1).abs().max() < 1e-5:
        return True
    # An untrained network's logits lie in [0, 1] by chance too, so the range is not enough.
    ends: set[str] = set()
    with outputs.model.isolation.gradients(), suppress(RuntimeError):  # it may allow no graph
        ends = _last_steps(outputs.raw(outputs.batch.x.clone().requires_grad_()).grad_fn)
    is_squashed = bool(ends) and all(map(_SQUASHES.match, ends))
    if not is_squashed and (is_stated or any(map(_IS_LAYER.match, ends))):
        return False
    scaled = [*_on_scaled_copies(outputs)]
    seen = torch.cat([out, *scaled])
    if is_squashed or not _in_range(seen) or (len(scaled) > 2 and seen.min() == seen.max()):
        return is_squashed and _in_range(seen)
    if len(scaled) > 2 and (out.shape[1] == 1 or (seen.sum(1) - 1).abs().max() < 0.02):
        return True
    raise ValueError(
        "the model's outputs all lie between 0 and 1, so they may be probabilities. Say which they "
        "are, with output='probabilities' or output='logits'"
    )


def _last_steps(last: Any) -> set[str]:
    """Name the last steps of a backward graph, apart from those that are passed over."""
    names: set[str] = set()
    waiting = [last]
    seen = {None}
    while waiting:
        if (step := waiting.pop()) in seen or (name := step.name()).endswith("AccumulateGrad"):
            continue
        seen.add(step)
        before = [source for source, _ in step.next_functions if source is not None]
        if _PASSED_OVER.match(name):
            waiting += before
        elif _WEIGHS.match(name):  # a layer without a bias, unless it weighs probabilities
            inner = set[str]().union(*map(_last_steps, before))
            names |= inner if inner and all(map(_SQUASHES.match, inner)) else {name}
        else:
            names.add(name)
    return names
