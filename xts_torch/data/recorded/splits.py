"""Divide a recording so that no two splits share a point, and each has every class."""

from collections.abc import Sequence

import numpy as np

from xts_torch.core.errors import DefinitionError
from xts_torch.data.recorded.recording import Array, Recording


def divide(recording: Recording, shares: Sequence[float], is_windowed: bool) -> list[Recording]:
    """Deal out whole series. Where there are too few, cut them into consecutive blocks."""
    edges = np.append(0, np.cumsum(shares)) / sum(shares)
    y = recording.by_sample.get("y")
    y = y if y is not None and y.ndim == 1 else np.zeros(len(recording), np.int8)
    owners = np.searchsorted(recording.firsts, recording.starts, "right")
    _, places, series = np.unique(owners, return_index=True, return_inverse=True)
    if len(places) < len(shares) and not is_windowed:
        return _as_blocks(recording, edges)
    if len(places) < len(shares):
        split = _by_blocks(recording, series, edges)
    else:
        split = _dealt(y[places], edges, bool(recording.names.classes))[series]
    ways = [_apart(recording, split)]
    if (
        is_windowed
        and recording.names.classes
        and (lacking := _lacking(y, ways[0], len(shares))).any()
    ):
        # Cut the series that hold such a class; or else each of their runs of one label.
        is_cut = np.isin(series, series[lacking[y] > 0])
        runs = np.append(0, (np.diff(series) != 0) | (y[1:] != y[:-1])).cumsum()
        for groups in (series, runs):
            finer = np.where(is_cut, _by_blocks(recording, groups, edges), split)
            ways.append(_apart(recording, finer))
        ways.sort(key=lambda way: _lacking(y, way, len(shares)).sum())
    lost = np.bincount(
        np.maximum.accumulate(ways[0].clip(min=0))[ways[0] < 0], minlength=len(shares)
    )
    return [recording[ways[0] == k].changed(n_dropped=int(lost[k])) for k in range(len(shares))]


def _lacking(y: Array, split: Array, n_splits: int) -> Array:
    """Count, for each class that occurs, the splits that lack it."""
    has = np.zeros((int(y.max()) + 1, n_splits + 1), bool)
    has[y, split] = True
    return np.asarray((~has[:, :-1]).sum(1) * has.any(1))


def _dealt(labels: Array, edges: Array, has_classes: bool) -> Array:
    """Return each series' split. The splits take turns along the series, sorted by label."""
    counts = np.diff(np.rint(len(labels) * edges).astype(np.int64))
    while not counts.all():
        counts[counts.argmax()] -= 1
        counts[counts.argmin()] += 1
    turns = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
    order = labels.argsort(kind="stable")
    dealt = np.arange(len(counts)).repeat(counts)[turns.argsort(kind="stable")]
    for own in np.split(dealt, np.flatnonzero(np.diff(labels[order])) + 1) if has_classes else ():
        while (
            len(own) >= len(counts) and not (has := np.bincount(own, minlength=len(counts))).all()
        ):
            own[(own == has.argmax()).argmax()] = has.argmin()
    return np.asarray(dealt[order.argsort()])


def _by_blocks(windows: Recording, groups: Array, edges: Array) -> Array:
    """Cut the steps of each group of windows into blocks. A window across two gets -1."""
    firsts, ends = np.flatnonzero(np.diff(groups, prepend=-1)), windows.ends
    begins = windows.starts[firsts]
    borders = begins[:, None] + np.rint(
        (np.maximum.reduceat(ends, firsts) - begins)[:, None] * edges
    )
    if (windows.starts[1:] >= ends[:-1]).all():  # then none need be lost
        ends = windows.starts + 1
    split = np.full(len(windows), -1)
    for k in range(len(edges) - 1):
        split[(windows.starts >= borders[groups, k]) & (ends <= borders[groups, k + 1])] = k
    return split


def _apart(windows: Recording, split: Array) -> Array:
    """Give -1 to each window that overlaps an earlier one of another split."""
    kept = split.copy()
    for k in range(split.max() + 1):
        reach = np.maximum.accumulate(np.where(split == k, windows.ends, 0))
        kept[(split != k) & (windows.starts < reach)] = -1
    return kept


def _as_blocks(recording: Recording, edges: Array) -> list[Recording]:
    """Return one block of every series for each split."""
    if any(column.ndim > 1 for column in recording.by_sample.values()):
        raise DefinitionError("expected at least one series for each split")
    borders = np.rint(recording.lengths[:, None] * edges).astype(np.int64)
    parts = (
        recording.changed(starts=recording.starts + begins, lengths=ends - begins)
        for begins, ends in zip(borders.T, borders.T[1:], strict=False)
    )
    return [part[part.lengths > 0] for part in parts]
