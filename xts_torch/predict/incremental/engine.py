"""Compute each layer's window for many edits at once.

A layer that is read beyond its own window keeps all its steps in a store, one step a row, so that
any stretch of any series, with its padding, is a single `index_select`.
"""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from xts_torch.predict.incremental.graph import Graph, Layer, LayerInput, Steps
from xts_torch.predict.incremental.sums import PooledSum, put_rows
from xts_torch.predict.incremental.windows import cost_of, windows_of
from xts_torch.support.devices import send

Write = Callable[[Layer, Tensor], object]


class EditPlan:
    """What edits of one width read: a table with a row for each start."""

    def __init__(self, graph: Graph, width: int, device: torch.device) -> None:
        self.graph, self.device, self.windows = graph, device, windows_of(graph, width)
        self.cost = cost_of(self.windows)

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
        self.firsts = {
            readout.layer: send(torch.from_numpy(windows[readout.layer].starts), plan.device)
            for readout in plan.graph.readouts
            if readout.scale
        }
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
        self.stores: dict[Layer, Tensor] = {}
        values: dict[Layer, Tensor] = {}
        padded: dict[Layer, Tensor] = {}

        def read(source: LayerInput) -> Tensor:
            if source.is_whole:
                return values[source.layer]
            places = send(torch.from_numpy(self.tables.places[source]), x.device)
            whole = padded.get(source.layer, values[source.layer])
            rows = torch.arange(len(x), device=x.device)[:, None] * whole.shape[1] + places
            return _gather(whole.flatten(0, 1), rows)

        for layer, window in plan.windows.items():
            values[layer] = own = layer.apply(*map(read, layer.sources)) if layer.sources else x.mT
            if layer in self.tables.own or layer.fills:
                height = layer.length + len(layer.fills)
                store = own.new_empty(len(x) * height + spare * window.width, layer.channels)
                padded[layer] = store[: len(x) * height].view(len(x), height, -1)
                padded[layer][:, : layer.length] = own
                for place, fill in enumerate(layer.fills, layer.length):
                    padded[layer][:, place] = fill
                self.stores[layer] = store
                values[layer] = padded[layer][:, : layer.length]
        self.sums = {
            layer: PooledSum(values[layer], plan.windows[layer].width)
            for layer in self.tables.firsts
        }
        self.pooled = [values[readout.layer].sum(1) for readout in plan.graph.readouts]

    def under_edits(self, sample: Tensor, starts: Tensor, edited: Tensor) -> list[Tensor]:
        """Return what is pooled under each edit `(rows, width, C)`. The series stay."""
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

        new = self._advance(edited, index, write)
        return self._pooled(new, starts, lambda total, *window: total.with_window(sample, *window))

    def apply_edits(self, starts: Tensor, edited: Tensor) -> list[Tensor]:
        """Make S edits `(S, N, width, C)` in turn and for good; return what is pooled."""
        tables, series = self.tables, torch.arange(self.n, device=starts.device)[:, None]
        indices = tables.steps[starts] + series * tables.heights
        turns = []
        for index, start, values in zip(indices, starts, edited, strict=True):

            def write(layer: Layer, new: Tensor, index: Tensor = index) -> None:
                if layer in tables.own:
                    own = index[:, tables.own[layer]].flatten()
                    put_rows(self.stores[layer], own, new.flatten(0, 1))

            turns.append(
                self._pooled(self._advance(values, index, write), start, PooledSum.replace)
            )
        return [torch.cat(column) for column in zip(*turns, strict=True)]

    def _advance(self, edited: Tensor, index: Tensor, write: Write) -> dict[Layer, Tensor]:
        """Return each layer's new window."""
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
        return new

    def _pooled(
        self, new: dict[Layer, Tensor], starts: Tensor, add_up: Callable[..., Tensor]
    ) -> list[Tensor]:
        """Return each readout's sum, or else its one step."""
        totals = {
            layer: add_up(total, self.tables.firsts[layer].index_select(0, starts), new[layer])
            for layer, total in self.sums.items()
        }
        return [
            totals[r.layer] if r.scale else new[r.layer][:, 0] for r in self.plan.graph.readouts
        ]


def _gather(store: Tensor, rows: Tensor) -> Tensor:
    return store.index_select(0, rows.flatten()).view(*rows.shape, -1)
