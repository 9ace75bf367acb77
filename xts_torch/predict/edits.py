"""The model's outputs after points of a series are replaced."""

from dataclasses import dataclass

import torch
from torch import Tensor

from xts_torch.predict.borrowed import Outputs


@dataclass(frozen=True)
class Walks:
    """R ways to replace one point after another, each looked at S times.

    Attributes:
        sample: `(R,)`: whose series.
        ranks: `(R, C, T)`: each point's turn, from 0.
        counts: `(R, S)`: how many points are replaced at each look. They never fall, and a look
            that adds no point is not made.
    """

    sample: Tensor
    ranks: Tensor
    counts: Tensor

    @property
    def wanted(self) -> Tensor:
        return self.counts.diff(dim=1, prepend=torch.zeros_like(self.counts[:, :1])) > 0


def outputs_under(outputs: Outputs, x: Tensor, fill: Tensor, edits: Walks) -> Tensor:
    """Return `(R, S, K)` outputs as points of `x` take the values of `fill`; NaN where unwanted."""
    wanted = edits.wanted
    walk, look = wanted.nonzero(as_tuple=True)
    found = x.new_full((*wanted.shape, outputs.model.n_classes), torch.nan)
    columns = (walk, edits.sample[walk], edits.counts[walk, look].int().view(-1, 1, 1))
    passes = []
    for rows, sample, count in zip(*(c.split(outputs.model.rows) for c in columns), strict=True):
        if len(rows):
            replaced = edits.ranks.index_select(0, rows) < count
            series = torch.where(replaced, fill.index_select(0, sample), x.index_select(0, sample))
            passes.append(outputs.forward(series, sample))
    if passes:
        found = found.to(passes[0].dtype)
        found[walk, look] = torch.cat(passes)
    return found
