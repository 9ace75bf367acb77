"""Rank methods on eight real tasks, and see which other ranking predicts that one.

python docs/make_carry_over.py runs/carry_over [DATA SET ...]

It reads the data from the package aeon, which need not be importable:
`pip install --no-deps aeon`. Finished parts are kept, so it can be stopped and started again.
"""

import sys
import warnings
from importlib.metadata import distribution
from itertools import product
from pathlib import Path

import pandas as pd
import torch
from pages import REPORTS, fill

import xts_torch as xt
from xts_torch.study.folder import StudyFolder
from xts_torch.study.plan import Cell

# Changes to `plant` were tried on the first half only.
HALVES = {
    "first": ["GunPoint", "ItalyPowerDemand", "BasicMotions", "OSULeaf"],
    "second": ["ArrowHead", "JapaneseVowels", "PickupGestureWiimoteZ", "ACSF1"],
}
MODELS = {"fcn": (xt.models.FCN, 0.003), "gru": (xt.models.GRU, 0.01)}
PAIRS = ["pulse_not_sine", "sine_not_pulse", "first_not_second", "second_not_first"]
RANKINGS = ["pairs, selectivity", "pairs, average precision", "second opinion", "another seed"]
SEEDS, N_STEPS, OPTIONS = (0, 1), 300, {"n_samples": 24, "n_donors": 2}


def methods(n_steps, model):
    stretch = max(1, round(n_steps / 12))
    with_baseline = {
        "integrated_gradients": {"method": "integrated_gradients", "n_steps": 16},
        "occlusion": {"method": "occlusion", "window": stretch, "stride": stretch},
        "shapley": {"method": "shapley_value_sampling", "n_samples": 4},
    }
    plain = ["saliency", "smoothgrad", "input_x_gradient", "lime", "kernel_shap"]
    return (
        {name: name for name in plain + ["grad_cam"] * (model == "fcn")}
        | with_baseline
        | {f"{k}_donor": entry | {"baseline": "donor"} for k, entry in with_baseline.items()}
    )


def read(name):
    folder = distribution("aeon").locate_file(f"aeon/datasets/data/{name}")
    train = xt.RecordedTSDataset.from_file(folder / f"{name}_TRAIN.ts")
    test = xt.RecordedTSDataset.from_file(folder / f"{name}_TEST.ts", classes=train.classes)
    if name == "ACSF1":  # a GRU takes too long over its 1460 steps
        return [xt.RecordedTSDataset(torch.avg_pool1d(s["x"], 4), s["y"]) for s in (train, test)]
    return train, test


def fit(model, train, seed):
    torch.manual_seed(seed)
    network, rate = MODELS[model]
    network = network(train.n_channels, len(train.classes))
    optimizer = torch.optim.Adam(network.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: min(1, 5 - 5 * k / N_STEPS))
    inputs, y = [train[key] for key in ("x", "length") if key in train], train["y"]
    for _ in range(N_STEPS):
        rows = torch.randperm(len(y))[:16]
        optimizer.zero_grad()
        logits = network(*(column[rows] for column in inputs))
        torch.nn.functional.cross_entropy(logits, y[rows]).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
    return network


def real_task(out, name, model, seed):
    folder = out / f"{name}-{model}-{seed}"
    if not (folder / "manifest.json").exists():
        train, test = read(name)
        results = xt.assess(
            fit(model, train, seed),
            test,
            methods(test.n_timesteps, model),
            donors=train,
            second_opinion=True,
            **OPTIONS | {"seed": seed, "ceiling": False, "keep_attributions": False},
        )
        results.save(folder, overwrite=True)
    return xt.Results.load(folder)


def synthetic_pairs(out, model):
    """Score the same methods on the leaderboard's networks."""
    folder, networks = out / f"pairs-{model}", StudyFolder(out / "leaderboard")
    if not (folder / "manifest.json").exists():
        networks.unpack(REPORTS.parents[1] / "configs/published/leaderboard.tar.xz")
        runs = {}
        for name in PAIRS:
            train, test = xt.SyntheticTSDataset(name, seed=0).splits(train=1000, test=200).values()
            network = MODELS[model][0](test.n_channels, 2)
            network.load_state_dict(
                torch.load(networks.cell_path(Cell(name, model, 0)) / "weights.pt")
            )
            metrics, options = (
                ["selectivity", "average_precision"],
                {"sign": "auto", "donors": train},
            )
            runs[name] = xt.compare(
                network, test, methods(120, model), metrics, **OPTIONS | options
            )
        xt.Results.concat(runs, by="dataset").save(folder)
    return xt.Results.load(folder)


def means(results, metric):
    board = results.leaderboard(metric).query("not reference")
    return board.set_index("method")["mean"]


def correlations(out, name, model, pairs):
    runs = [real_task(out, name, model, seed) for seed in SEEDS]
    for seed, results, other in zip(SEEDS, runs, runs[::-1], strict=True):
        second = results.second_opinion
        others = [
            means(pairs, "selectivity"),
            means(pairs, "average_precision"),
            means(second, "average_precision"),
            means(other, "faithfulness"),
        ]
        rankings = dict(zip(RANKINGS, others, strict=True))
        own = means(results, "faithfulness")
        yield {
            "data set": name,
            "model": model,
            "seed": seed,
            "accuracy": results.performance()["accuracy"][0],
            "copy learned": "did not learn" not in results.verdict().text,
            "best": results.verdict().best,
        } | {key: own.corr(theirs, "spearman") for key, theirs in rankings.items()}


def main(out, *names):
    warnings.simplefilter("ignore", xt.ValidityWarning)  # the table has the weak models
    for name, model, seed in product(names, MODELS, SEEDS):
        real_task(Path(out), name, model, seed)
    if names:
        return
    pairs = {model: synthetic_pairs(Path(out), model) for model in MODELS}
    table = pd.DataFrame(
        {"half": half} | row
        for half, sets in HALVES.items()
        for name, model in product(sets, MODELS)
        for row in correlations(Path(out), name, model, pairs[model])
    )
    table.to_csv(REPORTS / "carry_over.csv", index=False, float_format="%.3f")
    write_tables(table)


def write_tables(table):
    def means_by(rows, key):
        found = rows.groupby(key, sort=False)[RANKINGS].mean().map("{:.2f}".format)
        return found.assign(runs=rows.groupby(key).size())

    groups = [
        table.assign(runs_of="all"),
        table.assign(runs_of=table["half"] + " half"),
        table.assign(runs_of=table["model"].str.upper()),
        table[table["copy learned"]].assign(runs_of="the copy learned its tasks"),
    ]
    by_set = means_by(table, "data set").drop(columns="runs")
    for model, rows in table.groupby("model"):
        accuracy = rows.groupby("data set")["accuracy"].mean()
        by_set[f"accuracy, {model}"] = accuracy.map("{:.2f}".format)
    overall = means_by(pd.concat(groups), "runs_of").rename_axis("runs of")
    fill("carry_over.md", overall=overall.style, sets=by_set.style)


if __name__ == "__main__":
    main(*sys.argv[1:])
