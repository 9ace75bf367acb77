"""`faithfulness`: whether the points that a map ranks highest carry the model's answer."""

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.core.fills import Fill, is_named
from xts_torch.core.tensors import TensorLike
from xts_torch.metrics.explained import Explained, target_scores
from xts_torch.metrics.perturbation import Perturbation
from xts_torch.metrics.with_model import ModelOptions, with_model
from xts_torch.predict.predictor import Model
from xts_torch.predict.prepared import BatchModel

_N_SIZES = 10


def faithfulness(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    perturbation: Fill = "donor",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """How much more of the model's answer lies in a map's highest points than in its lowest.

    A set of points is swapped between the series and a donor. Its effect is the target's
    probability for the donor with the set, less that for the series without it, halved. The score
    is the effect of the highest points less that of the lowest, as a mean over ten sizes of set,
    from one point to half of them. Larger sets are made of short runs of steps, so that a smooth
    series stays smooth. A map that knows nothing scores 0 on average.

    A real-valued output takes the place of the probability, with the sign that puts the series
    above its donor.

    Args:
        perturbation: What the points are swapped with: `"donor"`, or any other fill.

    Examples:
        >>> x = torch.tensor([[[9.0, 1.0]], [[-9.0, 2.0]]])
        >>> first_step = lambda x: x[:, 0, 0]
        >>> round(faithfulness(first_step, x, [[[1, 0]], [[1, 0]]]).item(), 2)
        1.0
    """
    own = {"perturbation": perturbation}
    return with_model(faithfulness_of, own, model, x, attributions, each_donor=False, **options)


def faithfulness_of(e: Explained, *, perturbation: Perturbation) -> Tensor:
    context, model = e._context, e._context.outputs.model
    spaced = np.geomspace(1, max(1, e.x[0].numel() / 2), _N_SIZES)
    sizes = sorted({round(size) for size in spaced.tolist()})
    batches = context.batch.per_donor() if is_named(perturbation, "donor") else [context.batch]
    total = torch.zeros_like(e.x[:, 0, 0])
    for turn, batch in enumerate(batches[: len(sizes)]):
        other = batch.fill(perturbation, context.seed, "fill")[..., : e.x.shape[-1]]
        outputs = BatchModel(model, batch.filled_by(perturbation, "fill"))
        sets = (end for size in sizes[turn :: len(batches)] for end in _extremes(e, size))
        swapped = outputs.swapped(e.x, other, sets, model.rows)
        without, alone = (target_scores(e, part.transpose(0, 1)) for part in swapped)
        effects = (alone - without) / 2
        gaps = (effects[:, ::2] - effects[:, 1::2]).sum(1)
        if not model.kind.has_classes:
            assert batch.clean is not None
            gaps = gaps * (batch.clean - outputs.in_passes(other))[:, 0].sign()
        total = total + gaps
    return total / len(sizes)


def _extremes(e: Explained, size: int) -> tuple[Tensor, Tensor]:
    """Mark about `size` points, in the cells where the map is highest, and where it is lowest."""
    n, n_channels, n_steps = e.x.shape
    n_cells = n_steps // max(1, min(size // 4, n_steps // 12))  # in a channel
    means = _cell_means(e.attributions.to(e.x), n_cells).flatten(1)
    shuffle = e.noise("cell ties", size).flatten(1)[:, : means.shape[1]].argsort(dim=1, stable=True)
    order = shuffle.gather(1, means.gather(1, shuffle).argsort(dim=1, descending=True, stable=True))
    cell = torch.arange(n_steps, device=e.x.device) * n_cells // n_steps
    ranks = order.argsort(dim=1).view(n, n_channels, n_cells)[..., cell]
    count = max(1, round(size * n_cells / n_steps))
    return ranks < count, ranks >= n_channels * n_cells - count


def _cell_means(maps: Tensor, n_cells: int) -> Tensor:
    """Return `(N, C, cells)`. Each mean starts from its first value, so equal cells tie exactly."""
    n_steps = maps.shape[-1]
    edges = -(-torch.arange(n_cells + 1, device=maps.device) * n_steps // n_cells)
    steps = edges[:-1, None] + torch.arange(-(-n_steps // n_cells), device=maps.device)
    values = maps[..., steps.where(steps < edges[1:, None], edges[:-1, None])]
    return values[..., 0] + (values - values[..., :1]).sum(-1) / edges.diff()
