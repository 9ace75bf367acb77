"""The one table of metrics, with users' own, and the entries of a list of metrics."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any, Literal, TypeVar, get_args

from torch import Tensor

from xts_torch.core.batch import Layout
from xts_torch.core.errors import DefinitionError, choose, located
from xts_torch.core.fills import FILLS, is_named
from xts_torch.core.schema import EntryReader, any_case, known_keys, name_of, parse, parse_options
from xts_torch.core.tensors import as_float, as_tensor, send
from xts_torch.metrics import localisation, perturbation, properties
from xts_torch.metrics.explained import (
    Explained,
    ModelOptions,
    check_budget,
    per_length,
    private_copy,
    with_donors,
)
from xts_torch.metrics.maps import MaskOptions, Scope
from xts_torch.predict.outputs import OutputKind

Check = Callable[[Mapping[str, Any], int], None]
Bounds = tuple[float, float]

UNBOUNDED = (-math.inf, math.inf)
_POSITIVE = (0, math.inf)
_SIGNED = (-1, 1)
_UP_TO_ONE = (-math.inf, 1)
Function = TypeVar("Function", bound=Callable[..., Any])
Need = Literal["mask", "decoy_mask", "twin", "model", "method", "donors"]
DATA_NEEDS = frozenset(["mask", "decoy_mask", "twin"])
_SHARED = {*MaskOptions.__annotations__, *ModelOptions.__annotations__}  # which a run sets
FILL_NEEDS = {"background": "twin", "donor": "donors", "typical": "donors"}


@dataclass(frozen=True)
class Declaration:
    """A `formula(e, **options) -> (N,)` and the facts about it; see `register_metric`.

    Attributes:
        function: What users call, or wrote. It has the docstring and the options' defaults.
        normalised_bounds: The range under the option `normalize`, if it has one.
        fixed: The options that its name stands for.
        each_donor: Whether it runs once for each donor. Otherwise it is handed them all.
        title: Its name in a sentence, unless that is its name in a list.
    """

    function: Callable[..., Any]
    formula: Callable[..., Any]
    needs: frozenset[str] = frozenset()
    bounds: Bounds = UNBOUNDED
    higher_is_better: bool = True
    cropped: bool = True
    check: Check | None = None
    normalised_bounds: Bounds | None = None
    fixed: Mapping[str, Any] = field(default_factory=dict)
    is_ours: bool = True
    each_donor: bool = True
    title: str = ""

    @property
    def perturbs(self) -> bool:
        """Whether its values are read off the model's output for changed series."""
        return self.needs & {"model", "method"} == {"model"}

    @property
    def judges(self) -> bool:
        """Whether a good value speaks for a method. Any map can be fast, sparse or stable."""
        return not self.is_ours or "mask" in self.needs or self.perturbs

    @property
    def defaults(self) -> dict[str, Any]:
        """Its options in a list of metrics."""
        parameters = inspect.signature(self.function).parameters.values()
        own = {p.name: p.default for p in parameters if p.kind is p.KEYWORD_ONLY}
        if not self.is_ours:
            return own
        scope = {"scope": "sample"} if "mask" in self.needs else {}
        return scope | {k: v for k, v in own.items() if k not in _SHARED} | dict(self.fixed)

    @property
    def summary(self) -> str:
        """One line on what it measures."""
        line = (inspect.getdoc(self.function) or "").partition("\n")[0].replace("`", "")
        return line + "".join(f" With {k}={v!r}." for k, v in self.fixed.items())

    def parse_options(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Check the options of an entry, and add the defaults."""
        options = self.defaults | known_keys("option", given, self.defaults)
        by_mask = self.is_ours and "mask" in self.needs
        scope = {"scope": parse(_Scope, options.pop("scope"), "scope")} if by_mask else {}
        given = {k: v for k, v in options.items() if v is not inspect.Parameter.empty}
        parsed = parse_options(self.function if by_mask else self.formula, given)
        options = scope | {k: v for k, v in parsed.items() if not (by_mask and k in _SHARED)}
        for name, value in self.fixed.items():
            if options[name] != value:
                raise DefinitionError(f"this metric always has {value!r}", (name,))
        return options


_Scope = Annotated[Scope, any_case("scope", Scope)]


def _against_mask(function: Callable[..., Tensor], e: Explained, **options: Any) -> Tensor:
    masks = [e.mask, e.decoy_mask] if function is localisation.selectivity else [e.mask]
    if masks[-1] is None:
        localisation.warn_no_decoy()
        return e.x.new_full((len(e.x),), math.nan)
    return function(e.attributions, *masks, average="per_sample", validate=False, **options)


def _of_map(function: Callable[..., Tensor], e: Explained) -> Tensor:
    return function(e.attributions, average=None)


def _by_mask(function: Callable[..., Tensor], bounds: Bounds = (0, 1), **facts: Any) -> Declaration:
    formula = partial(_against_mask, function)
    return Declaration(function, formula, frozenset(["mask"]), bounds, **facts)


def _by_model(
    function: Callable[..., Tensor],
    formula: Callable[..., Tensor],
    bounds: Bounds = _SIGNED,
    **facts: Any,
) -> Declaration:
    return Declaration(function, formula, frozenset(["model"]), bounds, **facts)


def _by_map(function: Callable[..., Tensor], bounds: Bounds, **facts: Any) -> Declaration:
    return Declaration(function, partial(_of_map, function), bounds=bounds, **facts)


def _by_method(formula: Callable[..., Tensor], bounds: Bounds, *needs: str) -> Declaration:
    return Declaration(formula, formula, frozenset(["method", *needs]), bounds, False)


_LOWER: dict[str, Any] = {"higher_is_better": False}
_ERROR: dict[str, Any] = {"normalised_bounds": (0, 1), **_LOWER}
_AUC_PR = _by_mask(localisation.auc_pr_score, normalised_bounds=_UP_TO_ONE, title="AUC-PR")
_AUC_ROC = _by_mask(localisation.auc_roc_score, normalised_bounds=_SIGNED, title="AUC-ROC")
_PRECISION = _by_mask(localisation.average_precision_score, normalised_bounds=_UP_TO_ONE)
_DEGRADATION = _by_model(
    perturbation.degradation_score, perturbation.degradation_of, check=check_budget
)


def _degradation_with(fill: str) -> Declaration:
    title = f"degradation score ({fill.replace('_', ' ')})"
    return replace(_DEGRADATION, fixed={"perturbation": fill}, title=title)


METRICS: dict[str, Declaration] = {
    "auc_pr": _AUC_PR,
    "auc_pr_norm": replace(_AUC_PR, fixed={"normalize": True}, title="AUC-PR (normalised)"),
    "average_precision": _PRECISION,
    "auprc": replace(_PRECISION, title="AUPRC"),
    "auc_roc": _AUC_ROC,
    "auc_roc_norm": replace(_AUC_ROC, fixed={"normalize": True}, title="AUC-ROC (normalised)"),
    "aup": _by_mask(localisation.aup, title="AUP"),
    "aur": _by_mask(localisation.aur, title="AUR"),
    "selectivity": _by_mask(localisation.selectivity, _SIGNED),
    "rma": _by_mask(localisation.relevance_mass_accuracy, title="relevance mass accuracy"),
    "rra": _by_mask(localisation.relevance_rank_accuracy, title="relevance rank accuracy"),
    "pointing_game": _by_mask(localisation.pointing_game),
    "nac": _by_mask(localisation.nac_score, UNBOUNDED, title="NAC"),
    "mae": _by_mask(localisation.mean_absolute_error, _POSITIVE, title="MAE", **_ERROR),
    "mse": _by_mask(localisation.mean_squared_error, _POSITIVE, title="MSE", **_ERROR),
    "faithfulness": _by_model(
        perturbation.faithfulness, perturbation.faithfulness_of, each_donor=False
    ),
    "degradation_score": _DEGRADATION,
    **{f"ds_{fill}": _degradation_with(fill) for fill in FILLS},
    "comprehensiveness": _by_model(
        perturbation.comprehensiveness, perturbation.comprehensiveness_of
    ),
    "sufficiency": _by_model(perturbation.sufficiency, perturbation.sufficiency_of, **_LOWER),
    "cpd": _by_model(perturbation.cpd, perturbation.cpd_of, _POSITIVE, title="CPD"),
    "cpp": _by_model(perturbation.cpp, perturbation.cpp_of, _POSITIVE, title="CPP", **_LOWER),
    "sparseness": _by_map(properties.sparseness, (0, 1)),
    "complexity": _by_map(properties.complexity, _POSITIVE, **_LOWER),
    "max_sensitivity": _by_method(properties.max_sensitivity, _POSITIVE),
    "randomisation": _by_method(properties.randomisation, _SIGNED, "model"),
    "runtime": _by_method(properties.runtime, _POSITIVE),
}
# In a list, a function's name stands for the first metric that has that function.
BY_FUNCTION = {known.function.__name__: name for name, known in reversed(METRICS.items())}


def in_words(label: str) -> str:
    """Name one of our metrics in a sentence. A user's own label stays as it is."""
    known = _ours(label)
    return (known.title or label.replace("_", " ")) if known else label


def title_of(label: str) -> str:
    """Do the same for a heading."""
    words = in_words(label)
    return words[0].upper() + words[1:] if _ours(label) else label


def _ours(name: str) -> Declaration | None:
    known = METRICS.get(name) or METRICS.get(BY_FUNCTION.get(name, ""))
    return known if known and known.is_ours else None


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
            (for `e.score`), `method` (for `e.explain`) or `donors` (for that baseline; the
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
    if _ours(name.casefold()):
        raise DefinitionError(f"xts_torch has a metric {name!r} already; choose a new name")
    return name


def parse_metrics(entries: object) -> dict[str, Metric]:
    """Validate a list of metrics."""
    metrics = EntryReader("metric").parse(entries, _build)
    for label, metric in metrics.items():
        if not metric.declaration.is_ours:
            with located("metrics", label):
                _own_name(label)
    return metrics


def _build(entry: Any, options: dict[str, Any]) -> Metric:
    function = entry
    bound = {}
    if isinstance(entry, partial) and not entry.args:
        function = entry.func
        bound = entry.keywords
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
