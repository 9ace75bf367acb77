"""The statistics behind the tables of `Results`: within each run, and over seeds."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import combinations, product
from operator import itemgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from xts_torch.core import intervals
from xts_torch.core.columns import (
    SETTING,
    choose_columns,
    choose_numbers,
    item_keys,
    method_label,
    run_keys,
)
from xts_torch.core.errors import choose, collect_warnings, warn
from xts_torch.core.intervals import (
    ANYWHERE,
    FEW,
    Bounds,
    Row,
    Values,
    bootstrap,
    clip_interval,
    mean_with_interval,
    over_blocks,
    percentile_interval,
    row_means,
    student,
    t_interval,
    variance_of_mean,
)
from xts_torch.results.grouping import by_sample, per_group, side_by_side
from xts_torch.results.record import Record

Estimates = dict[Any, tuple[float, float, float]]  # each with its interval

_FEW_CLASSES = 4  # more have too many pairs to show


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


def class_estimates(rows: pd.DataFrame, bounds: Bounds) -> tuple[Estimates, Estimates]:
    """Return one method's mean in each class and, among a few classes, the gap in each pair.

    Intervals are over the seeds if there are several, and otherwise over the samples.
    """
    classes = sorted(rows["true_class"].unique())
    pairs = list(combinations(classes, 2)) if len(classes) <= _FEW_CLASSES else []
    if rows["seed"].nunique() > 1:
        samples = rows.groupby(["seed", "true_class", "sample"])["value"].mean()
        seeds = samples.groupby(["seed", "true_class"]).mean().unstack()
        means = {k: t_interval(seeds[k].to_numpy(), bounds) for k in classes}
        gaps = {(a, b): (seeds[a] - seeds[b]).to_numpy() for a, b in pairs}
        return means, {pair: t_interval(gap, of_differences(bounds)) for pair, gap in gaps.items()}
    values = {k: by_sample(own) for k, own in rows.groupby("true_class")}
    means = {k: itemgetter("mean", "low", "high")(mean_row(values[k], bounds)) for k in classes}
    found = gap_rows(values, bounds=bounds) if pairs else []
    return means, dict(zip(pairs, map(itemgetter("gap", "low", "high"), found), strict=True))


def _adjusted(draws: Values, sizes: Values) -> Values:
    """Return the mean less half the mean absolute gap, and its interval, from `bootstrap`'s means.

    Noise alone opens gaps, so a bootstrap of the statistic lies too low. The interval rests on two
    bounds that hold whatever the true gaps: noise adds at most its own mean gap, and at least what
    it would add if the classes kept their order.
    """
    k = len(sizes)
    means = draws[0]
    shares = sizes / sizes.sum()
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
    row = percentile_interval(bootstrap(spearman, a[both], b[both]), "correlation")
    if (n := int(both.sum())) < FEW:
        row["low"], row["high"] = _fisher(row["correlation"], n)
    return row | {"n": n}


def _fisher(correlation: float, n: int) -> Bounds:
    """Return the interval of Bonett and Wright (2000). A few samples may agree fully by chance."""
    if n < 4 or math.isnan(correlation):
        return math.nan, math.nan
    nearly_one = 1 - 12 / (n * (n**2 - 1))  # with two neighbours swapped
    middle = math.atanh(min(max(correlation, -nearly_one), nearly_one))
    margin = stats.norm.ppf(0.975) * math.sqrt((1 + correlation**2 / 2) / (n - 3))
    low = math.tanh(middle - margin)
    high = math.tanh(middle + margin)
    return min(low, correlation), max(high, correlation)


def wilcoxon(gaps: Values) -> float:
    """Return the two-sided p-value of the signed-rank test."""
    if not gaps.any():
        return 1.0 if len(gaps) else math.nan
    if len(gaps) > 13:
        return float(stats.wilcoxon(gaps).pvalue)
    # With ties, SciPy would try these signs one at a time.
    gaps = gaps[gaps != 0]
    ranks = stats.rankdata(abs(gaps))
    sums = np.array([*product((0, 1), repeat=len(gaps))]) @ ranks
    seen = ranks[gaps > 0].sum()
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


def summary(scores: pd.DataFrame, record: Record, by: str | Sequence[str] = ()) -> pd.DataFrame:
    def mean(part: pd.DataFrame) -> list[Row]:
        bounds = record.scale(part["metric"].iloc[0]).bounds
        counts = {"n": int(part["value"].count()), "n_undefined": int(part["value"].isna().sum())}
        return [mean_row(by_sample(part), bounds) | counts]

    keys = [*run_keys(scores), "method", "metric", *choose_columns(by, scores)]
    return record.with_class_names(per_group(scores, keys, mean), class_name="true_class")


def class_gaps(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def gaps(part: pd.DataFrame) -> list[Row]:
        by_class = {k: by_sample(rows) for k, rows in part.groupby("true_class")}
        scale = record.scale(part["metric"].iloc[0])
        return gap_rows(by_class, scale.sign, scale.bounds)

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
        row = correlation_row(first, second)
        if "block" in part:
            blocks = part.groupby("sample")["block"].first()[wide.index.get_level_values("sample")]
            row = over_blocks(
                row, "correlation", "", (-1, 1), spearman, blocks.to_numpy(), first, second
            )
        return [row]

    table = per_group(scores, [*run_keys(scores), "method", "true_class"], correlate)
    return record.with_class_names(table, class_name="true_class")


def differences(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def pairs(part: pd.DataFrame) -> list[Row]:
        wide = side_by_side(part, "method")
        bounds = record.scale(part["metric"].iloc[0]).bounds
        rows = [
            {"method_a": a, "method_b": b}
            | difference_row(wide[a].to_numpy(), wide[b].to_numpy(), bounds)
            for a, b in combinations(wide, 2)
        ]
        corrected = holm(np.array([row["p_value"] for row in rows], float))
        return [row | {"p_value": p} for row, p in zip(rows, corrected, strict=True)]

    return per_group(scores, [*run_keys(scores), "metric"], pairs)


def performance(scores: pd.DataFrame, record: Record) -> pd.DataFrame:
    def measure(part: pd.DataFrame) -> list[Row]:
        kind = record.kind_of(part)
        n_classes = record.run_of(part).n_classes
        items = part.drop_duplicates(item_keys(part))
        items = items.assign(place=items.groupby("sample").cumcount())
        true, predicted = (
            items.pivot(index="sample", columns="place", values=name)
            .fillna(kind.unknown)
            .to_numpy()
            for name in kind.columns
        )
        row = kind.performance(true, predicted, math.inf if n_classes is None else n_classes)
        if "block" in part:
            blocks = items.groupby("sample")["block"].first().to_numpy()
            for name, (_, bounds) in kind.measures.items():
                statistic = getattr(intervals, name)
                row = over_blocks(row, name, f"{name}_", bounds, statistic, blocks, true, predicted)
        return [row | {"n": len(true)}]

    return per_group(scores, run_keys(scores), measure)


def set_apart(table: pd.DataFrame, record: Record) -> pd.DataFrame:
    """Mark the references' rows, and put them after the methods of their data set and model."""
    apart = table["method"].isin(record.references).to_numpy()
    runs = [pd.factorize(table[key])[0] for key in reversed(run_keys(table))]
    marked = table.assign(method=list(map(method_label, table["method"], apart.tolist())))
    return marked.take(np.lexsort(np.stack([apart, *runs])))


