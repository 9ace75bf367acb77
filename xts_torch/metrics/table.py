"""The one table of metric names, for `compare`, the callback and studies."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, get_args

from torch import Tensor

from xts_torch.fills import FILLS
from xts_torch.metrics import formulas
from xts_torch.metrics.degradation import Fraction, PerturbationOptions, budget, degradation_score
from xts_torch.metrics.scoring import Formula, Scope, as_rows, score_rows
from xts_torch.support.entries import name_of, parse_entries
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.inputs import as_float
from xts_torch.support.layout import Layout, as_tensor
from xts_torch.support.network import Model
from xts_torch.support.schema import Count, Index, parse_options


def _on_unit_range(formula: Formula, maps: formulas.Maps) -> Tensor:
    return formula(maps.in_unit_range())


# Name -> formula, and the options that the name fixes.
_LOCALISATION: dict[str, tuple[Callable[..., Tensor], dict[str, Any]]] = {
    "auc_pr": (formulas.auc_pr, {}),
    "auc_pr_norm": (formulas.auc_pr, {"normalize": True}),
    "average_precision": (formulas.average_precision, {}),
    "auc_roc": (formulas.auc_roc, {}),
    "auc_roc_norm": (formulas.auc_roc, {"normalize": True}),
    "rma": (formulas.rma, {}),
    "rra": (formulas.rra, {}),
    "pointing_game": (formulas.pointing_game, {}),
    "nac": (formulas.nac, {}),
    "mae": (partial(_on_unit_range, formulas.mae), {}),
    "mse": (partial(_on_unit_range, formulas.mse), {}),
}
METRIC_NAMES = (*_LOCALISATION, *(f"ds_{fill}" for fill in FILLS))


@dataclass
class Explained:
    """One batch under one method. Tensors have the user's layout."""

    model: Model
    x: Tensor
    attributions: Tensor
    mask: Tensor | None
    twin: Callable[[], Tensor] | None
    layout: Layout
    context: PerturbationOptions
    _rows: dict[str, formulas.Maps] = field(default_factory=dict)

    def rows(self, scope: str) -> formulas.Maps:
        """Return the maps for `scope`, made once so that one sort serves all rank metrics."""
        assert self.mask is not None
        if scope not in self._rows:
            maps, mask = map(self.layout.to_standard, (self.attributions, self.mask))
            self._rows[scope] = as_rows(maps, mask, scope)
        return self._rows[scope]


@dataclass(frozen=True)
class Metric:
    """A metric with its options; `score` gives one value per sample."""

    score: Callable[[Explained], Tensor]
    settings: dict[str, Any]
    needs_mask: bool = True


def parse_metrics(entries: object) -> dict[str, Metric]:
    """Validate a list of metrics."""
    return parse_entries(entries, "metric", _build)


def _build(entry: Any, options: dict[str, Any]) -> Metric:
    if callable(entry):
        return Metric(partial(_own, entry, options), {"metric": name_of(entry), **options})
    name = choose("metric", entry, METRIC_NAMES)
    if name not in _LOCALISATION:
        options = parse_options(_degradation, options)
        budget(options["n_points"], options["fraction"], sys.maxsize)
        fill = name.removeprefix("ds_")
        return Metric(partial(_degradation, fill, **options), {"metric": name, **options}, False)
    formula, fixed = _LOCALISATION[name]
    options = {str(key).casefold(): value for key, value in options.items()}
    with located("scope"):
        scope = choose("scope", options.pop("scope", "sample"), get_args(Scope))
    options = parse_options(formula, fixed | options)
    if any(options[key] != value for key, value in fixed.items()):
        raise DefinitionError(f"{name} is always normalised", ("normalize",))
    settings = {"metric": name, "scope": scope, **options}
    return Metric(partial(_localise, partial(formula, **options), scope), settings)


def _localise(formula: Callable[..., Tensor], scope: str, batch: Explained) -> Tensor:
    return score_rows(formula, batch.rows(scope)).view(len(batch.x), -1).nanmean(1)


def _degradation(
    fill: str,
    batch: Explained,
    *,
    n_points: Index | None = None,
    fraction: Fraction | None = None,
    step_size: Count = 1,
) -> Tensor:
    options = batch.context.copy()
    options["perturbation"] = batch.twin() if fill == "background" and batch.twin else fill
    options.update({"n_points": n_points, "fraction": fraction, "step_size": step_size})
    return degradation_score(
        batch.model, batch.x, batch.attributions, batch.mask, average="per_sample", **options
    )


def _own(function: Callable[..., Any], options: Mapping[str, Any], batch: Explained) -> Tensor:
    assert batch.mask is not None
    scores = as_tensor(function(batch.attributions.clone(), batch.mask.clone(), **options))
    if scores.shape != (len(batch.x),):
        raise ValueError(
            f"the metric {name_of(function)} must return one value per sample, ({len(batch.x)},), "
            f"got {tuple(scores.shape)}. The library's functions do so with average='per_sample'"
        )
    return as_float(scores)
