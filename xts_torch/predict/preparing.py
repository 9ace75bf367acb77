"""Get a `PreparedModel`, after probing for what would make a score wrong; or its untrained copy."""

import re
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from xts_torch.core.batch import Batch
from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.reading import names_of
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.isolation import WriteWatcher, isolated
from xts_torch.predict.labels import columns_of, model_classes
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.precision import full_precision
from xts_torch.predict.predictor import (
    Model,
    Predictor,
    as_predictor,
    estimator_classes,
    further_parameters,
)
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import private_generators

N_ROWS = 4
# Steps of a backward graph that only move or pick values.
_RESHAPES = re.compile("View|Reshape|Squeeze|Unsqueeze|Select|Slice|ToCopy|Clone|Index|Gather")
# By model and kind of input, what an earlier call found out. It saves the passes that test a model.
Memory = dict[Hashable, dict[str, Any]]

_PROBED = ("kind", "keeps_state", "mixes_rows")
_INSPECTED = ("device", "dtype", "differentiable", "rows", "wide_rows")
_SIZES = ("n_outputs", "n_targets", "n_positions")


def spread_rows(n: int, count: int = N_ROWS) -> list[int]:
    """Return a few of n rows, from first to last. In sorted data, neighbours are too alike."""
    return sorted({k * (n - 1) // max(1, count - 1) for k in range(count)})


def probe(model: PreparedModel, batch: Batch) -> None:
    """Find out how a model has to be run and read; refuse one that cannot be scored."""
    rows = torch.tensor(spread_rows(len(batch), min(N_ROWS, model.rows)), device="cpu")
    few = batch[rows].to(model.device)
    _require_arguments(model, few)
    _require_kind(model, few)
    # With one sample, a second row is made from it.
    pair = torch.zeros(2, dtype=torch.long, device="cpu")
    few = few if len(few) > 1 or model.rows < 2 else replace(few[pair], x=_and_half(few.x))
    outputs = BatchModel(model, few)

    def alone(row: int) -> Tensor:
        copies = torch.full((min(2, model.rows),), row, device=few.x.device)
        return outputs.raw(few.x[copies], copies)[0]

    with private_generators(0, model.device):
        together = outputs.raw(few.x)
        if _gap(together, outputs.raw(few.x), model):
            model.keeps_state = True  # if that is the cause, it is also the cure
            if gap := _gap(together := outputs.raw(few.x), outputs.raw(few.x), model):
                raise ValueError(
                    "the model stays random in eval mode: two passes over the same rows differ by "
                    f"{gap:.2g}. Look for F.dropout without training=self.training, for sampling, "
                    "or for a state that one pass leaves to the next. A Predictor's forward= can "
                    "go round it, or set the seed before each pass"
                )
        apart = torch.stack([alone(0), alone(len(few) - 1)])
        model.mixes_rows = bool(_gap(together[[0, -1]], apart, model))
        if model.kind.name in ("logits", "per_step") and _are_probabilities(outputs, together):
            if model.kind.has_positions:
                raise ValueError(
                    "output='per_step' expects logits, and the model returns probabilities. Leave "
                    "out its last sigmoid or softmax, or undo that in a Predictor's forward="
                )
            model.kind = output_kind("probabilities")


def _and_half(x: Tensor) -> Tensor:
    return torch.cat([x, x / 2])


def _require_kind(model: PreparedModel, few: Batch) -> None:
    """Refuse to guess whether an output as long as the series holds classes or steps."""
    is_stated = model.predictor.declared or model.options.output or few.y is not None
    if model.kind.has_classes and model.n_outputs == few.x.shape[-1] > 2 and not is_stated:
        raise ValueError(
            f"the model has {model.n_outputs} outputs, which is also the number of steps. Pass "
            "output='per_step' if it labels each step, or output='logits' if they are classes"
        )


def _require_arguments(model: PreparedModel, few: Batch) -> None:
    """Refuse a model that seems to ask where the padding is, and cannot be told."""
    unused = [p.name for p in further_parameters(model.predictor) if p.name not in model.extras]
    asking = [name for name in unused if re.search(r"(^|_)len|pad|mask", name)]
    is_told = any(re.search(r"(^|_)len|pad|mask", name) for name in model.extras)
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


def _are_probabilities(outputs: BatchModel, out: Tensor) -> bool:
    def in_range(values: Tensor) -> bool:
        return bool(((values >= 0) & (values <= 1)).all())

    if not in_range(out) or estimator_classes(outputs.model.predictor):
        return False
    if out.shape[1] > 1 and (out.sum(1) - 1).abs().max() < 1e-5:
        return True
    # An untrained network's logits lie in [0, 1] by chance too, so the range is not enough.
    x = outputs.batch.x
    with outputs.model.isolation.gradients():
        step: Any = outputs.raw(x.clone().requires_grad_()).grad_fn
    while step is not None and _RESHAPES.match(step.name()):
        step = step.next_functions[0][0]
    if step is not None and step.name().startswith(("Sigmoid", "Softmax")):
        return True
    try:
        far = torch.cat([outputs.raw(x * scale) for scale in (1e4, -1e4)])
    except Exception:  # a model may refuse series that nobody gave it
        return False
    is_saturated = ((far - 0.5).abs() > 0.4999).any() & (out > 0).all()
    return in_range(far) and bool(is_saturated & (torch.cat([out, far]).max() > 0.01))


@contextmanager
def prepared(
    given: Model | None, first: Batch, options: Options, memory: Memory | None = None
) -> Iterator[PreparedModel]:
    """Isolate a model, test it on the `first` samples, and run it in full precision."""
    predictor = as_predictor(_stand_in(first, options) if given is None else given, options.output)
    if predictor.data_format != "channels_first":
        first.layout.require_plausible(*first.x.shape[1:])
    key = memory is not None and _situation(predictor.model, first)
    known = dict((memory or {}).get(key, {}))
    device = options.device and torch.empty(0, device=options.device).device  # with its index
    with isolated(device or None, copy_weights=known.pop("writes", True)) as isolation:
        model = PreparedModel(predictor, isolation, first, options)
        model.exists = given is not None
        vars(model).update(known)
        if "rows" in known:
            isolation.adopt(predictor.model)
            model.parts = [predictor.model]
        else:  # a function may call other modules than it did last time
            with private_generators(0, model.device):
                model.inspect(first)
        _match_classes(model, first.names)
        model.view = options.view.fitted(model.kind, model.n_positions)
        with full_precision(model.device, options.seed):
            if memory is not None and not known:
                memory[key] = _to_remember(model, first)
            elif model.exists and not known:
                probe(model, first)
            yield model


def _match_classes(model: PreparedModel, names: Names) -> None:
    own = estimator_classes(model.predictor)
    model.columns = columns_of(names.classes, own)
    if names.ranks and (model.exists or not model.kind.has_classes):
        stated = [own[k] for k in model.columns] if model.columns else model.options.class_names
        donors = names_of(model.options.donors)
        model.known_classes = model_classes(
            names, donors, plain(stated) or (), model.kind, model.n_targets
        )


def _to_remember(model: PreparedModel, first: Batch) -> dict[str, Any]:
    """Probe a model. Unless a pass `writes` to its weights, later calls need no copy of them."""
    whole = nn.ModuleList(model.parts)
    with WriteWatcher([*whole.parameters(), *whole.buffers()]) as watcher:
        probe(model, first)
    if model.parts != [model.predictor.model]:
        return {name: getattr(model, name) for name in _PROBED}
    found = {name: getattr(model, name) for name in (*_PROBED, *_INSPECTED, *_SIZES)}
    return found | {"writes": watcher.may_have_written}


def _situation(model: Any, first: Batch) -> Hashable:
    """Return what changes with the input, and when a model is replaced, hooked, moved or cast."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    parts = tuple(
        (
            id(module),
            *module._forward_hooks,
            *module._forward_pre_hooks,
            *(
                (p.shape, p.dtype, p.device)
                for _, p in module._parameters.items()
                if p is not None and not is_lazy(p)
            ),
        )
        for module in modules
    )
    x, n_rows, is_padded = first.x, min(len(first), N_ROWS), first.valid is not None
    return id(model), parts, x.shape[1:], x.dtype, x.device, n_rows, is_padded, first.layout


def _stand_in(first: Batch, options: Options) -> Predictor:
    """Return a model of zeros. The labels or the masks tell how many horizons or steps it has."""
    columns = ((first.y, 2), (first.mask, 4))
    counts = [c.shape[1] for c, ndim in columns if c is not None and c.ndim == ndim]
    width = max(counts, default=1) if options.output == "forecast" else 1
    return Predictor(
        lambda x: 0 * x[:, 0] if options.output == "per_step" else x.new_zeros(len(x), width),
        data_format="channels_first",
    )
