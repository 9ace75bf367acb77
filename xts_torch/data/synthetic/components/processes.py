"""Components that are random processes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.data.synthetic.components.shapes import sine, turns
from xts_torch.data.synthetic.distributions import Memory, PositiveValue, Spread, Value, extent
from xts_torch.data.synthetic.registry import register_component
from xts_torch.data.synthetic.window import Window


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
    low, high = extent(params["low"])[0], extent(params["high"])[1]
    if low > high:
        raise DefinitionError(f"expected at least low ({low}), got {high}", ("high",))


@register_component(check=_ordered)
def uniform(window: Window, low: Value = 0.0, high: Value = 1.0) -> Tensor:
    """Independent draws between low and high."""
    return window.uniform().mul_(high - low).add_(low)


@register_component
def random_walk(window: Window, step_size: Spread = 0.1) -> Tensor:
    """The running sum of draws from N(0, step_size^2), the first step included."""
    return window.normal().cumsum(-1).mul_(step_size)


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
    drift = window.normal().cumsum(-1) * (frequency_std / period)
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