def over_seeds(
    table: pd.DataFrame,
    value: str,
    by: str | Sequence[str] = (),
    *,
    contrast: tuple[str, Any, Any] | None = None,
    bounds: tuple[float, float] = ANYWHERE,
) -> pd.DataFrame:
    """Average a table's column over the seeds.

    Within a seed all rows weigh equally. The seeds are the replicates of Student's 95% interval, so
    one seed gives none. A seed that lacks rows which another has is left out, with a warning.

    Args:
        table: One of a study's tables, such as `summary()` or `correlations()`.
        contrast: `(column, a, b)` gives, seed by seed, the mean where that column is `a` less the
            mean where it is `b`. To contrast a contrast, put `seed` in the first call's `by`.
        bounds: The range that the interval keeps to.

    Returns:
        One row for each value of `by`, with the mean under the name `value`, and `low, high,
        n_seeds`.
    """
    if "seed" not in table:
        raise ValueError("the table has no column seed; Results.concat(..., by='seed') adds one")
    keys = choose_columns(by, table)
    value = choose_numbers(value, table)
    if contrast:
        [column] = choose_columns(contrast[0], table)
        ends = contrast[1:]
        if column in (*keys, "seed"):
            raise ValueError(f"{column} cannot be contrasted, since it is kept apart")
        for end in ends:
            if not table[column].eq(end).any():
                raise ValueError(f"no row has {column} {end!r}")
        table = table[table[column].isin(ends)]

    def estimate(part: pd.DataFrame) -> list[Row]:
        rows = _whole_seeds(part.dropna(subset=value))
        means = _contrast(rows, value, column, *ends) if contrast else _means(rows, value)
        found = t_interval(means.to_numpy(float), bounds)
        return [dict(zip((value, "low", "high"), found, strict=True)) | {"n_seeds": means.count()}]

    with collect_warnings():
        return per_group(table, keys, estimate)


def _means(rows: pd.DataFrame, value: str) -> "pd.Series[float]":
    return rows.groupby("seed")[value].mean()


def _whole_seeds(rows: pd.DataFrame) -> pd.DataFrame:
    """Drop each seed whose mean would be over other things than the rest's."""
    labels = rows.drop(columns="seed").select_dtypes(exclude="number").to_numpy().astype(str)
    counts = defaultdict[Any, Counter[Any]](Counter)
    most = Counter[Any]()
    for seed, kind in zip(rows["seed"].tolist(), map(tuple, labels.tolist()), strict=True):
        counts[seed][kind] += 1
        most[kind] = max(most[kind], counts[seed][kind])
    short = sorted(seed for seed, own in counts.items() if own != most)
    for seed in short:
        message = f"seed {seed} is left out wherever it lacks rows that others have"
        warn("incomplete_seed", message, str(seed))
    return rows[~rows["seed"].isin(short)]


def _contrast(rows: pd.DataFrame, value: str, column: str, a: Any, b: Any) -> "pd.Series[float]":
    first, second = (rows[rows[column] == end] for end in (a, b))
    for key in (key for key in SETTING if key in rows and key != column):
        if set(first[key]) != set(second[key]):
            warn("contrast", f"{a!r} and {b!r} are not contrasted where they differ in {key}s")
            first = first[:0]
    return _means(first, value) - _means(second, value)
