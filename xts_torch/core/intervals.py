"""Estimates with 95% intervals. A statistic takes many resamples at once, along its first axis."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[Any]
Row = dict[str, Any]
Bounds = tuple[float, float]

ANYWHERE = (-math.inf, math.inf)
FEW = 30  # with fewer values the bootstrap is too narrow, and Student's interval stands in
_N_RESAMPLES = 1000
_BLOCK = 2**20  # values resampled at a time
_ALL = (1, 2)


def bootstrap(statistic: Callable[..., Values], *columns: Values, seed: int = 0) -> Values:
    """Return the statistic of the data, then of each bootstrap resample of its rows."""
    n = len(columns[0])
    if n == 0:
        return np.full(1 + _N_RESAMPLES, np.nan)
    rng = np.random.default_rng(seed)
    step = max(1, _BLOCK // n)
    results = [statistic(*(column[None] for column in columns))]
    for done in range(0, _N_RESAMPLES, step):
        rows = rng.integers(n, size=(min(step, _N_RESAMPLES - done), n))
        # One value says nothing about the spread.
        results.append(statistic(*(column[rows] for column in columns)) + (np.nan if n == 1 else 0))
    return np.concatenate(results)


def percentile_interval(draws: Values, name: str, prefix: str = "") -> Row:
    """Name the estimate of `bootstrap` and its percentile interval."""
    defined = draws[1:][~np.isnan(draws[1:])]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return {name: draws[0], f"{prefix}low": low, f"{prefix}high": high}


def estimate(name: str, statistic: Callable[..., Values], *columns: Values) -> Row:
    """Return a statistic under `name`, and its bootstrap interval as `name_low` and `name_high`."""
    return percentile_interval(bootstrap(statistic, *columns), name, f"{name}_")


def row_means(values: Values) -> Values:
    return np.asarray(values.mean(-1))


def student(mean: float, parts: list[tuple[float, int]], bounds: Bounds) -> Bounds:
    """Return Student's interval from the independent parts of a mean's variance.

    Each comes with its degrees of freedom, which are joined by Satterthwaite's rule.
    """
    if not parts or min(freedom for _, freedom in parts) < 1:
        return math.nan, math.nan
    margin = variance = sum(part for part, _ in parts)
    if variance > 0:
        freedom = 1 / sum((part / variance) ** 2 / freedom for part, freedom in parts)
        margin = math.sqrt(variance) * float(stats.t.ppf(0.975, freedom))
    return clip_interval(mean, mean - margin, mean + margin, bounds)


def clip_interval(estimate: float, low: float, high: float, bounds: Bounds) -> Bounds:
    return max(low, min(bounds[0], estimate)), min(high, max(bounds[1], estimate))


def variance_of_mean(values: Values) -> tuple[float, int]:
    return (values.var(ddof=1) / len(values) if len(values) > 1 else math.nan), len(values) - 1


def t_interval(values: Values, bounds: Bounds = ANYWHERE) -> tuple[float, float, float]:
    """Return the mean of a few independent values, with Student's interval."""
    values = values[~np.isnan(values)]
    mean = float(values.mean()) if len(values) else math.nan
    return mean, *student(mean, [variance_of_mean(values)], bounds)


def wilson(share: float, n: int) -> Bounds:
    """Return Wilson's interval for a share of `n` trials, which need not be a whole number."""
    pull = stats.norm.ppf(0.975) ** 2 / n
    middle = share + pull / 2
    margin = math.sqrt(pull * (share * (1 - share) + pull / 4))
    low, high = (float(middle + end) / (1 + pull) for end in (-margin, margin))
    return float(low if share > 0 else 0), float(high if share < 1 else 1)


def mean_with_interval(values: Values, bounds: Bounds, name: str, prefix: str = "") -> Row:
    found: tuple[Any, ...]
    if bounds == (0, 1) and len(values) > 1 and np.isin(values, bounds).all():
        # Hits and misses: the others have no width when all are hits.
        found = (values.mean(), *wilson(values.mean(), len(values)))
    elif len(values) < FEW:
        found = t_interval(values, bounds)
    else:
        return percentile_interval(bootstrap(row_means, values), name, prefix)
    return dict(zip((name, f"{prefix}low", f"{prefix}high"), found, strict=True))


def over_blocks(
    row: Row,
    name: str,
    prefix: str,
    bounds: Bounds,
    statistic: Callable[..., Values],
    blocks: Values,
    *columns: Values,
) -> Row:
    """Widen an interval for samples that are independent only from block to block.

    This is the jackknife, which leaves out one of at most 30 groups of blocks at a time.
    """
    numbers = np.unique(blocks, return_inverse=True)[1]
    n = min(FEW, int(numbers.max(initial=0)) + 1)
    groups = numbers * n // (numbers.max(initial=0) + 1)
    if n < 2:
        return row | {f"{prefix}low": math.nan, f"{prefix}high": math.nan}
    left_out = np.concatenate(
        [statistic(*(c[groups != k][None] for c in columns)) for k in range(n)]
    )
    left_out = left_out[~np.isnan(left_out)]
    variance = (n - 1) * float(left_out.var()) if len(left_out) else math.nan
    low, high = student(row[name], [(variance, n - 1)], bounds)
    return row | {
        f"{prefix}low": min(low, row[f"{prefix}low"]),
        f"{prefix}high": max(high, row[f"{prefix}high"]),
    }


def accuracy(true: Values, predicted: Values) -> Values:
    """A label of -1 is left out."""
    return _ratio(((true == predicted) & (true >= 0)).sum(_ALL), (true >= 0).sum(_ALL))


def f1(true: Values, predicted: Values) -> Values:
    """Weighted by the classes' sizes. A label of -1 is left out."""
    total = np.zeros(len(true))
    for label in np.unique(true[true >= 0]):
        has = true == label
        said = predicted == label
        share = has.sum(_ALL) / np.maximum((true >= 0).sum(_ALL), 1)
        total += share * 2 * (has & said).sum(_ALL) / np.maximum(has.sum(_ALL) + said.sum(_ALL), 1)
    return total


def r2(true: Values, predicted: Values) -> Values:
    """The mean over the outputs that vary. Pooled, their different levels would count as skill."""
    each = 1 - _ratio(((true - predicted) ** 2).mean(1), true.var(1))
    return _ratio(np.nansum(each, 1), np.isfinite(each).sum(1))


def rmse(true: Values, predicted: Values) -> Values:
    return np.asarray(np.sqrt(((true - predicted) ** 2).mean(_ALL)))


def auroc(true: Values, scores: Values) -> Values:
    n_strange = true.sum(_ALL)
    n_normal = (1 - true).sum(_ALL)
    wins = (true * stats.rankdata(scores, axis=1)).sum(_ALL) - n_strange * (n_strange + 1) / 2
    return _ratio(wins, n_strange * n_normal)


def average_precision(true: Values, scores: Values) -> Values:
    flagged, found = (
        stats.rankdata(values, "max", axis=1)
        for values in (-scores, np.where(true > 0, -scores, np.inf))
    )
    return _ratio((true * found / flagged).sum(_ALL), true.sum(_ALL))


def _ratio(above: Values, below: Values) -> Values:
    return np.asarray(above / np.where(below > 0, below, np.nan))
