"""Write the first tables of reports/class_effects.md: do class gaps follow those of the ceiling?

    python -m benchmarks.make_ceiling_gaps [FOLDER]

With FOLDER, the study is first run there, and its means replace those in ceiling.csv.
"""

import sys

import pandas as pd
import torch

from benchmarks.pages import REPORTS, fill, stacked, tabulate_intervals
from xts_torch import over_seeds, run_study
from xts_torch.metrics import register_metric

MEANS = REPORTS / "class_effects/ceiling.csv"
N_STRETCHES = 12


def probability(e, replaced, perturbation):
    """Return the target's probability `(N, M)` without the stretches `(N, M, N_STRETCHES)`."""
    n_steps = e.x.shape[-1]
    stretch = torch.arange(n_steps) * N_STRETCHES // n_steps
    return e.scores_without(stretch[None], replaced, perturbation)


def curve_gap(e, most_first, least_first, perturbation):
    """Return the mean gap between two curves, from each stretch's turn `(N, N_STRETCHES)`."""
    rounds = torch.arange(1, N_STRETCHES + 1)[:, None]
    most, least = (
        probability(e, turns[:, None] < rounds, perturbation) for turns in (most_first, least_first)
    )
    return (least - most).mean(1)


@register_metric(needs=("model",), cropped=True)
def by_map(e, *, perturbation="zero"):
    """Remove the stretches of a single channel in the order of the map's means."""
    n_steps = e.x.shape[-1]
    members = torch.eye(N_STRETCHES)[torch.arange(n_steps) * N_STRETCHES // n_steps]
    turns = (-e.attributions[:, 0] @ members / members.sum(0)).argsort(1).argsort(1)
    return curve_gap(e, turns, N_STRETCHES - 1 - turns, perturbation)


@register_metric(needs=("model",), cropped=True)
def by_search(e, *, perturbation="zero"):
    """Remove them in the order that a greedy search finds. This ignores the map."""

    def search(sign):
        turns = torch.full((len(e.x), N_STRETCHES), N_STRETCHES)
        for turn in range(N_STRETCHES):
            gone = turns < turn
            trials = gone[:, None] | torch.eye(N_STRETCHES, dtype=torch.bool)
            left = (sign * probability(e, trials, perturbation)).masked_fill(gone, torch.inf)
            turns.scatter_(1, left.argmin(1, keepdim=True), turn)
        return turns

    return curve_gap(e, search(1), search(-1), perturbation)


STUDY = {
    "datasets": [
        f"{contrast}_{shape}"
        for contrast in ("amplitude", "length")
        for shape in ("level", "pulse", "sine", "trend")
    ],
    "models": ["fcn"],
    "seeds": [0, 1, 2],
    "n_samples": 64,
    "training": {"max_epochs": 12, "learning_rate": 0.003},
    "methods": ["saliency", "integrated_gradients", {"method": "occlusion", "window": 1}],
    "sign": "abs",
    "select": "first",
    "metrics": {
        f"{fill} {order}": {"metric": order, "perturbation": fill}
        for fill in ("zero", "donor")
        for order in ("by_map", "by_search")
    },
}

for folder in sys.argv[1:]:
    means = run_study(STUDY, folder).summary(by="true_class")
    means[["fill", "order"]] = means["metric"].str.split(expand=True)
    means["method"] = means["method"].where(means["order"] == "by_map", "ceiling")
    keys = ["dataset", "seed", "fill", "method", "true_class"]
    means.drop_duplicates(keys)[[*keys, "mean"]].round(5).to_csv(MEANS, index=False)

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
