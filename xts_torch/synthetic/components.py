"""The built-in components: random processes, and formulas in t, the step within the window."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.tensors import cumulative
from xts_torch.synthetic.distributions import (
    Memory,
    PositiveValue,
    Share,
    Spread,
    Steps,
    Value,
    Whole,
    extent,
)
from xts_torch.synthetic.registry import Window, register_component

_BREATHING_HZ = 0.05
_DRIFT_HZ = 0.01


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


def _autoregress(window: Window, shocks: Tensor, phi: float | Tensor) -> Tensor:
    """Solve y_t = phi y_(t-1) + shocks_t from rest, as a convolution with phi^t by FFT."""
    n_steps = len(window.t)
    padded = 1 << (2 * n_steps - 1).bit_length()  # long enough that nothing wraps around
    response = torch.fft.rfft(window.tensor(phi) ** window.t, padded)
    series: Tensor = torch.fft.irfft(torch.fft.rfft(shocks, padded) * response, padded)
    return series[..., :n_steps]


@register_component
def gaussian_noise(window: Window, mu: Value = 0.0, sigma: Spread = 1.0) -> Tensor:
    """Independent draws from N(mu, sigma^2)."""
    noise = window.normal()
    # The usual background is standard noise, for which two passes can be saved.
    standard = (
        not isinstance(mu, Tensor) and not isinstance(sigma, Tensor) and (mu, sigma) == (0, 1)
    )
    return noise if standard else noise.mul_(sigma).add_(mu)


def _ordered(params: Mapping[str, Any], shortest: int, longest: int) -> None:
    low = extent(params["low"])[0]
    high = extent(params["high"])[1]
    if low > high:
        raise DefinitionError(f"expected at least low ({low}), got {high}", ("high",))


@register_component(check=_ordered)
def uniform(window: Window, low: Value = 0.0, high: Value = 1.0) -> Tensor:
    """Independent draws between low and high."""
    return window.uniform().mul_(high - low).add_(low)


@register_component
def random_walk(window: Window, step_size: Spread = 0.1) -> Tensor:
    """The running sum of draws from N(0, step_size^2), the first step included."""
    return cumulative(window.normal(), -1).mul_(step_size)


@register_component
def red_noise(window: Window, mean: Value = 0.0, std: Spread = 1.0, phi: Memory = 0.9) -> Tensor:
    """A stationary AR(1) process with that mean, deviation and lag-one correlation.

    Args:
        phi: The correlation of neighbouring steps, between -1 and 1.
    """
    shocks = window.normal()
    shocks[..., 1:] *= (1 - phi**2) ** 0.5  # the first step has the stationary deviation
    return _autoregress(window, shocks, phi) * std + mean


@register_component
def pseudo_periodic(
    window: Window,
    period: PositiveValue = 10.0,
    amplitude: Value = 1.0,
    frequency_std: Spread = 0.05,
    amplitude_std: Spread = 0.1,
) -> Tensor:
    """A sine whose frequency (relative deviation) and amplitude (absolute) vary at each step.

    Args:
        period: The mean length of a cycle, in steps.
        amplitude: The mean height.
        frequency_std: The deviation of the frequency, as a share of its mean.
        amplitude_std: The deviation of the height, in the series' units.
    """
    drift = cumulative(window.normal(), -1) * (frequency_std / period)
    height = window.normal() * amplitude_std + amplitude
    return height * sine(turns(window, window.t + 1, period) + drift)


@register_component
def narma(window: Window, phi: Memory = 0.3, gain: Value = 1.5, offset: Value = 0.1) -> Tensor:
    """y_t = phi y_(t-1) + gain u_(t-2) u_t + offset with u ~ U[0, 0.5], started at its mean.

    Args:
        phi: The weight of the previous value, between -1 and 1.
    """
    u = window.uniform(len(window.t) + 2) / 2
    mean_product = 1 / 16
    shocks = gain * (u[..., :-2] * u[..., 2:] - mean_product)
    return _autoregress(window, shocks, phi) + (gain * mean_product + offset) / (1 - phi)


def _step_in_beat(window: Window, period: Tensor, variability: float | Tensor) -> Tensor:
    """Map each step to its place in a regular beat of `period` steps, as beat lengths jitter."""
    # A beat lasts one step or more, so L of them always fill the window.
    jitter = (2 * window.uniform() - 1) * variability
    lengths = (period * (1 + jitter)).floor().clamp(min=1)
    ends = cumulative(lengths, -1)
    t = window.t.expand_as(ends).contiguous()
    beat = torch.searchsorted(ends, t, right=True)
    length = lengths.gather(-1, beat)
    elapsed = t - (ends.gather(-1, beat) - length)
    return elapsed * ((period - 1) / (length - 1).clamp(min=1))


@register_component
def ecg_like(
    window: Window,
    heart_rate: PositiveValue = 70.0,
    p_amplitude: Value = 0.15,
    qrs_amplitude: Value = 1.0,
    t_amplitude: Value = 0.3,
    p_width: PositiveValue = 0.09,
    qrs_width: PositiveValue = 0.08,
    t_width: PositiveValue = 0.16,
    pr_interval: Spread = 0.16,
    st_segment: Spread = 0.1,
    noise_level: Spread = 0.03,
    sampling_rate: PositiveValue = 250.0,
    hr_variability: Share = 0.05,
    baseline_wander: Spread = 0.02,
) -> Tensor:
    """Gaussian P, Q, R, S and T waves per beat, with jitter, wander and noise. Times in seconds.

    Args:
        heart_rate: Beats a minute.
        pr_interval: The time from the start of a beat to the QRS complex.
        st_segment: The time from the QRS complex to the T wave.
        noise_level: The standard deviation of the added noise.
        sampling_rate: Steps a second.
        hr_variability: The largest change in a beat's length, as a share of it.
        baseline_wander: The height of the slow drift.
    """
    period = window.tensor(60 * sampling_rate / heart_rate).floor().clamp(min=1)
    seconds = _step_in_beat(window, period, hr_variability) / sampling_rate
    from_r = seconds - (pr_interval + qrs_width / 2)
    r_deviation = qrs_width / 6
    qrs = (
        bell(from_r, r_deviation)
        - 0.25 * bell(from_r + qrs_width / 3, 0.8 * r_deviation)
        - 0.35 * bell(from_r - qrs_width / 3, 0.8 * r_deviation)
    )
    p_wave = bell(from_r + (qrs_width + p_width) / 2, p_width / 3)
    t_wave = bell(from_r - (qrs_width + t_width) / 2 - st_segment, t_width / 3)
    clock = window.t / sampling_rate
    wander = sine(_BREATHING_HZ * clock) + sine(_DRIFT_HZ * clock + window.uniform(1)) / 2
    beats = p_amplitude * p_wave + qrs_amplitude * qrs + t_amplitude * t_wave
    return beats + baseline_wander * wander + noise_level * window.normal()
