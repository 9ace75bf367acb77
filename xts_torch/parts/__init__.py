"""The parts of a series: whatever can be moved from one series into another.

`diagnose` measures how much a model relies on a part, and `Shuffled` trains that away. Besides
these and `Region`, any function `(x, other) -> x` of two batches `(N, C, T)` is a part.
"""

from xts_torch.parts.base import Part
from xts_torch.parts.events import Event
from xts_torch.parts.properties import Gaps, Length, Level, Noise, Scale, Slope
from xts_torch.parts.regions import Region

__all__ = ["Event", "Gaps", "Length", "Level", "Noise", "Part", "Region", "Scale", "Slope"]
