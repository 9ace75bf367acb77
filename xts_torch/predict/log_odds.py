"""A classifier as seen by a map of its answer: each column is a class's log-odds."""

from typing import Any

import torch
from torch import Tensor, nn

from xts_torch.predict.outputs import Logits
from xts_torch.predict.prepared import PreparedModel


class LogOdds(Logits):
    """Stands in for another kind. Whatever moves all logits alike changes none of its columns.

    Args:
        near: Outputs `(1, K)`. Given them, the log-odds are replaced by their tangent there.
    """

    def __init__(self, kind: Logits, n_outputs: int, near: Tensor | None = None) -> None:
        self._kind = kind
        self._n_outputs = n_outputs
        self._near = near
        self.has_positions = kind.has_positions  # type: ignore[misc]

    def arranged(self, out: Tensor, n_steps: int) -> Tensor:
        return self._kind.arranged(out, n_steps)

    def is_defined(self, positions: Tensor, lengths: Tensor) -> Tensor:
        return self._kind.is_defined(positions, lengths)

    def as_columns(self, raw: Tensor) -> Tensor:
        columns = self._kind.as_columns(raw).movedim(1, -1)
        is_own = torch.eye(columns.shape[-1], dtype=torch.bool, device=raw.device)
        if self._near is None:
            odds = self._kind.log_odds(columns[..., None, :], is_own, self._n_outputs)
        else:
            rivals = self._near.masked_fill(is_own, -torch.inf).softmax(-1)
            odds = columns - columns @ rivals.T
        return odds.movedim(-1, 1)

    def scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        return outputs.sigmoid()

    def log_scores(self, outputs: Tensor, n_outputs: int) -> Tensor:
        return nn.functional.logsigmoid(outputs)

    def log_odds(self, outputs: Tensor, is_target: Tensor, n_outputs: int) -> Tensor:
        return outputs.where(is_target, 0).sum(-1)


def as_log_odds(model: PreparedModel, near: Tensor | None = None) -> PreparedModel:
    """Return a classifier with log-odds as its outputs; and any other model as it is."""
    kind: Any = model.kind
    is_already = model.traits.n_outputs == 1 and kind.name != "probabilities"
    if not kind.has_classes or is_already:
        return model
    return model.having(kind=LogOdds(kind, model.traits.n_outputs, near))
