"""One rank's part of an evaluation: blocks of samples in, scores out."""

import time
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from xts_torch.attribution.custom import warn_other_model
from xts_torch.attribution.explainer import Explainer, warn_constant
from xts_torch.batch import Batch, Layout
from xts_torch.data.source import Source
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.metrics.context import MetricContext
from xts_torch.metrics.explained import Explained, explained
from xts_torch.metrics.registry import Metric
from xts_torch.metrics.scoring import warn_masks
from xts_torch.predict.outputs import Logits, OutputKind
from xts_torch.predict.predictor import is_bare
from xts_torch.predict.probes import is_same_model
from xts_torch.predict.runner import BatchModel, ModelRunner, start_runner
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.examples import Examples
from xts_torch.support.validity import Warnings, warn


@dataclass(frozen=True)
class Shard:
    """The scores of n samples.

    Attributes:
        answers: `(n, 2)`, the true and the predicted class or value.
        values: `(n, methods, metrics)`.
        failures: By method, what went wrong.
        counts: Of samples with a `constant` map by method, and with a `full` or `empty` mask.
    """

    samples: NDArray[np.int64]
    answers: NDArray[np.float64]
    values: NDArray[np.float64]
    failures: dict[str, str]
    counts: Counter[tuple[str, str]]
    warnings: Warnings
    incremental: bool
    stopped_by: str
    attributions: list[StoredAttributions]


@dataclass
class Scorer:
    """Runs every method and metric on one model."""

    plan: EvaluationPlan
    model: ModelRunner
    source: Source
    explainers: dict[str, Explainer]
    metrics: dict[str, Metric]
    wants_twin: bool
    keep: bool
    examples: Examples
    _attributions: list[StoredAttributions] = field(default_factory=list)
    _adapter_models: dict[str, ModelRunner] = field(default_factory=dict)
    _counts: Counter[tuple[str, str]] = field(default_factory=Counter)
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
        samples = np.empty(n, np.int64)
        values = np.full((n, len(self.explainers), len(self.metrics)), np.nan)
        pairs = np.zeros((n, 2))
        with tqdm(total=n, desc="explaining", unit="sample", leave=False, disable=hidden) as bar:
            done = 0
            for block in blocks:
                for batch in self.source.read(block.tolist(), self.model.kind, self.wants_twin):
                    rows = slice(done, done := done + len(batch))
                    samples[rows] = batch.ids.tolist()
                    pairs[rows] = self._score_block(batch.to(self.model.device), values[rows])
                bar.update(len(block))
        failures = {label: f"{type(e).__name__}: {e}" for label, e in self._errors.items()}
        return Shard(
            samples,
            pairs,
            values,
            failures,
            self._counts,
            warnings,
            self.model.ran_incrementally,
            self.model.stopped_by,
            self._attributions,
        )

    def _score_block(self, batch: Batch, values: NDArray[np.float64]) -> NDArray[np.generic]:
        """Fill in `values`, and return the true and the predicted classes or targets."""
        assert batch.y is not None
        kind, clean = self.model.kind, self.model.predict(batch)
        target = kind.default_target(clean)
        if self.plan.target == "true" and kind.has_classes:
            target = self.model.targets(batch.y, len(batch), "the labels under target='true'")
        if batch.mask is not None:
            self._counts["full", ""] += int(batch.padded(batch.mask, True).flatten(1).all(1).sum())
            self._counts["empty", ""] += int(
                (~batch.padded(batch.mask, False)).flatten(1).all(1).sum()
            )
        maps: dict[str, Tensor] = {}
        for column, label in enumerate(self.explainers):
            if label not in self._errors and (e := self._explain(label, batch, target, clean)):
                self.examples.keep(batch, label, e.attributions)
                maps |= {label: e.attributions} if self.keep else {}
                precomputed = self.explainers[label].method.precomputed
                for place, metric in enumerate(self.metrics.values()):
                    if not (precomputed and "method" in metric.needs):  # it cannot be run again
                        values[:, column, place] = metric.score(e).cpu().double().numpy()
        if self.keep:
            self._attributions.append(StoredAttributions.of(batch, maps, self.source.layout))
        answers = kind.predictions(clean).cpu()
        if not self.plan.has_model:
            answers = torch.full_like(answers, kind.unknown)
        return torch.stack([batch.y, answers.to(batch.y)], 1).numpy()

    def _explain(self, label: str, batch: Batch, target: Tensor, clean: Tensor) -> Explained | None:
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
        self._counts["constant", label] += explainer.count_constant(maps, batch)
        context = MetricContext(batch, self.plan.seed, self.model, clean, explain, seconds)
        return explained(maps, target, context)


def warn_of_counts(shards: list[Shard], metrics: dict[str, Metric]) -> None:
    """Warn of constant maps, and of masks that leave a metric nothing to measure."""
    counts, n = sum((s.counts for s in shards), Counter()), sum(len(s.samples) for s in shards)
    for (what, label), count in counts.items():
        if what == "constant":
            warn_constant(label, count, n)
    if any(metric.reads_mask for metric in metrics.values()):
        localises = any("mask" in metric.needs for metric in metrics.values())
        warn_masks(counts["full", ""] * localises, counts["empty", ""], n)


def join_shards(
    shards: list[Shard], methods: list[str], metrics: list[str], kind: OutputKind
) -> pd.DataFrame:
    """Return the score table. A method that failed anywhere has no score at all."""
    samples, answers, values = (
        np.concatenate([getattr(shard, name) for shard in shards])
        for name in ("samples", "answers", "values")
    )
    failures = {label: why for shard in reversed(shards) for label, why in shard.failures.items()}
    if len(failures) == len(methods):
        raise RuntimeError(f"every method failed: {failures}")
    for warning in [warning for shard in shards for warning in shard.warnings.values()]:
        warn(**vars(warning))
    for label, why in failures.items():
        values[:, methods.index(label)] = np.nan
        warn("failed", f"the method {label} failed, so its scores are NaN. {why}", label)

    order, each = np.argsort(samples), len(methods) * len(metrics)
    table = pd.DataFrame({"sample": samples[order].repeat(each)} | dict.fromkeys(Logits.columns, 0))
    for name, labels, run in (("method", methods, len(metrics)), ("metric", metrics, 1)):
        table[name] = pd.Index(labels).take(np.arange(len(table)) // run % len(labels))
    table["value"] = values[order].ravel()
    for name, column in zip(kind.columns, answers[order].T, strict=True):
        table[name] = column.astype(np.int64 if kind.has_classes else float).repeat(each)
    return table
