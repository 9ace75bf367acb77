"""The ways in which a score table is grouped and pivoted."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from xts_torch.core.columns import item_keys, run_keys
from xts_torch.core.intervals import Row


def side_by_side(rows: pd.DataFrame, column: str, in_blocks: bool = True) -> pd.DataFrame:
    """Return the values with a column for each method, or each metric, in their order.

    A sample's outputs are not independent, so they become one row. So do the windows of a block.
    """
    runs = run_keys(rows)
    wide = rows.pivot(index=[*runs, *item_keys(rows)], columns=column, values="value")
    if "output" in rows:
        wide = wide.groupby([*runs, "sample"]).mean()
    if in_blocks and "block" in rows:
        blocks = rows.groupby([*runs, "sample"])["block"].first().reindex(wide.index)
        wide = _by_block(
            wide, [wide.index.get_level_values(key) for key in runs], blocks.rename("sample")
        )
    return wide.reindex(columns=rows[column].unique())


def _by_block(wide: pd.DataFrame, runs: list[Any], blocks: "pd.Series[int]") -> pd.DataFrame:
    """Return a row for each block. Those have the samples' mean, and the variance of that mean."""
    groups = wide.groupby([*runs, blocks])
    sums = groups.sum(min_count=1)
    sizes = groups.count().replace(0, np.nan)
    run = list(sums.index.names[:-1]) or (lambda _: 0)
    usual = sizes.groupby(run).transform("mean")
    mean = sums.groupby(run).transform("mean") / usual
    return pd.DataFrame(mean + (sums - sizes * mean) / usual)


def by_sample(rows: pd.DataFrame) -> NDArray[np.float64]:
    """Return one method's values in one run, as independent ones. See `side_by_side`."""
    is_plain = "output" not in rows and "block" not in rows
    return rows["value"].to_numpy() if is_plain else side_by_side(rows, "method").to_numpy()[:, 0]


def stacked(tables: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Join score tables. Beside a forecast, a model with one output has the output 0."""
    whole = pd.concat(tables, ignore_index=True)
    if "block" in whole:
        whole["block"] = whole["block"].fillna(whole["sample"]).astype(np.int64)
    return whole.fillna({"output": 0}).astype({"output": np.int64}) if "output" in whole else whole


def in_order(scores: pd.DataFrame, methods: Iterable[str], metrics: Iterable[str]) -> pd.DataFrame:
    """Sort one run's rows by item, method and metric. Labels that are not named come last."""
    places = [
        pd.Index([*labels, *scores[name].unique()]).unique().get_indexer(pd.Index(scores[name]))
        for name, labels in (("metric", metrics), ("method", methods))
    ]
    items = [scores[name].to_numpy() for name in reversed(item_keys(scores))]
    return scores.take(np.lexsort([*places, *items])).reset_index(drop=True)


def per_group(
    table: pd.DataFrame, keys: Sequence[str], rows: Callable[[pd.DataFrame], Iterable[Row]]
) -> pd.DataFrame:
    """Collect the rows that each group gives. Names keep their order, and numbers are sorted."""
    if not keys:
        return pd.DataFrame(list(rows(table)))
    keys = list(dict.fromkeys(keys))
    places = [
        pd.factorize(table[key], table[key].dtype.kind in "iu", use_na_sentinel=False)[0]
        for key in keys
    ]
    found = [
        {key: part[key].iloc[0] for key in keys} | row
        for _, part in table.groupby(places)
        for row in rows(part)
    ]
    return pd.DataFrame(found, columns=None if found else keys)
