"""Which samples to explain, when not all are."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from xts_torch.data.source import Source
from xts_torch.predict.outputs import OutputKind
from xts_torch.streams import digest
from xts_torch.support.validity import warn

Select = Literal["first", "random", "stratified"]

_POOL = 100_000  # labels that a stratified choice reads at most
_SPOT_CHECKS = 32


def select_rows(
    source: Source, eligible: Sequence[int], kind: OutputKind, n: int, select: str, seed: int
) -> list[int]:
    """Return `n` of the `eligible` rows, in their order."""
    if n == len(eligible) or select == "first":
        return list(eligible[:n])
    rng = np.random.default_rng(digest(seed, "select") % 2**64)
    size = n if select == "random" else min(len(eligible), max(n, _POOL))
    pool = np.array([eligible[k] for k in rng.choice(len(eligible), size, replace=False)])
    if select == "stratified":
        pool = pool[stratified(kind.strata(source.labels(pool.tolist(), kind)).numpy(), n)]
    return sorted(pool.tolist())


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


def warn_missing_classes(
    source: Source, eligible: Sequence[int], kind: OutputKind, explained: NDArray[np.int64]
) -> None:
    """Warn if the first samples lack a class by more than chance, as those of sorted data do."""
    n = len(explained)
    rest = np.unique(np.linspace(n, len(eligible) - 1, _SPOT_CHECKS).astype(np.int64))
    try:
        labels = source.labels([eligible[k] for k in rest], kind).numpy()
    except ValueError:  # a fault in samples that were not asked for is not this call's
        return
    for label in np.setdiff1d(labels, explained):
        share = np.mean(labels == label) * (1 - n / len(eligible))
        if (1 - share) ** n < 0.05:
            warn(
                "sorted",
                f"the first {n} samples hold no class {label}, which the later ones do: the data "
                "looks sorted by class. Pass select='stratified'",
            )
