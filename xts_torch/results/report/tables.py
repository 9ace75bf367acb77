"""The report's tables, as text. With several seeds an interval is over those, else over samples."""

import math
from collections.abc import Callable
from typing import Any

import pandas as pd

from xts_torch.core.intervals import Bounds, t_interval
from xts_torch.metrics.registry import METRICS
from xts_torch.predict.outputs import KINDS
from xts_torch.results import summaries
from xts_torch.results.columns import SETTING, per_group, run_keys, spread
from xts_torch.results.estimates import with_interval
from xts_torch.results.findings import Findings
from xts_torch.results.statistics import of_differences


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
    means, gaps = _class_means_and_gaps(findings)
    means["column"], means["place"] = (
        _class_names(means, "true_class", "class_name"),
        means["true_class"],
    )
    parts: list[tuple[pd.DataFrame, str, Callable[[Bounds], Bounds]]] = [
        (means, "mean", lambda bounds: bounds)
    ]
    if len(gaps) and scores["true_class"].nunique() <= 4:  # more have too many pairs
        a, b = (
            _class_names(gaps, f"class_{k}", f"name_{k}").str.removeprefix("class ") for k in "ab"
        )
        gaps["column"], gaps["place"] = "gap " + a + " \N{MINUS SIGN} " + b, math.inf
        parts.append((gaps, "gap", of_differences))
    rows, tables = _varying(findings.scores), dict[str, pd.DataFrame]()
    for metric in findings.metrics:
        scale = record.scale(metric)
        texts = pd.concat(
            _over_seeds(
                table[table["metric"] == metric],
                [*rows, "place", "column"],
                value,
                ends(scale.bounds),
            )
            for table, value, ends in parts
        )
        tables |= _spread(findings, texts, rows, f"{metric} ({scale.better})")
    return tables


def _class_means_and_gaps(findings: Findings) -> tuple[pd.DataFrame, pd.DataFrame]:
    """With several seeds everywhere, no cell's own interval is shown, so none is computed."""
    scores, record = findings.scores, findings.record
    settings = [key for key in SETTING if key in scores] or (lambda _: 0)
    if (
        "seed" not in scores
        or "output" in scores
        or scores.groupby(settings)["seed"].nunique().min() < 2
    ):
        return summaries.summary(scores, record, "true_class"), summaries.class_gaps(scores, record)
    keys, unknown = [*run_keys(scores), "method", "metric"], {"low": math.nan, "high": math.nan}
    groups = scores.assign(missing=scores["value"].isna()).groupby(
        [*keys, "true_class"], sort=False
    )
    means = groups.agg(mean=("value", "mean"), n_undefined=("missing", "sum")).reset_index()
    a, b = (means.rename(columns={"true_class": f"class_{k}"}) for k in "ab")
    gaps = (
        a.merge(b, on=keys)
        .query("class_a < class_b")
        .sort_values(["class_a", "class_b"], kind="stable")
    )
    gaps = gaps.assign(gap=gaps["mean_x"] - gaps["mean_y"], **unknown)
    return (
        record.with_class_names(means.assign(**unknown), class_name="true_class"),
        record.with_class_names(gaps, name_a="class_a", name_b="class_b"),
    )


def correlations(findings: Findings) -> dict[str, pd.DataFrame]:
    """Return the correlation of normalised AUC-PR with each metric that perturbs the series."""
    entries = (entry for run in findings.record.runs for entry in run.metrics.items())
    names = {label: options["metric"] for label, options in entries if label in findings.metrics}
    perturbing = [k for k, m in METRICS.items() if m.perturbs]
    rows, tables = _varying(findings.scores), dict[str, pd.DataFrame]()
    for a in (label for label in names if names[label] == "auc_pr_norm"):
        for b in (label for label in names if names[label] in perturbing):
            table = summaries.correlations(findings.scores, findings.record, a, b)
            table["column"], table["place"] = (
                _class_names(table, "true_class", "class_name"),
                table["true_class"],
            )
            texts = _over_seeds(table, [*rows, "place", "column"], "correlation", (-1, 1))
            tables |= _spread(findings, texts, rows, f"{a} with {b}")
    return tables


def _class_names(table: pd.DataFrame, numbers: str, names: str) -> "pd.Series[str]":
    return table[names] if names in table else "class " + table[numbers].astype(str)


def _spread(
    findings: Findings, texts: pd.DataFrame, rows: list[str], title: str
) -> dict[str, pd.DataFrame]:
    """Return a table with a column for each class; one for each data set, if they name theirs."""
    defined = summaries.set_apart(texts[texts["text"] != "undefined"], findings.record)
    parts = {title: defined}
    if "dataset" in rows and any(run.class_names for run in findings.record.runs):
        parts = {f"{title}, {name}": part for name, part in defined.groupby("dataset", sort=False)}
    return {
        name: spread(part, rows, ["column"], "text")[
            part.sort_values("place", kind="stable")["column"].unique()
        ]
        for name, part in parts.items()
    }
