"""Write the first tables of reports/class_effects.md: do class gaps follow those of the ceiling?

    python docs/make_ceiling_gaps.py [FOLDER]

FOLDER is that of `xts run class_effects_ceiling`. Its means first replace those in ceiling.csv.
"""

import sys

import pandas as pd
from pages import REPORTS, fill, stacked

from xts_torch import Results, over_seeds, tabulate_intervals

MEANS = REPORTS / "class_effects/ceiling.csv"

for folder in sys.argv[1:]:
    means = Results.load(folder).summary(by="true_class").rename(columns={"metric": "fill"})
    columns = ["dataset", "seed", "fill", "method", "true_class", "mean"]
    means[columns].round(5).to_csv(MEANS, index=False)

means = pd.read_csv(MEANS)
means["maps"] = means["method"].where(means["method"] == "ceiling", "methods")
by_class = means.pivot_table("mean", ["fill", "seed", "dataset", "true_class"], "maps")
gaps = by_class.xs(1, level="true_class") - by_class.xs(0, level="true_class")
seeds = gaps.groupby(["fill", "seed"])


def with_interval(per_seed, bounds):
    return over_seeds(per_seed.reset_index(name="value"), "value", "fill", bounds=bounds)


sizes = gaps.abs().groupby(["fill", "seed"]).mean()
correlation = seeds.apply(lambda part: part["methods"].corr(part["ceiling"]))
table = stacked(
    {
        "gap of the methods": with_interval(sizes["methods"], (0, 1)),
        "gap of the ceiling": with_interval(sizes["ceiling"], (0, 1)),
        "correlation of the two": with_interval(correlation, (-1, 1)),
    }
)
fill("class_effects.md", ceiling=tabulate_intervals(table, "measure", "value", columns="fill"))
