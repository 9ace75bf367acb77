"""Compute each layer's window for many edits at once.

No sum is found by subtraction. If an edit removes most of a sum, as it does with an outlier, the
old sum less the old window would be rounding noise, and could be negative under a root.

A layer that is read beyond its own window keeps all its steps in a store, one step a row, so that
any stretch of any series, with its padding, is a single `index_select`.
"""

import math
from collections.abc import Callable
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from xts_torch.core.tensors import cumulative, send
from xts_torch.engine.graph import Graph, Layer, LayerInput, Steps, cost_of, windows_of, with_fills

Write = Callable[[Layer, Tensor], object]


class Whole:
    """A layer `(N, L, channels)`, of which an edit changes `width` steps in a row."""

    def __init__(self, values: Tensor, width: int) -> None:
        self.values = values
        self.width = width

    def clean(self) -> Tensor:
        """Return what is taken of the layer as it was given."""
        return self.values

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        """Return what is taken of each sample with `window` from step `first` on."""
        return self._write(self._own.index_select(0, sample), first, window)

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        """Write a window into every sample for good. The result is valid until the next call."""
        return self._write(self._own, first, window)

    @cached_property
    def _own(self) -> Tensor:
        """A copy `(N, channels, L)`, which is how most heads want it."""
        return self.values.mT.clone(memory_format=torch.contiguous_format)

    def _write(self, values: Tensor, first: Tensor, window: Tensor) -> Tensor:
        steps = first.view(-1, 1, 1) + torch.arange(self.width, device=first.device)
        return values.scatter_(2, steps.expand(-1, values.shape[1], -1), window.mT).mT


class Step(Whole):
    """A layer that has only one step."""

    def clean(self) -> Tensor:
        return self.values[:, 0]

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        return window[:, 0]

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        return window[:, 0]


class Sum(Whole):
    """A layer's sum over its steps."""

    def __init__(self, values: Tensor, width: int) -> None:
        super().__init__(values, width)
        length = values.shape[1]
        self._size = min(length, max(math.isqrt(length // 2), width // 2, 1))  # of a block
        self._n_blocks = -(-length // self._size)
        self._reach = min(self._n_blocks, -(-(width - 1) // self._size) + 1)  # a window's blocks

    def clean(self) -> Tensor:
        return self.values.sum(1)

    def with_window(self, sample: Tensor, first: Tensor, window: Tensor) -> Tensor:
        outside, steps, totals = self._outside
        old = steps.index_select(0, sample * self.values.shape[1] + first)
        new = outside.index_select(0, sample * (self.values.shape[1] - self.width + 1) + first)
        # An edit without any effect must tie with the clean series, whatever the rounding.
        unchanged = old.sub_(window).sum(1) == 0
        return torch.where(unchanged, totals.index_select(0, sample), new.add_(window.sum(1)))

    def replace(self, first: Tensor, window: Tensor) -> Tensor:
        blocks, sums, steps, nearby = self._blocks
        channels = window.shape[-1]
        put_rows(
            blocks.view(-1, channels), (steps + first[:, None]).flatten(), window.flatten(0, 1)
        )
        block = first.div(self._size, rounding_mode="floor").clamp_(
            max=self._n_blocks - self._reach
        )
        touched = (nearby + block[:, None]).flatten()
        put_rows(sums, touched, blocks.index_select(0, touched).sum(1))
        return sums.view(len(window), -1, channels).sum(1)

    @cached_property
    def _outside(self) -> tuple[Tensor, Tensor, Tensor]:
        """For each place of the window, the sum round it and the steps in it; and the totals."""
        before = cumulative(pad(self.values[:, : -self.width], (0, 0, 1, 0)), 1)
        after = cumulative(pad(self.values[:, self.width :], (0, 0, 0, 1)).flip(1), 1).flip(1)
        windows = self.values.flatten(0, 1).unfold(0, self.width, 1).mT
        return before.add_(after).flatten(0, 1), windows, self.clean()

    @cached_property
    def _blocks(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The steps in blocks, their sums, and each sample's first steps and first blocks."""
        n, length, channels = self.values.shape
        blocks = self.values.new_zeros(n, self._n_blocks * self._size, channels)
        blocks[:, :length] = self.values
        blocks = blocks.view(-1, self._size, channels)
        rows, steps, nearby = (
            torch.arange(k, device=blocks.device) for k in (n, self.width, self._reach)
        )
        firsts = rows[:, None] * self._n_blocks
        return blocks, blocks.sum(1), firsts * self._size + steps, firsts + nearby


KINDS = {"whole": Whole, "step": Step, "sum": Sum}


def put_rows(store: Tensor, rows: Tensor, values: Tensor) -> None:
    """Overwrite rows of a matrix."""
    # A CPU copies element by element, so 16 bytes at a time is up to three times as fast.
    packed = values.stride() == store.stride() and not values.storage_offset()
    if packed and store.is_cpu and store.stride(0) * store.itemsize % 16 == 0:
        store = store.view(torch.complex128)
        values = values.view(torch.complex128)
    store.index_copy_(0, rows, values)


class EditPlan:
    """What edits of one width read: a table with a row for each start."""

    def __init__(self, graph: Graph, width: int, device: torch.device) -> None:
        self.graph = graph
        self.device = device
        self.windows = windows_of(graph, width)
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
        self.steps = table([steps for _, steps in self._reads])
        self.offsets = table(offsets)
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
        self.plan = plan
        self.tables = plan.tables
        self.n = len(x)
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
        tables = self.tables
        rows = torch.arange(len(sample), device=sample.device)[:, None]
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

        windows = self._advance(edited, index, write)
        firsts = tables.firsts.index_select(0, starts)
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
        tables = self.tables
        series = torch.arange(self.n, device=starts.device)[:, None]
        indices = tables.steps[starts] + series * tables.heights
        graph = self.plan.graph
        turns = []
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
        tables = self.tables
        new: dict[Layer, Tensor] = {}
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
