"""Write a table of docs/reports/validity.md: does the leaderboard's ranking hold on real tasks?

    python -m benchmarks.make_carry_over

It reads the data from the package aeon. Trained networks and their scores are kept in runs/.
"""

import warnings
from itertools import product

import pandas as pd
from torch.utils.data import TensorDataset

import xts_torch as xt
from benchmarks.make_leaderboard import published
from benchmarks.make_shortcuts import SETS
from benchmarks.pages import fill
from benchmarks.tasks import KEPT, archive, trained

# The leaderboard ranks these for both networks. They are quick, and need no option.
METHODS = [
    "saliency",
    "input_x_gradient",
    "smoothgrad",
    "gradient_shap",
    "timing",
    "occlusion",
    "feature_ablation",
    "feature_permutation",
    "shapley_value_sampling",
    "kernel_shap",
    "lime",
    "halving",
]
SEEDS = (0, 1)


def means(results, metric):
    return results.leaderboard(metric).set_index("method")["mean"][METHODS]


def on_real_task(name, kind, seed):
    """Return each method's mean faithfulness."""
    if not (folder := KEPT / f"carry-over-{name}-{kind}-{seed}").exists():
        train, test = (TensorDataset(*part) for part in archive(name))
        network = trained(kind, train, int(train.tensors[1].max()) + 1, f"{name}-clean", seed)
        options = {"n_samples": 24, "n_donors": 2, "donors": train, "seed": seed}
        xt.compare(network, test, METHODS, ["faithfulness"], **options).save(folder)
    return means(xt.Results.load(folder), "faithfulness")


def correlations():
    leaderboard = published("leaderboard")
    for kind, name in product(("fcn", "gru"), SETS):
        board, runs = leaderboard.only(model=kind), [on_real_task(name, kind, k) for k in SEEDS]
        for own, other in (runs, runs[::-1]):
            rankings = {
                "the leaderboard's selectivity": means(board, "selectivity"),
                "the leaderboard's faithfulness": means(board, "faithfulness"),
                "the same task, with another seed": other,
            }
            for ranking, values in rankings.items():
                yield ranking, kind.upper(), own.corr(values, "spearman")


def main():
    warnings.filterwarnings("ignore", "Not ranked")
    rows = pd.DataFrame(correlations(), columns=["ranking", "network", "correlation"])
    table = rows.pivot_table("correlation", "ranking", "network", sort=False)
    fill("validity.md", carry_over=table.map("{:.2f}".format).style)


if __name__ == "__main__":
    main()
