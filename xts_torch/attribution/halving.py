"""A map from few passes, by splitting the boxes of points that matter most."""

import math
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor

from xts_torch.attribution.registry import AttributionInput, method
from xts_torch.core.boxes import box_sides, box_sizes, halves, whole_box
from xts_torch.core.schema import Count
from xts_torch.engine.edited_outputs import outputs_in_boxes


@method(fill="typical")
def halving(inputs: AttributionInput, *, n_passes: Annotated[Count, Field(ge=6)] = 400) -> Tensor:
    """Shares of the target's log-odds, found by splitting the boxes that matter most.

    A box's effect is the mean of taking it out of the series, and of putting it alone into the
    baseline. The map adds up to the log-odds of the series less that of the baseline.
    """
    x = inputs.x
    n = len(inputs.x)

    def log_odds(boxes: Tensor) -> Tensor:
        """Return `(2, N, B)` for boxes `(N, B, 4)`: for x without each box, and for it alone."""
        ends = (x, inputs.baseline), (inputs.baseline, x)
        outputs = [outputs_in_boxes(inputs.outputs, *pair, boxes, inputs.rows) for pair in ends]
        return inputs.model.log_odds(torch.stack(outputs).transpose(1, 2), inputs.target).mT

    boxes = whole_box(x).repeat(n, 1, 1)
    start, end = log_odds(boxes)
    values = end - start
    n_splits = (n_passes - 2) // 4
    # So many in a round that there are rounds enough to reach a single point.
    at_once = max(1, n_splits // math.ceil(math.log2(x[0].numel()) + 2))
    while n_splits and (box_sizes(boxes) > 1).any():
        count = min(at_once, n_splits, boxes.shape[1])
        urgency = values.abs().where(box_sizes(boxes) > 1, -1)
        order = urgency.argsort(dim=1, descending=True, stable=True)
        boxes = boxes.take_along_dim(order[..., None], 1)
        values = values.gather(1, order)
        parts = halves(boxes[:, :count])
        without, alone = log_odds(parts.flatten(1, 2))
        effects = ((end - without + alone - start) / 2).view(n, count, 2)
        shares = _shares(values[:, :count], effects, box_sizes(parts) > 0)
        boxes = torch.cat([boxes[:, count:], parts.flatten(1, 2)], 1)
        values = torch.cat([values[:, count:], shares.flatten(1)], 1)
        n_splits -= count
    channels, steps = box_sides(boxes, x)
    density = (values / box_sizes(boxes).clamp(min=1)).to(x)
    return torch.bmm((channels * density[..., None]).mT, steps.to(x))


def _shares(parents: Tensor, effects: Tensor, has_points: Tensor) -> Tensor:
    """Give two halves their effects, and what is left of their parent's value.

    The rest goes by the size of the effects, so that a half which does nothing gets nothing.
    """
    effects = effects.where(has_points, 0)
    rest = parents[..., None] - effects.sum(-1, keepdim=True)
    # Where neither half does anything by itself, rounding must not decide.
    weights = (effects.abs() + 1e-4 * rest.abs()).clamp(min=1e-30) * has_points
    return effects + rest * weights / weights.sum(-1, keepdim=True).clamp(min=1e-30)
