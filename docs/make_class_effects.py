"""Write the tables and the figure of class_effects.md from the CSV files in class_effects/.

    python docs/make_class_effects.py [--seeds FOLDER] [--paper FOLDER]

The folders are those of `xts run class_effects_seeds` and `xts run class_effects`. Their finished
cells are first put into the CSV files, where other cells stay.
"""

import argparse

import pandas as pd
from pages import DOCS, estimates, fill

from xts_torch import Results, over_seeds, plot_intervals

FOLDER = DOCS / "class_effects"
CELL, ROW = ["dataset", "normalization", "seed"], ["method", "baseline", "metric", "true_class"]
METHODS, BASELINES = ["saliency", "integrated_gradients", "occlusion"], ["zero", "fixed_uniform"]
SCORES = {"auc_pr_norm": "AUC-PR'", "ds_zero": "DS", "ds_gaussian": "DS"}
GAP = ("true_class", 1, 0)
SOURCES = ["ours", "paper"]


def read(name):
    table = pd.read_csv(FOLDER / f"{name}.csv", dtype={"true_class": "Int64"})
    return table.assign(score=table["metric"].map(SCORES)) if "metric" in table else table


def store(name, rows, cell):
    if (FOLDER / f"{name}.csv").exists():
        old = read(name)[rows.columns]
        rows = pd.concat([old[~old.set_index(cell).index.isin(rows.set_index(cell).index)], rows])
    rows.sort_values(list(rows)).round(4).to_csv(FOLDER / f"{name}.csv", index=False)


def store_seeds(results):
    fills = [results.correlations("auc_pr_norm", k).assign(metric=k) for k in [*SCORES][1:]]
    for name, table, value in (
        ("seeds", results.summary(by="true_class"), "mean"),
        ("correlations", pd.concat(fills), "correlation"),
    ):
        rows = results.with_settings(table, "normalization", "baseline").fillna(
            {"baseline": "none"}
        )
        store(name, rows[[*CELL, *ROW]].assign(value=rows[value]), CELL)
    accuracy = results.with_settings(results.performance(), "normalization")
    store("accuracy", accuracy[CELL].assign(value=accuracy["accuracy"]), CELL)


def store_paper(results):
    cell = ["dataset", "model"]
    quality = results.performance().melt(cell, ["accuracy", "f1"], "metric").assign(table=4)
    means = results.summary(by="true_class").rename(columns={"mean": "value"})
    means["table"] = 5 + means["metric"].str.startswith("ds_")
    rows = pd.concat([quality, means]).astype({"true_class": "Int64"})
    store("tables", rows[read("paper_tables").columns.drop("score")], cell)


def by_maps(rows):
    """Name each row's `maps`: a reference, or the three methods under one baseline."""
    explained = rows["method"].isin(METHODS)
    groups = [
        rows[explained & rows["baseline"].isin([name, "none"])].assign(maps=f"methods, {name}")
        for name in BASELINES
    ]
    both = pd.concat([*groups, rows[~explained].assign(maps=rows["method"])], ignore_index=True)
    return both.sort_values("normalization", ascending=False, kind="stable")


def beside_the_paper(rows):
    paper = read("paper_tables").rename(columns={"value": "paper"})
    return rows.rename(columns={"value": "ours"}).merge(paper)


def wide(table, rows, columns, text):
    """Return `text` with a column for each value of `columns`, in the table's order."""
    spread = table.assign(text=text).pivot_table("text", rows, columns, "first", sort=False)
    spread.columns = [", ".join(key) if isinstance(key, tuple) else key for key in spread]
    return spread.reset_index()


def pearson(rows, by, a, b):
    pairs = rows.groupby(by, sort=False)[[a, b]]
    return pairs.apply(lambda part: part[a].corr(part[b])).rename("value").reset_index()


def gap_tables(rows):
    keys = ["score", "maps", "normalization"]
    overall = over_seeds(rows, "value", keys, contrast=GAP)
    each = over_seeds(rows, "value", [*keys, "dataset"], contrast=GAP)
    counts = (
        each.assign(lead=each["value"] > 0, up=each["low"] > 0, down=each["high"] < 0)
        .groupby(keys, sort=False)[["lead", "up", "down"]]
        .sum()
    )
    shown = each[each["maps"].str.startswith("methods") | (each["maps"] == "energy")]
    figure = plot_intervals(shown, "dataset", "value", panels=keys[::2], marks="maps")
    figure.savefig(FOLDER / "gaps.png", dpi=80)
    text = [
        f"{gap}; {lead} ({up}, {down})"
        for gap, (lead, up, down) in zip(estimates(overall), counts.to_numpy(), strict=True)
    ]
    return {"gaps": wide(overall, keys[:2], "normalization", text)}


