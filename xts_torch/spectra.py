"""Series as amplitude spectra, and back."""

import torch
from torch import Tensor

_ENERGY = 0.9  # the share of a feature's energy that its mask holds


def amplitudes(series: Tensor) -> Tensor:
    """Return `(..., T // 2 + 1)` for series `(..., T)`."""
    spectrum: Tensor = torch.fft.rfft(series, norm="ortho")
    return spectrum.abs()


def with_phase_of(signal: Tensor, amplitude: Tensor) -> Tensor:
    """Return the series that have those amplitudes and the phase of `signal`."""
    angle = torch.fft.rfft(signal.to(amplitude.dtype), norm="ortho").angle()
    spectrum = torch.complex(amplitude * angle.cos(), amplitude * angle.sin())
    series: Tensor = torch.fft.irfft(spectrum, signal.shape[-1], norm="ortho")
    return series


def strongest_bins(series: Tensor) -> Tensor:
    """Mark the fewest bins that hold 90% of the energy of each sample of `(N, C, T)`."""
    energy = amplitudes(series).square()
    energy[..., 1 : (series.shape[-1] + 1) // 2] *= 2  # these stand for a negative frequency too
    falling, order = energy.flatten(1).sort(descending=True, stable=True)
    needed = falling.cumsum(1) - falling < _ENERGY * falling.sum(1, keepdim=True)
    return torch.empty_like(needed).scatter_(1, order, needed).view(energy.shape)
