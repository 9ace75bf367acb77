"""Means over several data sets, models and seeds. The first two weigh equally; seeds replicate."""

import math
from typing import Any

import numpy as np
import pandas as pd

from xts_torch.results.columns import RUN_KEYS, SETTING, side_by_side
from xts_torch.results.statistics import mean_row
from xts_torch.support.errors import choose
from xts_torch.support.intervals import Bounds, student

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
    values = values.dropna()
    cells = values.groupby(CELL).mean()
    if len(cells) < 2:
        row = mean_row(values.to_numpy(), bounds)
        return row["mean"], row["low"], row["high"]
    settings = cells.groupby(SETTING)
    alone = (settings.transform("size") == 1).to_numpy()
    samples = values.loc[
        values.droplevel(values.index.names[len(CELL) :]).index.isin(cells.loc[alone].index)
    ]
    parts = [
        _variance(replicates, key, settings.ngroups)
        for replicates, key in ((cells[~alone], "seed"), (samples, "sample"))
        if len(replicates)
    ]
    mean = float(settings.mean().mean())
    return mean, *student(mean, parts, bounds)


def _variance(replicates: "pd.Series[float]", key: str, n_settings: int) -> tuple[float, int]:
    """Return what these replicates add to the variance of the mean, and its degrees of freedom."""
    groups = replicates.groupby(SETTING)
    sizes = groups.transform("size")
    if sizes.min() < 2:
        return math.nan, 0
    shares = (replicates - groups.transform("mean")) / np.sqrt(sizes * (sizes - 1)) / n_settings
    return float((shares.groupby(key).sum() ** 2).sum()), int(sizes.min()) - 1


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
