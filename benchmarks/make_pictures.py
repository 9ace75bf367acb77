"""Draw the pictures that the pages' own code makes, and the diagram of performance.md.

python -m benchmarks.make_pictures
"""

import os
import re
import shutil
import tempfile
from pathlib import Path

from matplotlib.colors import ListedColormap

from xts_torch.plots.canvas import grid

DOCS = Path(__file__).resolve().parents[1] / "docs"
N_SEGMENTS, SEEN, GROUP = 9, 3, 4

with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    for page in ("diagnose.md", "explain.md", "tutorial.md"):
        text = (DOCS / page).read_text(encoding="utf-8")
        exec("\n".join(re.findall(r"(?ms)^```python\n(.*?)^```", text)), {})
    for picture in Path(scratch).glob("*.png"):
        shutil.copy(picture, DOCS / "images")
    os.chdir(DOCS)

patterns = [[row >> (j % SEEN) & 1 for j in range(N_SEGMENTS)] for row in range(2**SEEN)]
wanted = [1, 1, 0, 0, 1, 0, 1, 1, 0]
seen = slice(GROUP, GROUP + SEEN)
match = [pattern[seen] for pattern in patterns].index(wanted[seen])
figure, axes = grid(2, 1, (5, 1.5), height_ratios=(1, 2**SEEN), sharex=True)
for ax, rows, marked, title in (
    (axes[0, 0], [wanted], 0, "any set of segments (dark ones are replaced)"),
    (axes[1, 0], patterns, match, "the 8 passes: one has the same three segments"),
):
    ax.pcolor(rows, cmap=ListedColormap(["0.92", "C0"]), edgecolors="white", linewidth=2)
    ax.bar(GROUP, 1, SEEN, marked, align="edge", fill=False, edgecolor="C1", linewidth=3)
    ax.set_title(title, fontsize="medium", loc="left")
    ax.set_axis_off()
figure.savefig(DOCS / "images/table.png", dpi=80)
