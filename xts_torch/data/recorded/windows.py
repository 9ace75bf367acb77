"""Windows of a recording, and the label of each."""

from typing import Any

import numpy as np

from xts_torch.core.errors import DefinitionError
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.recording import Array, Recording


def cut_windows(recording: Recording, layout: TableLayout) -> Recording:
    """Cut each stretch into windows. They are views, so they may overlap heavily."""
    assert layout.window is not None
    horizon, stride = layout.horizon or 0, layout.stride or layout.window
    span, n_steps = layout.window + horizon, recording.values.shape[1]
    if recording.lengths.max() < span:
        raise DefinitionError(
            f"a window with any horizon has {span:,} steps, and the longest series without a gap "
            f"has {recording.lengths.max():,}. Choose a shorter one, or raise max_gap",
            ("window",),
        )
    by_step = dict(recording.by_step)
    for name, column in recording.by_sample.items():
        if column.ndim > 1:
            raise DefinitionError(f"a series' {name} cannot be cut into windows", ("window",))
        by_step[name] = column.repeat(recording.lengths)
    counts, without_gaps = (
        ((lengths - span) // stride + 1).clip(min=0)
        for lengths in (recording.lengths, np.diff(recording.firsts, append=n_steps))
    )
    narrow: Any = np.int32 if n_steps * stride < 2**31 else np.int64
    starts = np.arange(counts.sum(), dtype=narrow) * narrow(stride)
    starts += (recording.starts - (counts.cumsum() - counts) * stride).astype(narrow).repeat(counts)
    lengths = np.broadcast_to(narrow(layout.window), starts.shape)
    windows = recording.changed(
        starts=starts, lengths=lengths, by_step=by_step, by_sample={}, horizon=horizon
    )
    keep = np.ones(len(windows), bool)
    if "y" in by_step and not horizon:
        windows, keep = label_stretches(windows, layout.window_label)
    for values in recording.values:  # a window is interpolated from its own values alone
        keep &= windows.count(~np.isnan(values)) > 0 if np.isnan(values).any() else True
    if horizon and np.isnan(by_step["y"]).any():
        ahead = windows.changed(lengths=lengths + horizon)
        keep &= ahead.count(~np.isnan(by_step["y"]), skip=layout.window) > 0
    if not keep.any():
        raise DefinitionError(
            "the label changes within every window, or a channel is missing. Choose a shorter "
            "window, another window_label, or horizon= to forecast that column"
        )
    windows = windows if keep.all() else windows[keep]
    n_dropped = int(max(counts.sum(), without_gaps.sum())) - len(windows)
    return windows.changed(lengths=lengths[: len(windows)], n_dropped=n_dropped)


def label_stretches(recording: Recording, rule: str | None) -> tuple[Recording, Array]:
    """Give each stretch one label by a `window_label` rule, and tell which have one."""
    labels, names = recording.by_step["y"], recording.names
    rule, has_label = (
        rule or ("uniform" if names.classes else "last"),
        np.ones(len(recording), bool),
    )
    if rule == "per_step":
        return recording, has_label
    if rule == "uniform":
        y = labels[recording.starts]
        has_label = recording.count(np.append(False, labels[1:] != labels[:-1]), skip=1) == 0
    elif rule == "last":
        y = labels[recording.ends - 1]
    elif rule == "majority":
        y = _commonest(recording)
    elif not names.classes or all(isinstance(k, int | float) and k >= 0 for k in names.classes):
        y = _largest(recording, labels)
    else:
        if len(set(names.ranks)) < len(names.classes):
            raise DefinitionError(
                "'max' takes the rarest label, and two are equally common. List them in classes=, "
                "from normal to anomalous",
                ("window_label",),
            )
        ranks = np.array(names.ranks, labels.dtype)
        y = ranks.argsort().astype(labels.dtype)[_largest(recording, ranks[labels])]
    return recording.changed(by_sample={"y": y}), has_label


def _largest(recording: Recording, values: Array) -> Array:
    spans = np.stack([recording.starts, recording.ends], 1).ravel()
    return np.maximum.reduceat(np.append(values, values[-1:]), spans)[::2]


def _commonest(recording: Recording) -> Array:
    """Return each stretch's commonest class; of several, the first."""
    labels = recording.by_step["y"]
    if not recording.names.classes:
        raise DefinitionError("real targets have no majority", ("window_label",))
    y, most = labels[recording.starts], np.zeros(len(recording), np.int64)
    order, ends = labels.argsort(kind="stable"), recording.ends
    for steps in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        near = slice(
            *np.searchsorted(ends, steps[:1], "right"),
            *np.searchsorted(recording.starts, steps[-1:], "right"),
        )
        counts = np.searchsorted(steps, ends[near]) - np.searchsorted(steps, recording.starts[near])
        y[near][counts > most[near]] = labels[steps[0]]
        np.maximum(most[near], counts, out=most[near])
    return y
