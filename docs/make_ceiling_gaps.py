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
measures = {
    "gap of the methods": seeds["methods"].apply(lambda gap: gap.abs().mean()),
    "gap of the ceiling": seeds["ceiling"].apply(lambda gap: gap.abs().mean()),
    "correlation of the two": seeds.apply(lambda part: part["methods"].corr(part["ceiling"])),
}
table = stacked(
    {
        name: over_seeds(
            values.reset_index(name="value"), "value", "fill", bounds=(-("gap" not in name), 1)
        )
        for name, values in measures.items()
    }
)
fill("class_effects.md", ceiling=tabulate_intervals(table, "measure", "value", columns="fill"))
