"""The model's outputs when points or segments are replaced: by whole passes, or incrementally.

For a set of segments there are three ways, and the count of operations chooses among them: a table,
edited passes where one set differs from the next by one segment, and whole passes.
"""

import copy
import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from xts_torch.core.batch import RowIndex
from xts_torch.core.boxes import box_points
from xts_torch.engine.edits import Orderings, Patches, Segments
from xts_torch.engine.graph import N_RECORDED, Graph
from xts_torch.engine.incremental import Activations, EditPlan
from xts_torch.engine.lowering import lower
from xts_torch.engine.table import Table, TablePlan
from xts_torch.engine.tracing import UnsupportedError, record
from xts_torch.predict.batch_model import BatchModel, sharing_passes
from xts_torch.predict.prepared import PreparedModel
from xts_torch.predict.randomness import private_generators

_WORTH = 1.1  # a whole pass's cost over an edit's
_CACHED = 2**19  # numbers in the widest window of all rows, for a CPU's cache
_HELD = 2**24  # activations that a curve may keep, beyond those of `rows` series
_CALL = 6_000_000  # multiply-adds that take as long as starting a layer's work
_TURNS = 64  # along a curve, whose indices are worked out together


def _recorded(outputs: BatchModel, x: Tensor) -> Graph:
    """Record the model on series like the whole `x`, or raise `UnsupportedError`."""
    model = outputs.model
    for obstacle, reason in (
        (model.traits.extras, "the model takes further inputs"),
        (model.traits.mixes_rows, "the model mixes the rows of a batch"),
        (model.kind.has_positions, "the model has an output for each horizon or step"),
        (outputs.batch.signal is not None, "a frequency reaches every step"),
        (model.rows < N_RECORDED, "batch_size is 1"),
        (not model.traits.gives_tensors, "the model does not return a tensor"),
        ((model.dtype or x.dtype).itemsize < 4, "the model has half precision"),
    ):
        if obstacle:
            raise UnsupportedError(reason)
    modules = [module for part in model.traits.parts for module in part.modules()]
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
    total = int((last - first).sum())
    fixed = _CALL * len(plan.windows)
    n_turns = max(-(-total // side_by_side), math.isqrt(total * plan.graph.cost // fixed), 1)
    stretches = [
        (ordering, *stretch)
        for ordering, ends in enumerate(zip(first.tolist(), last.tolist(), strict=True))
        for stretch in _stretches(*ends, n_turns)
    ]
    stretches.sort(key=lambda stretch: stretch[1] - stretch[2])
    starts = edits.first_steps()
    within = torch.arange(edits.width, device=x.device)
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
            steps = firsts[..., None] + within
            sample = edits.sample[ordering, None]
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
    model = outputs.model
    batch = outputs.batch
    plan = plan_of(outputs, x, edits.width, rows)
    if plan is None or not is_worth(plan, edits):
        model.notes.stopped_by = model.notes.stopped_by or (
            _why_no_gain(plan.graph) if plan else ""
        )
        return _by_whole_passes(outputs, x, fill, edits, rows)
    model.notes.ran_incrementally = True
    x, fill = (batch.padded(series, batch.x).to(model.dtype) for series in (x, fill))
    if isinstance(edits, Patches):
        return under_patches(model, plan, x, fill, edits, rows)
    # The padding's turn never comes.
    spare = (0, x.shape[-1] - edits.ranks.shape[-1])
    ranks = torch.nn.functional.pad(edits.ranks, spare, value=x[0].numel())
    return along_orderings(model, plan, x, fill, dataclasses.replace(edits, ranks=ranks), rows)


@torch.no_grad()
def outputs_in_boxes(
    outputs: BatchModel, x: Tensor, fill: Tensor, boxes: Tensor, rows: int
) -> Tensor:
    """Return `(N, B, K)`, as each of the boxes `(N, B, 4)` of `x` takes the values of `fill`."""
    model = outputs.model
    n_steps = x.shape[-1]
    width = max(1, n_steps // 12)
    size = model.widened(rows)
    sample = torch.arange(len(x), device=x.device).repeat_interleave(boxes.shape[1])
    boxes = boxes.flatten(0, 1)
    is_narrow = boxes[:, 3] - boxes[:, 2] <= width
    plan = plan_of(outputs, x, width, rows)
    if plan is None or int(is_narrow.sum()) * (1 - plan.cost / plan.graph.cost) < 2 * len(x):
        plan = None
        is_narrow = torch.zeros_like(is_narrow)

    def edited(some: Tensor) -> Tensor:
        return fill[sample[some]].where(box_points(boxes[some], x), x[sample[some]])

    wide, narrow = ((is_narrow == flag).nonzero()[:, 0] for flag in (False, True))
    found = [outputs.forward(edited(k), sample[k]) for k in wide.split(size) if len(k)]
    if plan:
        model.notes.ran_incrementally = True
        held = Activations(
            plan, outputs.batch.padded(x, outputs.batch.x).to(model.dtype), spare=size
        )
        for some in narrow.split(size):
            starts = boxes[some, 2].clamp(max=n_steps - width)
            steps = starts[:, None, None] + torch.arange(width, device=x.device)
            windows = edited(some).take_along_dim(steps, 2).to(model.dtype).mT
            found.append(
                model.kind.as_columns(held.under_edits(sample[some], starts, windows, size))
            )
    return torch.cat(found)[torch.cat([wide, narrow]).argsort()].view(len(x), -1, found[0].shape[1])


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
    model = outputs.model
    whole = outputs.batch.padded(x, outputs.batch.x)
    if model.predictor.incremental and whole.shape[1:] not in model.notes.plans:
        model.notes.plans[whole.shape[1:]] = None
        with trying(model):
            model.notes.plans[whole.shape[1:]] = _recorded(outputs, whole)
    graph: Graph | None = model.notes.plans.get(whole.shape[1:])
    return graph


def plan_of(outputs: BatchModel, x: Tensor, width: int, rows: int) -> EditPlan | None:
    """Return a plan that has been seen to agree with whole passes, if the model allows one."""
    model = outputs.model
    graph = graph_of(outputs, x)
    if graph and (key := (id(graph), width)) not in model.notes.plans:
        model.notes.plans[key] = None
        with trying(model):
            plan = EditPlan(graph, width, model.device)
            if margin_of(graph) * plan.cost > graph.cost:
                raise UnsupportedError(_why_no_gain(graph))
            _check(outputs, plan, outputs.batch.padded(x, outputs.batch.x)[[0, -1]], width, rows)
            model.notes.plans[key] = plan
    found: EditPlan | None = model.notes.plans.get((id(graph), width))
    return found


@contextmanager
def trying(model: PreparedModel) -> Iterator[None]:
    """Note why a fast path fails. The model may draw in this extra pass, which must not show."""
    with private_generators(0, model.device):
        try:
            yield
        except Exception as error:
            model.notes.stopped_by = str(error)


def require_equal(found: Tensor, expected: Tensor) -> None:
    """Refuse a fast path whose outputs are not those of whole passes, to rounding."""
    if not (found - expected).abs().max() <= 1e-5 * expected.abs().max() + 1e-6:
        raise UnsupportedError("the result differed from that of whole passes")


def _why_no_gain(graph: Graph) -> str:
    if graph.first_global:
        return f"{graph.first_global} is not local in time, and too little work comes before it"
    return "the edits reach too much of the series, or too few outputs are needed"


def _check(outputs: BatchModel, plan: EditPlan, x: Tensor, width: int, rows: int) -> None:
    """Try edits at both ends and in the middle: one that adds much, and one that removes."""
    model = outputs.model
    last = x.shape[-1] - width
    starts = torch.tensor([0, last // 2, last], device="cpu").to(x.device)
    edits = Patches(starts, width, lambda edit, steps: steps[:, None] >= 0)
    x = x.to(model.dtype)
    fill = torch.stack([x[0] + 3 * x[0].abs().amax() + 1, 0 * x[1]])
    unpadded = BatchModel(model, dataclasses.replace(outputs.batch, valid=None))
    expected = _by_whole_passes(unpadded, x, fill, edits, rows)
    require_equal(under_patches(model, plan, x, fill, edits, rows), expected)


class SetOutputs:
    """The outputs for series `x` `(N, C, T)`, as their segments take the values of `fill`.

    Args:
        n_sets: About how many sets will be asked for, for each series.
        stepwise: Whether those can be had by edited passes, through `along`.
    """

    def __init__(
        self,
        outputs: BatchModel,
        x: Tensor,
        fill: Tensor,
        segments: Segments,
        rows: int,
        n_sets: int,
        stepwise: bool = False,
    ) -> None:
        self.outputs = outputs
        self.x = x
        self.fill = fill
        self.segments = segments
        self.rows = rows
        self._table: Table | None = None
        model = outputs.model
        graph = graph_of(outputs, x)
        if graph is None:
            return
        # The padding is the same in x and in the fill, so it may count with the last step.
        whole = [
            outputs.batch.padded(series, outputs.batch.x).to(model.dtype) for series in (x, fill)
        ]
        steps = torch.arange(whole[0].shape[-1], device=x.device).clamp(max=x.shape[-1] - 1)
        with torch.no_grad(), trying(model):
            plan = TablePlan(graph, segments.numbers[:, steps], segments.count)
            each = (
                EditPlan(graph, segments.patches.width, x.device).cost if stepwise else graph.cost
            )
            if plan.cost(n_sets) < n_sets * min(each, graph.cost):
                self._table = self._checked(Table(plan, whole[0], whole[1], rows))
                model.notes.ran_incrementally = True

    def of(self, replaced: Tensor) -> Tensor:
        """Return `(N, M, K)` for sets `(N, M, segments)` that are True where replaced."""
        return self._shared(SetOutputs._of, replaced)

    def along(self, order: Tensor) -> Tensor:
        """Return `(N, P, segments + 1, K)` as the segments are replaced in each of P orders."""
        return self._shared(SetOutputs._along, order)

    @torch.no_grad()
    def _shared(self, work: Callable[["SetOutputs", Tensor], Tensor], sets: Tensor) -> Tensor:
        def for_rows(outputs: BatchModel, rows: RowIndex) -> Tensor:
            part = copy.copy(self)
            part.outputs = outputs
            part.x = self.x[rows]
            part.fill = self.fill[rows]
            return work(part, sets[rows])

        return sharing_passes(self.outputs, for_rows, self.x, self.fill, sets)

    def _of(self, replaced: Tensor) -> Tensor:
        sample = torch.arange(len(self.x), device=self.x.device).repeat_interleave(
            replaced.shape[1]
        )
        if self._table:
            found = self.outputs.model.kind.as_columns(
                self._table.outputs(sample, replaced.flatten(0, 1))
            )
        else:
            found = self._by_whole_passes(sample, replaced.flatten(0, 1))
        return found.view(*replaced.shape[:2], -1)

    def _along(self, order: Tensor) -> Tensor:
        n, n_orders, count = order.shape
        turns = order.argsort(-1)
        counts = torch.arange(count + 1, device=order.device)
        if self._table:
            return self.of((turns[:, :, None] < counts[:, None]).flatten(1, 2)).view(
                n, n_orders, count + 1, -1
            )
        # All orders begin alike and end alike.
        wanted = torch.ones(n, n_orders, count + 1, dtype=torch.bool, device=order.device)
        wanted[:, 1:, 0] = wanted[:, 1:, -1] = count < 2
        sample = torch.arange(n, device=order.device)
        patches = self.segments.patches
        edits = Orderings(
            sample.repeat_interleave(n_orders),
            self.segments.points(turns.flatten(0, 1).int()),
            wanted.flatten(0, 1),
            patches.starts[order.flatten(0, 1)],
            patches.width,
        )
        found = outputs_under(self.outputs, self.x, self.fill, edits, self.rows).view(
            *wanted.shape, -1
        )
        return found.where(wanted[..., None], found[:, :1])

    def _by_whole_passes(self, sample: Tensor, replaced: Tensor) -> Tensor:
        rows = self.outputs.model.widened(self.rows)
        found = []
        for own, sets in zip(sample.split(rows), replaced.split(rows), strict=True):
            series = torch.where(self.segments.points(sets), self.fill[own], self.x[own])
            found.append(self.outputs.forward(series, own))
        return torch.cat(found)

    def _checked(self, table: Table) -> Table:
        """Compare the table with whole passes, in a batch of another size than was recorded."""
        sample = torch.tensor([0, 0, len(self.x) - 1], device="cpu").to(self.x.device)
        places = torch.arange(self.segments.count, device=self.x.device)
        replaced = torch.stack([places * 5 % 7 < 3, places % 2 == 0, places * 3 % 11 > 3])
        found = self.outputs.model.kind.as_columns(table.outputs(sample, replaced))
        require_equal(found, self._by_whole_passes(sample, replaced))
        return table
