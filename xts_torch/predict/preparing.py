"""The one way to get a `PreparedModel`, for `compare`, the adapter, the metrics and the audit."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from xts_torch.core.batch import Batch
from xts_torch.core.names import Names
from xts_torch.core.schema import plain
from xts_torch.data.reading import underlying
from xts_torch.predict.isolation import WriteWatcher, full_precision, isolated
from xts_torch.predict.labels import columns_of, model_classes
from xts_torch.predict.options import Options
from xts_torch.predict.predictor import Model, Predictor, as_predictor, estimator_classes
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.probes import N_ROWS, probe
from xts_torch.predict.seeding import private_generators

# By model and kind of input, what an earlier call found out. It saves the passes that test a model.
Memory = dict[Hashable, dict[str, Any]]

_PROBED = ("kind", "keeps_state", "mixes_rows")
_INSPECTED = ("device", "dtype", "differentiable", "rows", "wide_rows")
_SIZES = ("n_outputs", "n_targets", "n_positions")


@contextmanager
def prepared(
    given: Model | None, first: Batch, options: Options, memory: Memory | None = None
) -> Iterator[PreparedModel]:
    """Isolate a model, test it on the `first` samples, and run it in full precision."""
    predictor = as_predictor(_stand_in(first, options) if given is None else given, options.output)
    _require_layout(first, predictor)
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
                memory[key] = _findings(model, first)
            elif model.exists and not known:
                probe(model, first)
            yield model


def _match_classes(model: PreparedModel, names: Names) -> None:
    own = estimator_classes(model.predictor)
    model.columns = columns_of(names.classes, own)
    if names.ranks and (model.exists or not model.kind.has_classes):
        stated = [own[k] for k in model.columns] if model.columns else model.options.class_names
        donors = Names.of(underlying(model.options.donors)[0])
        model.known_classes = model_classes(
            names, donors, plain(stated) or (), model.kind, model.n_targets
        )


def _findings(model: PreparedModel, first: Batch) -> dict[str, Any]:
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


def _require_layout(first: Batch, predictor: Predictor) -> None:
    _, n_channels, n_steps = first.x.shape
    is_stated = first.layout.declared or predictor.data_format == "channels_first"
    if n_channels > n_steps and not is_stated:
        raise ValueError(
            f"the series would be read as {n_channels} channels of {n_steps} step(s). If they are "
            "(steps, channels), pass data_format='channels_last'; if not, 'channels_first'. A "
            "RecordedTSDataset takes that keyword itself"
        )
