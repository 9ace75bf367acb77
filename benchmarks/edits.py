"""Occlusion against Captum, and the degradation score against bare passes, at their best size."""

from functools import partial

import torch
from torch import nn

import xts_torch as xt
from benchmarks.attribution import adapter, by_hand, occlusion
from benchmarks.generation import sine_in
from benchmarks.timing import faster, race
from xts_torch.metrics import degradation_score


class Causal(nn.Module):
    """A residual block of a temporal convolutional network (Bai, Kolter and Koltun, 2018)."""

    def __init__(self, n_in, n_out, dilation):
        super().__init__()
        self.cut, self.shortcut = 2 * dilation, nn.Conv1d(n_in, n_out, 1)
        self.convolutions = nn.ModuleList(
            nn.Conv1d(n, n_out, 3, padding=self.cut, dilation=dilation) for n in (n_in, n_out)
        )

    def forward(self, x):
        out = x
        for convolution in self.convolutions:
            out = convolution(out)[..., : -self.cut].relu()
        return (out + self.shortcut(x)).relu()


def tcn(n_channels, n_classes):
    blocks = [Causal(32 if k else n_channels, 32, 2**k) for k in range(4)]
    return nn.Sequential(*blocks, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, n_classes))


class LSTM(nn.Module):
    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.lstm, self.head = nn.LSTM(n_channels, 32, batch_first=True), nn.Linear(32, n_classes)

    def forward(self, x):
        return self.head(self.lstm(x.mT)[0].mean(1))


# How many samples, at 150 and at 1000 steps: enough for Captum to take a second or more.
NETWORKS = {
    xt.models.FCN: (64, 8),
    xt.models.ResNet: (16, 1),
    xt.models.InceptionTime: (8, 1),
    tcn: (16, 2),
    LSTM: (32, 2),
}


@torch.no_grad()
def bare(model, rows, size):
    for part in rows.split(size):
        model(part)


def contest(model, x, mask, device):
    """Yield each work's name and seconds, with its best rival's."""
    n_steps = x.shape[-1]
    sizes = [max(len(x), points // n_steps) for points in (2400, 4800, 9600)]
    sizes = sorted(set(sizes)) if device.type == "cpu" else [2**17 // n_steps, 2**19 // n_steps]
    maps, whole = torch.rand_like(x), xt.Predictor(model, incremental=False)
    occluded = partial(adapter(model, "occlusion").attribute, x)
    degraded = partial(degradation_score, model, x, maps, mask)
    torch.testing.assert_close(
        occluded(), by_hand(occlusion, model, x, sizes[0]), atol=1e-5, rtol=0
    )
    torch.testing.assert_close(
        degraded(), degradation_score(whole, x, maps, mask), atol=1e-5, rtol=0
    )
    needed = x[:1].repeat(len(x) + 2 * int(mask.sum()), 1, 1)
    for work, ours, rival, theirs in [
        ("occlusion", occluded, "Captum", partial(by_hand, occlusion, model, x)),
        ("degradation score", degraded, "bare passes", partial(bare, model, needed)),
    ]:
        seconds, *tuned = race(ours, *(partial(theirs, size) for size in sizes), rounds=3)
        yield work, seconds, f"{rival} at {sizes[tuned.index(min(tuned))]} rows", min(tuned)


def sample(n, n_steps, device):
    return xt.SyntheticTSDataset(
        sine_in(xt.gaussian_noise(), n_steps, 1), n, seed=0, device=device
    )[:]


def rows(device, networks=NETWORKS):
    for network in networks:
        model = network(1, 2).to(device).eval()
        for n_steps, n in zip((150, 1000), NETWORKS[network], strict=True):
            x, _, mask = sample(n if device.type == "cpu" else 8 * n, n_steps, device)
            for work, *times in contest(model, x, mask, device):
                yield faster(f"{work}, {network.__name__}, {len(x)} x {n_steps}", *times)

    model = xt.models.FCN(1, 2).to(device).eval()
    sets = [sample(8, n_steps, device) for n_steps in (1000, 10_000)]
    for work, run in [
        ("occlusion", lambda x, _, mask: adapter(model, "occlusion").attribute(x)),
        ("degradation score", lambda x, _, mask: degradation_score(model, x, x, mask)),
    ]:
        short, long = race(*(partial(run, *data) for data in sets), rounds=3)
        yield (
            f"{work}, FCN, 8 x 1000",
            f"{short * 1e3:.0f} ms",
            "10x the steps",
            f"{long / short:.1f}x",
        )
