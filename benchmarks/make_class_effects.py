"""Write the tables and the figure of class_effects.md from the CSV files in class_effects/.

    python -m benchmarks.make_class_effects [--seeds FOLDER] [--paper FOLDER]

The folders are those of `xts run class_effects_seeds` and `xts run class_effects`. Their finished
cells are first put into the CSV files, where other cells stay.
"""

import argparse

import pandas as pd

from benchmarks.pages import REPORTS, fill, stacked, tabulate_intervals
from xts_torch import Results, over_seeds, plot_intervals

FOLDER = REPORTS / "class_effects"
CELL, ROW = ["dataset", "normalization", "seed"], ["method", "baseline", "metric", "true_class"]
METHODS, BASELINES = ["saliency", "integrated_gradients", "occlusion"], ["zero", "fixed_uniform"]
SCORES = {"auc_pr_norm": "AUC-PR'", "ds_zero": "DS", "ds_gaussian": "DS"}
GAP, KEYS = ("true_class", 1, 0), ["score", "maps", "normalization"]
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


def pearson(rows, by, a, b):
    pairs = rows.groupby(by, sort=False)[[a, b]]
    return pairs.apply(lambda part: part[a].corr(part[b])).rename("value").reset_index()


def gap_tables(rows):
    overall = over_seeds(rows, "value", KEYS, contrast=GAP)
    each = over_seeds(rows, "value", [*KEYS, "dataset"], contrast=GAP)
    shown = each[each["maps"].str.startswith("methods") | (each["maps"] == "energy")]
    figure = plot_intervals(shown, "dataset", "value", panels=KEYS[::2], marks="maps")
    figure.savefig(FOLDER / "gaps.png", dpi=80)
    single = over_seeds(rows, "value", [*KEYS, "dataset", "seed"], contrast=GAP)
    votes = stacked(
        {f"seed {seed}": part.assign(n=part["value"] > 0) for seed, part in single.groupby("seed")}
        | {
            "mean": each.assign(n=each["value"] > 0),
            "surely": each.assign(n=each["low"] > 0),
            "surely class 0": each.assign(n=each["high"] < 0),
        }
    ).query("maps.str.startswith('methods')")
    counts = votes.groupby([*KEYS, "measure"], sort=False, as_index=False)["n"].sum()
    return {
        "gaps": tabulate_intervals(overall, KEYS[:2], "value", columns="normalization"),
        "counts": tabulate_intervals(counts, KEYS, "n", columns="measure", places=0),
    }


def reference_table(rows):
    # Both baselines together, as one side of the comparison.
    rows = rows.assign(maps=rows["maps"].str.partition(",")[0])
    cell = ["score", "normalization", "dataset", "seed"]
    gaps = over_seeds(rows, "value", [*cell, "maps"], contrast=GAP)
    ours = gaps.query("maps == 'methods'").rename(columns={"value": "ours"})
    pairs = gaps.query("maps != 'methods'").merge(ours[[*cell, "ours"]])
    alike = pearson(pairs, [*KEYS, "seed"], "value", "ours")
    both = stacked(
        {
            "excess": over_seeds(pairs.eval("value = ours - value"), "value", KEYS),
            "r": over_seeds(alike, "value", KEYS, bounds=(-1, 1)),
        }
    )
    return tabulate_intervals(both, KEYS[:2], "value", columns=["measure", "normalization"])


def family_table(rows):
    rows = rows.query("score != 'DS' and maps not in ['random', 'untrained']")
    keys = ["maps", "family", "normalization"]
    rows = rows.assign(family=rows["dataset"].str.partition("_")[0])
    gaps = over_seeds(rows, "value", keys, contrast=GAP)
    return tabulate_intervals(gaps, "maps", "value", columns=keys[1:])


def baseline_table(rows):
    cells = rows.query(
        "normalization == 'zscore' and baseline in @BASELINES and method in @METHODS"
    )
    cells = beside_the_paper(cells.assign(model="resnet"))
    alike = pearson(cells, ["score", "method", "baseline", "seed"], *SOURCES)
    both = stacked({"error": cells.eval("value = abs(ours - paper)"), "r": alike})
    keys = ["measure", "score", "method"]
    each = over_seeds(both, "value", [*keys, "baseline"]).drop(columns=["low", "high"])
    lead = over_seeds(both, "value", keys, contrast=("baseline", *BASELINES))
    table = pd.concat([lead.assign(baseline=" less ".join(BASELINES)), each])
    return tabulate_intervals(table, keys, "value", columns="baseline")


def correlation_table(rows):
    rows, keys = rows[rows["method"].isin(METHODS)], KEYS[1:]
    each = over_seeds(rows, "value", [*keys, "dataset", "true_class"])
    ends = {end: each.groupby(keys, as_index=False)["value"].agg(end) for end in ("min", "max")}
    table = stacked({"mean": over_seeds(rows, "value", keys)} | ends)
    return tabulate_intervals(table, keys, "value", columns="measure")


def paper_tables(rows):
    both = beside_the_paper(rows).fillna({"score": "accuracy"}).query("metric != 'f1'")
    scores = both.query("table > 4")
    fits = pearson(pd.concat([scores.assign(model="both"), scores]), ["score", "model"], *SOURCES)
    # Accuracy goes by model, and the scores by class.
    both = both.assign(side=("class " + both["true_class"].astype("string")).fillna(both["model"]))
    keys = ["dataset", "score", "side"]
    means = both.groupby(keys, as_index=False)[SOURCES].mean().melt(keys, var_name="source")
    means = means.sort_values("dataset", kind="stable")
    return {
        "fit": tabulate_intervals(fits, "score", "value", columns="model"),
        "paper": tabulate_intervals(means, ["dataset", "source"], "value", columns=keys[1:]),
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
    **gap_tables(by_maps(seeds)),
    references=reference_table(by_maps(seeds)),
    families=family_table(by_maps(seeds)),
    baselines=baseline_table(seeds),
    correlations=correlation_table(by_maps(read("correlations"))),
    **paper_tables(read("tables")),
)
