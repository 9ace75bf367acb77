"""Write the tables and the figure of leaderboard.md.

python docs/make_leaderboard.py runs/leaderboard
"""

import sys

import pandas as pd
from pages import DOCS, estimates, fill

from xts_torch import Results, plot_intervals

FOLDER = DOCS / "leaderboard"
MARK = "\N{DAGGER}"


def board(results, metric):
    table = results.leaderboard(metric).dropna(subset="mean")
    table["name"] = (
        "`" + table["method"] + "`" + table["reference"].map({True: " (reference)", False: ""})
    )
    table["text"] = estimates(table, "mean")
    table.loc[~table["reference"] & ~table["beats_references"], "text"] += f" {MARK}"
    return table.set_index("name")


def ranking(columns):
    """Return a row for each method, in the order of the first column."""
    table = pd.DataFrame(columns).reindex(next(iter(columns.values())).index)
    return table.rename_axis("method").reset_index().fillna("")


results = Results.load(sys.argv[1])
models = {name: results.only(model=name) for name in ("fcn", "gru")}
FOLDER.mkdir(exist_ok=True)
cells = results.summary().dropna(subset="mean").drop(columns=["low", "high", "n_undefined"])
cells.round(5).to_csv(FOLDER / "cells.csv", index=False)

overall = {
    metric: board(results, metric)["text"] for metric in ("selectivity", "auc_pr_norm", "ds_zero")
}
overall["randomisation"] = board(results, "randomisation")["mean"].map("{:.2f}".format)
apart = {name: board(part, "selectivity") for name, part in models.items()}
costs = {
    f"ms, {name}": (1000 * board(part, "runtime")["mean"]).map("{:.1f}".format)
    for name, part in models.items()
}
fill(
    "leaderboard.md",
    {
        "overall": ranking(overall),
        "models": ranking({name: table["text"] for name, table in apart.items()} | costs),
    },
)
points = pd.concat(apart, names=["model"]).reset_index()
points["name"] = points["name"].str.replace("`", "")
figure = plot_intervals(points.assign(metric="selectivity"), "name", panels="metric", marks="model")
figure.savefig(FOLDER / "selectivity.png", dpi=80)
