"""Score blocks of samples on one rank, and join what the ranks found."""

import re
import time
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from tqdm.auto import tqdm

from xts_torch.attribution.explainer import warn_constant
from xts_torch.core.batch import Batch
from xts_torch.core.columns import ITEM_KEYS
from xts_torch.core.errors import Warnings, warn
from xts_torch.core.names import Names, listed
from xts_torch.evaluation.failures import Failures, Lost, Task, joined, warn_of
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.metrics.explained import Explained, MetricContext, explained
from xts_torch.metrics.maps import warn_empty_masks
from xts_torch.metrics.registry import FILL_NEEDS, Metric
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.outputs import Logits, OutputKind
from xts_torch.predict.predictor import was_trained_without_length
from xts_torch.predict.prepared import PreparedModel
from xts_torch.results.attributions import Examples, StoredAttributions


@dataclass(frozen=True)
class Shard:
    """The scores of n rows.

    Attributes:
        items: `(n, 1)`, their samples; or `(n, 2)`, their samples and outputs.
        answers: `(n, 2)`, the true and the predicted class or value.
        values: `(n, methods, metrics)`.
        counts: Of samples with a `constant` map by method, with an `empty` mask and with a
            `donor`. Also by `target`, and of those that a fill puts in that class.
    """

    items: NDArray[np.int64]
    answers: NDArray[np.float64]
    values: NDArray[np.float64]
    lost: dict[Task, Lost]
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
    pool: DonorPool | None
    examples: Examples
    _attributions: list[StoredAttributions] = field(default_factory=list)
    _counts: Counter[tuple[str, Any]] = field(default_factory=Counter)
    failures: Failures = field(default_factory=Failures)

    def score(
        self, batches: Iterable[Batch], n: int, progress: bool | None, warnings: Warnings
    ) -> Shard:
        """Score the `n` samples of these batches."""
        n_rows = n * self.model.view.n_rows
        hidden = None if progress is None else not progress
        items = np.empty((n_rows, 2 if self.model.view.outputs else 1), np.int64)
        answers = np.zeros((n_rows, 2))
        values = np.full((n_rows, len(self.plan.methods), len(self.plan.metrics)), np.nan)
        shape = "{l_bar}{bar}| {n:.0f}/{total} samples [{elapsed}<{remaining}{postfix}]"
        with tqdm(total=n, desc="explaining", leave=False, disable=hidden, bar_format=shape) as bar:
            done = 0
            for batch in map(self.model.ask, batches):
                rows = slice(done, done := done + len(batch))
                keys = [key for key in (batch.ids, batch.output) if key is not None]
                items[rows] = torch.stack(keys, 1).tolist()
                answers[rows] = self._score_block(batch, values[rows], bar)
        notes = self.model.notes
        return Shard(
            items,
            answers,
            values,
            self.failures.lost(),
            self._counts,
            warnings,
            notes.ran_incrementally,
            notes.stopped_by,
            self._attributions,
        )

    def _score_block(
        self, batch: Batch, values: NDArray[np.float64], bar: "tqdm[Any]"
    ) -> NDArray[np.generic]:
        """Fill in `values`, and return the true and the predicted classes or targets."""
        batch = self.pool.attach(batch, "typical" in self.plan.pool_fills) if self.pool else batch
        self._count(batch)
        model = self.model
        methods = self.plan.methods
        is_defined = model.is_defined(batch)
        maps = {}
        for column, (label, explainer) in enumerate(methods.items()):
            bar.set_postfix_str(label)
            found, seconds = self._explain(label, batch)
            rows = (~explainer.unserved(found, batch)).nonzero()[:, 0].cpu()
            if len(rows):
                self.examples.keep(batch, label, found)
                self._score(label, batch, found, seconds, rows, values[:, column])
            if self.plan.options.keep_attributions:
                maps[label] = explainer.as_returned(found, batch, model)
            if batch.has_donor is not None and explainer.pool_fills:
                values[~batch.has_donor.cpu().numpy(), column] = np.nan
            bar.update(min(len(batch) / model.view.n_rows / len(methods), (bar.total or 0) - bar.n))
        if self.plan.options.keep_attributions:
            self._attributions.append(StoredAttributions.of(batch, maps))
        assert batch.y is not None
        assert batch.clean is not None
        values[~is_defined.cpu().numpy()] = np.nan
        true = batch.y.where(is_defined.cpu(), model.kind.unknown)
        said = model.kind.predictions(batch.clean).cpu().to(true)
        said = said if model.exists else torch.full_like(said, model.kind.unknown)
        return torch.stack([true, said], 1).numpy()

    def _count(self, batch: Batch) -> None:
        """Count empty masks, and the samples that a fill by itself puts in the explained class."""
        assert batch.target is not None
        if batch.has_donor is not None:
            self._counts["donor", ""] += int(batch.has_donor.sum())
        if batch.mask is not None:
            self._counts["empty", ""] += int(
                (~batch.padded(batch.mask, False)).flatten(1).all(1).sum()
            )
        named = {m.fill for m in self.plan.metrics.values() if isinstance(m.fill, str)}
        if (fills := named - FILL_NEEDS.keys()) and self.model.kind.has_classes:
            self._counts.update(("target", k) for k in batch.target.tolist())
            for fill in fills:
                series = batch.fill(fill, self.plan.options.seed, "fill")
                outputs = BatchModel(self.model, batch).in_passes(series)
                same = (outputs.argmax(1) == batch.target) & outputs.isfinite().all(1)
                self._counts.update(("fill", (fill, k)) for k in batch.target[same].tolist())

    def _explain(self, label: str, batch: Batch) -> tuple[Tensor, float]:
        """Return the maps, with NaN for the rows that fail, and the seconds for a row."""
        explainer = self.plan.methods[label]
        task = Task(label)
        maps = torch.full_like(batch.x, torch.nan)
        begun = time.perf_counter()
        for rows, found in self.failures.attempts(
            task,
            lambda rows: explainer.explain(self.model, _some(batch, rows)),
            torch.arange(len(batch), device="cpu"),
            may_split=explainer.method.batching != "batch_dependent",
        ):
            part = _some(batch, rows)
            maps[rows.to(maps.device)] = found
            unserved = explainer.unserved(found, part).nonzero()[:, 0]
            self.failures.served[task] += len(rows) - len(unserved)
            if len(unserved):
                error = self.failures.errors.get(task)
                error = error or explainer.why_unserved(label, self.model, part[unserved])
                self.failures.note(task, error, len(unserved))
        seconds = (time.perf_counter() - begun) / len(batch)
        self._counts["constant", label] += explainer.count_constant(maps, batch, self.model)
        return maps, seconds

    def _score(
        self,
        label: str,
        batch: Batch,
        maps: Tensor,
        seconds: float,
        served: Tensor,
        values: NDArray[np.float64],
    ) -> None:
        """Fill in `values`, `(rows, metrics)`, for the rows that the method has `served`."""
        explainer = self.plan.methods[label]
        explain = partial(explainer.explain, self.model)

        def given(rows: Tensor) -> Explained:
            seed = self.plan.options.seed
            context = MetricContext(_some(batch, rows), seed, self.model, explain, seconds)
            return explained(maps[rows.to(maps.device)], context)

        shared = given(served)  # whose passes serve all metrics

        def score(metric: Metric, rows: Tensor) -> Tensor:
            return metric.score(shared if rows is served else given(rows)).cpu().double()

        for place, (name, metric) in enumerate(self.plan.metrics.items()):
            if explainer.method.precomputed and "method" in metric.needs:
                continue
            task = Task(label, name)
            for rows, scores in self.failures.attempts(task, partial(score, metric), served):
                values[rows.numpy(), place] = scores.numpy()
                self.failures.served[task] += len(rows)


