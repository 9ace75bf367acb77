"""The one registry of metrics, for `compare`, the callback and studies."""

import dataclasses
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal, TypeVar, get_args, overload

from torch import Tensor

from xts_torch.batch import Layout
from xts_torch.metrics.explained import Explained, cropped, one_per_sample, private_copy
from xts_torch.predict.outputs import OutputKind
from xts_torch.support.entries import name_of, parse_entries
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.schema import parse, parse_options

Function = TypeVar("Function", bound=Callable[..., Any])
Need = Literal["mask", "decoy_mask", "twin", "model", "method"]
DATA_NEEDS = frozenset(["mask", "decoy_mask", "twin"])
Check = Callable[[Mapping[str, Any], int], None]


@dataclass(frozen=True)
class Declaration:
    """A metric and the facts about it; see `register_metric`."""

    name: str
    function: Callable[..., Any]
    needs: frozenset[str]
    higher_is_better: bool
    bounds: tuple[float, float]
    cropped: bool
    check: Check | None

    @property
    def is_ours(self) -> bool:
        return self.function.__module__.startswith(f"{__package__}.")

    def scale(self, kind: OutputKind) -> dict[str, Any]:
        """Return the direction and the finite ends of the range, as results store them."""
        # Without classes, what is read off the model's output comes in its units.
        in_units = not kind.has_classes and self.needs & {"model", "method"} == {"model"}
        ends = () if in_units else zip(("min", "max"), self.bounds, strict=True)
        finite = {name: end for name, end in ends if math.isfinite(end)}
        return {"higher_is_better": self.higher_is_better, **finite}

    def __reduce__(self) -> tuple[Any, ...]:
        if METRICS.get(self.name) is not self:
            return Declaration, tuple(vars(self).values())
        return _declared_in, (self.function.__module__, self.name)  # for a spawned process


METRICS: dict[str, Declaration] = {}


def _declared_in(module: str, name: str) -> Declaration:
    if name not in METRICS:
        import_module(module)
    return METRICS[name]


@overload
def register_metric(function: Function, /) -> Function: ...
@overload
def register_metric(
    *,
    needs: Collection[str] = (),
    higher_is_better: bool = True,
    name: str | None = None,
    bounds: tuple[float, float] = (-math.inf, math.inf),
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
    bounds: tuple[float, float] = (-math.inf, math.inf),
    cropped: bool = False,
    check: Check | None = None,
) -> Any:
    """Declare a metric from a function `(e: Explained, *, options) -> (N,)`; NaN is undefined.

    Its name then works in lists and study files, with the options checked against their
    annotations.

    Args:
        needs: What a run must have for it: `mask`, `decoy_mask`, `twin` (synthetic data), `model`
            (for `e.score`) or `method` (for `e.explain`).
        name: By default the function's.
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
    def needs(self) -> frozenset[str]:
        fill = self.options.get("perturbation")
        return (
            self.declaration.needs | {"twin"}
            if isinstance(fill, str) and fill == "background"
            else self.declaration.needs
        )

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

        def work(part: Explained) -> Tensor:
            values = declared.function(
                part if declared.is_ours else private_copy(part), **self.options
            )
            return one_per_sample(values, part, declared.name)

        if not declared.cropped:
            return work(e)
        return e._context.batch.per_length(lambda *group: work(cropped(e, *group)))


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
        declared = METRICS[choose("metric", entry, METRICS)]
    elif known := [d for d in METRICS.values() if d.function is entry]:
        declared = known[0]
    else:
        plain = partial(Declaration, name_of(entry), _Plain(entry, Layout()), frozenset(["mask"]))
        return Metric(plain(True, (-math.inf, math.inf), True, None), options)
    metric = Metric(declared, parse_options(declared.function, options))
    metric.fitted(Layout(), 2**62)  # what fits no data is refused now
    return metric
