"""Making data, against xaitimesynth, `torch.randn` and a ready TensorDataset."""

import numpy as np
import torch
import xaitimesynth
from torch.utils.data import DataLoader, TensorDataset

import xts_torch as xt
from benchmarks.timing import faster, race, relative


def pair(builder, n, device):
    """Return our dataset and xaitimesynth's builder, once they are seen to give like data."""
    ours = xt.SyntheticTSDataset(builder, n, seed=0, device=device)
    theirs = xaitimesynth.load_builders_from_config(config_dict={"task": ours.to_config()})["task"]
    x, built = ours["X"].cpu().numpy(), theirs.build()
    assert x.shape == built["X"].shape
    assert ours["mask"].sum() == sum(mask.sum() for mask in built["feature_masks"].values())
    for lag in (0, 1, 5):
        a, b = ((s * np.roll(s, lag, -1)).mean() for s in (x, built["X"]))
        np.testing.assert_allclose(a, b, atol=0.03)
    return ours, theirs


def sine_in(background, n_timesteps, n_dimensions):
    builder = xt.TimeSeriesBuilder(n_timesteps, n_dimensions=n_dimensions, normalization="zscore")
    for label in (0, 1):
        builder.for_class(label).add_signal(background)
        builder.add_feature(xt.seasonal(10, label + 1), random_location=True, length_pct=0.4)
    return builder


def two_windows(role, windows):
    builder, window = xt.TimeSeriesBuilder(120), {"random_location": True, "length": 30}
    for label in (0, 1):
        builder.for_class(label, windows=windows).add_signal(xt.gaussian_noise())
        builder.add_feature(xt.gaussian_pulse(label + 1), **window)
        getattr(builder, f"add_{role}")(xt.seasonal(), **window)
    return builder


def rows(device):
    ours, theirs = pair(xt.load_preset("amplitude_sine"), 4096, device)
    loaders = [DataLoader(data, 256, shuffle=True) for data in (ours, TensorDataset(*ours[:]))]
    direct, noise, built, loaded, ready = race(
        lambda: ours[:],
        lambda: torch.randn(4096, 1, 150, device=device),
        theirs.build,
        *(lambda loader=loader: sum(len(y) for _, y, _ in loader) for loader in loaders),
    )
    yield faster("`amplitude_sine`, a batch of 4096", direct, "xaitimesynth", built)
    yield relative("the same", direct, "`torch.randn`", noise)
    yield faster("the same in a shuffled DataLoader, batches of 256", loaded, "xaitimesynth", built)
    yield faster("the same", loaded, "that loader over a TensorDataset", ready)

    for work, builder, n in [
        ("8 channels x 1000 steps, 256 samples", sine_in(xt.gaussian_noise(), 1000, 8), 256),
        ("`red_noise` background, 4096 samples", sine_in(xt.red_noise(), 150, 1), 4096),
    ]:
        ours, theirs = pair(builder, n, device)
        direct, built = race(lambda ours=ours: ours[:], theirs.build, rounds=3)
        yield faster(work, direct, "xaitimesynth", built)

    for windows in ("free", "disjoint"):
        sets = [
            xt.SyntheticTSDataset(two_windows(role, windows), 4096, seed=0, device=device)
            for role in ("decoy", "feature")
        ]
        decoy, feature = race(*(lambda data=data: data[:] for data in sets))
        yield relative(
            f"a feature and a decoy, {windows}, 4096 samples", decoy, "two features", feature
        )

    for n_channels in (1, 6):
        own = xt.recordings(torch.randn(40, n_channels, 1000))
        sets = [
            xt.SyntheticTSDataset(sine_in(signal, 150, n_channels), 4096, seed=0, device=device)
            for signal in (own, xt.gaussian_noise())
        ]
        recorded, noise = race(*(lambda data=data: data[:] for data in sets))
        yield relative(
            f"`recordings` background, {n_channels} channel(s), 4096 samples",
            recorded,
            "Gaussian noise",
            noise,
        )
