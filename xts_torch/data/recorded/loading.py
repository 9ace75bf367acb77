"""From series in any form to a source, under the keywords that all forms share."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import torch

from xts_torch.batch import Layout, require_match
from xts_torch.data.recorded.classes import encode_rows
from xts_torch.data.recorded.formats import Table
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.raw import RawSeries, pad_steps, raw_series_of
from xts_torch.data.recorded.recording import Recording
from xts_torch.data.recorded.source import Missing, RecordedSource, completed
from xts_torch.data.recorded.windows import WindowSource, label_of
from xts_torch.support.errors import DefinitionError, choose, located
from xts_torch.support.tensors import as_mask, as_tensor


@dataclass
class Loading:
    """See `RecordedTSDataset` for the fields."""

    mask: Any = None
    lengths: Any = None
    classes: Sequence[Any] | None = None
    data_format: str | None = None
    normalization: str = "none"
    missing: str = "error"
    channel_names: Sequence[str] | None = None
    sampling_rate: float | None = None
    frequency_mask: Any = None

    def __post_init__(self) -> None:
        with located("normalization"):
            kinds = ("zscore", "minmax", "none")
            self.normalization = choose("normalization", self.normalization, kinds)
        with located("missing"):
            self.missing = choose("treatment", self.missing, get_args(Missing))
        self.layout = Layout.named(self.data_format)

    def source(self, given: RawSeries | Table, table: TableLayout) -> RecordedSource:
        """Return the samples. `table` is the layout as the user stated it."""
        series = given if isinstance(given, RawSeries) else self.read_table(given, table)
        if isinstance(series, Recording) and table.window:
            if self.mask is not None or self.lengths is not None:
                raise DefinitionError("with windows, mask is a column, and there are no lengths")
            found: RecordedSource = WindowSource.cut(series, table, self.layout, self.normalization)
        else:
            raw, y = (
                _whole(series, table) if isinstance(series, Recording) else self._encoded(series)
            )
            raw = self._with_arrays(raw)
            if table.window:
                recording = _end_to_end(raw, y, self.missing)
                found = WindowSource.cut(recording, table, self.layout, self.normalization)
            else:
                found = RecordedSource.of(raw, y, self.layout, self.normalization, self.missing)
        if self.frequency_mask is not None:
            found = self._with_frequency_mask(found)
        found.names = found.names.replaced(
            found.shape[0], None, self.channel_names, self.sampling_rate
        )
        return found

    def read_table(
        self, table: Table, stated: TableLayout, windows: bool = False
    ) -> RawSeries | Recording:
        """Return a frame's series, unless it seems to have another layout."""
        from xts_torch.data.recorded import frames, other_layouts  # pandas loads slowly

        frame, layout = table
        if frame.empty:
            raise DefinitionError("the table has no rows")
        if layout.channels:
            if layout.id is None:
                other_layouts.check_one_recording(frame, layout)
            windows = windows or bool(layout.window)
            return frames.recording_of(frame, layout, self.classes, self.missing, windows)
        try:
            raw = frames.series_by_row(frame, layout)
        except DefinitionError as error:
            cure = f"The table was read with one series a row. {other_layouts.call_by_step(frame)}"
            raise DefinitionError(f"{error.problem}. {cure}") from None
        other_layouts.check_series_by_row(frame, layout, raw, guessed=stated.label is None)
        return raw

    def _encoded(self, raw: RawSeries) -> tuple[RawSeries, torch.Tensor | None]:
        y, classes = (None, []) if raw.labels is None else encode_rows(raw, self.classes)
        return dataclasses.replace(raw, names=dataclasses.replace(raw.names, classes=classes)), y

    def _with_arrays(self, raw: RawSeries) -> RawSeries:
        if self.lengths is not None:
            raw = dataclasses.replace(raw, lengths=self.lengths)
        if self.mask is None:
            return raw
        return dataclasses.replace(raw, mask=self._spread(self.mask, "mask", *raw.x.shape[:2]))

    def _with_frequency_mask(self, source: RecordedSource) -> RecordedSource:
        if isinstance(source, WindowSource):
            raise DefinitionError("it cannot be given with windows", ("frequency_mask",))
        name, (n_channels, n_steps) = "frequency_mask", source.shape
        mask = torch.from_numpy(self._spread(self.frequency_mask, name, len(source), n_channels))
        require_match(name, mask.shape, "the spectra", (len(source), n_channels, n_steps // 2 + 1))
        return dataclasses.replace(source, tensors=source.tensors | {name: as_mask(mask, name)})

    def _spread(self, given: Any, name: str, n: int, n_channels: int) -> Any:
        """Give each sample and channel its mask."""
        is_one = np.ndim(given[0]) == 0  # one mask of steps for all samples
        mask = raw_series_of(
            as_tensor(given)[None] if is_one else given, None, self.data_format, name
        ).x
        if mask.shape[1] == 1:  # which marks its steps in all channels
            mask = mask.repeat(n_channels, 1)
        return mask.repeat(n, 0) if is_one else mask


def _whole(recording: Recording, table: TableLayout) -> tuple[RawSeries, torch.Tensor | None]:
    """Return a recording's series as samples, with their labels."""
    firsts, labels, mask = recording.firsts, recording.labels, recording.mask
    lengths = recording.lengths(firsts)
    if labels is not None:
        if table.window_label == "per_step":
            labels = pad_steps(labels[None], lengths)[:, 0]
        else:
            labels, _ = label_of(recording, firsts, lengths, table.window_label)
        labels = labels if labels.dtype.kind == "f" else labels.astype(np.int64)
    raw = RawSeries(
        pad_steps(recording.values, lengths),
        lengths=lengths if lengths.min() < lengths.max() else None,
        mask=None
        if mask is None
        else pad_steps(mask[None], lengths).repeat(len(recording.values), 1),
        names=recording.names,
    )
    return raw, None if labels is None else torch.from_numpy(labels)


def _end_to_end(raw: RawSeries, y: torch.Tensor | None, missing: str) -> Recording:
    """Lay samples end to end, to cut them into windows."""
    batch = completed(raw, missing)
    valid = (
        torch.ones_like(batch.x[:, 0], dtype=torch.bool)
        if batch.valid is None
        else batch.valid[:, 0]
    )
    lengths = valid.sum(1).numpy()
    values, mask = (
        s if s is None else s.transpose(0, 1)[:, valid].numpy() for s in (batch.x, batch.mask)
    )
    labels, firsts = None if y is None else y.numpy().repeat(lengths), lengths.cumsum() - lengths
    return Recording(values, firsts, firsts, labels, mask, raw.names)  # type: ignore[arg-type]
