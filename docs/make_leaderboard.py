"""Write the tables and the figure of leaderboard.md.

python docs/make_leaderboard.py runs/leaderboard
"""

import sys

import pandas as pd
from pages import REPORTS, fill, stacked

from xts_torch import Results, plot_intervals, tabulate_intervals

FOLDER = REPORTS / "leaderboard"
SCORES = ["selectivity", "auc_pr_norm", "ds_zero", "randomisation"]


def ranked(boards, name):
    return stacked(boards, name).dropna(subset="mean")


results = Results.load(sys.argv[1])
FOLDER.mkdir(exist_ok=True)
cells = results.summary().dropna(subset="mean").drop(columns=["low", "high", "n_undefined"])
cells.round(5).to_csv(FOLDER / "cells.csv", index=False)

overall = ranked({metric: results.leaderboard(metric) for metric in SCORES}, "metric")
apart, seconds = (
    ranked({k: results.only(model=k).leaderboard(metric) for k in ("fcn", "gru")}, "model")
    for metric in ("selectivity", "runtime")
)
costs = seconds[["method", "reference"]].assign(
    model="ms, " + seconds["model"], mean=1000 * seconds["mean"]
)
fill(
    "leaderboard.md",
    overall=tabulate_intervals(overall, "method", columns="metric"),
    models=tabulate_intervals(pd.concat([apart, costs]), "method", columns="model"),
)
figure = plot_intervals(
    apart.assign(metric="selectivity"), "method", panels="metric", marks="model"
)
figure.savefig(FOLDER / "selectivity.png", dpi=80)
