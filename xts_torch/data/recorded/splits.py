"""Divide recorded series so that no two splits share a point."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from xts_torch.data.recorded.recording import Steps


def divide(
    firsts: Steps, lengths: Steps, shares: Sequence[float], labels: NDArray[Any] | None
) -> list[tuple[Steps, Steps]]:
    """Return the first steps and the lengths of each split's stretches, in order."""
    ends = np.cumsum(shares) / sum(shares)
    if len(firsts) < len(shares):  # too few to go round, so each is cut into blocks
        edges = np.rint(lengths[:, None] * np.append(0, ends)).astype(np.int64)
        return [(firsts + edges[:, k], edges[:, k + 1] - edges[:, k]) for k in range(len(shares))]
    # Each split takes its turns evenly along the series, which stand sorted by label. So every
    # split gets its share of each class, or of each range of targets.
    counts = np.diff(np.rint(len(firsts) * ends).astype(np.int64), prepend=0)
    while not counts.all():
        counts[counts.argmax()] -= 1
        counts[counts.argmin()] += 1
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    order = np.arange(len(firsts)) if labels is None else labels.argsort(kind="stable")
    split = np.empty_like(order)
    split[order] = np.arange(len(shares)).repeat(counts)[turns.argsort(kind="stable")]
    return [(firsts[split == k], lengths[split == k]) for k in range(len(shares))]
