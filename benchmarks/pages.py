"""Write tables into a page, each between `<!-- name -->` and `<!-- end -->`."""

import math
import re
from pathlib import Path

import pandas as pd

from xts_torch.core.columns import choose_columns, interval_columns, label_in
from xts_torch.results.tables import with_interval

REPORTS = Path(__file__).parents[1] / "docs/reports"


def stacked(tables, name="measure"):
    """Return one table, with each part's key in the column `name`."""
    return pd.concat(tables, names=[name]).reset_index(name)


def tabulate_intervals(table, rows, value="mean", *, columns, places=2):
    """Pivot any estimates. In a leaderboard, a dagger marks a method that fails a reference."""
    down, across = choose_columns(rows, table), choose_columns(columns, table)
    ends = interval_columns(value, table)

    def text(row):
        if pd.isna(row[value]):
            return ""
        low, high = [row[end] for end in ends] or [math.nan] * 2
        is_unproven = row.get("beats_references") is False and not row.get("reference")
        return with_interval(row[value], low, high, places, places) + " \N{DAGGER}" * is_unproven

    texts = pd.DataFrame(
        {key: label_in(row, key) for key in (*down, *across)} | {value: text(row)}
        for row in table.to_dict("records")
    )
    index, headings = (texts.set_index(keys).index.unique() for keys in (down, across))
    wide = texts.pivot(index=down, columns=across, values=value)
    return wide.reindex(index=index, columns=headings).fillna("").style


def fill(page, **tables):
    text = (REPORTS / page).read_text(encoding="utf-8")
    for name, styled in tables.items():
        headings = [", ".join(key) if isinstance(key, tuple) else key for key in styled.data]
        table = styled.data.set_axis(headings, axis=1).reset_index()
        written = table.to_markdown(index=False, tablefmt="github", disable_numparse=True)
        written = re.sub("-{3,}", "---", re.sub(" +", " ", written))
        text, n = re.subn(
            f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{written}\n\n\2", text
        )
        if n != 1:
            raise ValueError(f"{page} has {n} places for the table {name}")
    (REPORTS / page).write_text(text, encoding="utf-8")
