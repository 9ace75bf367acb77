"""One operation: the model's outputs when a set of segments is replaced.

There are three ways, and the count of operations chooses among them: a table, edited passes where
one set differs from the next by one segment, and whole passes.
"""

import copy
from collections.abc import Callable

import torch
from torch import Tensor

from xts_torch.core.batch import RowIndex
from xts_torch.predict.batch_model import BatchModel, sharing_passes
from xts_torch.predict.edited_outputs import graph_of, outputs_under, require_equal, trying
from xts_torch.predict.edits import Orderings, Segments
from xts_torch.predict.incremental.engine import EditPlan
from xts_torch.predict.incremental.table import Table, TablePlan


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
        self.outputs, self.x, self.fill, self.segments, self.rows = outputs, x, fill, segments, rows
        self._table: Table | None = None
        model, graph = outputs.model, graph_of(outputs, x)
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
                model.ran_incrementally = True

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
            part.outputs, part.x, part.fill = outputs, self.x[rows], self.fill[rows]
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
        turns, counts = order.argsort(-1), torch.arange(count + 1, device=order.device)
        if self._table:
            return self.of((turns[:, :, None] < counts[:, None]).flatten(1, 2)).view(
                n, n_orders, count + 1, -1
            )
        # All orders begin alike and end alike.
        wanted = torch.ones(n, n_orders, count + 1, dtype=torch.bool, device=order.device)
        wanted[:, 1:, 0] = wanted[:, 1:, -1] = count < 2
        sample, patches = torch.arange(n, device=order.device), self.segments.patches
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
        rows, found = self.outputs.model.widened(self.rows), []
        for own, sets in zip(sample.split(rows), replaced.split(rows), strict=True):
            series = torch.where(self.segments.points(sets), self.fill[own], self.x[own])
            found.append(self.outputs.forward(series, own))
        return torch.cat(found)

    def _checked(self, table: Table) -> Table:
        """Compare the table with whole passes, for the first and the last series."""
        sample = torch.tensor([0, len(self.x) - 1], device="cpu").to(self.x.device)
        places = torch.arange(self.segments.count, device=self.x.device)
        replaced = torch.stack([places * 5 % 7 < 3, places * 3 % 11 > 3])
        found = self.outputs.model.kind.as_columns(table.outputs(sample, replaced))
        require_equal(found, self._by_whole_passes(sample, replaced))
        return table
