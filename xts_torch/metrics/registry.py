"""The one registry of metrics, for `compare`, the callback and studies."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal, TypeVar, get_args, overload

from torch import Tensor

from xts_torch.batch import Layout
from xts_torch.fills import is_named
from xts_torch.metrics.explained import Explained, per_donor, per_length, private_copy
from xts_torch.predict.outputs import OutputKind
from xts_torch.support.devices import send
from xts_torch.support.entries import name_of, parse_entries
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.schema import parse, parse_options
from xts_torch.support.tensors import as_float, as_tensor

Function = TypeVar("Function", bound=Callable[..., Any])
Need = Literal["mask", "decoy_mask", "twin", "model", "method", "donors"]
DATA_NEEDS = frozenset(["mask", "decoy_mask", "twin"])
Check = Callable[[Mapping[str, Any], int], None]
Bounds = tuple[float, float]

FILL_NEEDS = {"background": "twin", "donor": "donors"}
UNBOUNDED = (-math.inf, math.inf)


@dataclass(frozen=True)
class Declaration:
    """A function `(e, *, options) -> (N,)` and the facts about it; see `register_metric`.

    Attributes:
        normalised_bounds: The range under the option `normalize`, if it has one.
        fill: The fill that its name stands for, if any.
    """

    name: str
    function: Callable[..., Any]
    needs: frozenset[str] = frozenset()
    higher_is_better: bool = True
    bounds: Bounds = UNBOUNDED
    cropped: bool = True
    check: Check | None = None
    normalised_bounds: Bounds | None = None
    fill: str | None = None

    @property
    def is_ours(self) -> bool:
        return self.function.__module__.startswith(f"{__package__}.")

    @property
    def perturbs(self) -> bool:
        """Whether its values are read off the model's output for changed series."""
        return self.needs & {"model", "method"} == {"model"}

    def __reduce__(self) -> tuple[Any, ...]:
        if METRICS.get(self.name, EXPORTED.get(self.name)) is not self:
            return Declaration, tuple(vars(self).values())
        return _declared_in, (self.function.__module__, self.name)  # for a spawned process


METRICS: dict[str, Declaration] = {}
# The names of our public functions, and of later metrics. A user's program may have taken such a
# name already, so their metric wins.
EXPORTED: dict[str, Declaration] = {}


def find_metric(name: object) -> Declaration:
    """Return the metric of that name, in any letter case."""
    known = EXPORTED | METRICS
    return known[choose("metric", name, known)]


def _declared_in(module: str, name: str) -> Declaration:
    if name not in METRICS:
        import_module(module)
    return find_metric(name)


@overload
def register_metric(function: Function, /) -> Function: ...
@overload
def register_metric(
    *,
    needs: Collection[str] = (),
    higher_is_better: bool = True,
    name: str | None = None,
    bounds: Bounds = UNBOUNDED,
    cropped: bool = False,
    check: Check | None = None,
) -> Callable[[Function], Function]: ...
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
        function: The metric, when this is used as a decorator without parentheses.
        needs: What a run must have for it: `mask`, `decoy_mask`, `twin` (synthetic data), `model`
            (for `e.score`), `method` (for `e.explain`) or `donors` (for the fill `donor`; the
            metric then runs once for each donor, and its values are averaged).
        higher_is_better: Which way leaderboards sort.
        name: Its name in lists; by default the function's.
        bounds: The range of its values, which intervals keep to.
        cropped: Hand it series of one length at a time, without padding, so that it need not
            read `e.valid`.
        check: `check(options, n_points)` raises `DefinitionError` for options that cannot work on
            samples of so many points. It runs before any work.

    Returns:
        The function, unchanged; or, without `function`, the decorator.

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
        label = name or function.__name__
        # The same module may declare a name again, as a notebook cell does when it is rerun.
        if (
            label in METRICS
            and (owner := METRICS[label].function.__module__) != function.__module__
        ):
            raise DefinitionError(f"{owner} has a metric {label!r} already; choose a new name")
        METRICS[label] = Declaration(label, function, wants, direction, bounds, cropped, check)
        return function

    return declare if function is None else declare(function)


