"""Compute each layer's window for many edits at once.

A layer that is read beyond its own window keeps all its steps in a store, one step a row, so that
any stretch of any series, with its padding, is a single `index_select`.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from xts_torch.core.tensors import send
from xts_torch.predict.incremental.graph import Graph, Layer, LayerInput, Steps, with_fills
from xts_torch.predict.incremental.readouts import KINDS, put_rows
from xts_torch.predict.incremental.windows import cost_of, windows_of

Write = Callable[[Layer, Tensor], object]


class EditPlan:
    """What edits of one width read: a table with a row for each start."""

    def __init__(self, graph: Graph, width: int, device: torch.device) -> None:
        self.graph, self.device, self.windows = graph, device, windows_of(graph, width)
        self.cost = cost_of(self.windows) + graph.head_cost

    @cached_property
    def tables(self) -> "_Tables":
        """Made only for a plan that is worth its cost."""
        return _Tables(self)


class _Tables:
    def __init__(self, plan: EditPlan) -> None:
        self._reads: list[tuple[Layer, Steps]] = []
        windows = plan.windows
        self.places = {s: s.places() for layer in windows for s in layer.sources}
        # None: the source's window is just what is needed.
        self.columns: dict[tuple[Layer, LayerInput], slice | None] = {}
        for layer, window in windows.items():
            stretch = np.arange((window.width - 1) * layer.stride + layer.span)
            for source in layer.sources:
                steps = self.places[source][window.starts[:, None] * layer.stride + stretch]
                direct = np.array_equal(steps, windows[source.layer].steps)
                self.columns[layer, source] = None if direct else self._add(source.layer, steps)
        self.gathered = {layer for layer, _ in self._reads}
        starts = np.stack([windows[readout.layer].starts for readout in plan.graph.readouts], -1)
        self.firsts = send(torch.from_numpy(starts), plan.device)  # of each readout's window
        n_reads = len(self._reads)
        stored = [layer for layer in windows if layer in self.gathered]
        self.own = {layer: self._add(layer, windows[layer].steps) for layer in stored}

        def table(blocks: list[Steps]) -> Tensor:
            return send(torch.from_numpy(np.concatenate(blocks, -1)), plan.device)

        self._add(plan.graph.layers[0], windows[plan.graph.layers[0]].steps[:, :0])  # never empty
        offsets = [steps - windows[layer].starts[:, None] for layer, steps in self._reads]
        self.steps, self.offsets = table([steps for _, steps in self._reads]), table(offsets)
        # By column: the width of the window that hides the clean steps, and the rows of a series.
        sizes = [
            np.tile(
                [[windows[layer].width * (k < n_reads)], [layer.length + len(layer.fills)]],
                steps.shape[1],
            )
            for k, (layer, steps) in enumerate(self._reads)
        ]
        self.widths, self.heights = table(sizes)
        self.is_new = (self.offsets >= 0) & (self.offsets < self.widths)

    def _add(self, layer: Layer, steps: Steps) -> slice:
        first = sum(earlier.shape[1] for _, earlier in self._reads)
        self._reads.append((layer, steps))
        return slice(first, first + steps.shape[1])


class Activations:
    """Every layer's steps for some series `(N, C, T)`, and room for `spare` windows beside them."""

    def __init__(self, plan: EditPlan, x: Tensor, spare: int = 0) -> None:
        self.plan, self.tables, self.n = plan, plan.tables, len(x)
        readouts = plan.graph.readouts
        values = plan.graph.run(x, {*self.tables.own, *(readout.layer for readout in readouts)})
        self.readouts = [
            KINDS[r.kind](values[r.layer], plan.windows[r.layer].width) for r in readouts
        ]
        self.stores: dict[Layer, Tensor] = {}
        for layer in self.tables.own:
            steps = with_fills(values.pop(layer), layer).flatten(0, 1)
            room = steps.new_empty(spare * plan.windows[layer].width, layer.channels)
            self.stores[layer] = torch.cat([steps, room]) if spare else steps

    def clean(self) -> Tensor:
        """Return the outputs for the series as they were given."""
        return self.plan.graph.finish([readout.clean() for readout in self.readouts])

    def under_edits(self, sample: Tensor, starts: Tensor, edited: Tensor, head_rows: int) -> Tensor:
        """Return the outputs under each edit `(rows, width, C)`. The series stay."""
        tables, rows = self.tables, torch.arange(len(sample), device=sample.device)[:, None]
        index = torch.where(
            tables.is_new.index_select(0, starts),
            tables.offsets.index_select(0, starts)
            + (rows * tables.widths + self.n * tables.heights),
            tables.steps.index_select(0, starts) + sample[:, None] * tables.heights,
        )

        def write(layer: Layer, new: Tensor) -> None:
            if layer in tables.gathered:
                first = self.n * (layer.length + len(layer.fills))
                self.stores[layer][first : first + len(new) * new.shape[1]].view_as(new).copy_(new)

        windows, firsts = self._advance(edited, index, write), tables.firsts.index_select(0, starts)
        found = []
        for part in (slice(k, k + head_rows) for k in range(0, len(sample), head_rows)):
            taken = [
                readout.with_window(sample[part], firsts[part, k], windows[k][part])
                for k, readout in enumerate(self.readouts)
            ]
            found.append(self.plan.graph.finish(taken))
        return torch.cat(found)

    def apply_edits(self, starts: Tensor, edited: Tensor) -> Tensor:
        """Make S edits `(S, N, width, C)` in turn and for good; return `(S N, K)` outputs."""
        tables, series = self.tables, torch.arange(self.n, device=starts.device)[:, None]
        indices = tables.steps[starts] + series * tables.heights
        graph, turns = self.plan.graph, []
        for index, firsts, values in zip(indices, tables.firsts[starts], edited, strict=True):

            def write(layer: Layer, new: Tensor, index: Tensor = index) -> None:
                if layer in tables.own:
                    own = index[:, tables.own[layer]].flatten()
                    put_rows(self.stores[layer], own, new.flatten(0, 1))

            edits = zip(self.readouts, firsts.T, self._advance(values, index, write), strict=True)
            taken = [readout.replace(first, window) for readout, first, window in edits]
            # A head on pooled values is run once for all turns.
            turns.append([graph.finish(taken).clone()] if graph.first_global else taken)
        joined = [torch.cat(column) for column in zip(*turns, strict=True)]
        return joined[0] if graph.first_global else graph.finish(joined)

    def _advance(self, edited: Tensor, index: Tensor, write: Write) -> list[Tensor]:
        """Return the new window of each readout's layer."""
        tables, new = self.tables, dict[Layer, Tensor]()
        for layer in self.plan.windows:
            inputs = [
                new[source.layer]
                if (columns := tables.columns[layer, source]) is None
                else _gather(self.stores[source.layer], index[:, columns])
                for source in layer.sources
            ]
            new[layer] = layer.apply(*inputs) if inputs else edited
            write(layer, new[layer])
        return [new[readout.layer] for readout in self.plan.graph.readouts]


def _gather(store: Tensor, rows: Tensor) -> Tensor:
    return store.index_select(0, rows.flatten()).view(*rows.shape, -1)
