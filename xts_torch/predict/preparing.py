"""Inspect and probe a model once, and not again in every call of an adapter."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.nn.parameter import is_lazy

from xts_torch.batch import Batch, Layout
from xts_torch.predict.isolation import WriteWatcher, full_precision, isolated
from xts_torch.predict.predictor import Predictor
from xts_torch.predict.prepared import PreparedModel, prepare_model
from xts_torch.predict.probes import N_ROWS, probe
from xts_torch.support.validity import WarningRecord, collect_warnings, warn

_LEARNED = (
    "device",
    "dtype",
    "n_outputs",
    "n_targets",
    "n_positions",
    "differentiable",
    "rows",
    "wide_rows",
    "may_draw",
)


@dataclass(frozen=True)
class _Findings:
    """What the first call found out.

    Attributes:
        learned: The runner's fields. A function has none, since it may call other modules next
            time.
        writes: Whether a pass may change the model's weights, so that they need a copy.
    """

    learned: dict[str, Any]
    keeps_state: bool
    writes: bool
    warnings: list[WarningRecord]


class Remembered:
    """The findings about one model, for each kind of input."""

    def __init__(self) -> None:
        self._model: Hashable = None
        self._findings: dict[Hashable, _Findings] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Remembered, ()  # a copy has another model

    @contextmanager
    def prepare(
        self, predictor: Predictor, layout: Layout, batch: Batch, seed: int, batch_size: int | None
    ) -> Iterator[PreparedModel]:
        """Do as `prepare_model` and `probe`. The warnings of the first call are repeated."""
        if (identity := _identity(predictor.model)) != self._model:
            self._model, self._findings = identity, {}
        x = batch.x
        key = (x.shape[1:], min(len(x), N_ROWS), x.dtype, x.device, batch.valid is None, layout)
        known = self._findings.get(key)
        for warning in known.warnings if known else ():
            warn(**vars(warning))
        if known and known.learned:
            with isolated(None, copy_weights=known.writes) as isolation:
                isolation.adopt(predictor.model)
                model = PreparedModel(predictor, isolation, layout, batch)
                vars(model).update(
                    known.learned, parts=[predictor.model], keeps_state=known.keeps_state
                )
                with full_precision(model.device, seed):
                    yield model
            return
        with collect_warnings() as found:
            before = set(found)
            with prepare_model(predictor, layout, batch, seed, batch_size) as model:
                if known:
                    model.keeps_state = known.keeps_state
                else:
                    whole = nn.ModuleList(model.parts)
                    with WriteWatcher([*whole.parameters(), *whole.buffers()]) as watcher:
                        probe(model, batch)
                    is_plain = model.parts == [predictor.model]
                    self._findings[key] = _Findings(
                        {name: getattr(model, name) for name in _LEARNED if is_plain},
                        model.keeps_state,
                        watcher.may_have_written,
                        [warning for k, warning in found.items() if k not in before],
                    )
                yield model


def _identity(model: Any) -> Hashable:
    """Return what changes when a model is replaced, rebuilt, hooked, moved or cast."""
    if not isinstance(model, nn.Module):
        return id(model)
    return tuple(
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
        for module in model.modules()
    )
