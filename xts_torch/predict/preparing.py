"""Get a `PreparedModel`: isolated, probed, and matched with the data's labels."""

import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from xts_torch.core.batch import Batch
from xts_torch.core.schema import plain
from xts_torch.core.tensors import HOST
from xts_torch.data.reading import names_of, read, runs_of_one_shape
from xts_torch.predict.isolation import isolated
from xts_torch.predict.labels import Labelling, columns_of, model_classes
from xts_torch.predict.options import Options
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.precision import full_precision
from xts_torch.predict.predictor import (
    LENGTHS,
    Model,
    Predictor,
    as_predictor,
    estimator_classes,
    precision_for,
    wanted_extras,
    was_trained_without_length,
)
from xts_torch.predict.prepared import GradientVerdict, Notes, PreparedModel
from xts_torch.predict.probing import inspected, probed
from xts_torch.predict.randomness import private_generators
from xts_torch.predict.traits import Traits

N_ROWS = 4
_PROBED = ("kind", "gives_tensors", "writes_weights", "autocasts", "mixes_rows")


class Known(NamedTuple):
    """What an earlier call found out."""

    traits: Traits
    gradient: list[GradientVerdict]


Memory = dict[Hashable, Known]  # by model and kind of input; it saves the passes that test a model


def spread_rows(n: int, count: int = N_ROWS) -> list[int]:
    """Return a few of n rows, from first to last. In sorted data, neighbours are too alike."""
    return sorted({k * (n - 1) // max(1, count - 1) for k in range(count)})


@contextmanager
def prepared(
    given: Model | None, first: Batch, options: Options, memory: Memory | None = None
) -> Iterator[PreparedModel]:
    """Isolate a model, test it on the `first` samples, and run it in full precision."""
    predictor = as_predictor(_stand_in(first, options) if given is None else given, options.output)
    if predictor.data_format != "channels_first":
        first.layout.require_plausible(*first.x.shape[1:])
    modules = list(predictor.model.modules()) if isinstance(predictor.model, nn.Module) else []
    key = None if memory is None else _situation(predictor.model, modules, first)
    known = (memory or {}).get(key)
    is_harmless = known is not None and _is_harmless(known.traits, predictor)
    device = torch.empty(0, device=options.device).device if options.device else None  # with index
    if len(first) > N_ROWS:
        first = first[torch.tensor(spread_rows(len(first)), device="cpu")]
    with isolated(device, is_harmless and not device) as isolation:
        traits = known.traits if known and is_harmless else _assumed(predictor, first, device)
        notes = Notes(known.gradient if known else [])
        model = PreparedModel(
            predictor, isolation, options, first, traits, options.view, notes=notes
        )
        if is_harmless:
            isolation.adopt(predictor.model, modules)
        else:  # a function may call other modules than it did last time
            model = inspected(model)
        # Seeding takes as long as a pass, and a method that draws does it for itself.
        seeded = nullcontext() if is_harmless else private_generators(options.seed, model.device)
        with full_precision(model.device), seeded:
            if known and not is_harmless:
                model = model.having(**{k: getattr(known.traits, k) for k in _PROBED})
            elif given is not None and not known:
                model = probed(model)
            if memory is not None:
                memory[key] = Known(model.traits, notes.gradient)
            yield dataclasses.replace(
                model,
                view=options.view.fitted(model.kind, model.traits.n_positions),
                labelling=_labelling(model, exists=given is not None),
                exists=given is not None,
            )


def _assumed(predictor: Predictor, first: Batch, device: torch.device | None) -> Traits:
    """Return what is known of a model before its first pass."""
    names = wanted_extras(predictor, first.extras)
    is_untold = bool(names) and was_trained_without_length(predictor)
    extras = tuple(name for name in names if not (is_untold and name in LENGTHS))
    return Traits(output_kind(predictor.output), device or first.x.device, extras)


def _is_harmless(traits: Traits, predictor: Predictor) -> bool:
    """Tell whether a model is one module, in which a pass leaves no trace."""
    return traits.parts == (predictor.model,) and not (traits.keeps_state or traits.writes_weights)


def _labelling(model: PreparedModel, exists: bool) -> Labelling:
    names = model.names
    own = estimator_classes(model.predictor)
    columns = columns_of(names.classes, own)
    listed = [plain(own[k]) for k in columns or range(len(own))]
    if not names.ranks or (model.kind.has_classes and not exists):
        return Labelling(None, columns, listed)
    stated = listed if columns else plain(model.options.class_names) or ()
    donors = names_of(model.options.donors)
    classes = model_classes(names, donors, stated, listed, model.kind, model.n_targets)
    return Labelling(classes, columns, listed)


def _situation(model: Any, modules: Sequence[nn.Module], first: Batch) -> Hashable:
    """Return what changes with the input, and when a model is replaced, hooked, moved or cast."""
    parts: list[Any] = []
    for module in modules:
        parts += id(module), *module._forward_hooks, *module._forward_pre_hooks
        parts.append(vars(module).get("trained_without_length"))
        for _, weight in module._parameters.items():
            if weight is not None and not is_lazy(weight):
                parts += weight.shape, weight.dtype, weight.device
    x = first.x
    inputs = x.shape[1:], x.dtype, x.device, min(len(first), N_ROWS), first.valid is not None
    return id(model), tuple(parts), inputs, first.layout


def _stand_in(first: Batch, options: Options) -> Predictor:
    """Return a model of zeros. The labels or the masks tell how many horizons or steps it has."""
    columns = ((first.y, 2), (first.mask, 4))
    counts = [c.shape[1] for c, ndim in columns if c is not None and c.ndim == ndim]
    width = max(counts, default=1) if options.output == "forecast" else 1
    return Predictor(
        lambda x: 0 * x[:, 0] if options.output == "per_step" else x.new_zeros(len(x), width),
        data_format="channels_first",
    )


def first_samples(data: Any, model: Model, options: Options) -> Batch:
    """Read the few samples on which a model is tested."""
    wanted = ("y", *precision_for(model))
    with private_generators(options.seed, HOST):  # a user's dataset may draw from them
        runs = runs_of_one_shape(data, spread_rows(len(data)))
        batches = [read(data, run, options.data_format, wanted) for run in runs]
    return max(batches, key=lambda batch: batch.x.shape[-1])
