"""Write docs/reports/shortcuts.md: does `diagnose` name a planted artefact, and can it be cured?

    python -m benchmarks.make_shortcuts

It reads the data from the package aeon. Trained networks and finished cases are kept in runs/.
"""

import json
from contextlib import suppress
from functools import partial
from itertools import product

import pandas as pd
import torch
from torch.utils.data import TensorDataset

import xts_torch as xt
from benchmarks.pages import REPORTS, fill
from benchmarks.tasks import KEPT, archive, trained
from xts_torch.core.streams import digest

SETS = ["GunPoint", "ItalyPowerDemand", "BasicMotions", "ArrowHead", "OSULeaf", "ACSF1"]
ARTEFACTS = ["fixed spike", "moving spike", "tone", "offset", "extra noise"]
SEED = 1  # of the training
TONE, CLASS = 0.23, 1  # in cycles a step; and the class that gets the artefact


def spike_of(n_steps):
    """Return the first step of the fixed spike, and the width of any."""
    return round(0.7 * n_steps), max(2, n_steps // 50)


def planted(x, rows, artefact, seed):
    """Return the series with the artefact in channel 0 of those rows."""
    generator, (n, _, n_steps) = torch.Generator().manual_seed(seed), x.shape
    (start, width), steps = spike_of(n_steps), torch.arange(n_steps)
    if artefact == "moving spike":
        start = torch.randint(n_steps - width + 1, (n, 1), generator=generator)
    if artefact.endswith("spike"):
        added = 4.0 * ((steps >= start) & (steps < start + width))
    elif artefact == "tone":
        added = torch.sin(2 * torch.pi * (TONE * steps + torch.rand(n, 1, generator=generator)))
    elif artefact == "offset":
        added = torch.tensor(1.5)
    else:
        added = 0.7 * torch.randn(n, n_steps, generator=generator)
    x = x.clone()
    x[:, 0] += added * rows[:, None]
    return x


def true_region(artefact, n_steps):
    start, width = spike_of(n_steps)
    bands = {
        "tone": (TONE - 2 / n_steps, TONE + 2 / n_steps),
        "offset": (0, 0),
        "extra noise": (0.1, 0.5),
    }
    if artefact == "fixed spike":
        return xt.Region([0], steps=(start, start + width))
    return xt.Region([0], frequencies=bands[artefact]) if artefact in bands else None


def names(region, artefact, n_steps):
    """Tell whether a region has the artefact's kind and place."""
    (start, width), (low, high) = spike_of(n_steps), region.frequencies or (1, 1)
    first, stop = region.steps or (0, n_steps)
    return (
        0 in (region.channels or [0])
        and len(region.channels or [0]) <= 2
        and {
            "fixed spike": first < start + width and start < stop <= first + n_steps / 4,
            "moving spike": (region.width or n_steps) <= n_steps / 4,
            "tone": low - 1 / n_steps <= TONE <= high + 1 / n_steps and high - low <= 0.15,
            "offset": low == 0 and high <= 2 / n_steps,
            "extra noise": 0 < low < 1 and high >= 0.1,
        }[artefact]
    )


def gradient_penalty(region):
    """Ross, Hughes and Doshi-Velez (2017): the squared input gradient, within the true region."""

    def penalty(x, logits):
        [gradient] = torch.autograd.grad(logits.log_softmax(1).sum(), x, create_graph=True)
        return 100 * region.swap(torch.zeros_like(gradient), gradient).square().sum((1, 2)).mean()

    return penalty


def case(name, kind, artefact):
    (x, y), (test, truth) = archive(name)
    n_steps, n_classes, label = x.shape[-1], int(y.max()) + 1, f"{name}-{artefact}"
    train = TensorDataset(planted(x, y == CLASS, artefact, 0), y)
    seen = TensorDataset(planted(test, truth == CLASS, artefact, 1), truth)
    moved = planted(test, truth != CLASS, artefact, 2)  # the artefact has changed class

    def accuracy(network):
        return (network(moved).argmax(1) == truth).float().mean().item()

    fit = partial(trained, kind, n_classes=n_classes, seed=SEED)
    models = {
        "planted": fit(train, name=label),
        "clean": fit(TensorDataset(x, y), name=f"{name}-clean"),
    }
    for trained_on, network in models.items():
        others = network(test).argmax(1) != CLASS
        answers = network(planted(test, others, artefact, 3)).argmax(1)
        reliance = (answers[others] == CLASS).float().mean().item()
        found = None
        with suppress(ValueError):  # a network may give nearly all series one answer
            found = next(
                (f.region for f in xt.diagnose(network, seen).findings if f.target == CLASS), None
            )
        row = {"data": name, "network": kind, "artefact": artefact, "trained on": trained_on}
        row |= {
            "reliance": reliance,
            "found": str(found),
            "named": bool(found and names(found, artefact, n_steps)),
        }
        if trained_on == "planted" and reliance >= 0.8:
            row["shortcut"] = row["shuffled"] = row["penalty"] = accuracy(network)
            row["clean"] = (models["clean"](test).argmax(1) == truth).float().mean().item()
            if found and not found.width:
                row["shuffled"] = accuracy(
                    fit(xt.Shuffled(train, found), name=f"{label}-{digest(str(found))}")
                )
            if region := true_region(artefact, n_steps):
                row["penalty"] = accuracy(
                    fit(train, name=f"{label}-penalty", penalty=gradient_penalty(region))
                )
        yield row


def won_back(rows, cure):
    rows = rows.dropna(subset="shortcut")
    return f"{(rows[cure] - rows['shortcut']).sum() / (rows['clean'] - rows['shortcut']).sum():.0%}"


def summary(rows):
    relying, ignoring = rows.query("reliance >= 0.8"), rows.query("reliance <= 0.2")
    return {
        "named": f"{relying['named'].sum()} of {len(relying)}",
        "falsely accused": f"{ignoring['named'].sum()} of {len(ignoring)}",
        "won back by Shuffled": won_back(rows, "shuffled"),
        "the same, where it is named": won_back(rows.query("named"), "shuffled"),
        "won back by the penalty": won_back(rows, "penalty"),
    }


def main():
    rows = []
    for key in product(SETS, ("fcn", "gru"), ARTEFACTS):
        if not (path := KEPT / f"shortcut-{'-'.join(key)}.json").exists():
            path.write_text(json.dumps(list(case(*key))))
        rows += json.loads(path.read_text())
    table = pd.DataFrame(rows)
    table.to_csv(REPORTS / "shortcuts.csv", index=False, float_format="%.3f")
    groups = {**dict(iter(table.groupby("artefact", sort=False))), "all": table}
    shown = pd.DataFrame({name: summary(part) for name, part in groups.items()}).T
    fill("shortcuts.md", artefacts=shown.rename_axis("artefact").style)


if __name__ == "__main__":
    main()
