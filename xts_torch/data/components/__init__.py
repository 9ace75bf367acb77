"""The built-in components. Importing this package registers them."""

from xts_torch.data.components.ecg import ecg_like
from xts_torch.data.components.manual import manual, register_component_generator
from xts_torch.data.components.processes import (
    gaussian_noise,
    narma,
    pseudo_periodic,
    random_walk,
    red_noise,
    uniform,
)
from xts_torch.data.components.recordings import recordings
from xts_torch.data.components.shapes import (
    constant,
    gaussian_pulse,
    peak,
    seasonal,
    spike_train,
    trend,
    trough,
    wavy_ramp,
)

__all__ = [
    "constant",
    "ecg_like",
    "gaussian_noise",
    "gaussian_pulse",
    "manual",
    "narma",
    "peak",
    "pseudo_periodic",
    "random_walk",
    "recordings",
    "red_noise",
    "register_component_generator",
    "seasonal",
    "spike_train",
    "trend",
    "trough",
    "uniform",
    "wavy_ramp",
]
