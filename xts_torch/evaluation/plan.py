"""Methods, metrics and options, validated before there is a model or data."""

import copy
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any

from xts_torch.attribution.adapter import fit_precomputed, parse_method
from xts_torch.attribution.registry import METHODS
from xts_torch.core.batch import Batch
from xts_torch.core.errors import DefinitionError, located
from xts_torch.core.fills import is_named
from xts_torch.core.schema import Entries, EntryReader
from xts_torch.metrics.registry import parse_metrics
from xts_torch.predict.options import Options
from xts_torch.predict.views import View
from xts_torch.results.storage import as_json

DEFAULT_METRICS = ("auc_pr_norm", "rma", "ds_donor")


class OptionalMethods(dict[str, Any]):
    """Methods that the user did not ask for. One that cannot serve the model is left out."""

    notes: Sequence[str] = ()  # on those that were left out beforehand


class EvaluationPlan:
    """What to run on any model and dataset; see `compare`.

    Attributes:
        optional: The labels of the methods that are left out if they cannot serve the model.
        donors_by_label: See `DonorPool`.
    """

    def __init__(self, methods: Entries, metrics: Entries | None, options: Options) -> None:
        self.options = options
        self.default_metrics = metrics is None
        self.donors_by_label = False
        self.metrics = parse_metrics(DEFAULT_METRICS if metrics is None else metrics)
        self.methods = EntryReader("method").parse(methods, partial(parse_method, options=options))
        self.optional = set(methods) if isinstance(methods, OptionalMethods) else set[str]()
        self.notes = methods.notes if isinstance(methods, OptionalMethods) else ()
        if options.references:
            self._add_references()

    def _add_references(self) -> None:
        has_donors = any(m.name == "faithfulness" for m in self.metrics.values())
        for name, known in METHODS.items():
            is_listed = name in self.methods and self.methods[name].method.reference
            if known.reference and not is_listed and (has_donors or known.fill != "donor"):
                label = name
                while label in self.methods:  # a user's own method has that label
                    label += "_reference"
                self.methods[label] = parse_method(name, {}, self.options)
                self.optional.add(label)

    @property
    def pool_fills(self) -> set[str]:
        """Which of `donor` and `typical` any method or metric needs."""
        found = {fill for explainer in self.methods.values() for fill in explainer.pool_fills}
        for metric in (metric for metric in self.metrics.values() if "donors" in metric.needs):
            is_typical = is_named(metric.options.get("perturbation"), "typical")
            found.add("typical" if is_typical else "donor")
        return found

    @property
    def settings(self) -> dict[str, Any]:
        """The options, as plain data."""
        donors = {"n_donors": self.options.n_donors}
        methods = {
            k: e.settings | (donors if "donor" in e.pool_fills else {})
            for k, e in self.methods.items()
        }
        metrics = {
            k: m.settings | (donors if "donors" in m.needs else {}) for k, m in self.metrics.items()
        }
        return {
            "methods": as_json(methods),
            "metrics": as_json(metrics),
            **{
                key: getattr(self.options, key) for key in ("n_samples", "select", "seed", "target")
            },
            **self.options.view.settings,
            "references": [k for k, e in self.methods.items() if e.method.reference],
        }

    def fitted(self, like: Batch, dataset: Any = None) -> "EvaluationPlan":
        """Return the same for a dataset of such samples, or refuse what cannot work on it."""
        plan = self.only(self.methods, self.metrics)
        view = self.options.view
        pool = dataset if self.options.donors is None else self.options.donors
        for label, explainer in self.methods.items():
            with located("methods", label):
                if explainer.method.precomputed:
                    continue
                plan.methods[label] = explainer.fitted(like, view, pool)
        n_points = like.x.shape[1] * view.n_points(like.x.shape[2])
        for label, metric in self.metrics.items():
            with located("metrics", label):
                plan.metrics[label] = metric.fitted(like.layout, n_points)
        return plan

    def fit_maps(self, like: Batch, n_samples: int, view: View) -> None:
        """Check the maps that were made elsewhere against the dataset and the model's outputs."""
        for label, explainer in self.methods.items():
            if explainer.method.precomputed:
                with located("methods", label):
                    self.methods[label] = fit_precomputed(explainer, like, n_samples, view)

    def only(self, methods: Collection[str], metrics: Collection[str]) -> "EvaluationPlan":
        """Return the same for some of its labels."""
        part = copy.copy(self)
        part.methods = {label: self.methods[label] for label in methods}
        part.metrics = {label: self.metrics[label] for label in metrics}
        return part

    def without_model(self) -> "EvaluationPlan":
        """Return the same less the defaults that need a model; refuse what was asked for."""
        methods = [k for k, e in self.methods.items() if not e.method.needs_model]
        metrics = [k for k, m in self.metrics.items() if not m.needs & {"model", "method"}]
        for kind, needy in (
            ("methods", [k for k in self.methods if k not in (*methods, *self.optional)]),
            ("metrics", [k for k in self.metrics if k not in metrics and not self.default_metrics]),
        ):
            if needy:
                raise DefinitionError("it needs a model, and model is None", (kind, needy[0]))
        return self.only(methods, metrics)
