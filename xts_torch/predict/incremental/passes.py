"""The outputs under edits, by the engine, where the graph and the sizes make that pay."""

import math

import torch
from torch import Tensor

from xts_torch.predict.batch_model import BatchModel
from xts_torch.predict.edits import Orderings, Patches
from xts_torch.predict.incremental.engine import Activations, EditPlan
from xts_torch.predict.incremental.graph import N_RECORDED, Graph
from xts_torch.predict.incremental.lowering import lower
from xts_torch.predict.incremental.recording import UnsupportedError, record
from xts_torch.predict.prepared import PreparedModel

_WORTH = 1.1  # a whole pass's cost over an edit's
_CACHED = 2**19  # numbers in the widest window of all rows, for a CPU's cache
_HELD = 2**24  # activations that a curve may keep, beyond those of `rows` series
_CALL = 6_000_000  # multiply-adds that take as long as starting a layer's work
_TURNS = 64  # along a curve, whose indices are worked out together


def graph_of(outputs: BatchModel, x: Tensor) -> Graph:
    """Record the model on series like the whole `x`, or raise `UnsupportedError`."""
    model = outputs.model
    for obstacle, reason in (
        (model.extras, "the model takes further inputs"),
        (model.mixes_rows, "the model mixes the rows of a batch"),
        (model.kind.has_positions, "the model has an output for each horizon or step"),
        (outputs.batch.signal is not None, "a frequency reaches every step"),
        (model.rows < N_RECORDED, "batch_size is 1"),
        (not model.differentiable, "the model does not return a tensor"),
        ((model.dtype or x.dtype).itemsize < 4, "the model has half precision"),
    ):
        if obstacle:
            raise UnsupportedError(reason)
    modules = [module for part in model.parts for module in part.modules()]
    two = torch.cat([x[:1]] * N_RECORDED).to(model.dtype)
    return lower(
        *record(lambda series: model.raw(series, outputs.batch), two, dict.fromkeys(modules))
    )


def margin_of(graph: Graph) -> float:
    """Return the saving that makes edits worth while. A large head's cost is known less well."""
    return 2 if graph.first_global else _WORTH


def is_worth(plan: EditPlan, edits: Patches | Orderings) -> bool:
    """Decide by the count of operations, never by timing, so that results repeat."""
    margin = margin_of(plan.graph)
    if isinstance(edits, Patches):
        return plan.graph.cost >= margin * plan.cost
    first, last = edits.ends()
    own = int((last - first).sum()) * plan.cost + int(edits.wanted.any(1).sum()) * plan.graph.cost
    return int(edits.wanted.sum()) * plan.graph.cost >= margin * own


def under_patches(
    model: PreparedModel, plan: EditPlan, x: Tensor, fill: Tensor, edits: Patches, rows: int
) -> Tensor:
    """Return `(N, 1 + E, K)`: the clean outputs, and those under each patch."""
    widest = max(window.width * layer.channels for layer, window in plan.windows.items())
    # No more than the activations of a whole pass of `rows`.
    size = rows * max(layer.length * layer.channels for layer in plan.windows) // widest
    size = max(1, min(size, len(x) * len(edits), _CACHED // widest if x.is_cpu else size))
    held = Activations(plan, x, spare=size)
    found = [held.clean()]
    head_rows = 2 * rows if plan.graph.first_global else size
    for sample, edit in edits.pairs(len(x), size):
        edited = edits.apply(x, fill, sample, edit).mT
        found.append(held.under_edits(sample, edits.starts[edit], edited, head_rows))
    clean, under = (model.kind.as_columns(t) for t in (found[0], torch.cat(found[1:])))
    return torch.cat([clean[:, None], under.view(len(x), len(edits), -1)], 1)


def along_orderings(
    model: PreparedModel, plan: EditPlan, x: Tensor, fill: Tensor, edits: Orderings, rows: int
) -> Tensor:
    """Return `(R, M, K)`. Each ordering is cut into stretches, which run side by side."""
    per_series = sum(
        layer.length * layer.channels
        for layer in [*plan.tables.own, *(r.layer for r in plan.graph.readouts)]
    )
    side_by_side = max(rows, min(4 * rows, _HELD // per_series))
    first, last = edits.ends()
    # More stretches mean more whole passes, and fewer turns to pay the fixed cost of.
    total, fixed = int((last - first).sum()), _CALL * len(plan.windows)
    n_turns = max(-(-total // side_by_side), math.isqrt(total * plan.graph.cost // fixed), 1)
    stretches = [
        (ordering, *stretch)
        for ordering, ends in enumerate(zip(first.tolist(), last.tolist(), strict=True))
        for stretch in _stretches(*ends, n_turns)
    ]
    stretches.sort(key=lambda stretch: stretch[1] - stretch[2])
    starts, within = edits.first_steps(), torch.arange(edits.width, device=x.device)
    found = x.new_full((*edits.wanted.shape, model.n_targets), torch.nan)
    for group in torch.tensor(stretches, device="cpu").tensor_split(
        -(-len(stretches) // side_by_side)
    ):
        longest = int(group[0, 2] - group[0, 1])
        ordering, begin, end = group.to(x.device).unbind(1)
        held = Activations(plan, edits.apply(x, fill, ordering, begin))
        found[ordering, begin] = model.kind.as_columns(held.clean()).to(found)
        for done in range(0, longest, _TURNS):
            turns = torch.arange(done + 1, min(done + _TURNS, longest) + 1, device=x.device)
            counts = torch.minimum(begin + turns[:, None], end)  # one that has ended repeats that
            firsts = starts[ordering, (counts - 1).clamp(min=0)]
            steps, sample = firsts[..., None] + within, edits.sample[ordering, None]
            replaced = edits.ranks[ordering[:, None], :, steps] < counts[..., None, None]
            edited = torch.where(replaced, fill[sample, :, steps], x[sample, :, steps])
            outputs = model.kind.as_columns(held.apply_edits(firsts, edited))
            real = begin + turns[:, None] <= end
            found[ordering.expand_as(counts)[real], counts[real]] = outputs[real.flatten()].to(
                found
            )
    return found.where(edits.wanted[..., None], torch.nan)


def _stretches(first: int, last: int, n_turns: int) -> list[tuple[int, int]]:
    """Cut the counts `first..last` into even stretches that share none."""
    total = last - first + 1
    n = max(1, round(total / (n_turns + 1)))
    return [(first + k * total // n, first + (k + 1) * total // n - 1) for k in range(n)]
