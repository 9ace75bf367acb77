"""Users' own metrics, and the entries of a list of metrics."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, TypeVar, get_args

from torch import Tensor

from xts_torch.core.batch import Layout
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.fills import is_named
from xts_torch.core.schema import name_of, parse, parse_entries
from xts_torch.core.tensors import as_float, as_tensor, send
from xts_torch.metrics.explained import Explained, per_length, private_copy, with_donors
from xts_torch.metrics.table import BY_FUNCTION, METRICS, UNBOUNDED, Bounds, Check, Declaration
from xts_torch.predict.outputs import OutputKind

Function = TypeVar("Function", bound=Callable[..., Any])
Need = Literal["mask", "decoy_mask", "twin", "model", "method", "donors"]
DATA_NEEDS = frozenset(["mask", "decoy_mask", "twin"])
FILL_NEEDS = {"background": "twin", "donor": "donors", "typical": "donors"}


def register_metric(
    function: Callable[..., Any] | None = None,
    /,
    *,
    needs: Collection[str] = (),
    higher_is_better: bool = True,
    name: str | None = None,
    bounds: Bounds = UNBOUNDED,
    cropped: bool = False,
    check: Check | None = None,
) -> Any:
    """Declare a metric from a function `(e: Explained, *, options) -> (N,)`; NaN is undefined.

    Its name then works in lists and study files, with the options checked against their
    annotations.

    Args:
        needs: What a run must have for it: `mask`, `decoy_mask`, `twin` (synthetic data), `model`
            (for `e.score`), `method` (for `e.explain`) or `donors` (for the fill `donor`; the
            metric then runs once for each donor, and its values are averaged).
        name: Its name in lists; by default the function's.
        bounds: The range of its values, which intervals keep to.
        cropped: Hand it series of one length at a time, without padding, so that it need not
            read `e.valid`.
        check: `check(options, n_points)` raises `DefinitionError` for options that cannot work on
            samples of so many points. It runs before any work.

    Examples:
        >>> @register_metric(needs=("mask",), higher_is_better=False)
        ... def missed(e: Explained, *, below: float = 0.01):
        ...     return ((e.attributions < below) & e.mask).sum((1, 2))
    """
    with located("needs"):
        listed = [needs] if isinstance(needs, str) else needs
        wants = frozenset(choose("need", need, get_args(Need)) for need in listed)
    direction = parse(bool, higher_is_better, "higher_is_better")

    def declare(function: Function) -> Function:
        label = _own_name(name or function.__name__)
        # The same module may declare a name again, as a notebook cell does when it is rerun.
        owner = METRICS[label].function.__module__ if label in METRICS else function.__module__
        if owner != function.__module__:
            raise DefinitionError(f"{owner} has a metric {label!r} already; choose a new name")
        facts = wants, bounds, direction, cropped, check
        METRICS[label] = Declaration(function, function, *facts, is_ours=False)
        return function

    return declare if function is None else declare(function)


@dataclass(frozen=True)
class Metric:
    """A declared metric with its options."""

    name: str
    declaration: Declaration
    options: Mapping[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {"metric": self.name, **self.options}

    @property
    def fill(self) -> Any:
        """What a built-in metric puts in the place of points, if it replaces any."""
        return self.options.get("perturbation") if self.declaration.is_ours else None

    @property
    def needs(self) -> frozenset[str]:
        fill = self.options.get("perturbation")
        by_fill = {need for name, need in FILL_NEEDS.items() if is_named(fill, name)}
        return self.declaration.needs | by_fill

    def scale(self, kind: OutputKind) -> dict[str, Any]:
        """Return the direction and the finite ends of the range, as results store them."""
        declared = self.declaration
        normalize = (declared.defaults | dict(self.options)).get("normalize")
        bounds = (normalize and declared.normalised_bounds) or declared.bounds
        if declared.perturbs and not kind.has_classes:  # it comes in the output's units
            bounds = UNBOUNDED
        ends = {k: end for k, end in zip(("min", "max"), bounds, strict=True) if math.isfinite(end)}
        return {"higher_is_better": declared.higher_is_better, **ends}

    def fitted(self, layout: Layout, n_points: int) -> "Metric":
        """Check the options against the data, and tell a plain function the data's layout."""
        declared = self.declaration
        if declared.check:
            declared.check(self.options, n_points)
        if self.fill is not None:
            options = {**self.options, "perturbation": layout.standard_fill(self.fill)}
            return Metric(self.name, declared, options)
        if declared.formula is _plain:
            formula = partial(_plain, declared.function, layout)
            return Metric(self.name, dataclasses.replace(declared, formula=formula), self.options)
        return self

    def score(self, e: Explained) -> Tensor:
        """Return one value per sample."""
        declared = self.declaration

        def work(part: Explained) -> Tensor:
            given = part if declared.is_ours else private_copy(part)
            scores = as_tensor(declared.formula(given, **self.options))
            if scores.shape != (len(part.x),):
                raise ValueError(
                    f"the metric {self.name} must return one value per sample, "
                    f"({len(part.x)},), got {tuple(scores.shape)}"
                )
            return send(as_float(scores), e.x.device)

        whole = partial(per_length, metric=work) if declared.cropped else work
        each = declared.each_donor and not is_named(self.fill, "typical")
        return with_donors(e, whole, each) if "donors" in self.needs else whole(e)


def _plain(function: Callable[..., Any], layout: Layout, e: Explained, /, **options: Any) -> Any:
    """Call a user's function `(attributions, mask)`, which gets both in the data's layout."""
    assert e.mask is not None
    return function(*(layout.from_standard(s).clone() for s in (e.attributions, e.mask)), **options)


def _own_name(name: str) -> str:
    """Refuse a name of ours for a user's metric: tables and reports would describe ours."""
    if (known := METRICS.get(BY_FUNCTION.get(name.casefold(), name.casefold()))) and known.is_ours:
        raise DefinitionError(f"xts_torch has a metric {name!r} already; choose a new name")
    return name


def parse_metrics(entries: object) -> dict[str, Metric]:
    """Validate a list of metrics."""
    metrics = parse_entries(entries, "metric", _build)
    for label, metric in metrics.items():
        if not metric.declaration.is_ours:
            with located("metrics", label):
                _own_name(label)
    return metrics


def _build(entry: Any, options: dict[str, Any]) -> Metric:
    function, bound = entry, {}
    if isinstance(entry, partial) and not entry.args:
        function, bound = entry.func, entry.keywords
    if not callable(entry):
        name = choose("metric", BY_FUNCTION.get(str(entry).casefold(), entry), METRICS)
    elif not (name := next((k for k, d in METRICS.items() if d.function is function), "")):
        plain = Declaration(entry, _plain, frozenset(["mask"]), is_ours=False)
        return Metric(_own_name(name_of(entry)), plain, options)
    declared = METRICS[name]
    # In a list, ours always give one score for each sample.
    given = {k: v for k, v in (bound | options).items() if k != "average" or not declared.is_ours}
    metric = Metric(name, declared, declared.parse_options(given))
    metric.fitted(Layout(), 2**62)  # what fits no data is refused now
    return metric
