"""Which method is best: by its mean score, and by its rank on each data set."""

import math
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy import stats

from xts_torch.core.errors import warn
from xts_torch.core.intervals import ANYWHERE
from xts_torch.core.names import listed
from xts_torch.results.pooling import CELL, by_method, means_by, pooled_mean, rows_of_metric
from xts_torch.results.record import Record
from xts_torch.results.statistics import holm, wilcoxon

_MATTERS = 0.01  # the least lead over a reference that counts


class Leaderboard:
    """The methods under one metric.

    Attributes:
        table: See `Results.leaderboard`.
        unranked: The methods without a score in some run where others have one.
    """

    def __init__(self, scores: pd.DataFrame, record: Record, metric: str | None) -> None:
        rows = rows_of_metric(scores, metric)
        self.metric: str = rows["metric"].iloc[0]
        self.scale, self._values = record.scale(self.metric), by_method(rows)
        scored = self._values.notna().groupby(CELL).any()
        self.unranked = [str(name) for name in scored if not scored[name].all()]
        self.datasets: list[str] = list(scored.index.unique("dataset"))
        known = record.references
        self.references = [str(name) for name in scored if name in known and scored[name].any()]

        declared, self._least_lead = record.declaration(self.metric), _MATTERS
        if declared and declared.perturbs and "predicted_value" in rows:  # in the output's units
            self._least_lead *= np.nan_to_num(rows["predicted_value"].std(), nan=1)
        elif declared and not (declared.is_ours and declared.judges):  # of unknown size
            self._least_lead = 0

        means = {
            name: (math.nan,) * 3
            if name in self.unranked
            else pooled_mean(values, self.scale.bounds)
            for name, values in self._values.items()
        }
        table = pd.DataFrame(
            [(k, *v) for k, v in means.items()], columns=["method", "mean", "low", "high"]
        )
        is_ceiling = table["method"] == record.ceiling
        table["rank"] = (
            (-self.scale.sign * table["mean"].mask(is_ceiling)).rank(method="min").astype("Int64")
        )
        table["reference"] = table["method"].isin(known)
        beats = [not self.unbeaten_by(name) for name in table["method"]]
        table["beats_references"] = table["rank"].notna() & ~table["reference"] & np.array(beats)
        if not self.references:
            table["beats_references"] = pd.array([None] * len(table), "boolean")
        self.table = table.sort_values("rank", kind="stable", ignore_index=True)

    def leads(self, method: str, other: str, by: float = 0) -> bool:
        """Tell whether a method's paired lead over another is significant, and above `by`."""
        lead = self.scale.sign * (self._values[method] - self._values[other])
        mean, low, _ = pooled_mean(lead, ANYWHERE)
        return bool(low > 0 and mean > by)

    def unbeaten_by(self, method: str) -> list[str]:
        """Return the references over which a method has no lead that is sure and that matters."""
        return [name for name in self.references if not self.leads(method, name, self._least_lead)]

    @property
    def methods(self) -> list[str]:
        """The ranked methods, best first, without the references."""
        ranked = self.table.dropna(subset="rank").query("not reference")
        return [str(name) for name in ranked["method"]]


def unranked_sentence(methods: list[str], metric: str) -> str:
    """Say why methods have no rank, if there are any."""
    return (
        f"Not ranked, for lack of {metric} on a data set, model or seed that the others have: "
        f"{listed(methods)}."
    ) * bool(methods)


def warn_unranked(methods: list[str], metric: str) -> None:
    """Warn of the methods that have no rank, if there are any."""
    if methods:
        warn("unranked", unranked_sentence(methods, metric))


@dataclass(frozen=True)
class MeanRanks:
    """Mean ranks over data sets.

    Attributes:
        table: See `Results.ranks`.
        groups: The first and the last row of each run in which no two methods differ.
    """

    table: pd.DataFrame
    groups: list[tuple[int, int]]
    unranked: list[str]

    @classmethod
    def of(cls, scores: pd.DataFrame, record: Record, metric: str) -> "MeanRanks":
        rows = rows_of_metric(scores, metric)
        every = means_by(rows[rows["method"] != record.ceiling], ["dataset", "method"]).unstack(
            "method"
        )
        means = record.scale(rows["metric"].iloc[0]).sign * every.dropna(axis=1)
        if min(means.shape) < 2:
            raise ValueError(
                f"ranks compare two or more methods on two or more data sets, and {metric} has "
                f"{means.shape[1]} on {means.shape[0]}. Read leaderboard() in their place"
            )
        ranks = means.rank(axis=1, ascending=False).mean().sort_values(kind="stable")
        columns = means[ranks.index].to_numpy().T
        statistic = p_value = math.nan
        if len(columns) > 2:  # two have Wilcoxon's test alone
            tied = (columns == columns[0]).all()
            statistic, p_value = np.array((0, 1) if tied else stats.friedmanchisquare(*columns))
        pairs = list(combinations(range(len(columns)), 2))
        corrected = holm(np.array([wilcoxon(columns[a] - columns[b]) for a, b in pairs]))
        differ = [pair for pair, p in zip(pairs, corrected, strict=True) if p < 0.05]
        groups = _runs([] if p_value >= 0.05 else differ, len(columns))
        table = pd.DataFrame({"method": ranks.index, "mean_rank": ranks.to_numpy()})
        table["groups"] = [
            tuple(k for k, (first, last) in enumerate(groups, 1) if first <= row <= last)
            for row in range(len(table))
        ]
        table["reference"] = table["method"].isin(record.references)
        table = table.assign(n_datasets=len(means), statistic=statistic, p_value=p_value)
        return cls(table, groups, [str(name) for name in every if name not in means])


def _runs(differ: list[tuple[int, int]], n: int) -> list[tuple[int, int]]:
    """Return the longest runs of positions that hold none of the pairs."""
    runs: list[tuple[int, int]] = []
    for first in range(n):
        last = min((b for a, b in differ if a >= first), default=n) - 1
        if not runs or last > runs[-1][1]:
            runs.append((first, last))
    return runs
