"""Occlusion for all horizons of a forecast, against one."""

from functools import partial

import torch

import xts_torch as xt
from benchmarks.timing import race, relative
from xts_torch.models import GRU, MLP


def rows(device):
    torch.manual_seed(0)
    x = xt.SyntheticTSDataset("seasonal_forecast", 32, seed=0, device=device)["x"]
    for model in (MLP(1, 24, 192), GRU(1, 24, readout="last")):
        adapter = xt.CaptumAdapter(model.to(device), "occlusion", window=1, output="forecast")
        every, one = race(
            *(partial(adapter.attribute, x, outputs=k) for k in ("all", [0])), rounds=3
        )
        yield relative(
            f"`occlusion` for 24 horizons, {type(model).__name__}", every, "for one", one
        )
