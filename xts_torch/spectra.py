"""Series as amplitude spectra, and back."""

import torch
from torch import Tensor

_ENERGY = 0.9  # the share of a feature's energy that its mask holds


def amplitudes(series: Tensor) -> Tensor:
    """Return `(..., T // 2 + 1)` for series `(..., T)`."""
    spectrum: Tensor = torch.fft.rfft(series, norm="ortho")
    return spectrum.abs()


def with_amplitudes(signal: Tensor, amplitude: Tensor, lender: Tensor | None = None) -> Tensor:
    """Return `signal` with each complex bin moved as far as `amplitude` differs from its own.

    A smaller amplitude moves the bin straight towards that of `lender`. Without one it moves
    towards 0, which keeps the phase.
    """
    signal = signal.to(amplitude.dtype)
    bins = torch.fft.rfft(signal, norm="ortho")
    away = bins if lender is None else torch.fft.rfft(signal - lender.to(signal), norm="ortho")
    # The phase of an empty bin is an accident of rounding.
    rounding = 64 * torch.finfo(signal.dtype).eps * signal.abs().amax(-1, keepdim=True)
    angle, distance = away.angle().where(away.abs() > rounding, 0), amplitude - bins.abs()
    moves = torch.complex(distance * angle.cos(), distance * angle.sin())
    series: Tensor = signal + torch.fft.irfft(moves, signal.shape[-1], norm="ortho")
    return series


def strongest_bins(series: Tensor) -> Tensor:
    """Mark the fewest bins that hold 90% of the energy of each sample of `(N, C, T)`."""
    energy = amplitudes(series).square()
    energy[..., 1 : (series.shape[-1] + 1) // 2] *= 2  # these stand for a negative frequency too
    falling, order = energy.flatten(1).sort(descending=True, stable=True)
    needed = falling.cumsum(1) - falling < _ENERGY * falling.sum(1, keepdim=True)
    return torch.empty_like(needed).scatter_(1, order, needed).view(energy.shape)
