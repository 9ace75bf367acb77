"""One operation, the model's outputs under edits, by whole passes or incrementally."""

import dataclasses

import torch
from torch import Tensor

from xts_torch.predict.edits import Orderings, Patches
from xts_torch.predict.incremental import passes
from xts_torch.predict.incremental.engine import EditPlan
from xts_torch.predict.runner import BatchModel
from xts_torch.predict.seeding import private_generators


@torch.no_grad()
def outputs_under(
    outputs: BatchModel, x: Tensor, fill: Tensor, edits: Patches | Orderings, rows: int
) -> Tensor:
    """Return the outputs as points of `x` `(N, C, T)` take the values of `fill`.

    For patches that is `(N, 1 + E, K)`, the clean ones first. For orderings it is `(R, M, K)`, with
    NaN where none was wanted. Memory stays in proportion to a pass of `rows`.
    """
    model, batch = outputs.model, outputs.batch
    plan = _plan(outputs, x, edits.width if isinstance(edits, Patches) else 1, rows)
    if plan is None or not passes.is_worth(plan, edits):
        return _by_whole_passes(outputs, x, fill, edits, rows)
    model.ran_incrementally = True
    x, fill = (batch.padded(series, batch.x).to(model.dtype) for series in (x, fill))
    if isinstance(edits, Patches):
        return passes.under_patches(model, plan, x, fill, edits, rows)
    # The padding's turn never comes.
    spare = (0, x.shape[-1] - edits.ranks.shape[-1])
    ranks = torch.nn.functional.pad(edits.ranks, spare, value=x[0].numel())
    return passes.along_orderings(
        model, plan, x, fill, dataclasses.replace(edits, ranks=ranks), rows
    )


def _by_whole_passes(
    outputs: BatchModel, x: Tensor, fill: Tensor, edits: Patches | Orderings, rows: int
) -> Tensor:
    if isinstance(edits, Patches):
        found = []
        for sample, edit in edits.pairs(len(x), rows):
            steps = edits.steps(edit)[:, None].expand(-1, x.shape[1], -1)
            series = x.index_select(0, sample).scatter_(
                2, steps, edits.apply(x, fill, sample, edit)
            )
            found.append(outputs.forward(series, sample))
        edited = torch.cat(found).view(len(x), len(edits), -1)
        return torch.cat([outputs.in_passes(x, rows)[:, None], edited], 1)
    orderings, counts = edits.wanted.nonzero(as_tuple=True)
    found = [
        outputs.forward(edits.apply(x, fill, ordering, count), edits.sample[ordering])
        for ordering, count in zip(orderings.split(rows), counts.split(rows), strict=True)
    ]
    table = found[0].new_full((*edits.wanted.shape, found[0].shape[1]), torch.nan)
    return table.index_put_((orderings, counts), torch.cat(found))


def _plan(outputs: BatchModel, x: Tensor, width: int, rows: int) -> EditPlan | None:
    """Return a plan that has been seen to agree with whole passes, if the model allows one."""
    model, whole = outputs.model, outputs.batch.padded(x, outputs.batch.x)
    if not model.predictor.incremental:
        return None
    shape, known = whole.shape[1:], model.plans
    if (shape, width) not in known and known.get(shape, True):
        known[shape, width] = None
        # A model may fail, or draw, in a pass that the call itself never asked for.
        with private_generators(0, model.device):
            try:
                known[shape] = known.get(shape) or passes.graph_of(outputs, whole)
                plan = EditPlan(known[shape], width, model.device)
                if plan.cost < plan.graph.cost and _agrees(
                    outputs, plan, whole[[0, -1]], width, rows
                ):
                    known[shape, width] = plan
            except Exception:
                known[shape] = None
    found: EditPlan | None = known.get((shape, width))
    return found


def _agrees(outputs: BatchModel, plan: EditPlan, x: Tensor, width: int, rows: int) -> bool:
    """Try edits at both ends and in the middle: one that adds much, and one that removes."""
    model, last = outputs.model, x.shape[-1] - width
    starts = torch.tensor([0, last // 2, last], device="cpu").to(x.device)
    edits = Patches(starts, width, lambda edit, steps: steps[:, None] >= 0)
    x = x.to(model.dtype)
    fill = torch.stack([x[0] + 3 * x[0].abs().amax() + 1, 0 * x[1]])
    unpadded = BatchModel(model, dataclasses.replace(outputs.batch, valid=None))
    expected = _by_whole_passes(unpadded, x, fill, edits, rows)
    error = passes.under_patches(model, plan, x, fill, edits, rows) - expected
    return bool(error.abs().max() <= 1e-5 * expected.abs().max() + 1e-6)
