"""The one form of users' own series, values end to end, and how it is divided into splits."""

import dataclasses
import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.core.errors import DefinitionError
from xts_torch.core.names import Names
from xts_torch.core.tensors import HOST, require_memory

Array = NDArray[Any]


@dataclass(frozen=True)
class Recording:
    """N stretches of R steps. They stand in order, and overlap if they are windows.

    Attributes:
        values: `(C, R)`, in float32 or float64. A NaN is interpolated when a stretch is read.
        firsts: The first step of each whole series.
        by_step: Masks `(1 or C, R)`, and `y` as `(R,)` if each step has a label or a target.
        by_sample: `y` and `frequency_mask`, with a row for each stretch.
        horizon: For a forecast, how many steps after a stretch are its `y`.
        n_dropped: How many windows were lost.
    """

    values: Array
    starts: Array
    lengths: Array
    firsts: Array
    by_step: Mapping[str, Array] = field(default_factory=dict)
    by_sample: Mapping[str, Array] = field(default_factory=dict)
    names: Names = field(default_factory=Names)
    horizon: int = 0
    n_dropped: int = 0

    @classmethod
    def of(cls, values: Array, lengths: Array, **more: Any) -> "Recording":
        """Return whole series of those `lengths`, which fill `values`."""
        starts = lengths.cumsum() - lengths
        return cls(values, starts, lengths, starts, **more)

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, rows: Any) -> "Recording":
        by_sample = {name: column[rows] for name, column in self.by_sample.items()}
        return self.changed(
            starts=self.starts[rows], lengths=self.lengths[rows], by_sample=by_sample
        )

    def changed(self, **fields: Any) -> "Recording":
        return dataclasses.replace(self, **fields)

    @property
    def ends(self) -> Array:
        """The step after each stretch and its horizon."""
        return np.asarray(self.starts.astype(np.int64) + self.lengths + self.horizon)

    def cut(self, steps: Array, n_steps: int) -> Tensor:
        """Return the stretches of `(..., R)` as `(N, ..., n_steps)`, padded with zeros."""
        whole = torch.from_numpy(steps)
        size = steps[..., 0].nbytes * len(self) * n_steps
        what = f"{len(self):,} series of {n_steps:,} steps"
        require_memory(size, HOST, what, "Take a slice, or use a DataLoader")
        starts, lengths = (torch.tensor(v, device=HOST).long() for v in (self.starts, self.lengths))
        if len(self) and (lengths == n_steps).all():
            return whole.unfold(-1, n_steps, 1).movedim(-2, 0).index_select(0, starts)
        places = torch.arange(n_steps, device=HOST)
        found = whole[..., (starts[:, None] + places).clamp(max=steps.shape[-1] - 1)]
        return found.masked_fill_(places >= lengths[:, None], 0).movedim(-2, 0).contiguous()

    def series(self, n_steps: int) -> Tensor:
        """Return `(N, C, n_steps)`. Missing values are interpolated within each stretch alone."""
        x = self.cut(self.values, n_steps)
        for row, channel in np.argwhere(np.isnan(x.numpy()).any(-1)):
            interpolate(x[row, channel, : self.lengths[row]].numpy())
        return x

    def targets(self) -> Tensor:
        """Return a forecast's `(N, horizon)` values."""
        n_steps = int(self.lengths.max(initial=0))
        whole = self.changed(values=self.by_step["y"][None], lengths=self.lengths + self.horizon)
        return whole.series(n_steps + self.horizon)[:, 0, n_steps:].clone()

    def count(self, marked: Array, skip: int = 0) -> Array:
        """Count the `marked` steps `(R,)` of each stretch, after its first `skip`."""
        running = np.zeros(len(marked) + 1, self.starts.dtype)
        running[1:] = marked
        running.cumsum(out=running)
        found = np.empty_like(self.starts)
        for part in (slice(k, k + 2**14) for k in range(0, len(self), 2**14)):  # to save memory
            starts = self.starts[part]
            found[part] = running[starts + self.lengths[part]] - running[starts + skip]
        return found

    def rows_apart(self) -> list[int]:
        """Return as many of the stretches as share no step."""
        rows = [0]
        following = np.searchsorted(self.starts, self.ends).tolist()
        while following[rows[-1]] < len(self):
            rows.append(following[rows[-1]])
        return rows

    def sample_at(self, step: int) -> tuple[int, int]:
        """Return the whole series that holds a step, and the step's place in it."""
        row = int(np.searchsorted(self.firsts, step, "right")) - 1
        return row, step - int(self.firsts[row])


