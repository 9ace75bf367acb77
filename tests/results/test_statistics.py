"""Seeded simulations: each 95% interval must cover the truth in at least 88% of trials."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from xts_torch.core.intervals import ANYWHERE, t_interval
from xts_torch.predict.outputs import KINDS
from xts_torch.results import statistics
from xts_torch.results.leaderboard import CELL, pooled_mean


def coverage(trial, truth, n=200):
    rng = np.random.default_rng(0)
    return np.mean([low <= truth <= high for low, high in (trial(rng) for _ in range(n))])


def ends(row, prefix=""):
    return row[f"{prefix}low"], row[f"{prefix}high"]


@pytest.mark.parametrize("n", [5, 30])
def test_means_and_differences(n):
    def skewed(rng):
        return rng.beta(5, 2, n)

    assert coverage(lambda rng: ends(statistics.mean_row(skewed(rng), (0, 1))), 5 / 7) >= 0.9
    assert coverage(lambda rng: ends(statistics.difference_row(skewed(rng), skewed(rng))), 0) >= 0.9


@pytest.mark.parametrize(
    ("means", "n"),
    [
        ([0] * 2, 30),
        ([0] * 5, 30),
        ([0] * 10, 30),
        ([0, 2], 30),
        ([0, 0, 0.3, 1, 2], 30),
        ([0] * 3, 5),
    ],
)
def test_class_gaps(means, n):
    rng = np.random.default_rng(1)
    rows = [
        statistics.gap_rows({k: rng.normal(mean, 1, n) for k, mean in enumerate(means)})[0]
        for _ in range(100)
    ]
    truth = np.mean(means) - np.mean([abs(a - b) for a, b in combinations(means, 2)]) / 2
    assert np.mean([row["adjusted_low"] <= truth <= row["adjusted_high"] for row in rows]) >= 0.88
    assert np.mean([row["low"] <= means[0] - means[1] <= row["high"] for row in rows]) >= 0.88
    assert np.mean([row["adjusted_high"] - row["adjusted_low"] for row in rows]) < 5 / n**0.5


def test_the_adjusted_mean_of_many_classes_lies_in_its_interval():
    row = statistics.gap_rows(dict(enumerate(np.random.default_rng(0).normal(size=(100, 30)))))[0]
    assert row["adjusted_low"] < row["adjusted_mean"] < 0 < row["adjusted_high"]


def test_the_adjusted_mean_is_worse_in_the_metrics_own_direction():
    classes = {0: np.array([1.0, 1.1, 0.9]), 1: np.array([3.0, 3.1, 2.9])}
    [higher], [lower] = (statistics.gap_rows(classes, sign) for sign in (1, -1))
    assert (higher["adjusted_mean"], lower["adjusted_mean"]) == pytest.approx((1, 3))
    assert lower["adjusted_low"] < 3 < lower["adjusted_high"] < 4


@pytest.mark.parametrize("accuracy", [0.7, 0.98])
def test_performance(accuracy):
    true, rng = np.arange(60)[:, None] % 2, np.random.default_rng(0)
    rows = [
        KINDS["logits"].performance(true, true ^ (rng.random((60, 1)) > accuracy), 2)
        for _ in range(150)
    ]
    for name in ("accuracy_", "f1_"):
        assert (
            np.mean([low <= accuracy <= high <= 1 for low, high in (ends(r, name) for r in rows)])
            >= 0.88
        )


def test_regressions_and_correlations():
    def pair(rng):
        true = rng.normal(size=(30, 1))
        return true, true + rng.normal(0, 0.5, (30, 1))

    assert (
        coverage(lambda rng: ends(KINDS["regression"].performance(*pair(rng), 1), "r2_"), 0.75)
        >= 0.88
    )
    assert (
        coverage(lambda rng: ends(KINDS["regression"].performance(*pair(rng), 1), "rmse_"), 0.5)
        >= 0.88
    )
    spearman = 6 / np.pi * np.arcsin(1.25**-0.5 / 2)
    assert coverage(lambda rng: ends(statistics.correlation_row(*pair(rng))), spearman, 100) >= 0.88


@pytest.mark.parametrize("seeds", [(1, 1), (3, 3), (1, 4)])
def test_pooled_means(seeds):
    keys = [
        (d, m, s, i) for d in (0, 1) for m in (0, 1) for s in range(seeds[d]) for i in range(30)
    ]
    index = pd.MultiIndex.from_tuples(keys, names=[*CELL, "sample"])
    dataset, _, seed, sample = np.array(keys).T

    def trial(rng):
        # Models share their samples, and a seed moves all of its cell.
        shared = rng.normal(size=(2, 4, 30))[dataset, seed, sample]
        of_seed = rng.normal(0, 0.5, 4)[seed] * (np.array(seeds)[dataset] > 1)
        values = dataset + shared + of_seed + rng.normal(0, 0.2, len(keys))
        return pooled_mean(pd.Series(values, index), ANYWHERE)[1:]

    assert 0.88 <= coverage(trial, 0.5, 100) < 1


def test_intervals_keep_to_the_range():
    assert ends(statistics.mean_row(np.array([0.99, 0.98, 0.5]), (0, 1)))[1] == 1
    assert t_interval(np.array([0.97, 1.0]), (0, 1))[2] == 1
    low, high = ends(statistics.mean_row(np.ones(40), (0, 1)))
    assert (low, high) == pytest.approx((40 / (40 + 1.96**2), 1), abs=1e-4)


@pytest.mark.parametrize("n", [2, 4, 7, 14, 60])
def test_wilcoxon_with_ties_and_zeros_is_scipys(n):
    gaps = np.random.default_rng(n).integers(-2, 5, n) + 0.0
    assert statistics.wilcoxon(gaps) == pytest.approx(stats.wilcoxon(gaps).pvalue)


def test_thirteen_ties_are_not_left_to_scipy(monkeypatch):
    monkeypatch.delattr(stats, "wilcoxon")  # which takes half a minute over them
    assert statistics.wilcoxon(np.ones(13)) == 2 / 2**13


@pytest.mark.parametrize("n", [4, 6, 12])
def test_a_correlation_of_few_samples_is_not_taken_for_sure(n):
    rng, truth = np.random.default_rng(0), 6 / np.pi * np.arcsin(0.4)
    draws = rng.multivariate_normal([0, 0], [[1, 0.8], [0.8, 1]], (150, n))
    rows = [statistics.correlation_row(*draw.T) for draw in draws]
    assert np.mean([row["low"] <= truth <= row["high"] for row in rows]) >= 0.92
    assert np.isnan(statistics.correlation_row(np.arange(3.0), np.arange(3.0))["low"])
