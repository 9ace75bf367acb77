"""How a table holds its series, as the user states it, and how they are cut into windows."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, model_validator
from typing_extensions import Self

from xts_torch.core.errors import DefinitionError, choose
from xts_torch.core.schema import Count, Index, Schema, any_case, plain
from xts_torch.data.recording import Array, Recording

LABELS = ("label", "labels", "class", "target", "y")
Column = str | int
WindowLabel = Literal["uniform", "majority", "max", "last", "per_step"]
Columns = Annotated[
    tuple[Any, ...],
    Field(min_length=1),
    BeforeValidator(lambda v: [v] if isinstance(v := plain(v), str | int) else v),
]


class TableLayout(Schema):
    """See `RecordedTSDataset.from_frame` and `from_file`."""

    label: Any = None
    id: Columns | None = None
    time: Any = None
    channels: Columns | None = None
    mask: Any = None
    window: Count | None = None
    stride: Count | None = None
    window_label: Annotated[WindowLabel, any_case("window_label", WindowLabel)] | None = None
    horizon: Count | None = None
    max_gap: Any = None
    header: bool | None = None
    skip_rows: Index = 0

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key, needed, why in (
            ("time", "channels", "the columns that hold the values"),
            ("mask", "channels", "the columns that hold the values"),
            ("max_gap", "channels", "the columns that hold the values"),
            ("stride", "window", "its length in steps"),
            ("horizon", "window", "the steps that the forecast may look at"),
            ("horizon", "label", "the column to forecast"),
        ):
            if getattr(self, key) is not None and getattr(self, needed) is None:
                raise DefinitionError(f"{key} needs {needed}= too, with {why}")
        if self.channels is None and (self.horizon or self.window_label == "per_step"):
            raise DefinitionError("a label for each step needs one step a row; give channels= too")
        return self

    @property
    def times(self) -> tuple[Any, ...]:
        """The columns that together hold the time."""
        given = plain(self.time)
        return (
            () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)
        )

    @property
    def aside(self) -> set[Any]:
        """The columns that hold no values."""
        named = {self.label, *self.times, self.mask, *(self.id or ())}
        return named - {None, *(self.channels or ())}

    def placed(self, names: Sequence[Any]) -> "TableLayout":
        """Return the same with each column as its position among `names`."""
        places: dict[str, Any] = {}
        for key in ("label", "id", "time", "channels", "mask"):
            given = self.times or None if key == "time" else getattr(self, key)
            if given is not None and key in ("id", "time", "channels"):
                places[key] = tuple(_position(column, names) for column in given)
                if len(set(places[key])) < len(given):
                    raise DefinitionError("a column is listed twice", (key,))
            elif given is not None:
                places[key] = _position(given, names)
        return self.model_copy(update=places)


def _position(column: Any, names: Sequence[Any]) -> int:
    """Find a column by its name, in any letter case, or else by its position."""
    spelled = [str(name) for name in names]
    text = str(column).strip()
    if text not in spelled and text.removeprefix("-").isdecimal():
        if not -len(names) <= int(text) < len(names):
            raise DefinitionError(f"there is no column {text}; the table has {len(names)}")
        return int(text) % len(names)
    if len(spelled) > 40 and text.casefold() not in map(str.casefold, spelled):
        spelled = [*spelled[:20], *spelled[-20:]]  # which the error lists
    name = choose("column", str(column), spelled)
    if spelled.count(name) > 1:
        raise DefinitionError(f"the header has the column {name!r} twice; rename one")
    return spelled.index(name)


def count_windows(recording: Recording, layout: TableLayout) -> tuple[Array, Array]:
    """Count the windows of each stretch; and those of each series, if it had no gap."""
    assert layout.window is not None
    span = layout.window + (layout.horizon or 0)
    stride = layout.stride or layout.window
    whole = np.diff(recording.firsts, append=recording.values.shape[1])
    counts, without_gaps = (
        ((lengths - span) // stride + 1).clip(min=0) for lengths in (recording.lengths, whole)
    )
    return counts, without_gaps


def cut_windows(recording: Recording, layout: TableLayout) -> Recording:
    """Cut each stretch into windows. They are views, so they may overlap heavily."""
    assert layout.window is not None
    horizon = layout.horizon or 0
    stride = layout.stride or layout.window
    span = layout.window + horizon
    n_steps = recording.values.shape[1]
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
    counts, without_gaps = count_windows(recording, layout)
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
        if np.isnan(values).any():
            keep &= windows.count(~np.isnan(values)) > 0
    if horizon and np.isnan(by_step["y"]).any():
        ahead = windows.changed(lengths=lengths + horizon)
        keep &= ahead.count(~np.isnan(by_step["y"]), skip=layout.window) > 0
    if not keep.any():
        raise DefinitionError(
            "in every window the label changes or is missing, or a channel is. Choose a shorter "
            "window, another window_label, or horizon= to forecast that column"
        )
    windows = windows if keep.all() else windows[keep]
    n_dropped = int(max(counts.sum(), without_gaps.sum())) - len(windows)
    return windows.changed(lengths=lengths[: len(windows)], n_dropped=n_dropped)


def label_stretches(recording: Recording, rule: str | None) -> tuple[Recording, Array]:
    """Give each stretch one label by a `window_label` rule, and tell which have one."""
    labels = recording.by_step["y"]
    names = recording.names
    rule = rule or ("uniform" if names.classes else "last")
    has_label = np.ones(len(recording), bool)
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
        top = _largest(recording, np.where(labels < 0, -1, ranks[labels]))
        y = np.where(top < 0, -1, ranks.argsort()[top]).astype(labels.dtype)
    return recording.changed(by_sample={"y": y}), has_label & (y >= 0 if names.classes else True)


def _largest(recording: Recording, values: Array) -> Array:
    spans = np.stack([recording.starts, recording.ends], 1).ravel()
    return np.maximum.reduceat(np.append(values, values[-1:]), spans)[::2]


def _commonest(recording: Recording) -> Array:
    """Return each stretch's commonest class; of several, the first."""
    labels = recording.by_step["y"]
    if not recording.names.classes:
        raise DefinitionError("real targets have no majority", ("window_label",))
    y = labels[recording.starts]
    most = np.zeros(len(recording), np.int64)
    order = labels.argsort(kind="stable")
    ends = recording.ends
    for steps in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
        near = slice(
            *np.searchsorted(ends, steps[:1], "right"),
            *np.searchsorted(recording.starts, steps[-1:], "right"),
        )
        counts = np.searchsorted(steps, ends[near]) - np.searchsorted(steps, recording.starts[near])
        y[near][counts > most[near]] = labels[steps[0]]
        np.maximum(most[near], counts, out=most[near])
    return y
