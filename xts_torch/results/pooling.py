"""Means over several data sets, models and seeds. The first two weigh equally; seeds replicate."""

import math
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.core.errors import choose
from xts_torch.core.intervals import Bounds, Values, student
from xts_torch.results.columns import RUN_KEYS, SETTING, side_by_side
from xts_torch.results.statistics import mean_row

CELL = list(RUN_KEYS)


def defined_metrics(scores: pd.DataFrame) -> list[str]:
    """Return the metrics that have any value, in their order."""
    defined = scores.groupby("metric", sort=False)["value"].count()
    return list(defined.index[defined > 0])


def rows_of_metric(scores: pd.DataFrame, metric: str | None) -> pd.DataFrame:
    """Return a metric's scores, with all of a study's columns; by default the first metric's."""
    listed = scores["metric"].unique().tolist()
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
    scores, setting = values.to_numpy()[defined], _numbered(dataset, model)
    _, firsts, cell = np.unique(_numbered(setting, seed), return_index=True, return_inverse=True)
    if len(firsts) < 2:
        row = mean_row(scores, bounds)
        return row["mean"], row["low"], row["high"]
    cells, is_alone = _means(scores, cell), np.bincount(setting[firsts]) == 1
    replicated, alone = ~is_alone[setting[firsts]], is_alone[setting]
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
