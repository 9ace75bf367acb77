"""Which samples to explain, when not all are."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from xts_torch.core.streams import digest
from xts_torch.data.reading import read_labels
from xts_torch.predict.prepared import PreparedModel

_POOL = 100_000  # labels that a stratified choice reads at most


def select_rows(dataset: Any, model: PreparedModel, n: int) -> list[int]:
    """Return `n` rows in their order, and let the model match its classes with their labels."""
    select, rows = model.options.select, np.arange(n)
    if n < len(dataset) and select != "first":
        rng = np.random.default_rng(digest(model.options.seed, "select") % 2**64)
        size = n if select == "random" else min(len(dataset), max(n, _POOL))
        rows = rng.choice(len(dataset), size, replace=False)
    if (y := read_labels(dataset, rows.tolist())) is not None:
        model.match_classes(y)
        if len(rows) > n:
            rows = rows[stratified(model.kind.strata(model.labels(y, len(y))).numpy(), n)]
    elif model.options.target == "true":
        raise ValueError("target='true' needs labels, and the samples have none")
    return sorted(rows[:n].tolist())


def stratified(labels: NDArray[Any], n: int) -> NDArray[np.intp]:
    """Return `n` positions among shuffled labels: each class's share, or across the targets."""
    if labels.dtype.kind == "f":
        middles = ((np.arange(n) + 0.5) * len(labels) / n).astype(np.int64)
        return np.argsort(labels, kind="stable")[middles]
    # Each class gets one sample first, and further ones by its share (Sainte-Lague's rule).
    turn = np.empty(len(labels))
    for label in np.unique(labels):
        picks = np.arange(count := np.count_nonzero(labels == label))
        turn[labels == label] = np.where(picks, (picks + 0.5) / count, -count)
    return np.argsort(turn, kind="stable")[:n]
