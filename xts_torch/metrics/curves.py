"""The model's answers as a map's points are replaced in the order of their relevance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xts_torch.core.fills import Fill
from xts_torch.core.streams import Stream
from xts_torch.core.tensors import require_finite
from xts_torch.engine.edited_outputs import outputs_under
from xts_torch.engine.edits import Orderings
from xts_torch.metrics.context import MetricContext, fill_key

ORDERS = ("morf", "lerf")  # the most, or the least, relevant first


def _ranks(relevance: Tensor, stream: Stream) -> Tensor:
    """Return each point's place from the most relevant down, with ties in a seeded order."""
    flat = relevance.flatten(1)
    shuffle = stream.bits(flat.shape[1]).argsort(dim=1)
    comparable = flat.to(torch.uint8) if flat.dtype == torch.bool else flat
    order = comparable.gather(1, shuffle).argsort(dim=1, descending=True, stable=True)
    places = torch.arange(flat.shape[1], device=flat.device, dtype=torch.int32).expand_as(flat)
    ranks = torch.empty_like(places).scatter_(1, shuffle.gather(1, order), places)
    return ranks.reshape(relevance.shape)


def scores_along(
    context: MetricContext,
    x: Tensor,
    relevance: Tensor,
    is_absolute: bool,
    fill: Fill,
    counts: Tensor,
    orders: Sequence[str],
) -> Tensor:
    """See `Explained.scores_after`. Each fill has one table of outputs, which grows on demand."""
    outputs, n = context.outputs_with(fill), len(x)
    assert context.batch.clean is not None
    # (2 N, counts, K), for both orders. The fill is kept too, so that its id stays its own.
    key = ("curves", is_absolute, fill_key(fill))
    table, _ = context.cache.get(key) or (context.batch.clean.repeat(2, 1)[:, None], fill)
    more = max(0, int(counts.max()) + 1 - table.shape[1])
    table = torch.nn.functional.pad(table, (0, 0, 0, more), value=torch.nan)
    context.cache[key] = table, fill
    rows = torch.arange(2 * n, device=x.device).view(2, n)
    rows = torch.cat([rows[ORDERS.index(order)] for order in orders])
    counts = counts.repeat(len(orders), 1)
    asked = torch.zeros_like(table[rows, :, 0], dtype=torch.bool).scatter_(1, counts, True)
    if (wanted := asked & table[rows, :, 0].isnan()).any():
        ties = Stream.for_rows(context.batch.ids, context.seed).fork("ties")
        down = context.cached(("ranks", is_absolute), lambda: _ranks(relevance, ties))
        edits = Orderings(rows % n, torch.cat([down, x[0].numel() - 1 - down])[rows], wanted)
        values = context.batch.fill(fill, context.seed, "fill")[..., : x.shape[-1]]
        found = outputs_under(outputs, x, values, edits, outputs.model.rows)
        found = found.to(table).where(wanted[..., None], table[rows])
        ids = context.batch.ids[edits.sample]
        require_finite(found.where(wanted[..., None], 0), "the model's output", ids)
        table[rows] = found
    scores = outputs.model.scores(table[rows[:, None], counts])
    return scores.view(len(orders), n, *scores.shape[1:])
