"""A dataset of users' own series, held in memory."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from xts_torch.core.batch import MASKS, Layout
from xts_torch.core.errors import DefinitionError, choose, collect_warnings, located
from xts_torch.core.names import Names
from xts_torch.core.schema import Positive, parse
from xts_torch.core.tensors import Indices, TensorLike, resolve_indices
from xts_torch.data.base import Pair, Sample, SampleList, TSDataset, normalize
from xts_torch.data.cells import ClassList, encode, with_labels
from xts_torch.data.files import marks_of, padded_steps, read_file, recording_of, with_mask
from xts_torch.data.frames import read_frame
from xts_torch.data.layout import Column, TableLayout, WindowLabel, cut_windows
from xts_torch.data.recording import Recording, complete_series, content_hash, divide, end_to_end

Missing = Literal["error", "interpolate", "zero"]

_NORMALIZATIONS = ("zscore", "minmax", "none")
_KEYS = ("x", "y", *MASKS, "frequency_mask", "length")  # of a sample, in their order


class RecordedTSDataset(TSDataset[Any]):
    """Recorded series with labels or real targets. It indexes like `SyntheticTSDataset`.

    Samples are `(x, y)`, or `(x, y, mask)`. Series of unequal length are padded with zeros, and
    samples are then dicts with `x`, `y`, `length` and any `mask`.

    Args:
        X: `(N, C, T)`, `(N, T)`, or a list of series `(C, T)` or `(T,)` of any lengths.
        y: Labels of any kind, which become positions in `classes`. Real targets stay floats.
            A forecast's targets are `(N, horizons)`, and labels for each step are `(N, T)`. A step
            without a label has NaN, or -1 or -100 among classes that count from 0. With None the
            samples have no `y`.
        mask: Where the features are, if that is known; given like `X`. A mask without channels
            marks its steps in all of them, and one of shape `(T,)` serves all samples.
        lengths: Each series' own number of steps, if `X` is padded already.
        classes: By default the sorted labels. For anomalies, list them from normal to anomalous;
            otherwise the rarer is the anomaly. `[]` takes whole numbers as targets.
        data_format: `channels_last` if the series are, and are to be, `(T, C)`.
        normalization: Per series and channel: `zscore`, `minmax` or `none`.
        missing: What NaN is: an `error`, `zero`, or filled by linear `interpolate`. That reads
            only the sample's own values.
        channel_names: A name for each channel, for tables, plots and reports.
        sampling_rate: The steps in a second, so that plots show time.
        frequency_mask: Where the features are in the spectrum, for `domain="frequency"`. It is
            given like `mask`, with T // 2 + 1 bins in place of the steps.

    Attributes:
        classes: The labels. A sample's `y` is a position in this list, which is empty for real
            targets.
        channel_names: The channels' names, or None.
        sampling_rate: In Hz, or None.
        n_channels: C. `n_timesteps` is T, the longest series' length.
        n_dropped: How many windows were lost to gaps, to changing labels or to missing values.

    Examples:
        >>> data = RecordedTSDataset([[1, 2, 3], [4, 5]], ["walk", "run"])
        >>> data.classes, data["y"].tolist(), data[1]["x"], data["length"].tolist()
        (['run', 'walk'], [1, 0], tensor([[4., 5., 0.]]), [3, 2])
    """

    keeps_precision = True

    def __init__(
        self,
        X: TensorLike | Sequence[TensorLike] | Recording,
        y: Any,
        *,
        mask: TensorLike | Sequence[TensorLike] | None = None,
        lengths: TensorLike | None = None,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
        frequency_mask: TensorLike | None = None,
    ) -> None:
        with located("normalization"):
            self.normalization = choose("normalization", normalization, _NORMALIZATIONS)
        self.layout = Layout.named(data_format)
        self.cutting = TableLayout()
        if isinstance(X, Recording):
            recording = X
            n_steps = int(X.lengths.max())
        else:
            recording = with_labels(recording_of(X, data_format, lengths), y, classes)
            n_steps = (
                int(recording.lengths.max()) if lengths is None else padded_steps(X, data_format)
            )
        complete_series(recording, _treatment(missing), "sample {}".format)
        recording = with_mask(recording, mask, data_format, "mask", n_steps)
        if frequency_mask is not None:
            shape = len(recording), len(recording.values), n_steps // 2 + 1
            marks = marks_of(frequency_mask, data_format, "frequency_mask", shape)
            recording = recording.changed(
                by_sample={**recording.by_sample, "frequency_mask": marks}
            )
        names = recording.names.replaced(len(recording.values), None, channel_names, sampling_rate)
        self._hold(recording.changed(names=names), None if lengths is None else n_steps)

    def _hold(self, recording: Recording, padded_to: int | None = None) -> None:
        """Take `recording` as the samples. They have a `length` if they are padded."""
        self.recording = recording
        self.n_dropped = recording.n_dropped
        names = recording.names
        self.n_channels = len(recording.values)
        self.n_timesteps = padded_to or int(recording.lengths.max())
        self.fields = frozenset(["x", *recording.by_step, *recording.by_sample])
        if padded_to or recording.lengths.min() < self.n_timesteps:
            self.fields |= {"length"}
        self.classes: list[Any] = ClassList(names.classes)
        self.classes.ranks = self.class_ranks = names.ranks
        self.channel_names = list(names.channels) or None
        self.sampling_rate = names.sampling_rate

    def _holding(self, recording: Recording, padded_to: int | None = None) -> "RecordedTSDataset":
        other = copy.copy(self)
        other._hold(recording, padded_to)
        return other

    @classmethod
    def from_frame(
        cls,
        frame: pd.DataFrame,
        *,
        label: Column | None = None,
        id: Column | Sequence[Column] | None = None,
        time: Column | Sequence[Column] | None = None,
        channels: Column | Sequence[Column] | None = None,
        window: int | None = None,
        stride: int | None = None,
        window_label: WindowLabel | None = None,
        horizon: int | None = None,
        max_gap: float | str | None = None,
        mask: Column | TensorLike | None = None,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
        frequency_mask: TensorLike | None = None,
    ) -> "RecordedTSDataset":
        """Read series from a pandas table.

        Without `channels`, each row is one series: `label` and `id` are set aside, and the other
        columns are its steps. With `channels`, each row is one step. A column is given by its name,
        or by its position, where -1 is the last. The class describes `classes` and the keywords
        after it.

        Args:
            label: The column of the labels or targets. Without it, samples have no `y`.
            id: The column or columns that name each row's series. Series stand in the order in
                which they first appear. With `channels` and without `id`, the table is one series.
            time: The column of numbers or dates by which a series' rows are sorted. Dates also give
                the `sampling_rate`. By default it is the index, if that holds dates. Several
                columns may hold a date and a time, or be named year, month, day, hour and so on.
            channels: The columns that hold the values, when each row is one step.
            window: Cut each series into samples of so many steps. None crosses from one series to
                the next, or over a gap in `time`.
            stride: The steps from one window's start to the next; by default `window`.
            window_label: What to do if the label changes within a window. `uniform` drops the
                window and counts it in `n_dropped`. `majority` takes the commonest label, `last`
                that of the last step, and `max` the largest number or the rarest name. `per_step`
                keeps them all. The default is `uniform` for classes, and `last` for real targets.
            max_gap: The longest step in `time` that is no gap: a number, or for dates seconds or a
                span such as `"5min"`. By default a gap is where steps are missing.
            horizon: Make a forecasting task: a window's `y` is the next so many values of `label`.
            mask: A column of 0 and 1 that marks steps in all channels; or masks shaped like the
                samples.

        Examples:
            >>> import pandas as pd
            >>> log = pd.DataFrame({"x": range(6), "z": 0.5, "doing": ["sit"] * 3 + ["run"] * 3})
            >>> data = RecordedTSDataset.from_frame(log, channels=[0, 1], label="doing", window=2)
            >>> data["X"].shape, data.classes, data.n_dropped
            (torch.Size([2, 2, 2]), ['run', 'sit'], 1)
        """
        layout, same = _parse(locals())
        if not hasattr(frame, "iloc") or frame.ndim != 2:
            raise TypeError(f"frame: expected a pandas DataFrame, got {type(frame).__name__}")
        with collect_warnings():
            recording = read_frame(frame, layout, classes, same["missing"])
            return cls._cut(recording, layout, same)

    @classmethod
    def from_file(
        cls,
        path: str | Path,
        *,
        label: Column | None = None,
        id: Column | Sequence[Column] | None = None,
        time: Column | Sequence[Column] | None = None,
        channels: Column | Sequence[Column] | None = None,
        window: int | None = None,
        stride: int | None = None,
        window_label: WindowLabel | None = None,
        horizon: int | None = None,
        max_gap: float | str | None = None,
        mask: Column | TensorLike | None = None,
        header: bool | None = None,
        skip_rows: int = 0,
        classes: Sequence[Any] | None = None,
        data_format: str | None = None,
        normalization: str = "none",
        missing: Missing = "error",
        channel_names: Sequence[str] | None = None,
        sampling_rate: float | None = None,
        frequency_mask: TensorLike | None = None,
    ) -> "RecordedTSDataset":
        """Read recorded series from a file.

        A table takes the keywords of `from_frame`. Without any, it must plainly have one series a
        row: a label and then the steps as in the UCR archive, or a label beside numbered columns.

        Args:
            path: A table (`.csv`, `.tsv`, `.txt`, `.xlsx`, `.parquet`), a `.ts` file, or an
                `.npz` with `X` and `y`. Excel needs the package openpyxl, and Parquet pyarrow.
            header: Whether a table's first row names its columns. By default the rows tell.
            skip_rows: How many lines to pass over first. A title needs none.
            label: The column of the labels or targets. With one series a row, the default is the
                column called `label`, `class`, `target` or `y`, and otherwise the first.
        """
        layout, same = _parse(locals())
        with collect_warnings(), located(file=path):
            options = (classes, same["missing"], data_format)
            recording, padded_to = read_file(Path(path), layout, *options)
            data = cls._cut(recording, layout, same)
        return data._holding(data.recording, padded_to) if padded_to and not layout.window else data

    @classmethod
    def _cut(
        cls, recording: Recording, layout: TableLayout, same: dict[str, Any]
    ) -> "RecordedTSDataset":
        """Return whole series or their windows, under the constructor's keywords."""
        data = cls(recording, None, **same)
        if layout.window:
            data._hold(cut_windows(data.recording, layout))
            data.cutting = layout
        return data

    def __len__(self) -> int:
        return len(self.recording)

    def __contains__(self, key: object) -> bool:
        """Tell whether `ds[key]` is a column."""
        return isinstance(key, str) and (key in ("X", "length") or key in self.fields)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: str | Indices) -> Any:
        if isinstance(index, str):
            if index not in self:
                raise KeyError(f"unknown column {index!r}; this set has {', '.join(self._keys)}")
            return self._read([index.lower()], slice(None))[index.lower()]
        sample = self._read(self._keys, index)
        if sample.keys() & {"length", "frequency_mask"} or "y" not in sample:
            return sample
        x = sample["x"]
        y = sample["y"]
        return Sample(x, y, sample["mask"]) if "mask" in sample else Pair(x, y)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        batch = self[list(indices)]
        if not isinstance(batch, dict):
            return SampleList(batch)
        return [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]

    def masks(self, index: Indices) -> Tensor:
        """Read the masks alone."""
        return self._marked("mask", index)

    def decoy_masks(self, index: Indices) -> Tensor:
        """Read the decoys' masks, which a file from `xts generate` may hold."""
        return self._marked("decoy_mask", index)

    def splits(self, **shares: float) -> dict[str, "RecordedTSDataset"]:
        """Divide the data into sets that share no point.

        Whole series are dealt out, so that each set gets its share of every class. If there are
        too few series for that, they are cut into consecutive blocks, and a window that would
        cross from one block to the next is left out. A random split of overlapping windows would
        put the same points in training and test.

        Args:
            **shares: The share of each set, by name. By default `train=0.6, val=0.2, test=0.2`.

        Returns:
            The datasets, by name. They all have the same `classes`.
        """
        shares = shares or {"train": 0.6, "val": 0.2, "test": 0.2}
        sizes = [parse(Positive, share, name) for name, share in shares.items()]
        named = self.recording.changed(names=Names.of(self))  # the user may have set them since
        parts = dict(zip(shares, divide(named, sizes, bool(self.cutting.window)), strict=True))
        if empty := [name for name, part in parts.items() if not len(part)]:
            raise DefinitionError("this share is too small to hold a sample; raise it", (empty[0],))
        is_padded = "length" in self.fields and len(self) >= len(sizes)
        return {
            k: self._holding(v, self.n_timesteps if is_padded else None) for k, v in parts.items()
        }

    def apart(self) -> Recording:
        """Internal: return as many samples as share no point, end to end."""
        part = self.recording[self.recording.rows_apart()]
        x = self._column(part, "precise").numpy()
        return Recording.of(end_to_end(x, part.lengths), np.array(part.lengths, np.int64))

    def padded_to(self, n_steps: int) -> "RecordedTSDataset":
        """Internal: return the same samples with their `length`, at `n_steps`."""
        return self._holding(self.recording, n_steps)

    def with_channels_of(self, other: "RecordedTSDataset", whose: str) -> "RecordedTSDataset":
        """Internal: return the same samples with their channels in the order of another's names."""
        if (order := Names.of(other).channel_order(Names.of(self), whose)) is None:
            return self
        own = self.recording

        def reordered(columns: Any, axis: int) -> dict[str, Any]:
            return {
                name: v.take(order, axis) if v.ndim > axis + 1 and v.shape[axis] > 1 else v
                for name, v in columns.items()
            }

        changed = own.changed(
            values=own.values[order],
            by_step=reordered(own.by_step, 0),
            by_sample=reordered(own.by_sample, 1),
            names=dataclasses.replace(own.names, channels=other.channel_names or ()),
        )
        return self._holding(changed, self.n_timesteps if "length" in self.fields else None)

    def with_classes(self, classes: Sequence[Any]) -> "RecordedTSDataset":
        """Internal: return the same samples, with `y` as positions among other classes."""
        if not self.classes or list(classes) == self.classes:
            return self
        recording = self.recording
        own = np.array(self.classes, object)
        places, names = encode(np.arange(len(own)), own, classes, lambda _: "test")
        by_step, by_sample = (
            {k: np.where(v < 0, v, places[v]) if k == "y" else v for k, v in columns.items()}
            for columns in (recording.by_step, recording.by_sample)
        )
        names = dataclasses.replace(recording.names, classes=names.classes, ranks=names.ranks)
        changed = recording.changed(by_step=by_step, by_sample=by_sample, names=names)
        return self._holding(changed, self.n_timesteps if "length" in self.fields else None)

    def windows(self, rows: Any) -> Recording | None:
        return self.recording[rows] if self.cutting.window else None

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        part = self.recording[rows.numpy() if isinstance(rows, Tensor) else rows]
        return {name: self._column(part, name) for name in names}

    def _column(self, part: Recording, name: str) -> Tensor:
        """Read one field. `precise` is `x` in the precision that the user gave."""
        if name in ("x", "precise"):
            x = self._normalized(part.series(self.n_timesteps), part)
            return x.float() if name == "x" else x
        if name in MASKS:
            marks = part.cut(part.by_step[name], self.n_timesteps)
            return marks.expand(-1, self.n_channels, -1).contiguous()
        if name == "length" or name in part.by_sample:
            column = torch.tensor(part.by_sample.get(name, part.lengths), device="cpu")
        elif part.horizon:
            column = part.targets()
        else:
            column = part.cut(part.by_step[name], self.n_timesteps)
        return column if column.is_floating_point() or name == "frequency_mask" else column.long()

    def _normalized(self, x: Tensor, part: Recording) -> Tensor:
        if self.normalization == "none":
            return x
        for length in np.unique(part.lengths):
            series = x[(rows := part.lengths == length), :, :length]
            # By a power of two, which is exact, so that the squares of tiny units do not vanish.
            tiny = series.abs().amax(-1, keepdim=True) < 1e-6
            normalize(self.normalization, series.mul_(torch.where(tiny, 2.0**60, 1.0)), epsilon=0)
            x[rows, :, :length] = series
        return x

    def describe(self) -> dict[str, Any]:
        identity = {"classes": list(self.classes), "sha256": self.sha256()}
        return {"type": "RecordedTSDataset", "n_samples": len(self), **identity}

    def sha256(self) -> str:
        """Internal: return a hash of the samples. Its form is stored in result folders."""
        recording = self.recording
        cutting = self.cutting
        if cutting.window:
            x = recording.values.astype(np.float32)
            starts = recording.starts.astype(np.int64)
            arrays = {"x": x, "length": starts, **recording.by_step}
            rule = cutting.window_label or "uniform"
            how = repr((cutting.window, cutting.horizon, rule, self.normalization))
            return content_hash({k: torch.from_numpy(v) for k, v in arrays.items()}, how)
        columns = self.columns(self._keys, slice(None))
        # Normalised in float32 where that is right, as the first release did.
        narrow = self._normalized(recording.series(self.n_timesteps).float(), recording)
        return content_hash(
            columns | ({"x": narrow} if narrow.allclose(columns["x"], atol=1e-3) else {})
        )

    def __repr__(self) -> str:
        kind = f"classes={self.classes}" if self.classes else "real targets"
        steps = f"{'up to ' if 'length' in self.fields else ''}{self.n_timesteps} steps"
        facts = [f"{len(self):,} samples of {self.n_channels} channel(s) x {steps}"]
        facts.append(kind if "y" in self.fields else "no labels")
        if self.n_dropped:
            facts.append(f"n_dropped={self.n_dropped}")
        return f"RecordedTSDataset({', '.join(facts)})"

    def _marked(self, name: str, index: Indices) -> Tensor:
        if name not in self._keys:
            raise ValueError(f"this RecordedTSDataset has no {name}")
        return self._read([name], index)[name]

    @property
    def _keys(self) -> list[str]:
        return [key for key in _KEYS if key in self.fields]

    def _read(self, names: Sequence[str], index: Indices) -> dict[str, Tensor]:
        """Return copies in the user's layout, so that editing a sample leaves the data as it is."""
        rows = torch.from_numpy(resolve_indices(index, len(self)))
        found = self.columns(names, rows.view(-1))
        layout = self.layout
        turned = {k: layout.from_standard(v) if v.ndim == 3 else v for k, v in found.items()}
        return {name: turned[name].view(rows.shape + turned[name].shape[1:]) for name in names}


def _treatment(missing: str) -> str:
    with located("missing"):
        return choose("treatment", missing, get_args(Missing))


def _parse(arguments: dict[str, Any]) -> tuple[TableLayout, dict[str, Any]]:
    """Sort a reader's keywords into those that state a table's layout, and the constructor's."""
    keywords = {k: v for k, v in arguments.items() if k not in ("cls", "frame", "path")}
    own = set(TableLayout.model_fields)
    if not isinstance(keywords.get("mask"), str | int):  # it is no column, but the masks themselves
        own.remove("mask")
    same = {k: v for k, v in keywords.items() if k not in own}
    layout = TableLayout.parse({k: v for k, v in keywords.items() if k in own})
    return layout, same | {"missing": _treatment(same["missing"])}
