"""Write the tables and the figure of reports/leaderboard.md, from the published archives.

    python -m benchmarks.make_leaderboard [FOLDER ...]

Each FOLDER is a finished run, named like its study file. It first replaces that study's archive.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import pandas as pd

from benchmarks.pages import REPORTS, fill, stacked, tabulate_intervals
from xts_torch import Results, plot_intervals
from xts_torch.study.folder import StudyFolder

PUBLISHED = REPORTS.parents[1] / "configs/published"
TUNED = "_tuned"
COLUMNS = [f"{m}, {s}" for m in ("selectivity", "faithfulness") for s in ("default", "tuned")]


def published(name):
    with tempfile.TemporaryDirectory() as scratch:
        folder = StudyFolder(Path(scratch, name))
        folder.unpack(PUBLISHED / f"{name}.tar.xz")
        folder.join(report=False)
        return Results.load(folder.path)


def boards(results, *metrics):
    """Return the leaderboards as one table, with a row for each method and metric."""
    table = stacked({metric: results.leaderboard(metric) for metric in metrics}, "metric")
    return table.dropna(subset="mean")


def milliseconds(results):
    """The median, since other work on the machine delays some cells."""
    seconds = results.scores.query("metric == 'runtime'").groupby("method")["value"].median()
    return (1000 * seconds).map("{:.1f}".format)


def with_setting(table):
    """Move the suffix of the tuned methods into a column of its own."""
    setting = table["method"].str.endswith(TUNED).map({False: "default", True: "tuned"})
    return table.assign(setting=setting, method=table["method"].str.removesuffix(TUNED))


def side_by_side(results):
    table = with_setting(boards(results, "selectivity", "faithfulness"))
    table["column"] = table["metric"] + ", " + table["setting"]
    # Methods appear in the order of their first rows, so those of the tuned selectivity go first.
    table = table.sort_values("column", key=lambda c: c != "selectivity, tuned", kind="stable")
    styled, times = tabulate_intervals(table, "method", columns="column"), milliseconds(results)
    styled.data = styled.data[COLUMNS]
    for name, suffix in (("ms, default", ""), ("ms, tuned", TUNED)):
        styled.data[name] = [
            times.get(label.split()[0] + suffix, "") for label in styled.data.index
        ]
    return styled


def chosen(results):
    """Return the settings that tuning chose, by method and model."""
    by_model = {cell["model"]: cell["tuned"] for cell in results.settings["cells"]}
    table = pd.DataFrame(by_model).map(
        lambda options: ", ".join(f"{k}={v}" for k, v in options.items()), na_action="ignore"
    )
    return table.fillna("").rename(lambda k: k.removesuffix(TUNED)).rename_axis("method").style


def small_board(name):
    results = published(f"leaderboard_{name}")
    table = boards(results, "selectivity", "average_precision", "faithfulness")
    styled, times = tabulate_intervals(table, "method", columns="metric"), milliseconds(results)
    styled.data["ms"] = [times[label.split()[0]] for label in styled.data.index]
    return styled


def main():
    warnings.filterwarnings("ignore", "Not ranked")
    for run in map(Path, sys.argv[1:]):
        StudyFolder(run).pack(PUBLISHED / f"{run.name}.tar.xz")

    results = published("leaderboard")
    apart = {model: results.only(model=model) for model in ("fcn", "gru")}
    fill(
        "leaderboard.md",
        **{model: side_by_side(part) for model, part in apart.items()},
        chosen=chosen(results),
        tones=small_board("tones"),
        lags=small_board("lags"),
    )
    table = stacked({model: boards(part, "selectivity") for model, part in apart.items()}, "model")
    figure = plot_intervals(with_setting(table), "method", panels="model", marks="setting")
    for axes in figure.axes:
        axes.set_xlabel("selectivity")
    figure.savefig(REPORTS / "leaderboard/selectivity.png", dpi=80)


if __name__ == "__main__":
    main()
