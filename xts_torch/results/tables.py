"""Mean scores laid out as a table: its numbers, its order, and which methods lead."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd

from xts_torch.core.columns import RUN_KEYS, choose_columns
from xts_torch.core.intervals import ANYWHERE, Row
from xts_torch.results.grouping import per_group
from xts_torch.results.leaderboard import by_method, means_by, pooled_mean, rows_of_metric
from xts_torch.results.record import Record

_KEYS = ["method", "metric", *RUN_KEYS, "true_class", "predicted_class"]


@dataclass(frozen=True)
class MeansTable:
    """The mean of each method under some metrics.

    Attributes:
        entries: A row for each entry, with its keys, its `mean`, and whether it is the `best`.
        down: The keys that run down the side. Those in `across` run along the top.
    """

    scores: pd.DataFrame
    record: Record
    entries: pd.DataFrame
    down: list[str]
    across: list[str]

    @classmethod
    def of(
        cls,
        scores: pd.DataFrame,
        record: Record,
        metrics: Sequence[str],
        rows: str | Sequence[str],
        columns: str | Sequence[str],
    ) -> "MeansTable":
        down, across = (choose_columns(keys, _KEYS) for keys in (rows, columns))
        keys = [*down, *across]
        if "method" not in keys or len(set(keys)) < len(keys):
            raise ValueError(f"rows and columns must name 'method', and nothing twice; got {keys}")
        # Results of one run have no data sets, and the metric heads their one column.
        down, across = ([key for key in axis if key in scores] for axis in (down, across))
        if "metric" not in keys and (len(metrics) > 1 or not (down and across)):
            (across if down else down).insert(0, "metric")

        part = pd.concat(rows_of_metric(scores, metric) for metric in metrics)
        groups = list(dict.fromkeys(["metric", *(k for k in (*down, *across) if k != "method")]))
        entries = means_by(part, [*groups, "method"]).rename("mean").reset_index()
        signs = entries["metric"].map({k: record.scale(k).sign for k in part["metric"].unique()})
        signed = signs * entries["mean"].mask(entries["method"].isin(record.retired))
        entries["best"] = signed == signed.groupby([entries[k] for k in groups]).transform("max")
        return cls(part, record, entries, down, across)

    def with_intervals(self) -> "MeansTable":
        """Add `low` and `high`, and whether a method is `tied` with the best one."""
        groups = [key for key in self.entries if key in _KEYS and key != "method"]
        entries = self.entries.drop(columns="mean")
        estimates = per_group(self.scores, groups, lambda rows: self._estimates(rows, groups))
        joined = entries.merge(estimates, "left", [*groups, "method"])
        return MeansTable(self.scores, self.record, joined, self.down, self.across)

    def _estimates(self, rows: pd.DataFrame, groups: list[str]) -> list[Row]:
        entries = self.entries.merge(rows[groups][:1]).dropna(subset="mean")
        scale = self.record.scale(rows["metric"].iloc[0])
        values = by_method(rows)
        leaders = entries.loc[entries["best"], "method"].tolist()

        def is_tied(method: str) -> bool:
            if not leaders or method in leaders or method in self.record.retired:
                return False
            _, low, _ = pooled_mean(scale.sign * (values[leaders[0]] - values[method]), ANYWHERE)
            return not low > 0

        found: list[Row] = []
        for method in entries["method"]:
            mean, low, high = pooled_mean(values[method], scale.bounds)
            estimate = {"mean": mean, "low": low, "high": high}
            found.append({"method": method, **estimate, "tied": is_tied(method)})
        return found

    def spread(self, values: Any) -> pd.DataFrame:
        """Lay out a value for each of the entries, with the references last."""
        table = self.entries.assign(value=values)
        wide = table.pivot(index=self.down, columns=self.across, values="value")
        return wide.reindex(index=self._order(self.down), columns=self._order(self.across))

    def _order(self, axis: list[str]) -> pd.Index:
        table = self.entries
        places: dict[str, Any] = {}
        for key in axis:
            if key == "method":
                places["is a reference"] = table["method"].isin(self.record.references).to_numpy()
            is_number = table[key].dtype.kind in "iu"
            places[f"place of {key}"] = pd.factorize(table[key], sort=is_number)[0]
        return table.assign(**places).sort_values(list(places)).set_index(axis).index.unique()


def fixed(value: float, places: int = 3) -> str:
    """Round a number, without a minus before 0.00."""
    return f"{round(value, places) + 0:.{places}f}"


def with_interval(
    mean: float, low: float, high: float, places: int = 2, mean_places: int = 3
) -> str:
    """Write an estimate and, if there is one, its interval."""
    if pd.isna(mean):
        return "undefined"
    ends = "" if pd.isna(low) else f" [{fixed(low, places)}, {fixed(high, places)}]"
    return fixed(mean, mean_places) + ends
