"""One operation, the model's outputs under edits, by whole passes or incrementally."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from xts_torch.predict.batch_model import BatchModel, sharing_passes
from xts_torch.predict.edits import Orderings, Patches
from xts_torch.predict.incremental import passes
from xts_torch.predict.incremental.engine import EditPlan
from xts_torch.predict.incremental.graph import Graph
from xts_torch.predict.incremental.recording import UnsupportedError
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.seeding import private_generators


@torch.no_grad()
def outputs_under(
    outputs: BatchModel, x: Tensor, fill: Tensor, edits: Patches | Orderings, rows: int
) -> Tensor:
    """Return the outputs as points of `x` `(N, C, T)` take the values of `fill`.

    For patches that is `(N, 1 + E, K)`, the clean ones first. For orderings it is `(R, M, K)`, with
    NaN where none was wanted. Memory stays in proportion to a pass of `rows`.
    """
    if isinstance(edits, Patches):
        return sharing_passes(
            outputs,
            lambda own, some: _outputs_under(own, x[some], fill[some], edits, rows),
            x,
            fill,
        )
    return _outputs_under(outputs, x, fill, edits, rows)


def _outputs_under(
    outputs: BatchModel, x: Tensor, fill: Tensor, edits: Patches | Orderings, rows: int
) -> Tensor:
    model, batch = outputs.model, outputs.batch
    plan = plan_of(outputs, x, edits.width, rows)
    if plan is None or not passes.is_worth(plan, edits):
        model.stopped_by = model.stopped_by or (_why_no_gain(plan.graph) if plan else "")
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
    rows = outputs.model.widened(rows)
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


def graph_of(outputs: BatchModel, x: Tensor) -> Graph | None:
    """Return the model's graph for series like `x`, if it has one."""
    model, whole = outputs.model, outputs.batch.padded(x, outputs.batch.x)
    if model.predictor.incremental and whole.shape[1:] not in model.plans:
        model.plans[whole.shape[1:]] = None
        with trying(model):
            model.plans[whole.shape[1:]] = passes.graph_of(outputs, whole)
    graph: Graph | None = model.plans.get(whole.shape[1:])
    return graph


def plan_of(outputs: BatchModel, x: Tensor, width: int, rows: int) -> EditPlan | None:
    """Return a plan that has been seen to agree with whole passes, if the model allows one."""
    model, graph = outputs.model, graph_of(outputs, x)
    if graph and (key := (id(graph), width)) not in model.plans:
        model.plans[key] = None
        with trying(model):
            plan = EditPlan(graph, width, model.device)
            if passes.margin_of(graph) * plan.cost > graph.cost:
                raise UnsupportedError(_why_no_gain(graph))
            _check(outputs, plan, outputs.batch.padded(x, outputs.batch.x)[[0, -1]], width, rows)
            model.plans[key] = plan
    found: EditPlan | None = model.plans.get((id(graph), width))
    return found


@contextmanager
def trying(model: PreparedModel) -> Iterator[None]:
    """Note why a shortcut fails. A model may also draw, in a pass that the call never asked for."""
    with private_generators(0, model.device):
        try:
            yield
        except Exception as error:
            model.stopped_by = str(error)


def require_equal(found: Tensor, expected: Tensor) -> None:
    """Refuse a shortcut whose outputs are not those of whole passes, to rounding."""
    if not (found - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-6:
        raise UnsupportedError("the result differed from that of whole passes")


def _why_no_gain(graph: Graph) -> str:
    if graph.first_global:
        return f"{graph.first_global} is not local in time, and too little work comes before it"
    return "the edits reach too much of the series, or too few outputs are needed"


def _check(outputs: BatchModel, plan: EditPlan, x: Tensor, width: int, rows: int) -> None:
    """Try edits at both ends and in the middle: one that adds much, and one that removes."""
    model, last = outputs.model, x.shape[-1] - width
    starts = torch.tensor([0, last // 2, last], device="cpu").to(x.device)
    edits = Patches(starts, width, lambda edit, steps: steps[:, None] >= 0)
    x = x.to(model.dtype)
    fill = torch.stack([x[0] + 3 * x[0].abs().amax() + 1, 0 * x[1]])
    unpadded = BatchModel(model, dataclasses.replace(outputs.batch, valid=None))
    expected = _by_whole_passes(unpadded, x, fill, edits, rows)
    require_equal(passes.under_patches(model, plan, x, fill, edits, rows), expected)
