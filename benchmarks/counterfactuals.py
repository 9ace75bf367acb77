"""The counterfactual of `explain`, beside Sub-SpaCE and Native Guide on four archive sets.

A jump is a step of over twice the largest in the series.
It needs the packages aeon and counterfactuals-for-time-series.
"""

import time

import numpy as np
import pandas as pd
import torch
from cfts.cf_native_guide.native_guide import native_guide_uni_cf
from cfts.cf_subspace.subspace import subspace_cf, train_outlier_autoencoder
from torch import nn
from torch.utils.data import TensorDataset

import xts_torch as xt
from benchmarks.tasks import archive, trained

SETS = ["GunPoint", "ItalyPowerDemand", "ArrowHead", "BasicMotions"]
N_SERIES = 6


def measured(model, x, target, work):
    begun = time.perf_counter()
    found = work()
    seconds = time.perf_counter() - begun
    found = torch.as_tensor(found).float()
    found = found.reshape(x.shape) if found.shape != x.T.shape else found.T
    changed = (found - x).abs() > 1e-6
    return {
        "probability": model(found[None])[0, target].item(),
        "points": changed.float().mean().item(),
        "stretches": (nn.functional.pad(changed.int(), (1, 0)).diff() == 1).sum().item(),
        "jumps": float(found.diff().abs().max() > 2 * x.diff().abs().max()),
        "seconds": seconds,
    }


def contest(network, x, pool, autoencoder):
    """All aim at the class of our default answer. We then match Sub-SpaCE's probability."""
    model, pairs = nn.Sequential(network, nn.Softmax(1)), [(a.numpy(), int(b)) for a, b in pool]
    target = xt.explain(network, x, donors=pool).alternative
    shared = (x.numpy(), model, target, pairs)
    theirs = measured(model, x, target, lambda: subspace_cf(*shared, autoencoder=autoencoder)[0])
    goal = {"towards": target, "probability": theirs["probability"]}

    def ours():
        return xt.explain(network, x, donors=pool, **goal).counterfactual

    return {
        "ours": measured(model, x, target, ours),
        "Sub-SpaCE": theirs,
        "Native Guide": measured(model, x, target, lambda: native_guide_uni_cf(*shared)[0]),
    }


def described(row):
    return (
        f"{row.points:.1%} of the points in {row.stretches:.1f} stretches, "
        f"{row.jumps:.0%} with a jump, p = {row.probability:.2f}, {row.seconds:.2f} s"
    )


def by_default():
    """Measure the default call alone, on more series."""
    found = []
    for name in (*SETS, "OSULeaf"):
        (train, y), (test, _) = archive(name)
        network = trained("fcn", TensorDataset(train, y), int(y.max()) + 1, f"{name}-clean")
        model = nn.Sequential(network, nn.Softmax(1))
        for x in test[torch.linspace(0, len(test) - 1, 12).long()]:
            e = xt.explain(network, x, donors=train)
            row = measured(model, x, e.alternative, lambda e=e: e.counterfactual)
            found.append(row | {"valid": model(e.counterfactual[None]).argmax() == e.alternative})
    table = pd.DataFrame(found).astype(float)
    return (
        f"`explain` by default, five sets, {len(table)} series",
        f"{table.points.mean():.0%} of the points, {table.jumps.sum():.0f} with a jump",
        "",
        f"{table.valid.sum():.0f} have the class that they claim",
    )


def rows(device):
    yield by_default()
    for name in SETS:
        (train, y), (test, _) = archive(name)
        pool = TensorDataset(train, y)
        network = trained("fcn", pool, int(y.max()) + 1, f"{name}-clean")
        np.random.seed(0)
        autoencoder = train_outlier_autoencoder(train.mT.numpy(), torch.device("cpu"))
        chosen = test[torch.linspace(0, len(test) - 1, N_SERIES).long()]
        found = [pd.DataFrame(contest(network, x, pool, autoencoder)).T for x in chosen]
        means = pd.concat(found).groupby(level=0).mean()
        ours = means.loc["ours"]
        for peer, theirs in means.drop("ours").iterrows():
            ratios = f"{ours.points / theirs.points:.2f}x the points, "
            ratios += f"{theirs.seconds / ours.seconds:.1f}x faster"
            yield f"`explain`, {name}", described(ours), f"{peer}, {described(theirs)}", ratios
