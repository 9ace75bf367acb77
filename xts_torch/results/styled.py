"""A table for a paper: one `Styler` that is right in both HTML and LaTeX."""

import html
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from xts_torch.core.names import choose_columns, method_label
from xts_torch.results.pooling import CELL, means_by, rows_of_metric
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
    signed = record.scale(metric).sign * table["mean"].mask(table["method"] == record.ceiling)
    table["best"] = signed == signed.groupby([table[key] for key in others]).transform("max")
    table["apart"] = table["method"].isin(record.references)

    def order(axis: list[str]) -> pd.Index:
        places = {
            f"place of {key}": pd.factorize(table[key], sort=table[key].dtype.kind in "iu")[0]
            for key in axis
        }
        by = [name for key in axis for name in ["apart"] * (key == "method") + [f"place of {key}"]]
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
    for axis, labels in enumerate(means.axes):
        if "method" in labels.names:
            styler.format_index(
                lambda name: _escaped(method_label(name, name in references)),
                axis=axis,  # type: ignore[arg-type]
                level=labels.names.index("method"),
            )
        for key in {"true_class", "predicted_class"}.intersection(labels.names):
            if (
                len({tuple(run.class_names) for run in record.runs}) == 1
                and record.runs[0].class_names
            ):
                styler.format_index(
                    lambda number: _escaped(record.runs[0].names.of_class(int(str(number)))),
                    axis=axis,  # type: ignore[arg-type]
                    level=labels.names.index(key),
                )
    bold = best.map(lambda is_best: "font-weight: bold" * is_best).to_numpy()
    return styler.format(precision=3, na_rep="--").apply(lambda _: bold, axis=None)


def of_text(table: pd.DataFrame) -> Styler:
    """Return a table whose cells and labels all stay text."""
    styler = _PaperStyler(table).format(_escaped).hide(axis=0, names=True).hide(axis=1, names=True)
    return styler.format_index(_escaped, axis=0).format_index(_escaped, axis=1)
