"""All of `assess`, against Captum's Shapley sampling alone."""

from functools import partial

import torch

import xts_torch as xt
from benchmarks.attribution import by_hand
from benchmarks.sets import shapley
from benchmarks.timing import race, relative
from xts_torch.models import ResNet


def rows(device):
    torch.manual_seed(0)
    whole = xt.SyntheticTSDataset("amplitude_sine", seed=0)  # 1 x 150, as GunPoint is
    train, test = (xt.RecordedTSDataset(*s[:][:2]) for s in whole.splits(a=50, b=32).values())
    model, x = ResNet(1, 2).to(device).eval(), test["x"].to(device)
    with torch.no_grad():  # so that both classes occur, and there are donors
        list(model.parameters())[-1].sub_(model(x).mean(0))
    theirs = [partial(by_hand, shapley, model, x, size) for size in (32, 64)]
    ours, *tuned = race(partial(xt.assess, model, test, donors=train), *theirs, rounds=1)
    yield relative("`assess`, ResNet, 32 x 1 x 150", ours, "Captum's Shapley sampling", min(tuned))
