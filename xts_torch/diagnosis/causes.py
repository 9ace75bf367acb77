"""Tell from the data alone which of two parts lies behind the other."""

import torch

from xts_torch.core.tensors import HOST
from xts_torch.parts.base import Part, Sides

_N_SERIES = 48  # of each side
_MOSTLY_GONE, _CLEARLY_MORE = 0.5, 0.25  # as shares of a difference


def explains(cause: Part, symptom: Part, sides: Sides) -> bool:
    """Tell whether sides that are alike in `cause` are alike in `symptom`, but not vice versa."""
    sides = Sides(sides.own[:_N_SERIES], sides.other[:_N_SERIES])
    if cause.difference(sides) is None:
        return False
    left = _left(symptom, cause, sides)
    return left < _MOSTLY_GONE and left + _CLEARLY_MORE < _left(cause, symptom, sides)


def _left(part: Part, evened: Part, sides: Sides) -> float:
    """Return how much of the sides' difference in `part` remains once `evened` is the same."""
    if (before := part.difference(sides)) is None:
        return 1
    means = []
    for side in (sides.own, sides.other):
        turns = (torch.arange(len(side), device=HOST) + 1) % len(sides.other)
        values = part.quantities(evened.move(side, sides.other[turns]))[before.quantity]
        means.append(float(values[:, part.places(side).index(before.channel)].float().mean()))
    return abs((means[0] - means[1]) / (before.own - before.other))