@dataclass(frozen=True)
class Metric:
    """A declared metric with its options."""

    declaration: Declaration
    options: Mapping[str, Any]

    @property
    def settings(self) -> dict[str, Any]:
        return {"metric": self.declaration.name, **self.options}

    @property
    def fill(self) -> Any:
        """What a built-in metric puts in the place of points, if it replaces any."""
        return (
            self.options.get("perturbation", self.declaration.fill)
            if self.declaration.is_ours
            else None
        )

    @property
    def needs(self) -> frozenset[str]:
        fill = self.options.get("perturbation")
        by_fill = {need for name, need in FILL_NEEDS.items() if is_named(fill, name)}
        return self.declaration.needs | by_fill

    @property
    def reads_mask(self) -> bool:
        """Whether it needs the masks, or takes its number of points from their size."""
        by_mask = self.options.get("n_points", 0) is None and self.options.get("fraction") is None
        return "mask" in self.needs or by_mask

    def scale(self, kind: OutputKind) -> dict[str, Any]:
        """Return the direction and the finite ends of the range, as results store them."""
        declared = self.declaration
        bounds = (self.options.get("normalize") and declared.normalised_bounds) or declared.bounds
        if declared.perturbs and not kind.has_classes:  # it comes in the output's units
            bounds = UNBOUNDED
        ends = {k: end for k, end in zip(("min", "max"), bounds, strict=True) if math.isfinite(end)}
        return {"higher_is_better": declared.higher_is_better, **ends}

    def fitted(self, layout: Layout, n_points: int) -> "Metric":
        """Check the options against the data, and tell a plain function the data's layout."""
        declared = self.declaration
        if declared.check:
            declared.check(self.options, n_points)
        if declared.is_ours and "perturbation" in self.options:
            fill = layout.standard_fill(self.options["perturbation"])
            return Metric(declared, {**self.options, "perturbation": fill})
        if not isinstance(declared.function, _Plain):
            return self
        function = dataclasses.replace(declared.function, layout=layout)
        return Metric(dataclasses.replace(declared, function=function), self.options)

    def score(self, e: Explained) -> Tensor:
        """Return one value per sample."""
        declared = self.declaration
        function = declared.function

        def work(part: Explained) -> Tensor:
            given = part if declared.is_ours else private_copy(part)
            scores = as_tensor(function(given, **self.options))
            if scores.shape != (len(part.x),):
                raise ValueError(
                    f"the metric {declared.name} must return one value per sample, "
                    f"({len(part.x)},), got {tuple(scores.shape)}"
                )
            return send(as_float(scores), e.x.device)

        whole = partial(per_length, metric=work) if declared.cropped else work
        return per_donor(e, whole) if "donors" in self.needs else whole(e)


@dataclass(frozen=True)
class _Plain:
    """A user's function `(attributions, mask)`, which gets both in the data's layout."""

    function: Callable[..., Any]
    layout: Layout

    def __call__(self, e: Explained, /, **options: Any) -> Any:
        assert e.mask is not None
        maps, mask = (self.layout.from_standard(s).clone() for s in (e.attributions, e.mask))
        return self.function(maps, mask, **options)


def parse_metrics(entries: object) -> dict[str, Metric]:
    """Validate a list of metrics."""
    return parse_entries(entries, "metric", _build)


def _build(entry: Any, options: dict[str, Any]) -> Metric:
    if not callable(entry):
        declared = find_metric(entry)
    elif known := [d for d in METRICS.values() if d.function is entry]:
        declared = known[0]
    else:
        function, bound = entry, {}
        if isinstance(entry, partial) and not entry.args:
            function, bound = entry.func, entry.keywords
        ours: Declaration | None = getattr(function, "xts_declaration", None)
        # With `average` the function is called as it is, and so takes all of its keywords.
        if ours is None or ("average" in bound | options and _takes_mask_alone(function)):
            return Metric(_declare_plain(entry, ours), options)
        declared, options = ours, {k: v for k, v in (bound | options).items() if k != "average"}
    metric = Metric(declared, parse_options(declared.function, options))
    metric.fitted(Layout(), 2**62)  # what fits no data is refused now
    return metric


def _takes_mask_alone(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is not p.KEYWORD_ONLY] == ["attributions", "mask"]


def _declare_plain(function: Callable[..., Any], ours: Declaration | None) -> Declaration:
    """Declare a function `(attributions, mask)`. One of ours keeps its direction."""
    direction = ours is None or ours.higher_is_better
    return Declaration(
        name_of(function), _Plain(function, Layout()), frozenset(["mask"]), direction
    )
