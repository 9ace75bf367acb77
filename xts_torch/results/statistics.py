"""The statistics behind the tables of `Results`: means, gaps, correlations and differences."""

import math
from collections.abc import Mapping
from itertools import combinations, product
from typing import Any

import numpy as np
from scipy import stats

from xts_torch.core.intervals import (
    ANYWHERE,
    FEW,
    Bounds,
    Row,
    Values,
    bootstrap,
    clip_interval,
    mean_with_interval,
    percentile_interval,
    row_means,
    student,
    variance_of_mean,
)


def mean_row(values: Values, bounds: Bounds = ANYWHERE) -> Row:
    """Return the mean of the defined values, and count the others."""
    defined = values[~np.isnan(values)]
    counts = {"n": len(defined), "n_undefined": len(values) - len(defined)}
    return mean_with_interval(defined, bounds, "mean") | counts


def of_differences(bounds: Bounds) -> Bounds:
    """Return the range of the difference of two values."""
    return bounds[0] - bounds[1], bounds[1] - bounds[0]


def gap_rows(by_class: Mapping[Any, Values], sign: int = 1, bounds: Bounds = ANYWHERE) -> list[Row]:
    """Return the gap in each pair of classes, and the mean made worse by half the mean gap.

    `sign` is -1 where lower is better.
    """
    defined = {label: values[~np.isnan(values)] for label, values in by_class.items()}
    means = {k: bootstrap(row_means, v, seed=i) for i, (k, v) in enumerate(defined.items())}
    sizes = {label: len(values) for label, values in defined.items() if len(values)}
    estimate = low = high = math.nan
    if len(sizes) > 1:
        draws = sign * np.stack([means[label] for label in sizes], 1)
        estimate, *ends = sign * _adjusted(draws, np.array([*sizes.values()]))
        low, high = clip_interval(estimate, min(ends), max(ends), bounds)
    penalised = {"adjusted_mean": estimate, "adjusted_low": low, "adjusted_high": high}
    rows = []
    for a, b in combinations(means, 2):
        gap = percentile_interval(means[a] - means[b], "gap")
        if min(len(defined[a]), len(defined[b])) < FEW:
            parts = [variance_of_mean(defined[label]) for label in (a, b)]
            gap["low"], gap["high"] = student(gap["gap"], parts, of_differences(bounds))
        rows.append({"class_a": a, "class_b": b} | gap | penalised)
    return rows


def _adjusted(draws: Values, sizes: Values) -> Values:
    """Return the mean less half the mean absolute gap, and its interval, from `bootstrap`'s means.

    Noise alone opens gaps, so a bootstrap of the statistic lies too low. The interval rests on two
    bounds that hold whatever the true gaps: noise adds at most its own mean gap, and at least what
    it would add if the classes kept their order.
    """
    k, means, shares = len(sizes), draws[0], sizes / sizes.sum()
    by_rank = (2 * np.arange(k) - k + 1) / (k * (k - 1))  # of sorted values, half their mean gap
    estimate = means @ shares - np.sort(means) @ by_rank
    if sizes.min() < 2:
        return np.array([estimate, np.nan, np.nan])
    widened = np.sqrt(sizes / (sizes - 1)) * stats.t.ppf(0.975, sizes - 1) / stats.norm.ppf(0.975)
    noise = (draws[1:] - means) * widened
    least = noise[:, means.argsort()] @ by_rank - noise @ shares
    most = np.sort(noise) @ by_rank - noise @ shares
    return np.asarray(
        estimate + np.array([0, np.percentile(least, 2.5), np.percentile(most, 97.5)])
    )


def spearman(a: Values, b: Values) -> Values:
    first, second = (stats.rankdata(v, axis=-1) - (v.shape[-1] + 1) / 2 for v in (a, b))
    scale = np.sqrt((first**2).sum(-1) * (second**2).sum(-1))
    return np.asarray((first * second).sum(-1) / np.where(scale > 0, scale, np.nan))


def correlation_row(a: Values, b: Values) -> Row:
    """Return Spearman's correlation over the samples where both are defined."""
    both = ~np.isnan(a + b)
    return percentile_interval(bootstrap(spearman, a[both], b[both]), "correlation") | {
        "n": int(both.sum())
    }


def wilcoxon(gaps: Values) -> float:
    """Return the two-sided p-value of the signed-rank test."""
    if not gaps.any():
        return 1.0 if len(gaps) else math.nan
    if len(gaps) > 13:
        return float(stats.wilcoxon(gaps).pvalue)
    # With ties, SciPy would try these signs one at a time.
    gaps = gaps[gaps != 0]
    ranks = stats.rankdata(abs(gaps))
    sums, seen = np.array([*product((0, 1), repeat=len(gaps))]) @ ranks, ranks[gaps > 0].sum()
    return min(1.0, 2 * float(min((sums <= seen).mean(), (sums >= seen).mean())))


def difference_row(a: Values, b: Values, bounds: Bounds = ANYWHERE) -> Row:
    """Return the mean paired difference, with Wilcoxon's signed-rank p-value."""
    gaps = (a - b)[~np.isnan(a - b)]
    row = mean_with_interval(gaps, of_differences(bounds), "difference")
    return row | {"n": len(gaps), "p_value": wilcoxon(gaps)}


def holm(p_values: Values) -> Values:
    """Correct a family of p-values by Holm's step-down rule. NaN is no test."""
    order = np.argsort(p_values)[: np.count_nonzero(~np.isnan(p_values))]
    corrected = np.full(len(p_values), np.nan)
    corrected[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return corrected.clip(max=1)
