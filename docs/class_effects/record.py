"""Add finished cells to the tables here, draw the figures, and print the claims' numbers.

    python docs/class_effects/record.py [--study FOLDER] [--control FOLDER]

The folders are those of `xts run class_effects` and `xts run leak_control`. Cells recorded
before are kept unless a folder has them too.
"""

import argparse
from pathlib import Path

import pandas as pd

from xts_torch.plots.scores import plot_intervals
from xts_torch.study.folder import StudyFolder

HERE = Path(__file__).parent
PAPER = pd.read_csv(HERE / "paper_tables.csv", dtype={"true_class": "Int64"})
PAPER_CORRELATIONS = (-0.18, 0.291)  # the range of its Figure 4
KEYS = list(PAPER.columns.drop("value"))


def merge(name, rows, cell):
    path = HERE / name
    if path.exists():
        old = pd.read_csv(path, dtype={"true_class": "Int64"})
        replaced = old.set_index(cell).index.isin(rows.set_index(cell).index)
        rows = pd.concat([old[~replaced], rows])
    rows = rows.astype({"true_class": "Int64"})
    rows.sort_values(list(rows.columns)).round(4).to_csv(path, index=False)


def class_means(results):
    return results.summary(by="true_class").rename(columns={"mean": "value"})


def record_study(results):
    cell = ["dataset", "model"]
    quality = results.performance().melt(cell, ["accuracy", "f1"], "metric").assign(table=4)
    means = class_means(results)
    means["table"] = 5 + means["metric"].str.startswith("ds_")
    merge("tables.csv", pd.concat([quality, means])[PAPER.columns], cell)
    fills = [
        results.correlations("auc_pr_norm", ds).assign(metric=ds)
        for ds in ("ds_zero", "ds_gaussian")
    ]
    merge("correlations.csv", pd.concat(fills)[[*KEYS[1:], "correlation"]], cell)


def record_control(results):
    cell = ["dataset", "model", "seed"]
    rows = pd.concat(
        [results.performance().melt(cell, ["accuracy"], "metric"), class_means(results)]
    )
    merge("leak_control.csv", rows[[*cell, "method", "metric", "true_class", "value"]], cell)


def show(title, table):
    print(f"\n{title}\n{table.round(3).to_string()}")


def report_study():
    ours = pd.read_csv(HERE / "tables.csv", dtype={"true_class": "Int64"})
    both = ours.merge(PAPER, on=KEYS, suffixes=("_ours", "_paper")).rename(
        columns=lambda name: name.removeprefix("value_")
    )
    sources = ["ours", "paper"]
    show(
        "Accuracy",
        both.query("metric == 'accuracy'").pivot(index="dataset", columns="model", values=sources),
    )
    scores = both.query("table > 4").replace({"table": {5: "AUC-PR'", 6: "DS"}})
    for keys in (["table"], ["table", "model"]):
        show(
            "Pearson's correlation of the cells",
            scores.groupby(keys)[sources].corr().xs("ours", level=-1)["paper"],
        )
        means = scores.groupby([*keys, "true_class", "dataset"])[sources].mean()
        gaps = means.xs(1, level="true_class") - means.xs(0, level="true_class")
        show("Data sets that favour class 1", (gaps > 0).groupby(keys).sum())
    pooled = scores.groupby(["dataset", "table", "true_class"])[sources].mean()
    show("Class means", pooled.unstack(["table", "true_class"]))
    long = pooled.reset_index().melt(["dataset", "table", "true_class"], sources, "source", "mean")
    long = long.assign(metric=long["table"] + ", " + long["source"]).sort_values(
        ["metric", "dataset"]
    )
    figure = plot_intervals(long, ["dataset"])
    for axes in (figure.axes[:2], figure.axes[2:]):  # ours and the paper's on one scale
        limits = [limit for ax in axes for limit in ax.get_xlim()]
        for ax in axes:
            ax.set_xlim(min(limits), max(limits))
    figure.savefig(HERE / "scores.png", dpi=90)

    agreement = (
        pd.read_csv(HERE / "correlations.csv")
        .groupby(["dataset", "true_class"])["correlation"]
        .mean()
    )
    show("Mean Spearman correlation", agreement.unstack())
    table = agreement.reset_index().assign(metric="Spearman, AUC-PR' with DS")
    figure = plot_intervals(table, ["dataset"], "correlation")
    figure.axes[0].axvspan(*PAPER_CORRELATIONS, color="0.93", zorder=-1)
    figure.savefig(HERE / "correlations.png", dpi=90)


def report_control():
    rows = pd.read_csv(HERE / "leak_control.csv")
    show(
        "Control: accuracy",
        rows.query("metric == 'accuracy'").pivot(index="dataset", columns="seed", values="value"),
    )
    keys = ["metric", "method", "dataset"]
    classes = rows.pivot_table("value", [*keys, "seed"], "true_class")
    show("Control: class means", classes.groupby(keys).mean())
    gaps = (classes[1] - classes[0]).unstack("seed")
    show(
        "Control: class 1 less class 0",
        gaps.assign(mean=gaps.mean(axis=1), deviation=gaps.std(axis=1)),
    )


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--study", type=Path)
parser.add_argument("--control", type=Path)
args = parser.parse_args()
if args.study:
    record_study(StudyFolder(args.study).collect())
if args.control:
    record_control(StudyFolder(args.control).collect())
if (HERE / "tables.csv").exists():
    report_study()
if (HERE / "leak_control.csv").exists():
    report_control()
