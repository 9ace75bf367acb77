"""Boxes of points. A box is `(first channel, channel stop, first step, step stop)`."""

import torch
from torch import Tensor


def whole_box(x: Tensor) -> Tensor:
    """Return the box `(4,)` that holds all of a series `(..., C, T)`."""
    return torch.tensor([0, x.shape[-2], 0, x.shape[-1]], device="cpu").to(x.device)


def box_sizes(boxes: Tensor) -> Tensor:
    """Count the points in each box."""
    return (boxes[..., 1] - boxes[..., 0]) * (boxes[..., 3] - boxes[..., 2])


def halves(boxes: Tensor) -> Tensor:
    """Split each box into `(..., 2, 4)`: by channel while it has several, and then by time.

    The first half of a single point is empty.
    """
    top, bottom, start, stop = boxes.unbind(-1)
    channel = (top + bottom) // 2
    step = (start + stop) // 2
    by_channel = torch.stack([top, channel, start, stop, channel, bottom, start, stop], -1)
    by_time = torch.stack([top, bottom, start, step, top, bottom, step, stop], -1)
    return by_channel.where((bottom - top > 1)[..., None], by_time).view(*top.shape, 2, 4)


def box_sides(boxes: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Mark the channels `(..., C)` and the steps `(..., T)` of boxes in series like `x`."""
    channels, steps = (torch.arange(n, device=x.device) for n in x.shape[-2:])
    top, bottom, start, stop = boxes[..., None].unbind(-2)
    return (channels >= top) & (channels < bottom), (steps >= start) & (steps < stop)


def box_points(boxes: Tensor, x: Tensor) -> Tensor:
    """Mark the points `(..., C, T)` of boxes in series like `x`."""
    channels, steps = box_sides(boxes, x)
    return channels[..., None] & steps[..., None, :]
