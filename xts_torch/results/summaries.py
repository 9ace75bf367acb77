"""Statistics within each data set, model and seed. `Results` describes each table."""

import math
from collections.abc import Sequence
from itertools import combinations

import numpy as np
import pandas as pd

from xts_torch.core.errors import choose
from xts_torch.core.intervals import Row, over_blocks
from xts_torch.core.names import choose_columns, method_label
from xts_torch.results import statistics
from xts_torch.results.columns import by_sample, item_keys, per_group, run_keys, side_by_side
from xts_torch.results.record import Record
from xts_torch.support import performance as measures


def summary(scores: pd.DataFrame, record: Record, by: str | Sequence[str] = ()) -> pd.DataFrame:
    def mean(part: pd.DataFrame) -> list[Row]:
        bounds = record.scale(part["metric"].iloc[0]).bounds
        counts = {"n": int(part["value"].count()), "n_undefined": int(part["value"].isna().sum())}
        return [statistics.mean_row(by_sample(part), bounds) | counts]

    keys = [*run_keys(scores), "method", "metric", *choose_columns(by, scores)]
    return record.with_class_names(per_group(scores, keys, mean), class_name="true_class")


def class_gaps(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def gaps(part: pd.DataFrame) -> list[Row]:
        by_class = {k: by_sample(rows) for k, rows in part.groupby("true_class")}
        scale = record.scale(part["metric"].iloc[0])
        return statistics.gap_rows(by_class, scale.sign, scale.bounds)

    table = per_group(scores, [*run_keys(scores), "method", "metric"], gaps)
    return record.with_class_names(table, name_a="class_a", name_b="class_b")


def correlations(scores: pd.DataFrame, record: Record, a: str, b: str) -> pd.DataFrame:
    a, b = (choose("metric", name, scores["metric"].unique().tolist()) for name in (a, b))

    def correlate(part: pd.DataFrame) -> list[Row]:
        wide = side_by_side(part, "metric", in_blocks=False)
        if a not in wide or b not in wide:  # a data set without masks has fewer metrics
            return []
        wide = wide[[a, b]].dropna()
        first, second = wide.to_numpy().T
        row = statistics.correlation_row(first, second)
        if "block" in part:
            blocks = part.groupby("sample")["block"].first()[wide.index.get_level_values("sample")]
            row = over_blocks(
                row,
                "correlation",
                "",
                (-1, 1),
                statistics.spearman,
                blocks.to_numpy(),
                first,
                second,
            )
        return [row]

    table = per_group(scores, [*run_keys(scores), "method", "true_class"], correlate)
    return record.with_class_names(table, class_name="true_class")


def differences(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def pairs(part: pd.DataFrame) -> list[Row]:
        wide, bounds = side_by_side(part, "method"), record.scale(part["metric"].iloc[0]).bounds
        rows = [
            {"method_a": a, "method_b": b}
            | statistics.difference_row(wide[a].to_numpy(), wide[b].to_numpy(), bounds)
            for a, b in combinations(wide, 2)
        ]
        corrected = statistics.holm(np.array([row["p_value"] for row in rows], float))
        return [row | {"p_value": p} for row, p in zip(rows, corrected, strict=True)]

    return per_group(scores, [*run_keys(scores), "metric"], pairs)


def performance(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def measure(part: pd.DataFrame) -> list[Row]:
        kind, n_classes = record.kind_of(part), record.run_of(part).n_classes
        items = part.drop_duplicates(item_keys(part))
        items = items.assign(place=items.groupby("sample").cumcount())
        true, predicted = (
            items.pivot(index="sample", columns="place", values=name)
            .fillna(kind.unknown)
            .to_numpy()
            for name in kind.columns
        )
        row = kind.performance(true, predicted, math.inf if n_classes is None else n_classes)
        for name, (_, bounds) in kind.measures.items() if "block" in part else ():
            blocks, statistic = items.groupby("sample")["block"].first(), getattr(measures, name)
            row = over_blocks(
                row, name, f"{name}_", bounds, statistic, blocks.to_numpy(), true, predicted
            )
        return [row | {"n": len(true)}]

    return per_group(scores, run_keys(scores), measure)


def set_apart(table: pd.DataFrame, record: Record) -> pd.DataFrame:
    """Mark the references' rows, and put them after the methods of their data set and model."""
    apart = table["method"].isin(record.references).to_numpy()
    runs = [pd.factorize(table[key])[0] for key in reversed(run_keys(table))]
    marked = table.assign(method=list(map(method_label, table["method"], apart.tolist())))
    return marked.iloc[np.lexsort(np.stack([apart, *runs]))]
