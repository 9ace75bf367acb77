"""What `diagnose` and `Shuffled` cost."""

import torch
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

import xts_torch as xt
from benchmarks.artefacts import ARTEFACTS
from benchmarks.make_shortcuts import SEED, Setting
from benchmarks.tasks import counted, trained, wide
from benchmarks.timing import race, relative

PARTS = {
    "a stretch": xt.Region(steps=(0, 75)),
    "a band": xt.Region(frequencies=(0.1, 0.2)),
    "the level": xt.parts.Level(),
    "the noise": xt.parts.Noise(),
    "the gaps": xt.parts.Gaps(),
    "an event": xt.parts.Event(5, pattern=[1] * 5),
}


def one_channel(device):
    setting, passes = Setting("GunPoint", "fcn", SEED), []
    for artefact in ARTEFACTS:
        train = setting.with_artefact(setting.x, setting.y, artefact, 0)
        model, sizes = counted(setting.fit(train, artefact).to(device))
        test = setting.with_artefact(setting.test, setting.truth, artefact, 1)
        if len(xt.diagnose(model, test, device=device).findings) == 2:  # one for each class
            passes.append(sum(sizes))
    work = f"`diagnose`, 1 x 150, {len(passes)} networks with one finding"
    yield work, f"{min(passes):,} to {max(passes):,} passes", "", ""


def reads_the_event(x):
    return 9 * (torch.avg_pool1d(x[:, [3, 7]], 30, 1).mean(1).amax(1) - 1.5)


def many_channels(device):
    few, many = (wide(n, 400, 128, 0, (0, 3)) for n in (30, 300))
    times = race(*(lambda d=d: xt.diagnose(reads_the_event, d, device=device) for d in (many, few)))
    yield relative("`diagnose`, 300 channels", times[0], "30 channels", times[1])


def loaders(device):
    plain = xt.SyntheticTSDataset("amplitude_sine", 1024, seed=0, device=device)
    for name, part in PARTS.items():
        sets = xt.Shuffled(plain, part), plain
        ours, theirs = race(*(lambda d=d: [*DataLoader(d, 64)] for d in sets))
        yield relative(f"a loader over `Shuffled`, {name}", ours, "over its data set", theirs)


def reliance_callback(device):
    data = xt.SyntheticTSDataset("amplitude_sine", 256, seed=0)
    network = trained("fcn", data, 2)
    model, sizes = counted(network.to(device))
    trainer = Trainer(
        accelerator=device.type,
        devices=1,
        callbacks=[xt.RelianceCallback(network=model)],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.validate(xt.TimeSeriesClassifier(network), DataLoader(data, 64), verbose=False)
    yield (
        "`RelianceCallback`, one channel and two classes",
        f"{sum(sizes):,} passes an epoch",
        "",
        "",
    )


def rows(device):
    yield from reliance_callback(device)
    yield from one_channel(device)
    yield from many_channels(device)
    yield from loaders(device)