def reference_tables(rows):
    keys = ["score", "normalization"]
    # Both baselines together, as one side of the comparison.
    rows = rows.assign(maps=rows["maps"].str.partition(",")[0])
    gaps = over_seeds(rows, "value", [*keys, "maps", "dataset", "seed"], contrast=GAP)
    ours = gaps.query("maps == 'methods'").rename(columns={"value": "ours"})
    pairs = gaps.query("maps != 'methods'").merge(ours[[*keys, "dataset", "seed", "ours"]])
    pairs["excess"] = pairs["ours"] - pairs["value"]
    keys = ["score", "maps", "normalization"]
    means = pairs.groupby([*keys, "dataset"], sort=False)[["value", "ours"]].mean().reset_index()
    alike = pearson(means, keys, "value", "ours")
    excess = over_seeds(pairs, "excess", keys)
    excess = excess.merge(alike)
    text = estimates(excess, "excess") + excess["value"].map("; r = {:.2f}".format).replace(
        "; r = nan", ""
    )
    return {"references": wide(excess, keys[:2], "normalization", text)}


def baseline_tables(rows):
    cells = beside_the_paper(rows.query("normalization == 'zscore'").assign(model="resnet"))
    cells = cells.assign(error=(cells["ours"] - cells["paper"]).abs())
    keys = ["score", "method", "baseline"]
    errors = over_seeds(cells, "error", keys)
    fit = over_seeds(pearson(cells, [*keys, "seed"], *SOURCES), "value", keys)
    text = [
        f"{error:.2f}; r = {r:.2f}" for error, r in zip(errors["error"], fit["value"], strict=True)
    ]
    lead = over_seeds(cells, "error", keys[:2], contrast=("baseline", *BASELINES))
    lead["zero less fixed_uniform"] = estimates(lead, "error")
    table = wide(errors, keys[:2], "baseline", text)[[*keys[:2], *BASELINES]].dropna()
    return {"baselines": table.merge(lead.iloc[:, [0, 1, -1]])}


def correlation_tables(rows):
    keys = ["maps", "normalization"]
    rows = rows[rows["method"].isin(METHODS)]
    overall = over_seeds(rows, "value", keys)
    each = over_seeds(rows, "value", [*keys, "dataset", "true_class"]).groupby(keys, sort=False)
    text = [
        f"{mean}; {low:.2f} to {high:.2f}"
        for mean, low, high in zip(
            estimates(overall), each["value"].min(), each["value"].max(), strict=True
        )
    ]
    return {"correlations": wide(overall, "maps", "normalization", text)}


def paper_tables(rows):
    both = beside_the_paper(rows).fillna({"score": "accuracy"}).query("metric != 'f1'")
    scores = both.query("table > 4")
    fits = pd.concat(
        pearson(part, ["score", "model"], *SOURCES)
        for part in (scores.assign(model="both"), scores)
    )
    # Accuracy goes by model, and the scores by class.
    both = both.assign(side=both["true_class"].fillna(both["model"].ne("resnet").astype(int)))
    means = both.groupby(["dataset", "score", "side"])[SOURCES].mean().map("{:.2f}".format)
    pairs = means.groupby(["dataset", "score"]).agg(" / ".join).unstack().swaplevel(axis=1)
    pairs = pairs[[*pd.MultiIndex.from_product([["accuracy", "AUC-PR'", "DS"], SOURCES])]]
    pairs.columns = [score if source == "ours" else source for score, source in pairs]
    return {
        "fit": wide(fits, "score", "model", fits["value"].map("{:.2f}".format)),
        "paper": pairs.reset_index(),
    }


parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--seeds", type=Results.load)
parser.add_argument("--paper", type=Results.load)
args = parser.parse_args()
if args.seeds:
    store_seeds(args.seeds)
if args.paper:
    store_paper(args.paper)
seeds = read("seeds")
fill(
    "class_effects.md",
    gap_tables(by_maps(seeds))
    | reference_tables(by_maps(seeds))
    | baseline_tables(seeds)
    | correlation_tables(by_maps(read("correlations")))
    | paper_tables(read("tables")),
)
