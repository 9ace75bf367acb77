"""Write tables into a page, each between `<!-- name -->` and `<!-- end -->`."""

import re
from pathlib import Path

from xts_torch.evaluation.report.tables import fixed

DOCS = Path(__file__).parent


def estimates(table, value="value", places=2):
    """Return each row's value with its interval, as text."""
    return [
        f"{fixed(mean, places)} [{fixed(low, places)}, {fixed(high, places)}]".replace(
            " [nan, nan]", ""
        )
        for mean, low, high in table[[value, "low", "high"]].to_numpy()
    ]


def fill(page, tables):
    text = (DOCS / page).read_text(encoding="utf-8")
    for name, table in tables.items():
        written = table.to_markdown(index=False, tablefmt="github", disable_numparse=True)
        written = re.sub("-{3,}", "---", re.sub(" +", " ", written))
        text, n = re.subn(
            f"(?s)(<!-- {name} -->\n).*?(<!-- end -->)", rf"\1\n{written}\n\n\2", text
        )
        if n != 1:
            raise ValueError(f"{page} has {n} places for the table {name}")
    (DOCS / page).write_text(text, encoding="utf-8")
