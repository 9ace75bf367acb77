"""Run a model on a few samples to find its `Traits`, and refuse one that cannot be scored."""

import dataclasses
import itertools
import re
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from xts_torch.core.batch import Batch
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.isolation import WriteWatcher, calls
from xts_torch.predict.output_probe import kind_of
from xts_torch.predict.precision import WithoutAutocast
from xts_torch.predict.predictor import LENGTHS, further_parameters, was_trained_without_length
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import generator_states, private_generators


def inspected(model: PreparedModel) -> PreparedModel:
    """Learn from one pass which modules the model is made of, and what that pass does."""
    owner = getattr(model.predictor.model, "__self__", model.predictor.model)  # of a bound method
    known = [owner] if isinstance(owner, nn.Module) else []
    for module in known:
        model.isolation.adopt(module)
    model = _where_the_weights_are(model, known)
    with calls() as used:
        try:
            model = _after_a_pass(model)
        except (RuntimeError, ValueError):
            # Only now are a function's modules known; they may be elsewhere, or wider.
            moved = _where_the_weights_are(model, used)
            if moved.traits == model.traits:
                raise
            model = _after_a_pass(moved)
    if _outermost([*known, *used]) != known:
        with calls() as again:  # which leaves out those that each pass makes anew
            model = _after_a_pass(model)
        known += [module for module in again if module in used]
    return model.having(parts=tuple(_outermost(known)))


def _after_a_pass(model: PreparedModel) -> PreparedModel:
    few = model.examples[: min(2, model.rows)]
    with private_generators(0x5EED_F00D, model.device):  # a seed that no model sets
        before = generator_states(model.device)
        try:
            outputs = model.at_every_position(few.x, few)
        finally:
            keeps_state = model.isolation.find_state()
        draws = generator_states(model.device) != before
    return model.having(
        n_outputs=outputs.shape[1],
        n_positions=outputs.shape[2] if outputs.ndim == 3 else 1,
        keeps_state=keeps_state,
        draws=draws,
    )


def _where_the_weights_are(model: PreparedModel, modules: Iterable[nn.Module]) -> PreparedModel:
    holder = nn.ModuleList(modules)
    tensors = itertools.chain(holder.parameters(), holder.buffers())
    weight = next((tensor for tensor in tensors if tensor.is_floating_point()), None)
    return model if weight is None else model.having(device=weight.device, dtype=weight.dtype)


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    inner = {child for module in modules for child in module.children()}
    for module in list(inner.difference(modules)):  # such as a ModuleList, which is never called
        inner.update(module.modules())
    return [module for module in dict.fromkeys(modules) if module not in inner]


def probed(model: PreparedModel) -> PreparedModel:
    """Find out how an inspected model has to be run and read."""
    few = model.examples[: model.rows].to(model.device)
    _require_arguments(model, few)
    if len(few) == 1 < model.rows:  # a second row is made from the one sample
        pair = torch.zeros(2, dtype=torch.long, device="cpu")
        few = dataclasses.replace(few[pair], x=torch.cat([few.x, few.x / 2]))
    with private_generators(0, model.device):
        model = _watched(model, few)
        outputs = BatchModel(model, few)
        together = outputs.raw(few.x)
    with private_generators(1, model.device):
        if gap := _gap(together, outputs.raw(few.x), model):
            raise ValueError(
                "the model stays random in eval mode: two passes over the same rows differ by "
                f"{gap:.2g}. Look for F.dropout without training=self.training, for sampling, "
                "or for a state that is kept outside its modules. A Predictor's forward= can "
                "go round it, or set the seed before each pass"
            )

        def alone(row: int) -> Tensor:
            copies = torch.full((min(2, model.rows),), row, device=few.x.device)
            return outputs.raw(few.x[copies], copies)[0]

        apart = torch.stack([alone(0), alone(len(few) - 1)])
        model = model.having(mixes_rows=bool(_gap(together[[0, -1]], apart, model)))
        return model.having(kind=kind_of(BatchModel(model, few), together))


def _watched(model: PreparedModel, few: Batch) -> PreparedModel:
    """Watch the operations of one pass."""
    whole = nn.ModuleList(model.traits.parts)
    precise = WithoutAutocast(model.device)
    with WriteWatcher([*whole.parameters(), *whole.buffers()]) as watcher:
        try:
            with precise:
                answer = model.answer(few.x[:2], few[:2])
        except RuntimeError:  # weights of several precisions need their autocast
            precise.was_on = False
            answer = model.answer(few.x[:2], few[:2])
    return model.having(
        gives_tensors=isinstance(answer, Tensor),
        keeps_state=model.traits.keeps_state or model.isolation.find_state(),
        writes_weights=watcher.may_have_written,
        autocasts=precise.was_on,
    )


def _require_arguments(model: PreparedModel, few: Batch) -> None:
    """Refuse a model that seems to ask where the padding is, and cannot be told."""
    unused = [
        p.name for p in further_parameters(model.predictor) if p.name not in model.traits.extras
    ]
    if was_trained_without_length(model.predictor):
        unused = [name for name in unused if name not in LENGTHS]
    asking = [name for name in unused if re.search(r"(^|_)len|pad|mask", name)]
    is_told = any(re.search(r"(^|_)len|pad|mask", name) for name in model.traits.extras)
    if "mask" in unused and few.mask is not None and _looks_like_padding(few.mask) and not is_told:
        raise ValueError(
            "the samples' `mask` looks like a padding mask, and the model has an argument of that "
            "name. Here `mask` is the ground truth, and never reaches the model. Give the samples "
            "a `length` in its place, and build the model's mask in a Predictor's forward=. If it "
            "is the ground truth, pass Predictor(model, forward=lambda model, x: model(x))"
        )
    if few.valid is not None and asking and not is_told:
        raise ValueError(
            f"the series are padded, and the model's argument {asking[0]} is not given, so it "
            "would read the padding as data. Pass it on with Predictor(model, forward=lambda "
            f"model, x, length: model(x, {asking[0]}=...)). If that argument means something "
            "else, pass forward=lambda model, x: model(x)"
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
