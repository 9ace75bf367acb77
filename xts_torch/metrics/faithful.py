"""`faithfulness`, which replaces stretches of steps."""

import torch
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.fills import Fill
from xts_torch.metrics.explained import Explained
from xts_torch.metrics.perturbation import Perturbation
from xts_torch.metrics.with_model import ModelOptions, with_model
from xts_torch.predict.edits import Segments
from xts_torch.predict.predictor import Model
from xts_torch.support.schema import Count
from xts_torch.support.tensors import TensorLike

N_STRETCHES = 12


def _stretches(e: Explained, n_stretches: int) -> tuple[Segments, int]:
    """Number the stretches channel by channel; return them, and how many a channel has."""
    _, n_channels, n_steps = e.x.shape
    each = min(n_stretches, n_steps)
    channels, steps = (torch.arange(n, device=e.x.device) for n in (n_channels, n_steps))
    return Segments(channels[:, None] * each + steps * each // n_steps, n_channels * each), each


def _means(maps: Tensor, stretches: Segments, each: int) -> Tensor:
    """Return each stretch's mean. From its first value, so that equal stretches tie exactly."""
    first_steps = -(-torch.arange(each, device=maps.device) * maps.shape[-1] // each)
    firsts = maps.index_select(2, first_steps).flatten(1)
    sizes = stretches.sums(torch.ones_like(maps[:1]))
    return firsts + stretches.sums(maps - stretches.points(firsts)) / sizes


def _gap(
    e: Explained, stretches: Segments, morf: Tensor, lerf: Tensor, fill: Perturbation
) -> Tensor:
    """Return the mean harm of the sets `(N, S, stretches)` of `morf`, less that of `lerf`."""
    sets = torch.cat([torch.zeros_like(morf[:, :1]), morf, lerf], 1)
    scores = e.scores_without(stretches.numbers, sets, fill)
    most, least = e.change(scores[:, :1], scores[:, 1:]).chunk(2, 1)
    return (most - least).mean(1)


def faithfulness(
    model: Model,
    x: TensorLike,
    attributions: TensorLike,
    *,
    n_stretches: int = N_STRETCHES,
    perturbation: Fill = "donor",
    **options: Unpack[ModelOptions],
) -> Tensor:
    """How much more the model suffers when it loses the stretches that the map ranks highest.

    Each of the C channels is cut into S stretches, which are ordered by the mean of the map. For
    i = 1..S, the i C most relevant ones take a donor's values, and separately the i C least
    relevant. The score is the target's probability in the second case less that in the first, as a
    mean over i and the donors. A map that knows nothing scores 0 on average. In a regression the
    score is the absolute change of the output in the first case, less that in the second.

    Args:
        n_stretches: S. A shorter series has one stretch for each step.
        perturbation: What replaces a stretch: `"donor"`, or any other fill.

    Examples:
        >>> x = torch.tensor([[[9.0, 1.0]], [[-9.0, 2.0]]])
        >>> first_step = lambda x: x[:, 0, 0]
        >>> round(faithfulness(first_step, x, [[[1, 0]], [[1, 0]]]).item(), 3)
        0.5
    """
    own = {"n_stretches": n_stretches, "perturbation": perturbation}
    return with_model(faithfulness_of, own, model, x, attributions, **options)


def faithfulness_of(e: Explained, *, n_stretches: Count, perturbation: Perturbation) -> Tensor:
    stretches, each = _stretches(e, n_stretches)
    shuffle = e.noise("stretch ties").flatten(1)[:, : stretches.count].argsort(dim=1, stable=True)
    means = _means(e.attributions.to(e.x), stretches, each).gather(1, shuffle)
    ranks = shuffle.gather(1, means.argsort(dim=1, descending=True, stable=True)).argsort(dim=1)
    counts = torch.arange(1, each + 1, device=e.x.device)[:, None] * e.x.shape[1]
    morf, lerf = ranks[:, None] < counts, ranks[:, None] >= stretches.count - counts
    return _gap(e, stretches, morf, lerf, perturbation)
