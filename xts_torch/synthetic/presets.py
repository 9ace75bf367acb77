"""Benchmarks, each a plain definition. docs/presets.md credits their sources."""

import math
import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from xts_torch.core.errors import choose
from xts_torch.synthetic.components import (
    constant,
    gaussian_noise,
    gaussian_pulse,
    narma,
    seasonal,
    spike_train,
    trend,
    wavy_ramp,
)
from xts_torch.synthetic.definition import Definition
from xts_torch.synthetic.definition_builder import DefinitionBuilder
from xts_torch.synthetic.distributions import Choice, Normal, Poisson, Uniform
from xts_torch.synthetic.processes import PROCESSES
from xts_torch.synthetic.registry import Component

_STUDY_SHAPES: dict[str, Callable[[float], Component]] = {
    "level": lambda amplitude: constant(amplitude),
    "pulse": lambda amplitude: gaussian_pulse(amplitude),
    "sine": lambda amplitude: seasonal(10, amplitude),
    "trend": lambda amplitude: trend(endpoints=(0, amplitude)),
}
# Amplitude and share of the 150 steps, for class 0 and class 1.
_STUDY_CONTRASTS = {"amplitude": ((1, 0.4), (2, 0.4)), "length": ((2, 0.2), (2, 0.4))}


def _class_effects(contrast: str, shape: str) -> DefinitionBuilder:
    task = DefinitionBuilder(n_timesteps=150, normalization="zscore")
    for label, (amplitude, share) in enumerate(_STUDY_CONTRASTS[contrast]):
        task.for_class(label).add_signal(gaussian_noise())
        task.add_feature(_STUDY_SHAPES[shape](amplitude), random_location=True, length_pct=share)
    return task


def cbf(weights: Sequence[float] = (1, 1, 1)) -> DefinitionBuilder:
    height = Normal(6, 1)
    shapes = (constant(height), trend(endpoints=(0, height)), trend(endpoints=(height, 0)))
    task = DefinitionBuilder(n_timesteps=128, n_samples=300, normalization="none")
    for label, (shape, weight) in enumerate(zip(shapes, weights, strict=True)):
        task.for_class(label, weight).add_signal(gaussian_noise())
        task.add_feature(shape, random_location=True, length_pct=(0.25, 0.75))
    return task


def _box(steps: int, channels: int, step: int | None, channel: int | None) -> dict[str, Any]:
    """Place a box by its size and its first step and channel; None leaves that one random."""
    when = {"random_location": True} if step is None else {"start": step}
    where = (
        {"n_channels": channels} if channel is None else {"dim": range(channel, channel + channels)}
    )
    return {"length": steps, **when, **where}


def _ismail(boxes: Sequence[dict[str, Any]], levels: Sequence[float]) -> DefinitionBuilder:
    task = DefinitionBuilder(n_timesteps=50, n_dimensions=50, normalization="none")
    for label, (box, level) in enumerate(zip(boxes, levels, strict=True)):
        task.for_class(label).add_signal(gaussian_noise()).add_feature(constant(level), **box)
    return task


# The class is the sign of one box...
_SIGNED_BOXES = {
    "middle": _box(30, 30, 10, 10),
    "small_middle": _box(14, 14, 18, 18),
    "rare_time": _box(6, 40, 22, 5),
    "rare_feature": _box(40, 6, 5, 22),
    "moving_middle": _box(30, 30, None, None),
    "moving_small_middle": _box(15, 15, None, None),
    "moving_rare_time": _box(6, 40, None, None),
    "moving_rare_feature": _box(40, 6, None, None),
}
# ...or the position of a positive one.
_POSITIONAL_BOXES = {
    "positional_time": (_box(20, 20, None, 29), _box(20, 20, None, 1)),
    "positional_feature": (_box(20, 20, 29, None), _box(20, 20, 1, None)),
}


def _freq_shapes() -> DefinitionBuilder:
    task = DefinitionBuilder(n_timesteps=50, normalization="none")
    for label, (amplitude, period) in enumerate([(-2, 10), (2, 10), (-2, 17), (2, 17)]):
        spikes = spike_train(period, amplitude, first=Uniform(0, task.n_timesteps - period - 1))
        task.for_class(label).add_signal(gaussian_noise(sigma=0.25))
        task.add_feature(spikes, start_pct=0, end_pct=1, mask="support")
    return task


def _low_var() -> DefinitionBuilder:
    task = DefinitionBuilder(n_timesteps=200, n_dimensions=2, normalization="none")
    for label, (channel, mean) in enumerate([(0, -1.5), (0, 1.5), (1, -1.5), (1, 1.5)]):
        quiet = gaussian_noise(mu=mean, sigma=0.1)
        task.for_class(label).add_signal(narma()).add_signal(gaussian_noise())
        task.add_feature(quiet, dim=channel, start=(20, 159), length=(10, 19), mode="replace")
    return task


def _seq_comb(n_channels: int, lengths: tuple[int, int], frequency: int) -> DefinitionBuilder:
    task = DefinitionBuilder(n_timesteps=200, n_dimensions=n_channels, normalization="none")
    for label, rises in enumerate([(), (-5, -5), (5, 5), (5, -5)]):
        task.for_class(label, windows="ordered", channels="disjoint" if n_channels > 1 else "free")
        task.add_signal(narma()).add_signal(gaussian_noise(sigma=0.01))
        places: list[dict[str, Any]] = [{"start": (0, 99)}, {"random_location": True}]
        for rise, place in zip(rises, places, strict=False):
            ramp = wavy_ramp(rise, Poisson(frequency))
            task.add_feature(ramp, length=lengths, n_channels=1, mode="replace", **place)
    return task


