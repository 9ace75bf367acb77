"""Score blocks of samples on one rank, and join what the ranks found."""

import dataclasses
import re
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from tqdm.auto import tqdm

from xts_torch.attribution.explainer import warn_constant
from xts_torch.core.batch import Batch
from xts_torch.core.errors import NotApplicableError, Warnings, warn
from xts_torch.core.names import Names, listed
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.metrics.explained import Explained, MetricContext, explained
from xts_torch.metrics.maps import warn_empty_masks
from xts_torch.metrics.registry import FILL_NEEDS, Metric
from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.donors import DonorPool
from xts_torch.predict.outputs import Logits, OutputKind
from xts_torch.predict.prepared import PreparedModel
from xts_torch.results.attributions import Examples, StoredAttributions
from xts_torch.results.columns import ITEM_KEYS


@dataclass(frozen=True)
class Shard:
    """The scores of n rows.

    Attributes:
        items: `(n, 1)`, their samples; or `(n, 2)`, their samples and outputs.
        answers: `(n, 2)`, the true and the predicted class or value.
        values: `(n, methods, metrics)`.
        failures: By method, what went wrong.
        unsuitable: Why each optional method that was left out cannot serve the model.
        counts: Of samples with a `constant` map by method, with an `empty` mask and with a
            `donor`. Also by `target`, and of those that a fill puts in that class.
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
    pool: DonorPool | None
    examples: Examples
    _attributions: list[StoredAttributions] = field(default_factory=list)
    _counts: Counter[tuple[str, Any]] = field(default_factory=Counter)
    _errors: dict[str, Exception] = field(default_factory=dict)

    def score(
        self, batches: Iterable[Batch], n: int, progress: bool | None, warnings: Warnings
    ) -> Shard:
        """Score the `n` samples of these batches."""
        n_rows, hidden = n * self.model.view.n_rows, None if progress is None else not progress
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
        unsuitable = {
            label: str(error)
            for label, error in self._errors.items()
            if label in self.plan.optional and isinstance(error, NotApplicableError)
        }
        failures = {
            k: f"{type(e).__name__}: {e}" for k, e in self._errors.items() if k not in unsuitable
        }
        speed = self.model.ran_incrementally, self.model.stopped_by
        found = items, answers, values, failures, unsuitable, self._counts, warnings
        return Shard(*found, *speed, self._attributions)

    def _score_block(
        self, batch: Batch, values: NDArray[np.float64], bar: "tqdm[Any]"
    ) -> NDArray[np.generic]:
        """Fill in `values`, and return the true and the predicted classes or targets."""
        batch = self.pool.attach(batch, "typical" in self.plan.pool_fills) if self.pool else batch
        self._count(batch)
        model, methods = self.model, self.plan.methods
        context = MetricContext(batch, self.plan.options.seed, model)
        is_defined, maps = model.is_defined(batch), {}
        for column, (label, explainer) in enumerate(methods.items()):
            bar.set_postfix_str(label)
            if label not in self._errors and (e := self._explain(label, context)):
                self.examples.keep(batch, label, e.attributions)
                if self.plan.options.keep_attributions:
                    maps[label] = explainer.as_returned(e.attributions, batch, model)
                for place, metric in enumerate(self.plan.metrics.values()):
                    if not (explainer.method.precomputed and "method" in metric.needs):
                        values[:, column, place] = metric.score(e).cpu().double().numpy()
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

    def _explain(self, label: str, context: MetricContext) -> Explained | None:
        batch, explainer = context.batch, self.plan.methods[label]
        try:
            begun = time.perf_counter()
            maps = explainer.explain(self.model, batch)
            explainer.require_finite(maps, label, self.model, batch)
            seconds = (time.perf_counter() - begun) / len(batch)
        except Exception as error:
            self._errors[label] = error
            self.examples.maps.pop(label, None)
            if len(self._errors) == len(self.plan.methods):
                raise next(iter(self._errors.values())) from None
            return None
        self._counts["constant", label] += explainer.count_constant(maps, batch, self.model)
        explain = partial(explainer.explain, self.model)
        return explained(
            maps, dataclasses.replace(context, explain=explain, seconds=seconds, cache={})
        )


def left_out_of(shards: list[Shard], plan: EvaluationPlan) -> dict[str, str]:
    """Return the optional methods that could not serve the model, each with the reason."""
    reasons = {label: why for shard in shards for label, why in shard.unsuitable.items()}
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
    if model.mixes_rows:
        notes.append(
            "The model's answer for a series changes with the rest of its batch, so each series "
            "was run alone. Look for a BatchNorm without running statistics, or a recurrent or "
            "attention layer without batch_first=True."
        )
    counts = sum((shard.counts for shard in shards), Counter())
    for fill, target in sorted(subject for what, subject in counts if what == "fill"):
        if counts["fill", (fill, target)] > counts["target", target] / 2:
            notes.append(
                f"The model takes a series of nothing but the fill {fill!r} for "
                f"{names.of_class(target)}. Replacing points then cannot speak against that class, "
                "so its scores say little. Donors avoid this: try the metric faithfulness."
            )
    return notes


def warn_of_counts(shards: list[Shard], metrics: dict[str, Metric]) -> None:
    """Warn of constant maps, and of masks that leave a metric nothing to measure."""
    counts, n = sum((s.counts for s in shards), Counter()), sum(len(s.items) for s in shards)
    for (what, label), count in counts.items():
        if what == "constant":
            warn_constant(label, count, n)
    if counts["empty", ""] == n and any("mask" in metric.needs for metric in metrics.values()):
        warn_empty_masks()


def join_shards(
    shards: list[Shard], methods: list[str], metrics: list[str], kind: OutputKind
) -> pd.DataFrame:
    """Return the score table. A method that failed anywhere has no score at all."""
    items, answers, values = (
        np.concatenate([getattr(shard, name) for shard in shards])
        for name in ("items", "answers", "values")
    )
    failures = {label: why for shard in reversed(shards) for label, why in shard.failures.items()}
    if len(failures) == len(methods):
        raise RuntimeError(f"every method failed: {failures}")
    for warning in [warning for shard in shards for warning in shard.warnings.values()]:
        warn(**vars(warning))
    for label, why in failures.items():
        values[:, methods.index(label)] = np.nan
        warn("failed", f"the method {label} failed, so its scores are NaN. {why}", label)

    order, each = np.argsort(items[:, 0], kind="stable"), len(methods) * len(metrics)
    keys = dict(zip(ITEM_KEYS, items[order].repeat(each, 0).T, strict=False))
    table = pd.DataFrame(keys | dict.fromkeys(Logits.columns, 0))
    for name, labels, run in (("method", methods, len(metrics)), ("metric", metrics, 1)):
        table[name] = pd.Index(labels).take(np.arange(len(table)) // run % len(labels))
    table["value"] = values[order].ravel()
    for name, column in kind.as_table(*answers[order].T).items():
        table[name] = column.repeat(each)
    return table
