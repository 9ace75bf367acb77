"""Estimates with 95% intervals. Statistics work along the last axis, on many resamples at once."""

from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import stats

Values = NDArray[Any]
Row = dict[str, Any]

_N_RESAMPLES = 1000
_BLOCK = 2**20  # values resampled at a time


def _resample(statistic: Callable[..., Values], *columns: Values, seed: int = 0) -> Values:
    """Return the statistic of the data, then of each bootstrap resample of its rows."""
    n = len(columns[0])
    if n == 0:
        return np.full(1 + _N_RESAMPLES, np.nan)
    rng, step = np.random.default_rng(seed), max(1, _BLOCK // n)
    results = [statistic(*(column[None] for column in columns))]
    for done in range(0, _N_RESAMPLES, step):
        rows = rng.integers(n, size=(min(step, _N_RESAMPLES - done), n))
        # One value says nothing about the spread.
        results.append(statistic(*(column[rows] for column in columns)) + (np.nan if n == 1 else 0))
    return np.concatenate(results)


def _estimate(draws: Values, name: str, prefix: str = "") -> Row:
    """Name the estimate of `_resample` and its percentile interval."""
    defined = draws[1:][~np.isnan(draws[1:])]
    low, high = np.percentile(defined, [2.5, 97.5]) if len(defined) else (np.nan, np.nan)
    return {name: draws[0], f"{prefix}low": low, f"{prefix}high": high}


def _mean(values: Values) -> Values:
    return np.asarray(values.mean(-1))


def mean_row(values: Values) -> Row:
    """Return the mean of the defined values, and count the others."""
    defined = values[~np.isnan(values)]
    counts = {"n": len(defined), "n_undefined": len(values) - len(defined)}
    return _estimate(_resample(_mean, defined), "mean") | counts


def gap_rows(by_class: Mapping[Any, Values]) -> list[Row]:
    """Return the gap in each pair of classes, and the mean less half the mean absolute gap."""
    defined = {label: values[~np.isnan(values)] for label, values in by_class.items()}
    means = {k: _resample(_mean, v, seed=i) for i, (k, v) in enumerate(defined.items())}
    sizes = {label: len(values) for label, values in defined.items() if len(values)}
    gaps = {(a, b): means[a] - means[b] for a, b in combinations(means, 2)}
    adjusted = np.full(1 + _N_RESAMPLES, np.nan)
    if len(sizes) > 1:
        overall = np.average([means[label] for label in sizes], axis=0, weights=[*sizes.values()])
        adjusted = (
            overall - np.mean([abs(gaps[pair]) for pair in combinations(sizes, 2)], axis=0) / 2
        )
    penalised = _estimate(adjusted, "adjusted_mean", "adjusted_")
    return [
        {"class_a": a, "class_b": b} | _estimate(gap, "gap") | penalised
        for (a, b), gap in gaps.items()
    ]


def _spearman(a: Values, b: Values) -> Values:
    first, second = (stats.rankdata(v, axis=-1) - (v.shape[-1] + 1) / 2 for v in (a, b))
    scale = np.sqrt((first**2).sum(-1) * (second**2).sum(-1))
    return np.asarray((first * second).sum(-1) / np.where(scale > 0, scale, np.nan))


def correlation_row(a: Values, b: Values) -> Row:
    """Return Spearman's correlation over the samples where both are defined."""
    both = ~np.isnan(a + b)
    return _estimate(_resample(_spearman, a[both], b[both]), "correlation") | {"n": int(both.sum())}


def difference_row(a: Values, b: Values) -> Row:
    """Return the mean paired difference, with Wilcoxon's signed-rank p-value."""
    gaps = (a - b)[~np.isnan(a - b)]
    p_value = stats.wilcoxon(gaps).pvalue if gaps.any() else 1.0 if len(gaps) else np.nan
    return _estimate(_resample(_mean, gaps), "difference") | {"n": len(gaps), "p_value": p_value}


def holm(p_values: Values) -> Values:
    """Correct a family of p-values by Holm's step-down rule. NaN is no test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)


def _weighted_f1(true: Values, predicted: Values) -> Values:
    total = np.zeros(len(true))
    for label in np.unique(true):
        has, said = true == label, predicted == label
        total += has.mean(-1) * 2 * (has & said).sum(-1) / np.maximum(has.sum(-1) + said.sum(-1), 1)
    return total


def performance_row(true: Values, predicted: Values) -> Row:
    """Return accuracy and F1, the latter weighted by the classes' sizes."""
    accuracy = _estimate(_resample(_mean, true == predicted), "accuracy", "accuracy_")
    f1 = _estimate(_resample(_weighted_f1, true, predicted), "f1", "f1_")
    return accuracy | f1 | {"n": len(true)}


def _r2(true: Values, predicted: Values) -> Values:
    spread = true.var(-1)
    return np.asarray(1 - ((true - predicted) ** 2).mean(-1) / np.where(spread > 0, spread, np.nan))


def regression_row(true: Values, predicted: Values) -> Row:
    """Return the explained share of the targets' variance, and the root mean square error."""
    r2 = _estimate(_resample(_r2, true, predicted), "r2", "r2_")
    rmse = _estimate(np.sqrt(_resample(_mean, (true - predicted) ** 2)), "rmse", "rmse_")
    return r2 | rmse | {"n": len(true)}


def t_interval(values: Values) -> tuple[float, float, float]:
    """Return the mean of a few independent runs with Student's interval; too few to bootstrap."""
    values = values[~np.isnan(values)]
    if len(values) < 2:
        return (float(values[0]) if len(values) else np.nan), np.nan, np.nan
    mean, margin = values.mean(), stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)
    return float(mean), float(mean - margin), float(mean + margin)
