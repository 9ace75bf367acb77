"""A component that resembles an electrocardiogram."""

import torch
from torch import Tensor

from xts_torch.data.synthetic.components.shapes import bell, sine
from xts_torch.data.synthetic.distributions import PositiveValue, Share, Spread, Value
from xts_torch.data.synthetic.registry import register_component
from xts_torch.data.synthetic.window import Window

_BREATHING_HZ, _DRIFT_HZ = 0.05, 0.01


def _step_in_beat(window: Window, period: Tensor, variability: float | Tensor) -> Tensor:
    """Map each step to its place in a regular beat of `period` steps, as beat lengths jitter."""
    # A beat lasts one step or more, so L of them always fill the window.
    jitter = (2 * window.uniform() - 1) * variability
    lengths = (period * (1 + jitter)).floor().clamp(min=1)
    ends = lengths.cumsum(-1)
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
