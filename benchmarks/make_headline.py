"""Draw the README's figure: `python -m benchmarks.make_headline runs/quickstart`."""

import sys
from pathlib import Path

from xts_torch import Results, SyntheticTSDataset
from xts_torch.plots.canvas import draw_series, grid
from xts_torch.study.datasets import load_source

PANELS = [
    (["pulse_or_sine"], "auc_pr_norm", "Plain task: only the feature is loud"),
    (["pulse_not_sine", "sine_not_pulse"], "selectivity", "Pair: a decoy (hatched) is as loud"),
]

results, tasks = Results.load(sys.argv[1]), load_source("quickstart")
references = results.settings["cells"][0]["references"]
figure, axes = grid(2, 2, (4.6, 1.7), height_ratios=(1, 1.6))
for (top, bottom), (names, metric, title) in zip(axes.T, PANELS, strict=True):
    data = SyntheticTSDataset(tasks[names[0]], 8, seed=1)
    draw_series(top, data[0].x, data[0].mask, data.decoy_masks(0))
    top.set_title(title)
    scores = results.scores.query("dataset in @names and metric == @metric")
    means = scores.groupby("method", sort=False)["value"].mean().round(2) + 0
    colors = ["0.65" if name in references else "C0" for name in means.index]
    labels = [name + " (reference)" * (name in references) for name in means.index]
    bottom.bar_label(bottom.barh(labels, means, color=colors), fmt="%.2f", padding=3)
    bottom.set(xlabel=metric, xlim=(0, 1.05))
    bottom.invert_yaxis()
figure.savefig(Path(__file__).parents[1] / "docs/images/quickstart.png", dpi=90)
