"""The one table of metrics, for `compare`, the callback and studies."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Annotated, Any

from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.fills import FILLS
from xts_torch.core.schema import any_case, known_keys, parse, parse_options
from xts_torch.metrics import faithful, localisation, perturbation, robustness, sparsity
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.maps import Scope
from xts_torch.metrics.with_model import check_budget

Check = Callable[[Mapping[str, Any], int], None]
Bounds = tuple[float, float]

UNBOUNDED, _POSITIVE, _SIGNED, _UP_TO_ONE = (
    (-math.inf, math.inf),
    (0, math.inf),
    (-1, 1),
    (-math.inf, 1),
)


@dataclass(frozen=True)
class Declaration:
    """A `formula(e, **options) -> (N,)` and the facts about it; see `register_metric`.

    Attributes:
        function: What users call, or wrote. It has the docstring and the options' defaults.
        normalised_bounds: The range under the option `normalize`, if it has one.
        fixed: The options that its name stands for.
        each_donor: Whether it runs once for each donor. Otherwise it is handed them all.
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
        return scope | ({} if "average" in own else own) | dict(self.fixed)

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
        options = scope | parse_options(self.function if by_mask else self.formula, given)
        for name in (name for name, value in self.fixed.items() if options[name] != value):
            raise DefinitionError(f"this metric always has {self.fixed[name]!r}", (name,))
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
_AUC_PR = _by_mask(localisation.auc_pr_score, normalised_bounds=_UP_TO_ONE)
_AUC_ROC = _by_mask(localisation.auc_roc_score, normalised_bounds=_SIGNED)
_PRECISION = _by_mask(localisation.average_precision_score, normalised_bounds=_UP_TO_ONE)
_DEGRADATION = _by_model(
    perturbation.degradation_score, perturbation.degradation_of, check=check_budget
)

METRICS: dict[str, Declaration] = {
    "auc_pr": _AUC_PR,
    "auc_pr_norm": replace(_AUC_PR, fixed={"normalize": True}),
    "average_precision": _PRECISION,
    "auprc": _PRECISION,
    "auc_roc": _AUC_ROC,
    "auc_roc_norm": replace(_AUC_ROC, fixed={"normalize": True}),
    "aup": _by_mask(localisation.aup),
    "aur": _by_mask(localisation.aur),
    "selectivity": _by_mask(localisation.selectivity, _SIGNED),
    "rma": _by_mask(localisation.relevance_mass_accuracy),
    "rra": _by_mask(localisation.relevance_rank_accuracy),
    "pointing_game": _by_mask(localisation.pointing_game),
    "nac": _by_mask(localisation.nac_score, UNBOUNDED),
    "mae": _by_mask(
        localisation.mean_absolute_error, _POSITIVE, normalised_bounds=(0, 1), **_LOWER
    ),
    "mse": _by_mask(localisation.mean_squared_error, _POSITIVE, normalised_bounds=(0, 1), **_LOWER),
    "faithfulness": _by_model(faithful.faithfulness, faithful.faithfulness_of, each_donor=False),
    "degradation_score": _DEGRADATION,
    **{f"ds_{fill}": replace(_DEGRADATION, fixed={"perturbation": fill}) for fill in FILLS},
    "comprehensiveness": _by_model(
        perturbation.comprehensiveness, perturbation.comprehensiveness_of
    ),
    "sufficiency": _by_model(perturbation.sufficiency, perturbation.sufficiency_of, **_LOWER),
    "cpd": _by_model(perturbation.cpd, perturbation.cpd_of, _POSITIVE),
    "cpp": _by_model(perturbation.cpp, perturbation.cpp_of, _POSITIVE, **_LOWER),
    "sparseness": _by_map(sparsity.sparseness, (0, 1)),
    "complexity": _by_map(sparsity.complexity, _POSITIVE, **_LOWER),
    "max_sensitivity": _by_method(robustness.max_sensitivity, _POSITIVE),
    "randomisation": _by_method(robustness.randomisation, _SIGNED, "model"),
    "runtime": _by_method(robustness.runtime, _POSITIVE),
}
# In a list, a function's name stands for the first metric that has that function.
BY_FUNCTION = {known.function.__name__: name for name, known in reversed(METRICS.items())}
