"""Write tables into a page, each between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path

import pandas as pd

REPORTS = Path(__file__).parents[1] / "docs/reports"


def stacked(tables, name="measure"):
    """Return one table, with each part's key in the column `name`."""
    return pd.concat(tables, names=[name]).reset_index(name)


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