def _pair(
    parts: Sequence[Callable[[Any], Component]],
    values: Sequence[Sequence[float]],
    telling: int,
    n_channels: int,
) -> DefinitionBuilder:
    """Two parts, each with one of its two values. The `telling` one's is the class."""
    task = DefinitionBuilder(n_timesteps=120, n_dimensions=n_channels, normalization="none")
    idle = 1 - telling
    for label, value in enumerate(values[telling]):
        task.for_class(label, windows="disjoint").add_signal(gaussian_noise())
        window: dict[str, Any] = {"random_location": True, "length": 30}
        task.add_feature(parts[telling](value), dim=telling % n_channels, **window)
        task.add_decoy(parts[idle](Choice(values[idle])), dim=idle % n_channels, **window)
    return task


def _tones(telling: int) -> DefinitionBuilder:
    """A low and a high tone, each at one of two frequencies. The `telling` one's is the class."""
    task = DefinitionBuilder(n_timesteps=128, normalization="none")
    periods = [[128 / cycles for cycles in pair] for pair in ((8, 12), (32, 44))]
    tone = partial(seasonal, amplitude=1, phase=Uniform(0, math.tau))
    for label, period in enumerate(periods[telling]):
        task.for_class(label).add_signal(gaussian_noise())
        task.add_feature(tone(period), start_pct=0, end_pct=1)
        task.add_decoy(tone(Choice(periods[1 - telling])), start_pct=0, end_pct=1)
    return task


def _process(name: str, n_steps: int) -> DefinitionBuilder:
    sizes = {"n_timesteps": n_steps, "n_dimensions": PROCESSES[name].n_channels}
    config = {"process": name, "normalization": "none", "classes": [{"id": 0}], **sizes}
    return DefinitionBuilder._from_definition(Definition.parse(config))


_STEPS = {
    "lag_first_not_second": 48,
    "lag_second_not_first": 48,
    "seasonal_forecast": 192,
    "hmm_state": 200,
}
_SHAPES = ((gaussian_pulse, partial(seasonal, amplitude=2.5)), ((-3, 3), (5, 10)))
_CHANNELS = ((gaussian_pulse, gaussian_pulse), ((-3, 3), (-3, 3)))

PRESETS: dict[str, Callable[[], DefinitionBuilder]] = {
    **{
        f"{contrast}_{shape}": partial(_class_effects, contrast, shape)
        for contrast in _STUDY_CONTRASTS
        for shape in _STUDY_SHAPES
    },
    "cbf": cbf,
    **{f"ismail_{k}": partial(_ismail, (box, box), (-1, 1)) for k, box in _SIGNED_BOXES.items()},
    **{f"ismail_{k}": partial(_ismail, boxes, (1, 1)) for k, boxes in _POSITIONAL_BOXES.items()},
    "freq_shapes": _freq_shapes,
    "low_var": _low_var,
    "seq_comb_uv": partial(_seq_comb, 1, (10, 19), 10),
    "seq_comb_mv": partial(_seq_comb, 4, (15, 29), 5),
    "pulse_not_sine": partial(_pair, *_SHAPES, 0, 1),
    "sine_not_pulse": partial(_pair, *_SHAPES, 1, 1),
    "first_not_second": partial(_pair, *_CHANNELS, 0, 2),
    "second_not_first": partial(_pair, *_CHANNELS, 1, 2),
    "low_not_high": partial(_tones, 0),
    "high_not_low": partial(_tones, 1),
    **{name: partial(_process, name, n_steps) for name, n_steps in _STEPS.items()},
}


def preset(name: str) -> Definition:
    """Return the definition of that name."""
    return PRESETS[choose("preset", name, PRESETS)]()._define()


# By a pattern of names. The first that matches counts.
_DESCRIPTIONS = {
    "amplitude_(.*)": r"A \1 in noise, which is twice as high in class 1 as in class 0.",
    "length_(.*)": r"A \1 in noise, which is twice as long in class 1 as in class 0.",
    "(low|high)_not_.*": r"A low and a high tone. Only the \1 one's frequency gives the class.",
    "lag_(first|second)_.*": r"A forecast that follows the \1 of two covariates, 8 steps later.",
    "seasonal_forecast": "A forecast of a random pattern that repeats every 20, 24 or 28 steps.",
    "hmm_state": "A label for each step. A hidden state says which channel gives it.",
    "cbf": "Cylinder, bell and funnel: a level, a rise or a fall in noise.",
    "ismail_positional_.*": "Fifty channels of noise, with a raised box whose place is the class.",
    "ismail_.*": "Fifty channels of noise, with a box whose sign is the class.",
    "freq_shapes": "Regular spikes in noise. The class is their sign and their period.",
    "low_var": "Noise with a quiet stretch. The class is its channel and its level.",
    "seq_comb_.*": "Two ramps in noise. The class is whether each rises or falls.",
    "(pulse|sine)_not_(.*)": r"A pulse and a sine. The \1 gives the class; the \2 is a decoy.",
    "(first|second)_not_(.*)": r"A pulse in each of two channels. Only the \1 gives the class.",
}


def describe(name: str) -> str:
    """Say in one line what a preset is."""
    found = ((re.fullmatch(pattern, name), text) for pattern, text in _DESCRIPTIONS.items())
    return next(match.expand(text) for match, text in found if match)
