"""Windows of a recording. They may overlap heavily, so each is made only when it is read."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.batch import Layout
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.recording import Recording, Steps
from xts_torch.data.recorded.source import RecordedSource, content_hash, normalize_recorded
from xts_torch.data.recorded.splits import divide
from xts_torch.support.devices import require_memory
from xts_torch.support.errors import DefinitionError

_BLOCK = 2**14  # windows at a time, so that their indices take little memory


@dataclass(kw_only=True)
class WindowSource(RecordedSource):
    """`tensors` holds each window's first step as `start`, and `y` if that is one value."""

    recording: Recording
    table: TableLayout
    normalization: str

    def __post_init__(self) -> None:
        has = {
            "x": True,
            "y": self.recording.labels is not None,
            "mask": self.recording.mask is not None,
        }
        self.fields = frozenset(name for name in has if has[name])

    @classmethod
    def cut(
        cls, recording: Recording, table: TableLayout, layout: Layout, normalization: str
    ) -> "WindowSource":
        """Cut a recording into windows, none of which crosses a break."""
        assert table.window is not None
        span, stride = table.window + (table.horizon or 0), table.stride or table.window
        lengths = recording.lengths(recording.breaks)
        if lengths.max() < span:
            raise DefinitionError(
                f"a window{' with its horizon' * bool(table.horizon)} has {span:,} steps, and the "
                f"longest series without a gap has {lengths.max():,}; choose a shorter one",
                ("window",),
            )
        counts = ((lengths - span) // stride + 1).clip(min=0)
        narrow = np.int32 if lengths.sum() * stride < 2**31 else np.int64
        starts = np.arange(counts.sum(), dtype=narrow) * stride
        starts += (
            (recording.breaks - (counts.cumsum() - counts) * stride).astype(narrow).repeat(counts)
        )
        columns: dict[str, NDArray[Any]] = {"start": starts}
        if recording.labels is not None and not table.horizon and table.window_label != "per_step":
            columns["y"], keep = label_of(
                recording, starts, np.broadcast_to(span, starts.shape), table.window_label
            )
            columns = {name: column[keep] for name, column in columns.items()}
            if not keep.any():
                raise DefinitionError(
                    "the label changes within every window. Choose a shorter window, another "
                    "window_label, or horizon= to forecast that column"
                )
        return cls(
            {name: torch.from_numpy(column) for name, column in columns.items()},
            layout,
            names=recording.names,
            n_dropped=len(starts) - len(columns["start"]),
            recording=recording,
            table=table,
            normalization=normalization,
        )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.recording.values), self.table.window or 0

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        starts, (n_channels, window) = self.tensors["start"][rows].long(), self.shape
        if {"x", "mask"}.intersection(names):
            size, cure = 4 * len(starts) * n_channels * window, "Take a slice, or use a DataLoader"
            require_memory(size, torch.device("cpu"), f"{len(starts):,} windows", cure)

        def cut(whole: Any, size: int = window, after: int = 0) -> Tensor:
            steps = torch.from_numpy(whole).unfold(-1, size, 1).movedim(-2, 0)
            return steps.index_select(0, starts + after)

        found = {}
        if "x" in names:
            normalize_recorded(self.normalization, x := cut(self.recording.values))
            found["x"] = x
        if "mask" in names:
            marked = cut(self.recording.mask).view(len(starts), -1, window)
            found["mask"] = marked.expand(-1, n_channels, -1).clone()
        if "y" in names:
            if "y" in self.tensors:
                y = self.tensors["y"][rows].clone()
            else:
                ahead = (self.table.horizon, window) if self.table.horizon else ()
                y = cut(self.recording.labels, *ahead)
            found["y"] = y if y.is_floating_point() else y.long()
        return found

    def sha256(self) -> str:
        recording, table = self.recording, self.table
        whole = {"x": recording.values, "y": recording.labels, "mask": recording.mask}
        tensors = {k: torch.from_numpy(v) for k, v in whole.items() if v is not None}
        how = (table.window, table.horizon, table.window_label, self.normalization)
        return content_hash(tensors | {"length": self.tensors["start"].long()}, repr(how))

    def split(self, shares: Sequence[float]) -> list[RecordedSource]:
        """Give each split whole series or, if there are too few, a block of every series."""
        starts, firsts = self.tensors["start"].numpy(), self.recording.firsts
        owners, places = np.unique(
            np.searchsorted(firsts, starts, side="right") - 1, return_index=True
        )
        labels = self.recording.labels
        parts = divide(
            firsts[owners],
            self.recording.lengths(firsts)[owners],
            shares,
            None if labels is None else labels[starts[places]],
        )
        span, found = self.shape[1] + (self.table.horizon or 0), []
        for begins, lengths in parts:
            block = np.searchsorted(begins, starts, side="right") - 1
            inside = (block >= 0) & (starts + span <= (begins + lengths)[block])
            tensors = {name: column[inside] for name, column in self.tensors.items()}
            found.append(dataclasses.replace(self, tensors=tensors, n_dropped=0))
        return [*found]


def label_of(
    recording: Recording, starts: Steps, sizes: Steps, rule: str
) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """Return the label of each stretch of steps, and whether it has one."""
    labels = recording.labels
    assert labels is not None

    def count(marked: NDArray[np.bool_], skip: int = 0) -> NDArray[Any]:
        running, found = np.zeros(len(marked) + 1, starts.dtype), np.empty_like(starts)
        running[1:] = marked
        running.cumsum(out=running)
        for part in (slice(k, k + _BLOCK) for k in range(0, len(starts), _BLOCK)):
            found[part] = running[starts[part] + sizes[part]] - running[starts[part] + skip]
        return found

    y, keep = labels[starts], np.ones(len(starts), bool)
    if rule == "uniform":
        return y, count(np.append(False, labels[1:] != labels[:-1]), skip=1) == 0
    if not recording.names.classes:
        if rule == "majority":
            raise DefinitionError("real targets have no majority", ("window_label",))
        spans = np.stack([starts, starts + sizes], 1).ravel()
        return np.maximum.reduceat(np.append(labels, 0), spans)[::2].astype(labels.dtype), keep
    most = np.zeros(len(starts), starts.dtype)
    for label in np.unique(labels):  # upwards, so a tie goes to the first class
        n = count(labels == label)
        y[n > (most if rule == "majority" else 0)] = label
        np.maximum(most, n, out=most)
    return y, keep
