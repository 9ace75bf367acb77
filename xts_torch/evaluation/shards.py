"""Join what the ranks found: the score table, the warnings and the notes."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from xts_torch.attribution.explainer import warn_constant
from xts_torch.core.errors import warn
from xts_torch.core.names import Names, listed
from xts_torch.evaluation.plan import EvaluationPlan
from xts_torch.evaluation.scorer import Shard
from xts_torch.metrics.maps import warn_empty_masks
from xts_torch.metrics.registry import Metric
from xts_torch.predict.outputs import Logits, OutputKind
from xts_torch.predict.prepared import PreparedModel
from xts_torch.results.columns import ITEM_KEYS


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
        + f" The same holds for {listed(labels[1:])}." * (len(labels) > 1)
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
