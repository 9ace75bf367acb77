"""Any table with a row for each seed, as means with intervals."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from xts_torch.core.errors import collect_warnings, warn
from xts_torch.core.intervals import ANYWHERE, Row, t_interval
from xts_torch.core.names import choose_columns, choose_numbers
from xts_torch.results.columns import SETTING, per_group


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
    keys, value = choose_columns(by, table), choose_numbers(value, table)
    if contrast:
        [column], ends = choose_columns(contrast[0], table), contrast[1:]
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
    labels = rows.drop(columns="seed").select_dtypes(exclude="number")
    kinds = labels.groupby([*labels], dropna=False).ngroup() if labels.size else 0
    counts = rows.assign(kind=kinds).groupby(["seed", "kind"]).size().unstack(fill_value=0)
    short = counts.index[counts.lt(counts.max()).any(axis=1)]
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
