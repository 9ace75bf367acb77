"""Estimates and their intervals as text, singly and in a table."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from xts_torch.core.names import choose_columns, choose_numbers, interval_columns, label_in
from xts_torch.core.schema import Index, parse
from xts_torch.results.columns import spread
from xts_torch.results.styled import of_text


def fixed(value: float, places: int = 3) -> str:
    """Round a number, without a minus before 0.00."""
    return f"{round(value, places) + 0:.{places}f}"


def with_interval(
    mean: float, low: float, high: float, places: int = 2, mean_places: int = 3
) -> str:
    """Write an estimate and, if there is one, its interval."""
    if pd.isna(mean):
        return "undefined"
    ends = "" if pd.isna(low) else f" [{fixed(low, places)}, {fixed(high, places)}]"
    return fixed(mean, mean_places) + ends


def tabulate_intervals(
    table: pd.DataFrame,
    rows: str | Sequence[str],
    value: str = "mean",
    *,
    columns: str | Sequence[str] = (),
    places: int = 2,
) -> Styler:
    """Lay out estimates for a paper, as text such as `0.13 [0.04, 0.22]`.

    In a leaderboard the references are named so, and a dagger marks a method that is not shown to
    beat them.

    Args:
        table: A table of results, such as `leaderboard()` or the outcome of `over_seeds`.
        rows: The columns whose values run down the side.
        value: The column to show. Its interval is the `low` and `high` that follow it, if any do.
        columns: The columns whose values run along the top. With `rows`, they must tell all rows of
            the table apart.

    Returns:
        A pandas `Styler`, for `.to_latex()` or `.to_html()`. The text is in `.data`.
    """
    value, places = choose_numbers(value, table), parse(Index, places, "places")
    down, across = choose_columns(rows, table), choose_columns(columns, table)
    keys = [*down, *across]
    if not down or len({*keys, value}) <= len(keys):
        raise ValueError(
            f"rows must name a column, and none may be named twice; got {[*keys, value]}"
        )
    ends = interval_columns(value, table)
    cells = pd.DataFrame(
        {key: label_in(row, key) for key in keys} | {value: _text(row, value, ends, places)}
        for row in table.to_dict("records")
    )
    if cells.empty or cells.duplicated(keys).any():
        raise ValueError(
            "expected one row of the table for each cell; name what tells its rows apart in rows "
            "or columns"
        )
    return of_text(spread(cells, down, across, value) if across else cells.set_index(down))


def _text(row: dict[Hashable, Any], value: str, ends: list[str], places: int) -> str:
    if pd.isna(row[value]):
        return ""
    low, high = [row[end] for end in ends] or [math.nan] * 2
    unproven = row.get("beats_references") is False and not row.get("reference")
    return with_interval(row[value], low, high, places, places) + " \N{DAGGER}" * unproven