def interpolate(series: Array) -> None:
    """Fill in the NaN of `(T,)` linearly. At either end, the nearest value is repeated."""
    absent = np.isnan(series)
    series[absent] = np.interp(np.flatnonzero(absent), np.flatnonzero(~absent), series[~absent])


def complete(values: Array, firsts: Array, missing: str, where: Callable[[int], str]) -> None:
    """Treat one channel's missing values `(R,)` as asked. `where(step)` names a place."""
    if np.isfinite(values).all() and max(values.max(), -values.min()) <= np.finfo(np.float32).max:
        return
    if (infinite := np.abs(values) > np.finfo(np.float32).max).any():
        problem = "the value is infinite, or too large for float32; correct it"
        raise DefinitionError(f"{where(int(infinite.argmax()))}: {problem}")
    absent = np.isnan(values)
    if missing == "error":
        raise DefinitionError(
            f"{where(int(absent.argmax()))}: the value is missing (NaN). Fill it in, or pass "
            "missing='interpolate' or 'zero'. If NaN pads an array, pass lengths="
        )
    if missing == "zero":
        values[absent] = 0
    elif (empty := np.logical_and.reduceat(absent, firsts)).any():
        problem = "the series has no value to interpolate from; use missing='zero'"
        raise DefinitionError(f"{where(int(firsts[empty.argmax()]))}: {problem}")


def complete_series(recording: Recording, missing: str, name: Callable[[int], str]) -> None:
    """Do that for every channel. `name(row)` names a series."""
    for channel, values in enumerate(recording.values):

        def where(step: int, channel: int = channel) -> str:
            row, place = recording.sample_at(step)
            return f"{name(row)}, channel {channel}, step {place}"

        complete(values, recording.firsts, missing, where)


def end_to_end(x: Array, lengths: Array) -> Array:
    """Return a copy of padded series `(N, C, T)` as `(C, R)`."""
    valid = np.arange(x.shape[2]) < lengths[:, None]
    return np.stack([x[:, channel][valid] for channel in range(x.shape[1])])


def lengths_before_nan(x: Array) -> Array:
    """Return the steps of `(N, C, T)` up to the last at which any channel has a value."""
    present: Array = np.asarray(~np.isnan(x).all(1))
    return np.where(present.any(1), x.shape[2] - present[:, ::-1].argmax(1), 0)


def content_hash(columns: Mapping[str, Tensor], note: str = "") -> str:
    """Return the SHA-256 of samples, whatever file they came from. Result folders store it."""
    digest = hashlib.sha256((repr(tuple(columns["x"].shape)) + note).encode())
    for name in ("x", "y", "mask", "decoy_mask", "length", "frequency_mask"):
        digest.update(columns[name].contiguous().numpy().data if name in columns else b"")
    return digest.hexdigest()


def float_type(dtypes: Sequence[Any]) -> Any:
    """Return float32 if that holds values of all those types, and otherwise float64."""
    is_narrow = all(
        getattr(t, "kind", "O") in "biuf" and t.itemsize <= (4 if t.kind == "f" else 2)
        for t in dtypes
    )
    return np.float32 if is_narrow else np.float64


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
    can_cut = is_windowed and recording.names.classes
    if can_cut and (lacking := _lacking(y, ways[0], len(shares))).any():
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
    for own in np.split(dealt, np.flatnonzero(np.diff(labels[order])) + 1):
        if has_classes and len(own) >= len(counts):  # then each split can have the class
            while not (has := np.bincount(own, minlength=len(counts))).all():
                own[(own == has.argmax()).argmax()] = has.argmin()
    return np.asarray(dealt[order.argsort()])


def _by_blocks(windows: Recording, groups: Array, edges: Array) -> Array:
    """Cut the steps of each group of windows into blocks. A window across two gets -1."""
    firsts = np.flatnonzero(np.diff(groups, prepend=-1))
    ends = windows.ends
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
