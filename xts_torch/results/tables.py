"""Tables for a paper: estimates with their intervals, right in both HTML and LaTeX."""

import html
import math
from collections.abc import Hashable, Sequence
from contextvars import ContextVar
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from xts_torch.core.columns import (
    choose_columns,
    choose_numbers,
    interval_columns,
    label_in,
    method_label,
)
from xts_torch.core.schema import Index, parse
from xts_torch.results.grouping import spread
from xts_torch.results.leaderboard import CELL, means_by, rows_of_metric
from xts_torch.results.record import Record

_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"{{{mark}}}" for mark in "[*"}  # which the line break before a row would take
    | {
        mark: f"\\text{name}{{}}"
        for mark, name in zip(
            "\\~^<>|",
            ("backslash", "asciitilde", "asciicircum", "less", "greater", "bar"),
            strict=True,
        )
    }
)


_IN_LATEX = ContextVar("in_latex", default=False)


def _escaped(label: object) -> str:
    return str(label).translate(_LATEX) if _IN_LATEX.get() else html.escape(str(label))


class _PaperStyler(Styler):
    """pandas fixes the escaping of labels for one target; here it follows the call."""

    def to_latex(self, *args: Any, **options: Any) -> Any:
        chosen: Any = {"convert_css": True, "hrules": True} | options
        token = _IN_LATEX.set(True)
        try:
            return super().to_latex(*args, **chosen)
        finally:
            _IN_LATEX.reset(token)


def means_table(
    scores: pd.DataFrame,
    record: Record,
    metric: str,
    rows: str | Sequence[str],
    columns: str | Sequence[str],
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the means with the references last, and which is the best method of its kind."""
    part = rows_of_metric(scores, metric)
    metric = part["metric"].iloc[0]
    valid = ["method", *CELL, "true_class", "predicted_class"]
    axes = [choose_columns(keys, valid) for keys in (rows, columns)]
    keys = [key for axis in axes for key in axis]
    if "method" not in keys or len(set(keys)) < len(keys):
        raise ValueError(f"rows and columns must name 'method', and nothing twice; got {keys}")
    # Results of one run have no data sets, and the metric heads their one column.
    down, across = ([key for key in axis if key in scores] or ["metric"] for axis in axes)
    others = [key for key in (*down, *across) if key != "method"]
    table = means_by(part, [*others, "method"]).rename("mean").reset_index()
    signed = record.scale(metric).sign * table["mean"].mask(table["method"].isin(record.retired))
    table["best"] = signed == signed.groupby([table[key] for key in others]).transform("max")
    table["apart"] = table["method"].isin(record.references)

    def order(axis: list[str]) -> pd.Index:
        places = {
            f"place of {key}": pd.factorize(table[key], sort=table[key].dtype.kind in "iu")[0]
            for key in axis
        }
        by = list(places)
        if "method" in axis:
            by.insert(axis.index("method"), "apart")
        return table.assign(**places).sort_values(by).set_index(axis).index.unique()

    means, best = (
        table.pivot(index=down, columns=across, values=name).reindex(
            index=order(down), columns=order(across)
        )
        for name in ("mean", "best")
    )
    return means, best.eq(True)


def styled(
    scores: pd.DataFrame,
    record: Record,
    metric: str,
    rows: str | Sequence[str],
    columns: str | Sequence[str],
) -> Styler:
    """See `Results.table`."""
    means, best = means_table(scores, record, metric, rows, columns)
    unnamed: Any = {k: [None] * getattr(means, k).nlevels for k in ("index", "columns")}
    styler, references = of_text(means.rename_axis(**unnamed)), record.references
    first = record.runs[0].class_names
    has_one_naming = first and all(run.class_names == first for run in record.runs)
    for axis, labels in enumerate(means.axes):
        if "method" in labels.names:
            styler.format_index(
                lambda name: _escaped(method_label(name, name in references)),
                axis=axis,  # type: ignore[arg-type]
                level=labels.names.index("method"),
            )
        for key in {"true_class", "predicted_class"}.intersection(labels.names):
            if has_one_naming:
                styler.format_index(
                    lambda number: _escaped(record.runs[0].names.of_class(int(str(number)))),
                    axis=axis,  # type: ignore[arg-type]
                    level=labels.names.index(key),
                )
    bold = best.map(lambda is_best: "font-weight: bold" if is_best else "").to_numpy()
    return styler.format(precision=3, na_rep="--").apply(lambda _: bold, axis=None)


def of_text(table: pd.DataFrame) -> Styler:
    """Return a table whose cells and labels all stay text."""
    styler = _PaperStyler(table).format(_escaped).hide(axis=0, names=True).hide(axis=1, names=True)
    return styler.format_index(_escaped, axis=0).format_index(_escaped, axis=1)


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
    text = with_interval(row[value], low, high, places, places)
    return f"{text} \N{DAGGER}" if unproven else text
