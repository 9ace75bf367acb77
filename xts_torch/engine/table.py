"""The outputs for any set of replaced segments, from a few passes.

Each position of the last local layer sees at most k neighbouring segments. The trunk runs on the
2^k patterns in which segment j is replaced if bit (j mod k) is set. Every position has then been
seen under every state of its neighbours. Positions are grouped by the first segment that they see,
and the table holds what each group adds to the pooled features under each pattern.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from xts_torch.core.tensors import send
from xts_torch.engine.graph import MOVE, Graph, Layer, Readout, Steps

_MOST_BITS = 10
_LARGEST = 8  # a series' table may take so many times the memory of its activations


class TablePlan:
    """Which segments each position sees. `numbers` `(C, T)` gives each point's segment."""

    def __init__(self, graph: Graph, numbers: Tensor, count: int) -> None:
        self.graph = graph
        self.device = numbers.device
        # Segments are put in the order of time, whatever their numbers.
        by_step = numbers.T.cpu().numpy()
        present, firsts = np.unique(by_step, return_index=True)
        self._order = present[firsts.argsort()]
        place = np.zeros(count, np.int64)
        place[self._order] = np.arange(len(present))
        self._places = place[by_step]
        seen = _segments_seen(graph, self._places)
        self.layers = [readout.maximum_of or readout.layer for readout in graph.readouts]
        self._firsts = [seen[layer][0].clip(max=len(present) - 1) for layer in self.layers]
        self.n_bits = max(
            1, *(int((seen[layer][1] - seen[layer][0]).max()) + 1 for layer in self.layers)
        )
        self._count = count

    def cost(self, n_sets: int) -> float:
        """Return the multiply-adds for so many sets; infinity if the table is too large."""
        entries = sum(
            (layer.length if readout.axes else len(np.unique(firsts))) * layer.channels
            for readout, layer, firsts in zip(
                self.graph.readouts, self.layers, self._firsts, strict=True
            )
        )
        activations = sum(layer.length * layer.channels for layer in self.graph.layers)
        if self.n_bits > _MOST_BITS or entries * 2**self.n_bits > _LARGEST * activations:
            return float("inf")
        trunk = self.graph.cost - self.graph.head_cost
        return float(2**self.n_bits * trunk + n_sets * (entries * MOVE + self.graph.head_cost))

    @cached_property
    def patterns(self) -> Tensor:
        """`(2^k, C, T)`: the points that each pattern replaces."""
        bits = np.arange(2**self.n_bits)[:, None, None] >> (self._places.T % self.n_bits)
        return send(torch.from_numpy(bits % 2 == 1), self.device)

    @cached_property
    def groups(self) -> list["_Groups"]:
        """For each readout."""
        found = []
        for readout, firsts in zip(self.graph.readouts, self._firsts, strict=True):
            leaders, group = (
                (firsts, firsts) if readout.axes else np.unique(firsts, return_inverse=True)
            )
            places = np.arange(len(self._order))[:, None]
            sees = (places >= leaders) & (places < leaders + self.n_bits)
            weights = np.zeros((self._count, len(leaders)), np.float32)
            weights[self._order] = sees * 2.0 ** (places % self.n_bits)
            members = (
                [] if readout.axes else [np.flatnonzero(group == k) for k in range(len(leaders))]
            )
            found.append(
                _Groups(
                    readout,
                    send(torch.from_numpy(weights), self.device),
                    [send(torch.from_numpy(m), self.device) for m in members],
                )
            )
        return found


@dataclass(frozen=True)
class _Groups:
    """The groups of one readout's positions.

    Attributes:
        weights: `(segments, groups)`. Their product with a set is each group's pattern.
        members: Each group's positions. A layer that is read whole has a group for each position.
    """

    readout: Readout
    weights: Tensor
    members: list[Tensor]

    def pool(self, values: Tensor) -> Tensor:
        """Return `(rows, groups, channels)` from `(rows, positions, channels)`."""
        if not self.members:
            return values
        parts = (values.index_select(1, own) for own in self.members)
        return torch.stack([p.amax(1) if self.readout.maximum_of else p.sum(1) for p in parts], 1)

    def look_up(self, table: Tensor, sample: Tensor, replaced: Tensor) -> Tensor:
        """Return what the readout takes, from a table `(N, 2^k, groups, channels)`."""
        _, n_patterns, n_groups, _ = table.shape
        pattern = (replaced.float() @ self.weights).long() + sample[:, None] * n_patterns
        rows = pattern * n_groups + torch.arange(n_groups, device=sample.device)
        if self.members:
            mode = "max" if self.readout.maximum_of else "sum"
            return torch.nn.functional.embedding_bag(rows, table.flatten(0, 2), mode=mode)
        return table.flatten(0, 2).index_select(0, rows.flatten()).view(*rows.shape, -1)


class Table:
    """The table of series `x` `(N, C, T)`, whose segments may take the values of `fill`."""

    def __init__(self, plan: TablePlan, x: Tensor, fill: Tensor, rows: int) -> None:
        self.plan = plan
        n_patterns = len(plan.patterns)
        parts = []
        for pairs in torch.arange(len(x) * n_patterns, device=x.device).split(rows):
            sample = pairs.div(n_patterns, rounding_mode="floor")
            series = torch.where(
                plan.patterns[pairs - sample * n_patterns], fill[sample], x[sample]
            )
            values = plan.graph.run(series, plan.layers)
            parts.append(
                [g.pool(values[layer]) for g, layer in zip(plan.groups, plan.layers, strict=True)]
            )
        self._entries = [
            torch.cat(column).unflatten(0, (len(x), -1)) for column in zip(*parts, strict=True)
        ]
        # As many sets at a time as take the memory of one layer in a pass.
        largest = max(layer.length * layer.channels for layer in plan.graph.layers)
        each = sum(
            e.shape[2] + e.shape[3] if g.members else e[0, 0].numel()
            for g, e in zip(plan.groups, self._entries, strict=True)
        )
        self._size = max(rows, rows * largest // (4 * each))

    def outputs(self, sample: Tensor, replaced: Tensor) -> Tensor:
        """Return the model's own outputs for `(M,)` samples with `(M, segments)` replaced."""
        found = []
        for part in zip(sample.split(self._size), replaced.split(self._size), strict=True):
            taken = [
                g.look_up(e, *part) for g, e in zip(self.plan.groups, self._entries, strict=True)
            ]
            found.append(self.plan.graph.finish(taken))
        return torch.cat(found)


def _segments_seen(graph: Graph, places: Steps) -> dict[Layer, tuple[Steps, Steps]]:
    """Return the first and the last segment that each step of each layer depends on."""
    series, *layers = graph.layers
    seen = {series: (places.min(1), places.max(1))}
    none = (places.max() + 1, -1)
    for layer in layers:
        ends = []
        for end, reduce in enumerate((np.min, np.max)):
            read = [
                np.where(s.steps < 0, none[end], seen[s.layer][end][s.steps]) for s in layer.sources
            ]
            windows = sliding_window_view(reduce(read, axis=0), layer.span)[:: layer.stride]
            ends.append(reduce(windows, axis=1))
        seen[layer] = ends[0], ends[1]
    return seen
