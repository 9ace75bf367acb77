"""One rank's part of an evaluation: blocks of samples in, scores out."""

import dataclasses
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from xts_torch.attribution.custom import warn_other_model
from xts_torch.attribution.explainer import Explainer
from xts_torch.batch import Batch, Layout
from xts_torch.data.source import Source
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.metrics.context import MetricContext
from xts_torch.metrics.explained import Explained, explained
from xts_torch.metrics.registry import FILL_NEEDS, Metric
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.predictor import is_bare
from xts_torch.predict.prepared import BatchModel, PreparedModel, start_runner
from xts_torch.predict.probes import is_same_model
from xts_torch.predict.views import View
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.examples import Examples
from xts_torch.support.errors import NotApplicableError
from xts_torch.support.validity import Warnings, warn


@dataclass(frozen=True)
class Shard:
    """The scores of n rows.

    Attributes:
        items: `(n, 1)`, their samples; or `(n, 2)`, their samples and outputs.
        answers: `(n, 2)`, the true and the predicted class or value.
        values: `(n, methods, metrics)`.
        failures: By method, what went wrong.
        unsuitable: Why each optional method that was left out cannot serve the model.
        counts: Of samples with a `constant` map by method, and with a `full` or `empty` mask. Also
            by `target`, and of those that a fill puts in that class.
    """

    items: NDArray[np.int64]
    answers: NDArray[np.float64]
    values: NDArray[np.float64]
    failures: dict[str, str]
    unsuitable: dict[str, str]
    counts: Counter[tuple[str, Any]]
    warnings: Warnings
    incremental: bool
    stopped_by: str
    attributions: list[StoredAttributions]


