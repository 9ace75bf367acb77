"""Set pieces of one series into another, without a jump that neither of them has."""

import torch
from torch import Tensor

_SLOWEST = 0.8  # how much of a jump may remain from one step to the next
_END = 0.05  # of the jump; from there on, the series is as it was


def pasted(x: Tensor, other: Tensor, inside: Tensor, usual: Tensor | None = None) -> Tensor:
    """Return `other` where `inside` is True, and `x` elsewhere. All broadcast to `(N, C, T)`.

    A model may read a jump as a spike. So in smooth series, the jump at each edge dies away
    outside it. In white noise there is no need, and nothing outside is changed.

    Args:
        usual: The size of a step that is no jump. Given one, fewer points outside are changed.
    """
    n_steps = x.shape[-1]
    change = (other - x)[(None,) * (inside.ndim - x.ndim)]
    size = change.abs().sum(-1, keepdim=True)
    roughness = change.diff().abs().sum(-1, keepdim=True) / size.where(size > 0, 1)
    decay = (1 - roughness).clamp(1e-3, _SLOWEST)

    steps = torch.arange(n_steps, device=x.device)
    far = n_steps + 100
    since = steps - steps.where(inside, -far).cummax(-1).values
    until = steps.where(inside, 2 * far).flip(-1).cummin(-1).values.flip(-1) - steps
    # Between two pieces both jumps die away, and each leaves room for the other.
    before, after = (_remaining(decay, distance) for distance in (since, until))
    jump_before = _jump(change, (steps - since).expand_as(before), 1)
    jump_after = _jump(change, (steps + until).expand_as(after), -1)
    tails = (before * jump_before + after * jump_after) / (before + after).clamp(min=1)
    joined = x + (tails if usual is None else tails - tails.clamp(-usual, usual))

    # Values that cannot be negative, or have any other bound, stay within it.
    lowest = x.minimum(other).amin(-1, keepdim=True)
    highest = x.maximum(other).amax(-1, keepdim=True)
    return other.where(inside, joined.clamp(lowest, highest))


def _jump(change: Tensor, edge: Tensor, outwards: int) -> Tensor:
    """Return the change at an edge or just outside it, whichever is smaller.

    A spike that ends at the edge then leaves no trace outside, from which a model could learn it.
    """
    inner, outer = (
        change.take_along_dim(places.clamp(0, change.shape[-1] - 1), -1)
        for places in (edge, edge + outwards)
    )
    return inner.where(inner.abs() <= outer.abs(), outer)


def _remaining(decay: Tensor, distance: Tensor) -> Tensor:
    """Return the share of a jump that is left so many steps from it."""
    share = (decay.log() * distance).clamp(min=-10).exp()
    return ((share - _END) / (1 - _END)).clamp(min=0)
