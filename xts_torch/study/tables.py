"""A study's tables. With several seeds, an interval is over the seeds; otherwise over samples."""

from collections.abc import Collection
from typing import Any

import pandas as pd

from xts_torch.evaluation.results import (
    Results,
    notes_on,
    per_group,
    references_of,
    set_apart,
    spread,
)
from xts_torch.evaluation.statistics import mean_row, t_interval
from xts_torch.metrics.registry import METRICS

CELL = ["dataset", "model"]


def over_seeds(table: pd.DataFrame, keys: list[str], value: str, prefix: str = "") -> pd.DataFrame:
    """Reduce one row per seed to `mean`, `low` and `high`, and `text` that shows the three."""

    def reduce(part: pd.DataFrame) -> list[dict[str, Any]]:
        if len(part) > 1:
            mean, low, high = t_interval(part[value].to_numpy())
        else:
            mean, low, high = part.iloc[0][[value, f"{prefix}low", f"{prefix}high"]]
        text = "undefined" if pd.isna(mean) else f"{mean:.3f}"
        text += "" if pd.isna(low) else f" [{low:.2f}, {high:.2f}]"
        if undefined := int(part["n_undefined"].sum()) if "n_undefined" in part else 0:
            text += f" ({undefined} left out)"
        return [{"mean": mean, "low": low, "high": high, "text": text}]

    return per_group(table, keys, reduce)


def performance(results: Results) -> pd.DataFrame:
    """Return accuracy and F1 by data set and model."""
    table = results.performance()
    titles = {"accuracy": "accuracy", "f1": "weighted F1", "r2": "R²", "rmse": "RMSE"}
    columns = {
        title: over_seeds(table.dropna(subset=name), CELL, name, f"{name}_").set_index(CELL)["text"]
        for name, title in titles.items()
        if name in table and table[name].notna().any()
    }
    return pd.DataFrame(columns).fillna("")


def scores(results: Results) -> pd.DataFrame:
    """Return the mean by data set, model, method, metric and true class."""
    keys = [*CELL, "method", "metric", "true_class"]
    return over_seeds(results.summary(by="true_class"), keys, "mean")


def by_class(table: pd.DataFrame, rows: list[str]) -> pd.DataFrame:
    """Spread `text` into a column for each true class."""
    ordered = table.assign(column="class " + table["true_class"].astype(str))
    return spread(ordered, rows, ["column"], "text").rename_axis(columns=None)


def gaps(results: Results) -> pd.DataFrame:
    """Return the gaps between classes, with a column for each metric."""
    table = results.class_gaps()
    if table.empty:
        return table
    table["classes"] = [
        f"{a} \N{MINUS SIGN} {b}" for a, b in zip(table["class_a"], table["class_b"], strict=True)
    ]
    rows = [*CELL, "method", "classes"]
    return spread(over_seeds(table, [*rows, "metric"], "gap"), rows, ["metric"], "text")


def named(results: Results, kind: str, names: Collection[str]) -> list[str]:
    """Return the labels of the study's methods or metrics that are among `names`."""
    entries = results.settings["cells"][0][f"{kind}s"]
    return [label for label, options in entries.items() if options[kind] in names]


def correlations(results: Results) -> pd.DataFrame:
    """Return the correlation of normalised AUC-PR with each degradation score, as `metric`."""
    parts = [
        results.correlations(a, b).assign(metric=f"{a} with {b}")
        for a in named(results, "metric", ["auc_pr_norm"])
        for b in named(results, "metric", [k for k, m in METRICS.items() if "model" in m.needs])
    ]
    if not parts:
        return pd.DataFrame()
    return over_seeds(pd.concat(parts), [*CELL, "method", "metric", "true_class"], "correlation")


def without_chance(results: Results, table: pd.DataFrame) -> pd.DataFrame:
    """Drop the rows of the `random` reference, unless it is the only method."""
    real = table[~table["method"].isin(references_of(results))]
    return real if len(real) else table


def pooled(results: Results) -> pd.DataFrame:
    """Return the mean over models and methods, by data set, metric and true class."""
    keys = ["dataset", "metric", "true_class"]
    table = without_chance(results, results.scores)
    samples = table.groupby([*keys, "seed", "sample"], sort=False)["value"].mean().reset_index()
    means = per_group(samples, [*keys, "seed"], lambda part: [mean_row(part["value"].to_numpy())])
    return over_seeds(means, keys, "mean")


def _two_places(value: float) -> str:
    return f"{round(value, 2) + 0:.2f}"  # without a minus before 0.00


def terminal_summary(results: Results) -> str:
    """Return the models' accuracy, a table for each metric, and every reason for doubt."""
    measured: Any = performance(results).drop(columns=["weighted F1", "RMSE"], errors="ignore")
    blocks = [
        f"{data} / {model}: test {name} {text}"
        for (data, model, name), text in measured.stack().items()
        if text
    ]
    means = results.scores.groupby([*CELL, "seed", "method", "metric"], sort=False)["value"].mean()
    for metric, part in set_apart(means.dropna().reset_index(), results).groupby(
        "metric", sort=False
    ):
        several = CELL if part["model"].nunique() > 1 else "dataset"
        table = part.pivot_table("value", "method", several, sort=False).rename_axis(index=None)
        if table.shape[1] > 1:
            table["mean"] = table.mean(axis=1)
        blocks.append(f"\n{metric}\n{table.to_string(float_format=_two_places)}")
    leaky = {
        cell["dataset"]: 0
        for cell in results.settings["cells"]
        if (cell["audit"] or {}).get("leaks")
    }
    leaks = [f"{name}: the class leaks outside the mask; the report says why." for name in leaky]
    return "\n".join([*blocks, "", *leaks, *notes_on(results)])
