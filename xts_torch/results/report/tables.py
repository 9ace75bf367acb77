"""The report's tables, as text. With several seeds an interval is over those, else over samples."""

from collections.abc import Callable
from typing import Any

import pandas as pd

from xts_torch.metrics.registry import METRICS
from xts_torch.predict.outputs import KINDS
from xts_torch.results import summaries
from xts_torch.results.columns import SETTING, per_group, spread
from xts_torch.results.estimates import with_interval
from xts_torch.results.findings import Findings
from xts_torch.results.statistics import of_differences
from xts_torch.support.intervals import Bounds, t_interval


def _varying(scores: pd.DataFrame) -> list[str]:
    return [*(key for key in SETTING if key in scores and scores[key].nunique() > 1), "method"]


def _over_seeds(
    table: pd.DataFrame, keys: list[str], value: str, bounds: Bounds, prefix: str = ""
) -> pd.DataFrame:
    """Reduce one row per seed to `text`."""

    def reduce(part: pd.DataFrame) -> list[dict[str, Any]]:
        if len(part) > 1:
            text = with_interval(*t_interval(part[value].to_numpy(), bounds))
        else:
            text = with_interval(*part.iloc[0][[value, f"{prefix}low", f"{prefix}high"]])
        undefined = int(part["n_undefined"].sum()) if "n_undefined" in part else 0
        return [
            {"text": text + f" ({undefined} left out)" * (undefined > 0 and text != "undefined")}
        ]

    return per_group(table, keys, reduce)


def performance(findings: Findings) -> pd.DataFrame:
    """Return the models' measures, by data set and model."""
    table, keys = findings.performance, [key for key in SETTING if key in findings.scores]
    table, keys = (table, keys) if keys else (table.assign(model="the model"), ["model"])
    columns = {
        title: _over_seeds(table.dropna(subset=name), keys, name, bounds, f"{name}_").set_index(
            keys
        )["text"]
        for kind in KINDS.values()
        for name, (title, bounds) in kind.measures.items()
        if name in table and table[name].notna().any()
    }
    return pd.DataFrame(columns).fillna("")


def by_class(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return for each metric the mean of each true class, and the gaps between classes."""
    scores, record = findings.scores, findings.record
    if scores["true_class"].nunique() < 2:
        return {}
    means, gaps = (
        summaries.summary(scores, record, "true_class"),
        summaries.class_gaps(scores, record),
    )
    means["column"] = "class " + means["true_class"].astype(str)
    parts: list[tuple[pd.DataFrame, str, Callable[[Bounds], Bounds]]] = [
        (means, "mean", lambda bounds: bounds)
    ]
    if len(gaps) and scores["true_class"].nunique() <= 4:  # more have too many pairs
        gaps["column"] = (
            "gap " + gaps["class_a"].astype(str) + " \N{MINUS SIGN} " + gaps["class_b"].astype(str)
        )
        parts.append((gaps, "gap", of_differences))
    rows, tables = _varying(findings.scores), {}
    for metric in findings.metrics:
        scale = record.scale(metric)
        texts = pd.concat(
            _over_seeds(
                table[table["metric"] == metric], [*rows, "column"], value, ends(scale.bounds)
            )
            for table, value, ends in parts
        )
        tables[f"{metric} ({scale.better})"] = _spread(findings, texts, rows)
    return tables


def correlations(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return the correlation of normalised AUC-PR with each metric that perturbs the series."""
    entries = (entry for run in findings.record.runs for entry in run.metrics.items())
    names = {label: options["metric"] for label, options in entries if label in findings.metrics}
    perturbing = [k for k, m in METRICS.items() if m.perturbs]
    rows, tables = _varying(findings.scores), {}
    for a in (label for label in names if names[label] == "auc_pr_norm"):
        for b in (label for label in names if names[label] in perturbing):
            table = summaries.correlations(findings.scores, a, b)
            table["column"] = "class " + table["true_class"].astype(str)
            texts = _over_seeds(table, [*rows, "column"], "correlation", (-1, 1))
            tables[f"{a} with {b}"] = _spread(findings, texts, rows)
    return tables


def _spread(findings: Findings, texts: pd.DataFrame, rows: list[str]) -> pd.DataFrame:
    defined = texts[texts["text"] != "undefined"]
    table = spread(summaries.set_apart(defined, findings.record), rows, ["column"], "text")
    return table[sorted(table.columns, key=lambda name: (len(name), name))]  # classes, then gaps
