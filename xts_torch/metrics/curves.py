"""The model's answers as a map's points are replaced in the order of their relevance."""

import torch
from torch import Tensor

from xts_torch.fills import Fill
from xts_torch.metrics.explained import Explained
from xts_torch.predict.edited_outputs import outputs_under
from xts_torch.predict.edits import Orderings
from xts_torch.streams import Stream
from xts_torch.support.tensors import require_finite
from xts_torch.support.validity import warn

MOST_FIRST, LEAST_FIRST = True, False


def _ranks(relevance: Tensor, stream: Stream) -> Tensor:
    """Return each point's place from the most relevant down, with ties in a seeded order."""
    flat = relevance.flatten(1)
    shuffle = stream.bits(flat.shape[1]).argsort(dim=1)
    comparable = flat.to(torch.uint8) if flat.dtype == torch.bool else flat
    order = comparable.gather(1, shuffle).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(flat.shape[1], device=flat.device, dtype=torch.int32).expand_as(flat)
    ranks = torch.empty_like(places).scatter_(1, shuffle.gather(1, order), places)
    return ranks.reshape(relevance.shape)


def steps_to(budgets: Tensor, step_size: int) -> Tensor:
    """Return `(N, S)` counts of replaced points: 0, every `step_size`, and each budget itself."""
    n_steps = -(-int(budgets.max()) // step_size)
    grid = torch.arange(n_steps + 1, device=budgets.device) * step_size
    return torch.minimum(grid, budgets[:, None])


def scores_along(e: Explained, fill: Fill, counts: Tensor, *orders: bool) -> Tensor:
    """Return `(orders, N, S, K)` probabilities, or regression outputs, after `counts` replacements.

    Every metric reads a fill's curves from one table, so no point of them is computed twice.
    """
    context, n = e._context, len(e.x)
    assert context.model is not None
    assert context.clean is not None
    key = ("curves", fill if isinstance(fill, str) else id(fill))
    # (2 N, counts, K): most relevant first, then least relevant first.
    table = context.once(key, lambda: context.clean.repeat(2, 1)[:, None])  # type: ignore[union-attr]
    more = max(0, int(counts.max()) + 1 - table.shape[1])
    context.shared[key] = table = torch.nn.functional.pad(table, (0, 0, 0, more), value=torch.nan)
    rows = torch.arange(2 * n, device=e.x.device).view(2, n)
    rows = torch.cat([rows[int(order is LEAST_FIRST)] for order in orders])
    counts = counts.repeat(len(orders), 1)
    asked = torch.zeros_like(table[rows, :, 0], dtype=torch.bool).scatter_(1, counts, True)
    if (wanted := asked & table[rows, :, 0].isnan()).any():
        found = _run_orderings(e, fill, rows, wanted).to(table)
        table[rows] = found.where(wanted[..., None], table[rows])
    scores = context.model.scores(table[rows[:, None], counts])
    return scores.view(len(orders), n, *scores.shape[1:])


def _run_orderings(e: Explained, fill: Fill, rows: Tensor, wanted: Tensor) -> Tensor:
    context, sample = e._context, rows % len(e.x)
    outputs, ids = context.outputs, context.batch.ids
    values = context.batch.fill(fill, context.seed, "fill")[..., : e.x.shape[-1]]
    _warn_equal_fills(e, fill, values)
    ties = Stream.for_rows(ids, context.seed).fork("ties")
    down = context.once("ranks", lambda: _ranks(e.attributions, ties))
    ranks = torch.cat([down, e.x[0].numel() - 1 - down])[rows]
    found = outputs_under(
        outputs, e.x, values, Orderings(sample, ranks, wanted), outputs.model.rows
    )
    require_finite(found.where(wanted[..., None], 0), "the model's output", ids[sample])
    return found


def _warn_equal_fills(e: Explained, fill: Fill, values: Tensor) -> None:
    if not (isinstance(fill, str) and fill in ("zero", "mean")):
        return
    zeros: set[str] = e._context.once("fills that are 0", set)
    if values.abs().max() <= 1e-4 * e.x.abs().max():
        zeros.add(fill)
    if len(zeros) == 2:
        warn(
            "equal_fills",
            "the channels' means are 0, as on z-scored data, so ds_mean equals ds_zero and is no "
            "second opinion. For that, choose another fill, such as ds_gaussian",
        )
