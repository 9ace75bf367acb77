"""Methods, metrics and options, validated before there is a model or data."""

import copy
import dataclasses
from collections.abc import Collection, Sequence
from functools import partial
from typing import Any, Literal, get_args

from xts_torch.attribution.adapter import parse_entry
from xts_torch.attribution.explainer import Explainer, Sign
from xts_torch.attribution.precomputed import fit_precomputed
from xts_torch.attribution.registry import METHODS
from xts_torch.batch import Layout
from xts_torch.evaluation.selection import Select
from xts_torch.metrics.registry import Metric, parse_metrics
from xts_torch.predict.donors import N_DONORS
from xts_torch.predict.outputs import output_kind
from xts_torch.predict.views import Domain, Outputs, View
from xts_torch.results.storage import as_json
from xts_torch.support.entries import Entries, parse_entries
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.schema import Count, Integer, parse

Target = Literal["predicted", "true"]

DEFAULT_METRICS = ("auc_pr_norm", "rma", "ds_zero")


class OptionalMethods(dict[str, Any]):
    """Methods that the user did not ask for. One that cannot serve the model is left out."""


class EvaluationPlan:
    """What to run on any model and dataset; see `compare`."""

    def __init__(
        self,
        methods: Entries,
        metrics: Entries | None = None,
        *,
        n_samples: int | None = None,
        select: Select | None = None,
        target: Target = "predicted",
        references: bool = False,
        sign: Sign = "abs",
        donors: Any = None,
        n_donors: int = N_DONORS,
        batch_size: int | None = None,
        seed: int = 0,
        output: str = "logits",
        outputs: Outputs = None,
        domain: Domain = "time",
        class_names: Sequence[str] | None = None,
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
    ) -> None:
        self.n_samples: int | None = parse(Count | None, n_samples, "n_samples")
        self.batch_size: int | None = parse(Count | None, batch_size, "batch_size")
        self.seed: int = parse(Integer, seed, "seed")
        with located("select"):
            self.select = select and choose("selection", select, get_args(Select))
        with located("target"):
            # YAML reads a bare `true` as a boolean, which spells the same.
            self.target = choose("target", target, get_args(Target))
        self.output, self.view = output_kind(output).name, View.parse(outputs, domain)
        self.names: dict[str, Any] = {
            "class_names": class_names,
            "channel_names": channel_names,
            "sampling_rate": sampling_rate,
        }
        self.reference: Any = None  # for the methods that take one, and were given none
        self.default_metrics, self.has_model = metrics is None, True
        self.metrics = parse_metrics(DEFAULT_METRICS if metrics is None else metrics)
        entry = partial(parse_entry, batch_size=self.batch_size, seed=self.seed, sign=sign)
        self.methods = parse_entries(methods, "method", entry)
        self.optional = set(methods) if isinstance(methods, OptionalMethods) else set[str]()
        brought = (entry.donors for entry in self.methods.values() if entry.donors is not None)
        self.donors = next(brought, None) if donors is None else donors
        self.n_donors: int = parse(Count, n_donors, "n_donors")
        has_donors = any(
            metric.declaration.name == "faithfulness" for metric in self.metrics.values()
        )
        # By name, the labels of the added references. A model that cannot have one does without.
        self.added: dict[str, str] = {}
        for name in (
            k for k, known in METHODS.items() if known.reference and (has_donors or not known.fill)
        ):
            label, theirs = name, self.methods.get(name)
            if theirs and theirs.explainer.method.reference:
                continue
            while label in self.methods:  # a user's own method has that label
                label += "_reference"
            if parse(bool, references, "references"):
                self.methods[label], self.added[name] = entry(name, {}), label

    @property
    def settings(self) -> dict[str, Any]:
        """The options, as plain data."""
        donors = {"n_donors": self.n_donors}
        methods = {
            k: e.explainer.settings | (donors if e.explainer.uses_donors else {})
            for k, e in self.methods.items()
        }
        metrics = {
            k: m.settings | (donors if "donors" in m.needs else {}) for k, m in self.metrics.items()
        }
        return {
            "methods": as_json(methods),
            "metrics": as_json(metrics),
            "n_samples": self.n_samples,
            "seed": self.seed,
            "output": self.output,
            "target": self.target,
            **self.view.settings,
            "references": [k for k, e in self.methods.items() if e.explainer.method.reference],
        }

    def fitted(
        self, layout: Layout, n_samples: int, n_channels: int, n_steps: int, view: View
    ) -> tuple[dict[str, Explainer], dict[str, Metric]]:
        """Return the methods and metrics for a dataset of that size, or refuse what cannot work."""
        explainers, metrics = {}, {}
        for label, entry in self.methods.items():
            with located("methods", label):
                explainer = entry.explainer
                if explainer.method.precomputed:
                    explainers[label] = fit_precomputed(
                        explainer, layout, (n_samples, n_channels, n_steps), view
                    )
                    continue
                if (
                    explainer.options.get("reference", True) is None
                    and explainer.method.custom is None
                ):
                    options = {**explainer.options, "reference": self.reference}
                    explainer = dataclasses.replace(explainer, options=options)
                explainers[label] = explainer.fitted(layout, n_channels, n_steps, view)
        for label, metric in self.metrics.items():
            with located("metrics", label):
                metrics[label] = metric.fitted(layout, n_channels * view.n_points(n_steps))
        return explainers, metrics

    def only(self, methods: Collection[str], metrics: Collection[str]) -> "EvaluationPlan":
        """Return the same for some of its labels."""
        part = copy.copy(self)
        part.methods = {label: self.methods[label] for label in methods}
        part.metrics = {label: self.metrics[label] for label in metrics}
        return part

    def without_model(self) -> "EvaluationPlan":
        """Return the same less the defaults that need a model; refuse what was asked for."""
        methods = [k for k, entry in self.methods.items() if not entry.explainer.method.needs_model]
        metrics = [k for k, m in self.metrics.items() if not m.needs & {"model", "method"}]
        for kind, needy in (
            ("methods", [k for k in self.methods if k not in (*methods, *self.added.values())]),
            ("metrics", [k for k in self.metrics if k not in metrics and not self.default_metrics]),
        ):
            if needy:
                raise DefinitionError("it needs a model, and model is None", (kind, needy[0]))
        part = self.only(methods, metrics)
        part.target, part.has_model = "predicted", False
        return part
