"""The table for a paper, right in HTML, LaTeX and Markdown alike."""

import html
import re
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from itertools import product
from typing import Any

import pandas as pd
from pandas.io.formats.style import Styler

from xts_torch.core.columns import method_label
from xts_torch.core.names import Names
from xts_torch.metrics.registry import title_of
from xts_torch.results.record import Record
from xts_torch.results.tables import MeansTable, with_interval

_TIED = "\N{DAGGER}"
_LATEX_NAMES = {
    "\\": "backslash",
    "~": "asciitilde",
    "^": "asciicircum",
    "<": "less",
    ">": "greater",
    "|": "bar",
    _TIED: "dagger",
}
_LATEX = str.maketrans(
    {mark: f"\\{mark}" for mark in "&%$#_{}"}
    | {mark: f"\\text{name}{{}}" for mark, name in _LATEX_NAMES.items()}
)
# pandas fixes the escaping of a table for one target; here it follows the call.
_ESCAPE: ContextVar[Callable[[str], str]] = ContextVar("escape", default=html.escape)


def _for_latex(text: str) -> str:
    # The line break before a row would take a bracket or a star as its own.
    return ("{}" if text.startswith(("[", "*")) else "") + text.translate(_LATEX)


def _for_markdown(text: str) -> str:
    return re.sub(
        r"[\\`*|<>&~$]|\](?=[(\[])|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split())
    )


def _shown(label: Callable[[Any], str], value: Any) -> str:
    return _ESCAPE.get()(label(value))


class PaperTable(Styler):
    """What `Results.table` returns: a pandas `Styler`, whose `data` holds the means.

    The best method is bold. A dagger marks those that are not shown to be worse than it.
    """

    _texts: pd.DataFrame
    _best: pd.DataFrame
    _labels: list[list[Callable[[Any], str]]]  # for each axis and level

    @classmethod
    def of(cls, means: MeansTable, places: int) -> "PaperTable":
        """Internal: lay out means that have their intervals."""
        entries = means.entries
        table = cls(means.spread(entries["mean"]))
        texts = [_entry(row, places) for row in entries.to_dict("records")]
        table._texts = means.spread(texts).fillna("--")
        table._best = means.spread(entries["best"]).eq(True)
        table._labels = [
            [_labeller(means.record, key) for key in axis] for axis in (means.down, means.across)
        ]

        table.hide(axis="index", names=True).hide(axis="columns", names=True)
        for axis, labellers in zip(("index", "columns"), table._labels, strict=True):
            for level, label in enumerate(labellers):
                table.format_index(partial(_shown, label), axis=axis, level=level)  # type: ignore[arg-type]
        for row, column in product(table._texts.index, table._texts.columns):
            entry: Any = pd.IndexSlice[[row], [column]]
            text = str(table._texts.at[row, column])
            table.format(partial(_shown, partial(_constant, text)), subset=entry)
        bold = table._best.map(lambda is_best: "font-weight: bold" if is_best else "").to_numpy()
        table.apply(lambda _: bold, axis=None)
        return table

    def to_frame(self) -> pd.DataFrame:
        """Return the table as text. A star takes the place of bold type."""
        return self._labelled(self._texts.mask(self._best, self._texts + " *"))

    def to_markdown(self) -> str:
        """Return the table as Markdown."""
        table = self._labelled(self._texts.mask(self._best, "**" + self._texts + "**"))
        keys = [str(name).replace("_", " ").capitalize() for name in table.index.names]
        headings = keys + [_for_markdown(", ".join(key)) for key in _as_tuples(table.columns)]
        rows = [headings, ["---"] * len(headings)]
        for key, texts in zip(_as_tuples(table.index), table.to_numpy(), strict=True):
            rows.append([*map(_for_markdown, key), *texts])
        return "\n".join(f"| {' | '.join(row)} |" for row in rows)

    def to_latex(self, buf: Any = None, **options: Any) -> Any:
        """Return the table as LaTeX for the package booktabs, or write it to the file `buf`.

        Args:
            **options: Those of pandas' `Styler.to_latex`, such as `caption` and `label`.
        """
        chosen: Any = {"convert_css": True, "hrules": True} | options
        token = _ESCAPE.set(_for_latex)
        try:
            return super().to_latex(buf, **chosen)
        finally:
            _ESCAPE.reset(token)

    def __repr__(self) -> str:
        return self.to_frame().to_string()

    def _labelled(self, table: pd.DataFrame) -> pd.DataFrame:
        for level, label in enumerate(self._labels[0]):
            table = table.rename(index=label, level=level)
        for level, label in enumerate(self._labels[1]):
            table = table.rename(columns=label, level=level)
        unnamed: Any = [None] * table.columns.nlevels
        return table.rename_axis(columns=unnamed)


def _constant(text: str, _: Any) -> str:
    return text


def _as_tuples(labels: pd.Index) -> list[tuple[str, ...]]:
    return list(labels.to_frame().itertuples(index=False, name=None))


def _entry(row: dict[Any, Any], places: int) -> str:
    if pd.isna(row["mean"]):
        return "--"
    text = with_interval(row["mean"], row["low"], row["high"], places, places)
    return f"{text} {_TIED}" if row["tied"] else text


def _labeller(record: Record, key: str) -> Callable[[Any], str]:
    """Return what writes the values of a key."""
    first = record.runs[0]
    has_one_naming = all(run.class_names == first.class_names for run in record.runs)
    if key == "method":
        return lambda name: method_label(name, name in record.references)
    if key.endswith("_class"):
        names = first.names if has_one_naming else Names()
        return lambda number: names.of_class(int(number))
    if key == "seed":
        return "seed {}".format
    return title_of if key == "metric" else str
