"""Which method is best over several data sets, models and seeds."""

import math
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from xts_torch.core.columns import RUN_KEYS, SETTING
from xts_torch.core.errors import choose, warn
from xts_torch.core.intervals import ANYWHERE, Bounds, Values, student
from xts_torch.core.names import listed
from xts_torch.metrics.registry import in_words, title_of
from xts_torch.results.grouping import side_by_side
from xts_torch.results.record import Record
from xts_torch.results.statistics import holm, mean_row, wilcoxon

CELL = list(RUN_KEYS)
_MATTERS = 0.01  # the least lead over a reference that counts


def defined_metrics(scores: pd.DataFrame) -> list[str]:
    """Return the metrics that have any value, in their order."""
    defined = scores.groupby("metric", sort=False)["value"].count()
    return list(defined.index[defined > 0])


def rows_of_metric(scores: pd.DataFrame, metric: str | None) -> pd.DataFrame:
    """Return a metric's scores, with all of a study's columns; by default the first metric's."""
    listed = scores["metric"].unique().tolist()
    metric = next((label for label in listed if title_of(label) == metric), metric)
    metric = choose("metric", metric or [*defined_metrics(scores), *listed][0], listed)
    absent: Any = {name: 0 for name in CELL if name not in scores}
    return scores[scores["metric"] == metric].assign(**absent)


def by_method(rows: pd.DataFrame) -> pd.DataFrame:
    """Return a column for each method, and a row for each cell's sample that has any score."""
    return side_by_side(rows, "method").dropna(how="all")


def pooled_mean(values: "pd.Series[float]", bounds: Bounds) -> tuple[float, float, float]:
    """Return the mean of a column of `by_method`, and its interval.

    Where a data set and model have several seeds, these are the replicates; elsewhere the samples
    are. Replicates of one number count together, since models share their test samples.
    """
    defined = values.notna().to_numpy()
    index: Any = values.index
    dataset, model, seed, sample = (codes[defined].astype(np.int64) for codes in index.codes[:4])
    scores = values.to_numpy()[defined]
    setting = _numbered(dataset, model)
    _, firsts, cell = np.unique(_numbered(setting, seed), return_index=True, return_inverse=True)
    if len(firsts) < 2:
        row = mean_row(scores, bounds)
        return row["mean"], row["low"], row["high"]
    cells = _means(scores, cell)
    is_alone = np.bincount(setting[firsts]) == 1
    replicated = ~is_alone[setting[firsts]]
    alone = is_alone[setting]
    parts = [
        _variance(*replicates, len(is_alone))
        for replicates in (
            (cells[replicated], setting[firsts][replicated], seed[firsts][replicated]),
            (scores[alone], setting[alone], sample[alone]),
        )
        if len(replicates[0])
    ]
    mean = float(_means(cells, setting[firsts]).mean())
    return mean, *student(mean, parts, bounds)


def _numbered(first: Values, second: Values) -> Values:
    """Number the distinct pairs of codes from 0."""
    return np.unique(first * (second.max(initial=0) + 1) + second, return_inverse=True)[1]


def _means(values: Values, groups: Values) -> Values:
    return np.asarray(np.bincount(groups, values) / np.bincount(groups).clip(min=1))


def _variance(values: Values, setting: Values, key: Values, n_settings: int) -> tuple[float, int]:
    """Return what these replicates add to the variance of the mean, and its degrees of freedom."""
    sizes = np.bincount(setting)[setting]
    if sizes.min() < 2:
        return math.nan, 0
    shares = (values - _means(values, setting)[setting]) / np.sqrt(sizes * (sizes - 1)) / n_settings
    return float((np.bincount(key, shares) ** 2).sum()), int(sizes.min()) - 1


def means_by(rows: pd.DataFrame, keys: list[str]) -> "pd.Series[float]":
    """Return the mean for each value of `keys`.

    It is NaN for a method that lacks a data set, model or seed which another has: its mean over the
    rest would not be comparable.
    """
    others = [key for key in keys if key != "method"]
    means = rows.groupby([*dict.fromkeys([*others, *CELL]), "method"], sort=False)["value"].mean()
    order = means.droplevel("method").index.unique()  # which unstack would sort
    wide = means.unstack("method").reindex(order).dropna(how="all")
    complete = wide.notna().groupby(others, sort=False).all()
    wide = wide.groupby([*dict.fromkeys([*others, *SETTING])], sort=False).mean()
    whole = wide.groupby(others, sort=False).mean().where(complete)
    stacked: Any = whole[rows["method"].unique()].stack(future_stack=True)
    return pd.Series(stacked)


class Leaderboard:
    """The methods under one metric.

    Attributes:
        table: See `Results.leaderboard`.
        unranked: The methods without a score in some run where others have one.
    """

    def __init__(self, scores: pd.DataFrame, record: Record, metric: str | None) -> None:
        rows = rows_of_metric(scores, metric)
        self.metric: str = rows["metric"].iloc[0]
        self.scale = record.scale(self.metric)
        self._values = by_method(rows)
        scored = self._values.notna().groupby(CELL).any()
        self.unranked = [str(name) for name in scored if not scored[name].all()]
        self.datasets: list[str] = list(scored.index.unique("dataset"))
        known = record.references
        self.references = [str(name) for name in scored if name in known and scored[name].any()]

        declared = record.declaration(self.metric)
        self._least_lead = _MATTERS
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
        is_retired = table["method"].isin(record.retired)
        table["rank"] = (
            (-self.scale.sign * table["mean"].mask(is_retired)).rank(method="min").astype("Int64")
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
        f"Not ranked, for lack of {in_words(metric)} on a data set, model or seed that the others "
        f"have: {listed(methods)}."
        if methods
        else ""
    )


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
        every = means_by(rows[~rows["method"].isin(record.retired)], ["dataset", "method"]).unstack(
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
