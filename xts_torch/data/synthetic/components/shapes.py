"""Components that are a formula in t, the step from the window's start. L is its length."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.data.synthetic.distributions import PositiveValue, Share, Steps, Value, Whole, extent
from xts_torch.data.synthetic.registry import register_component
from xts_torch.data.synthetic.window import Window


def sine(turns: Tensor) -> Tensor:
    """Return sin(2 pi turns), exactly zero at half turns: a z-score would inflate any residue."""
    halves = (2 * turns).round()
    return (math.tau * (turns - halves / 2)).sin() * (1 - 2 * (halves % 2))


def turns(window: Window, steps: Tensor, period: float | Tensor) -> Tensor:
    """Return the fraction of a period that `steps` leave over; whole ones would cost precision."""
    period = window.tensor(period)
    return steps % period / period


def bell(offset: Tensor, deviation: float | Tensor) -> Tensor:
    """Return a Gaussian curve of height 1."""
    return (-0.5 * (offset / deviation).square()).exp()


@register_component
def constant(window: Window, value: Value = 0.0) -> Tensor:
    """A level."""
    return window.tensor(value)


@register_component
def seasonal(
    window: Window, period: PositiveValue = 10, amplitude: Value = 1.0, phase: Value = 0.0
) -> Tensor:
    """A sine: amplitude sin(2 pi t / period + phase).

    Args:
        period: The length of one cycle, in steps.
        phase: The angle at the first step, in radians.
    """
    return amplitude * sine(turns(window, window.t, period) + phase / math.tau)


@register_component
def trend(
    window: Window, slope: Value = 0.1, endpoints: tuple[Value, Value] | None = None
) -> Tensor:
    """A line: slope t, or from endpoints[0] at the first step to endpoints[1] at the last.

    Args:
        slope: The rise from one step to the next.
        endpoints: The first and the last value. If they are given, `slope` is not used.
    """
    if endpoints is None:
        return slope * window.t
    first, last = endpoints
    return first + (last - first) * (window.t / (window.length - 1).clamp(min=1))


@register_component
def gaussian_pulse(
    window: Window, amplitude: Value = 1.0, width_ratio: Share = 1.0, center: Share = 0.5
) -> Tensor:
    """A bell of deviation width_ratio L / 6, centred on center (L - 1) rounded half up.

    Args:
        width_ratio: The share of the window's L steps that six deviations cover.
        center: Where the top is, from 0 (the first step) to 1 (the last).
    """
    # The excess keeps a product such as 0.7 * 5 from landing just under its half.
    middle = (center * (window.length - 1) + 0.5001).floor()
    deviation = (width_ratio * window.length / 6).clamp(min=1e-3)
    return amplitude * bell(window.t - middle, deviation)


def _fits_window(params: Mapping[str, Any], shortest: int, longest: int) -> None:
    widest = round(extent(params["width"])[1])
    if widest > shortest:
        raise DefinitionError(
            f"expected at most the window's {shortest} steps, got {widest}", ("width",)
        )


def _triangle(window: Window, width: int | Tensor) -> Tensor:
    size = window.tensor(width)
    step = window.t - (window.length // 2 - size // 2)
    from_edge = torch.minimum(step, size - 1 - step)
    summit = (size - 1) // 2
    return torch.where(from_edge == summit, 1, from_edge.clamp(min=0) / summit.clamp(min=1))


@register_component(check=_fits_window)
def peak(window: Window, amplitude: Value = 1.0, width: Steps = 3) -> Tensor:
    """A triangle in the window's middle, zero at both ends; an even width has a flat top.

    Args:
        width: The length of its base, in steps.
    """
    return amplitude * _triangle(window, width)


@register_component(check=_fits_window)
def trough(window: Window, amplitude: Value = 1.0, width: Steps = 3) -> Tensor:
    """A peak upside down.

    Args:
        width: The length of its base, in steps.
    """
    return -amplitude * _triangle(window, width)


@register_component
def spike_train(
    window: Window,
    period: Steps = 10,
    amplitude: Value = 1.0,
    shoulder: Value = 0.875,
    first: Whole = 1,
) -> Tensor:
    """Three-step spikes (shoulder, 1, shoulder) times amplitude, every period steps from first.

    A spike that overhangs an end of the window is dropped.

    Args:
        shoulder: The height of its two neighbours, as a share of that.
        first: The step of the first spike's top.
    """
    steps = torch.arange(-1, len(window.t) + 1, device=window.t.device)
    fits = (steps >= first) & (steps >= 1) & (steps <= window.length - 2)
    centres = (fits & ((steps - first) % period == 0)).to(window.t.dtype)
    return amplitude * (centres[..., 1:-1] + shoulder * (centres[..., :-2] + centres[..., 2:]))


@register_component
def wavy_ramp(window: Window, rise: Value = 5.0, frequency: Value = 10.0) -> Tensor:
    """k u + sin(frequency u), with u = t - floor(L / 2) and k = rise (|min| + |max|) / L.

    The extremes are those of the sample's signals, so the ramp stands out of any background.

    Args:
        rise: How far the ramp climbs over the window, in multiples of |min| + |max|.
        frequency: That of the ripple, in radians a step.
    """
    low, high = window.background().flatten(1).aminmax(dim=1)
    slope = rise * (low.abs() + high.abs()).view(-1, 1, 1) / window.length
    u = window.t - window.length // 2
    return slope * u + (frequency * u).sin()