@dataclass
class Scorer:
    """Runs every method and metric on one model."""

    plan: EvaluationPlan
    model: PreparedModel
    source: Source
    explainers: dict[str, Explainer]
    metrics: dict[str, Metric]
    wants_twin: bool
    keep: bool
    examples: Examples
    pool: DonorPool | None
    view: View
    _attributions: list[StoredAttributions] = field(default_factory=list)
    _adapter_models: dict[str, PreparedModel] = field(default_factory=dict)
    _counts: Counter[tuple[str, Any]] = field(default_factory=Counter)
    _errors: dict[str, Exception] = field(default_factory=dict)

    def prepare_adapter_models(self, first: Batch) -> None:
        """Prepare the models that adapters bring along, and warn if one is another model."""
        ours = self.model.predictor
        for label, entry in self.plan.methods.items():
            told = Layout.named(entry.data_format or self.source.layout.data_format)
            if told.channels_last != self.source.layout.channels_last:
                warn(
                    "method_layout",
                    f"{label} is given data_format={told.data_format!r}, and the data is read as "
                    f"{self.source.layout.data_format}, which counts. Pass data_format= to the "
                    "call itself, and the model's layout to a Predictor",
                    label,
                )
            theirs = entry.predictor
            if theirs is None or theirs is ours or (theirs.model is ours.model and is_bare(theirs)):
                continue
            self._adapter_models[label] = start_runner(
                theirs, self.model.isolation, self.source.layout, first, self.model.rows
            )
            if not is_same_model(BatchModel(self.model, first.to(self.model.device)), theirs):
                warn_other_model(label)

    def score(
        self, blocks: list[NDArray[np.int64]], progress: bool | None, warnings: Warnings
    ) -> Shard:
        """Score the rows of each block."""
        n, hidden = sum(map(len, blocks)), None if progress is None else not progress
        n_rows = n * self.view.n_rows
        items, pairs = (
            np.empty((n_rows, 1 + bool(self.view.outputs)), np.int64),
            np.zeros((n_rows, 2)),
        )
        values = np.full((n_rows, len(self.explainers), len(self.metrics)), np.nan)
        shape = "{l_bar}{bar}| {n:.0f}/{total} samples [{elapsed}<{remaining}{postfix}]"
        with tqdm(total=n, desc="explaining", leave=False, disable=hidden, bar_format=shape) as bar:
            done = 0
            for block in blocks:
                for read in self.source.read(block.tolist(), self.model.kind, self.wants_twin):
                    batch = self.view.apply(read.to(self.model.device))
                    rows = slice(done, done := done + len(batch))
                    keys = [key for key in (batch.ids, batch.output) if key is not None]
                    items[rows] = torch.stack(keys, 1).tolist()
                    pairs[rows] = self._score_block(batch, values[rows], bar)
        optional = self.plan.optional and {*self.plan.optional, *self.plan.added.values()}
        unsuitable = {
            k: str(e)
            for k, e in self._errors.items()
            if k in optional and isinstance(e, NotApplicableError)
        }
        failures = {
            k: f"{type(e).__name__}: {e}" for k, e in self._errors.items() if k not in unsuitable
        }
        return Shard(
            items,
            pairs,
            values,
            failures,
            unsuitable,
            self._counts,
            warnings,
            self.model.ran_incrementally,
            self.model.stopped_by,
            self._attributions,
        )

    def _score_block(
        self, batch: Batch, values: NDArray[np.float64], bar: "tqdm[Any]"
    ) -> NDArray[np.generic]:
        """Fill in `values`, and return the true and the predicted classes or targets."""
        y = batch.y
        assert y is not None
        kind, clean = self.model.kind, self.model.predict(batch)
        target, is_defined = kind.default_target(clean), self.model.is_defined(batch).cpu()
        if self.plan.target == "true" and kind.has_classes:
            target = self.model.targets(
                y.where(is_defined, 0), len(batch), "the labels under target='true'"
            )
        if batch.mask is not None:
            self._counts["full", ""] += int(batch.padded(batch.mask, True).flatten(1).all(1).sum())
            self._counts["empty", ""] += int(
                (~batch.padded(batch.mask, False)).flatten(1).all(1).sum()
            )
        if self.pool:
            batch = self.pool.attach(batch, clean, target)
        self._count_fills(batch, target)
        context = MetricContext(
            batch, self.plan.seed, self.model, clean, n_methods=len(self.explainers)
        )
        maps: dict[str, Tensor] = {}
        for column, label in enumerate(self.explainers):
            bar.set_postfix_str(label)
            if label not in self._errors and (e := self._explain(label, target, context)):
                self.examples.keep(batch, label, e.attributions)
                maps |= {label: e.attributions} if self.keep else {}
                self._score(label, e, values[:, column])
                if batch.has_donor is not None and self.explainers[label].uses_donors:
                    values[~batch.has_donor.cpu().numpy(), column] = np.nan
            bar.update(
                min(len(batch) / self.view.n_rows / len(self.explainers), (bar.total or 0) - bar.n)
            )
        if not is_defined.all():
            values[~is_defined.numpy()], y = np.nan, y.where(is_defined, kind.unknown)
            maps = {k: v * is_defined.to(v).view(-1, 1, 1) for k, v in maps.items()}
        if self.keep:
            self._attributions.append(StoredAttributions.of(batch, maps, self.source.layout))
        answers = kind.predictions(clean).cpu()
        if not self.plan.has_model:
            answers = torch.full_like(answers, kind.unknown)
        return torch.stack([y, answers.to(y)], 1).numpy()

    def _score(self, label: str, e: Explained, values: NDArray[np.float64]) -> None:
        method = self.explainers[label].method
        for place, metric in enumerate(self.metrics.values()):
            cannot_rerun = method.precomputed and "method" in metric.needs
            if not cannot_rerun:
                values[:, place] = metric.score(e).cpu().double().numpy()

    def _count_fills(self, batch: Batch, target: Tensor) -> None:
        """Count the samples that a fill by itself puts in the class that is being explained."""
        fills = {
            m.fill for m in self.metrics.values() if isinstance(m.fill, str)
        } - FILL_NEEDS.keys()
        if fills and self.model.kind.has_classes:
            self._counts.update(("target", k) for k in target.tolist())
            for fill in fills:
                outputs = BatchModel(self.model, batch).in_passes(
                    batch.fill(fill, self.plan.seed, "fill")
                )
                same = (outputs.argmax(1) == target) & outputs.isfinite().all(1)
                self._counts.update(("fill", (fill, k)) for k in target[same].tolist())

    def _explain(self, label: str, target: Tensor, context: MetricContext) -> Explained | None:
        batch = context.batch
        explainer, own_model = self.explainers[label], self._adapter_models.get(label)

        def explain(batch: Batch, target: Tensor, x: Tensor | None, draw: int) -> Tensor:
            if own_model is None:
                return explainer.explain(self.model, batch, target, x, draw)
            there = (batch.to(own_model.device), target.to(own_model.device))
            x = None if x is None else x.to(own_model.device)
            return explainer.explain(own_model, *there, x, draw).to(self.model.device)

        try:
            begun = time.perf_counter()
            maps = explain(batch, target, None, 0)
            explainer.require_finite(maps, label, self.model, batch, target)
            seconds = (time.perf_counter() - begun) / len(batch)
        except Exception as error:
            self._errors[label] = error
            self.examples.maps.pop(label, None)
            if len(self._errors) == len(self.explainers):
                raise next(iter(self._errors.values())) from None
            return None
        self._counts["constant", label] += explainer.count_constant(maps, batch, self.model)
        own = dataclasses.replace(context, explain=explain, seconds=seconds, cache={})
        return explained(maps, target, own)