def _some(batch: Batch, rows: Tensor) -> Batch:
    return batch if len(rows) == len(batch) else batch[rows]


def failed_throughout(shards: list[Shard]) -> dict[str, Lost]:
    """Return the methods that served no sample."""
    n_rows = sum(len(shard.items) for shard in shards)
    lost = joined(shard.lost for shard in shards)
    return {k.method: one for k, one in lost.items() if not k.metric and one.n_rows == n_rows}


def require_scores(shards: list[Shard], own: Failures) -> None:
    """Raise the first error, if errors have left no score at all."""
    lost = joined(shard.lost for shard in shards)
    if lost and all(np.isnan(shard.values).all() for shard in shards):
        raise next(iter(own.errors.values()), RuntimeError(next(iter(lost.values())).why))


def left_out_of(shards: list[Shard], plan: EvaluationPlan) -> dict[str, str]:
    """Return the optional methods that could not serve the model, each with the reason."""
    reasons = {
        label: lost.why
        for label, lost in failed_throughout(shards).items()
        if label in plan.optional and lost.is_unsuitable
    }
    if not any(shard.counts["donor", ""] for shard in shards):
        needy = [k for k, e in plan.methods.items() if k in plan.optional and e.pool_fills]
        reasons |= dict.fromkeys(needy, "it needs donors, and no sample has any")
    return reasons if len(reasons) < len(plan.methods) else {}


