"""Ten everyday artefacts: how each is planted in channel 0, and which finding names it."""

import torch

from xts_torch import Region, parts

TONE = 0.23  # cycles a step


def spike_of(n_steps):
    """Return the first step of the fixed spike, and the width of any."""
    return round(0.7 * n_steps), max(2, n_steps // 50)


def window(x, start, width):
    steps = torch.arange(x.shape[1])
    return (steps >= start) & (steps < start + width)


def anywhere(x, width, generator):
    return torch.randint(x.shape[1] - width + 1, (len(x), 1), generator=generator)


def fixed_spike(x, generator):
    return x + 4 * window(x, *spike_of(x.shape[1]))


def moving_spike(x, generator):
    _, width = spike_of(x.shape[1])
    return x + 4 * window(x, anywhere(x, width, generator), width)


def moving_burst(x, generator):
    width = max(4, x.shape[1] // 10)
    start = anywhere(x, width, generator)
    wave = torch.cos(2 * torch.pi * 0.3 * (torch.arange(x.shape[1]) - start))
    return x + 2 * wave * window(x, start, width)


def tone(x, generator):
    phase = torch.rand(len(x), 1, generator=generator)
    return x + torch.sin(2 * torch.pi * (TONE * torch.arange(x.shape[1]) + phase))


def offset(x, generator):
    return x + 1.5


def extra_noise(x, generator):
    return x + 0.7 * torch.randn(x.shape, generator=generator)


def gain(x, generator):
    mean = x.mean(1, keepdim=True)
    return mean + 2.5 * (x - mean)


def drift(x, generator):
    return x + torch.linspace(-2, 2, x.shape[1])


def zero_padding(x, generator):
    kept = x.shape[1] * (0.6 + 0.2 * torch.rand(len(x), 1, generator=generator))
    return x * window(x, 0, kept)


def dropouts(x, generator):
    width = max(4, x.shape[1] // 20)
    for _ in range(3 if x.shape[1] > 50 else 1):
        x = x * ~window(x, anywhere(x, width, generator), width)
    return x


ARTEFACTS = {
    plant.__name__.replace("_", " "): plant
    for plant in (
        *(fixed_spike, moving_spike, moving_burst, tone, offset),
        *(extra_noise, gain, drift, zero_padding, dropouts),
    )
}


def planted(x, rows, artefacts, seed):
    """Return the series `(N, C, T)` with those artefacts in channel 0 of those rows."""
    generator = torch.Generator().manual_seed(seed)
    x = x.clone()
    for artefact in artefacts:
        x[rows, 0] = ARTEFACTS[artefact](x[:, 0], generator)[rows]
    return x


KINDS = {
    "moving spike": parts.Event,
    "moving burst": parts.Event,
    "offset": parts.Level,
    "extra noise": parts.Noise,
    "gain": parts.Scale,
    "drift": parts.Slope,
    "zero padding": parts.Gaps,
    "dropouts": parts.Gaps,
}


def names(part, artefact, n_steps):
    """Tell whether a part has the artefact's kind and place."""
    if 0 not in (part.channels or [0]):
        return False
    if artefact in KINDS:
        return isinstance(part, KINDS[artefact])
    if not isinstance(part, Region):
        return False
    if artefact == "tone":
        low, high = part.frequencies or (1, 1)
        return low - 1 / n_steps <= TONE <= high + 1 / n_steps and high - low <= 0.2
    (start, width), (first, stop) = spike_of(n_steps), part.steps or (0, n_steps)
    return first < start + width and start < stop <= first + n_steps / 4
