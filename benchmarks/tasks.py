"""Data with a known truth, and networks trained on it, for the benchmarks and the reports."""

from importlib.metadata import distribution
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import xts_torch as xt

KEPT = Path("runs/benchmarks")  # trained weights and finished parts, so that a script can resume


class PatchTransformer(nn.Module):
    """One encoder layer over patches of 8 steps."""

    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.embed, self.head = nn.Conv1d(n_channels, 32, 8, 8), nn.Linear(32, n_classes)
        self.encoder = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)

    def forward(self, x):
        return self.head(self.encoder(self.embed(x).mT).amax(1))


NETWORKS = {
    "fcn": (xt.models.FCN, 0.003),
    "gru": (lambda *sizes: xt.models.GRU(*sizes, n_hidden=32), 0.01),
    "transformer": (PatchTransformer, 0.003),
}


def trained(kind, data, n_classes, name=None, seed=0, n_steps=300, penalty=None):
    """Train on batches of 32. With a `name`, the weights are kept and used again."""
    torch.manual_seed(seed)
    build, rate = NETWORKS[kind]
    network, path = build(len(data[0][0]), n_classes), KEPT / f"{name}-{kind}-{seed}.pt"
    if name and path.exists():
        network.load_state_dict(torch.load(path))
        return network.eval()
    optimizer = torch.optim.Adam(network.parameters(), rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda k: min(1, 3 - 3 * k / n_steps))
    rows = torch.randint(len(data), (32 * n_steps,)).tolist()
    for x, y, *_ in DataLoader(data, 32, sampler=rows):
        logits = network(x.requires_grad_(penalty is not None))
        loss = nn.functional.cross_entropy(logits, y) + (penalty(x, logits) if penalty else 0)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1)
        optimizer.step()
        schedule.step()
    if name:
        KEPT.mkdir(parents=True, exist_ok=True)
        torch.save(network.state_dict(), path)
    return network.eval()


def archive(name):
    """Return a UCR or UEA set's two parts, from the package aeon, with channels standardised."""
    folder = distribution("aeon").locate_file(f"aeon/datasets/data/{name}")
    parts = [xt.RecordedTSDataset.from_file(folder / f"{name}_{k}.ts") for k in ("TRAIN", "TEST")]
    shortest = min(int(p["length"].min()) if "length" in p else p.n_timesteps for p in parts)
    x = [part["x"][..., :shortest].float() for part in parts]
    if shortest > 400:  # a recurrent network would take too long
        x = [torch.avg_pool1d(series, shortest // 180) for series in x]
    spread, mean = torch.std_mean(x[0], (0, 2), keepdim=True)
    return [((series - mean) / spread, part["y"]) for series, part in zip(x, parts, strict=True)]


def with_events(x, width, channels, heights, seed=0):
    """Add a bump at a random step of the `channels`. Its height, one of two, is the class."""
    generator = torch.Generator().manual_seed(seed)
    y = torch.randperm(len(x), generator=generator) % 2
    starts = torch.randint(x.shape[-1] - width + 1, (len(x),), generator=generator)
    bump, added = torch.hann_window(width + 2, periodic=False)[1:-1].sqrt(), torch.zeros_like(x)
    for row, start in enumerate(starts.tolist()):
        added[row, channels, start : start + width] = heights[y[row]] * bump
    return xt.RecordedTSDataset(x + added, y, mask=added != 0)


def wide(n_channels, n_steps, n_samples, seed, heights=(-3, 3)):
    """Noise, with an event of 30 steps in channels 3 and 7."""
    x = torch.randn(n_samples, n_channels, n_steps, generator=torch.Generator().manual_seed(seed))
    return with_events(x, 30, [3, 7], heights, seed)


def counted(network, gradient=True):
    """Return the network as a function, and a list that gains the size of each of its passes."""
    sizes = []

    def model(x):
        sizes.append(len(x))
        return network(x) if gradient else network(x).detach().cpu().numpy()

    return model, sizes