def notes_of(
    shards: list[Shard], unsuitable: dict[str, str], names: Names, model: PreparedModel
) -> list[str]:
    """Say which methods were left out, how the model was run, and which fills are of a class."""
    by_reason: dict[str, list[str]] = {}
    for label, why in unsuitable.items():
        by_reason.setdefault(re.sub(r"^\w+ needs", "it needs", why), []).append(label)
    notes = [
        f"{labels[0]} was left out: {why}."
        + (f" The same holds for {listed(labels[1:])}." if len(labels) > 1 else "")
        for why, labels in by_reason.items()
    ]
    if model.kind.name != model.predictor.output:
        notes.append("The model's outputs are probabilities, and were read as such.")
    if model.reattaches:
        notes.append(
            "The model hides a path from its gradient, with detach or no_grad. The gradient "
            "methods followed that path too, so their maps say how the output really changes."
        )
    if model.examples.valid is not None and was_trained_without_length(model.predictor):
        notes.append(
            "The network was trained without length=, so it was run without it here too. It reads "
            "the padding as data."
        )
    if model.traits.mixes_rows:
        notes.append(
            "The model's answer for a series changes with the rest of its batch, so each series "
            "was run alone. Look for a BatchNorm without running statistics, or a recurrent or "
            "attention layer without batch_first=True."
        )
    counts = sum((shard.counts for shard in shards), Counter())
    for fill, target in sorted(subject for what, subject in counts if what == "fill"):
        if counts["fill", (fill, target)] > counts["target", target] / 2:
            notes.append(
                f"The model takes a series of nothing but the baseline {fill!r} for "
                f"{names.of_class(target)}. Replacing points then cannot speak against that class, "
                "so its scores say little. Donors avoid this: try the metric faithfulness."
            )
    return notes


def warn_of_shards(
    shards: list[Shard], metrics: dict[str, Metric], left_out: Collection[str]
) -> None:
    """Warn of failures, of constant maps, and of masks that leave a metric nothing to measure."""
    counts = sum((shard.counts for shard in shards), Counter())
    n = sum(len(shard.items) for shard in shards)
    for warning in [warning for shard in shards for warning in shard.warnings.values()]:
        warn(**vars(warning))
    for task, lost in joined(shard.lost for shard in shards).items():
        if task.method not in left_out:
            warn_of(task, lost, n)
    for (what, label), count in counts.items():
        if what == "constant":
            warn_constant(label, count, n)
    if counts["empty", ""] == n and any("mask" in metric.needs for metric in metrics.values()):
        warn_empty_masks()


def join_shards(
    shards: list[Shard], methods: list[str], metrics: list[str], kind: OutputKind
) -> pd.DataFrame:
    """Return the score table."""
    items, answers, values = (
        np.concatenate([getattr(shard, name) for shard in shards])
        for name in ("items", "answers", "values")
    )

    order = np.argsort(items[:, 0], kind="stable")
    each = len(methods) * len(metrics)
    keys = dict(zip(ITEM_KEYS, items[order].repeat(each, 0).T, strict=False))
    table = pd.DataFrame(keys | dict.fromkeys(Logits.columns, 0))
    for name, labels, run in (("method", methods, len(metrics)), ("metric", metrics, 1)):
        table[name] = pd.Index(labels).take(np.arange(len(table)) // run % len(labels))
    table["value"] = values[order].ravel()
    for name, column in kind.as_table(*answers[order].T).items():
        table[name] = column.repeat(each)
    return table
