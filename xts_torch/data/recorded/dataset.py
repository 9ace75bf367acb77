"""A dataset of users' own series, held in memory."""

from collections.abc import Iterator, Sequence
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from xts_torch.data.base import TSDataset
from xts_torch.data.recorded.formats import read_file
from xts_torch.data.recorded.layout import Column, TableLayout, WindowLabel
from xts_torch.data.recorded.loading import Loading
from xts_torch.data.recorded.raw import RawSeries, raw_series_of
from xts_torch.data.recorded.source import Missing, RecordedSource
from xts_torch.data.recorded.tables import with_named_index
from xts_torch.data.samples import Pair, Sample, SampleList
from xts_torch.support.errors import DefinitionError, located
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.names import Names
from xts_torch.support.schema import Positive, parse
from xts_torch.support.tensors import TensorLike
from xts_torch.support.validity import collect_warnings

if TYPE_CHECKING:
    import pandas as pd


class RecordedTSDataset(TSDataset[Any]):
    """Recorded series with labels or real targets. It indexes like `SyntheticTSDataset`.

    Samples are `(x, y)`, or `(x, y, mask)`. Series of unequal length are padded with zeros, and
    samples are then dicts with `x`, `y`, `length` and any `mask`.

    Args:
        X: `(N, C, T)`, `(N, T)`, or a list of series `(C, T)` or `(T,)` of any lengths.
        y: Labels of any kind, which become positions in `classes`. Real targets stay floats.
            A forecast's targets are `(N, horizons)`, and labels for each step are `(N, T)`. With
            None the samples have no `y`.
        mask: Where the features are, if that is known; given like `X`. A mask without channels
            marks its steps in all of them, and one of shape `(T,)` serves all samples.
        lengths: Each series' own number of steps, if `X` is padded already.
        classes: By default the sorted labels. Give a test set those of the training set, and `[]`
            to take whole numbers as targets.
        data_format: `channels_last` if the series are, and are to be, `(T, C)`.
        normalization: Per series and channel: `zscore`, `minmax` or `none`.
        missing: What NaN is: an `error`, filled by linear `interpolate`, or `zero`.
        channel_names: A name for each channel, for tables, plots and reports.
        sampling_rate: The steps in a second, so that plots show time.
        frequency_mask: Where the features are in the spectrum, for `domain="frequency"`. It is
            given like `mask`, with T // 2 + 1 bins in place of the steps.

    Attributes:
        classes: The labels. A sample's `y` is a position in this list, which is empty for real
            targets.
        channel_names: The channels' names, or None.
        sampling_rate: In Hz, or None.
        n_dropped: How many windows were left out because their label changes.

    Examples:
        >>> data = RecordedTSDataset([[1, 2, 3], [4, 5]], ["walk", "run"])
        >>> data.classes, data["y"].tolist(), data[1]["x"], data["length"].tolist()
        (['run', 'walk'], [1, 0], tensor([[4., 5., 0.]]), [3, 2])
    """

    def __init__(
        self,
        X: TensorLike | Sequence[TensorLike] | RecordedSource,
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
        if not isinstance(X, RecordedSource):
            loading = Loading(
                mask,
                lengths,
                classes,
                data_format,
                normalization,
                missing,
                channel_names,
                sampling_rate,
                frequency_mask,
            )
            X = loading.source(raw_series_of(X, y, data_format), TableLayout())
        self.source, self.n_dropped = X, X.n_dropped
        self.layout, self.fields = X.layout, X.fields
        self.classes, self.sampling_rate = list(X.names.classes), X.names.sampling_rate
        self.channel_names = list(X.names.channels) or None

    @classmethod
    def from_frame(
        cls,
        frame: "pd.DataFrame",
        *,
        label: Column | None = None,
        id: Column | Sequence[Column] | None = None,
        time: Column | None = None,
        channels: Column | Sequence[Column] | None = None,
        window: int | None = None,
        stride: int | None = None,
        window_label: WindowLabel = "uniform",
        horizon: int | None = None,
        **same: Any,
    ) -> "RecordedTSDataset":
        """Read series from a pandas table.

        Without `channels`, each row is one series: `label` and `id` are set aside, and the other
        columns are its steps. With `channels`, each row is one step. A column is given by its name,
        or by its position, where -1 is the last.

        Args:
            label: The column of the labels or targets. Without it, samples have no `y`.
            id: The column or columns that name each row's series. Series stand in the order in
                which they first appear. With `channels` and without `id`, the table is one series.
            time: The column of numbers or dates by which a series' rows are sorted. Dates also give
                the `sampling_rate`.
            channels: The columns that hold the values, when each row is one step.
            window: Cut each series into samples of so many steps. None crosses from one series to
                the next, or over a gap in `time` of more than 1.5 usual steps.
            stride: The steps from one window's start to the next; by default `window`.
            window_label: What to do if the label changes within a window. `uniform` drops the
                window and counts it in `n_dropped`. `majority` takes the commonest label, `max`
                the largest, and `per_step` keeps them all.
            horizon: Make a forecasting task: a window's `y` is the next so many values of `label`.
            mask: A column of 0 and 1 that marks steps in all channels; or masks shaped like the
                samples.
            **same: The keywords of the constructor.

        Examples:
            >>> import pandas as pd
            >>> log = pd.DataFrame({"x": range(6), "z": 0.5, "doing": ["sit"] * 3 + ["run"] * 3})
            >>> data = RecordedTSDataset.from_frame(log, channels=[0, 1], label="doing", window=2)
            >>> data["X"].shape, data.classes, data.n_dropped
            (torch.Size([2, 2, 2]), ['run', 'sit'], 1)
        """
        stated = {k: v for k, v in locals().items() if k in TableLayout.model_fields}
        if not hasattr(frame, "iloc") or frame.ndim != 2:
            raise TypeError(f"frame: expected a pandas DataFrame, got {type(frame).__name__}")
        table, loading = _parse(stated | same, file_keys=False)
        frame = with_named_index(frame, table)
        with collect_warnings():
            return cls(loading.source((frame, table.placed(list(frame))), table), None)

    @classmethod
    def from_file(
        cls, path: str | Path, *, header: bool | None = None, skip_rows: int = 0, **same: Any
    ) -> "RecordedTSDataset":
        """Read recorded series from a file.

        A table takes the keywords of `from_frame`. Without any, it is read as the UCR archive's
        are: each row is a label and then a series.

        Args:
            path: A table (`.csv`, `.tsv`, `.txt`, `.parquet`), a `.ts` file, or an `.npz` with `X`
                and `y`. Parquet needs the package pyarrow.
            header: Whether a table's first row names its columns. By default that is guessed.
            skip_rows: How many lines to pass over first, such as a title.
            label: The column of the labels or targets. With one series a row, the default is the
                column called `label`, `class`, `target` or `y`, and otherwise the first.
            **same: The keywords of `from_frame`.
        """
        table, loading = _parse({"header": header, "skip_rows": skip_rows} | same, file_keys=True)
        with collect_warnings(), located(file=path):
            read = read_file(Path(path), table, loading.data_format)
            return cls(
                loading.source(_labelled(read) if isinstance(read, RawSeries) else read, table),
                None,
            )

    @property
    def n_channels(self) -> int:
        """C."""
        return self.source.shape[0]

    @property
    def n_timesteps(self) -> int:
        """T, the longest series' length."""
        return self.source.shape[1]

    def __len__(self) -> int:
        return len(self.source)

    def __contains__(self, key: object) -> bool:
        """Tell whether `ds[key]` is a column."""
        return isinstance(key, str) and (key in ("X", "length") or key in self.fields)

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, index: str | Indices) -> Any:
        if isinstance(index, str):
            if index not in self:
                raise KeyError(f"unknown column {index!r}; this set has {', '.join(self._keys)}")
            if index == "length":
                return self.source.lengths.clone()
            return self._read([index.lower()], slice(None))[index.lower()]
        sample = self._read(self._keys, index)
        if sample.keys() & {"length", "frequency_mask"} or "y" not in sample:
            return sample
        x, y = sample["x"], sample["y"]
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
        fewer series than sets, each series is cut into consecutive blocks, and a window that would
        cross from one block to the next is left out. A random split of overlapping windows would
        put the same points in training and test.

        Args:
            **shares: The share of each set, by name. By default `train=0.6, val=0.2, test=0.2`.

        Returns:
            The datasets, by name. They all have the same `classes`.
        """
        shares = shares or {"train": 0.6, "val": 0.2, "test": 0.2}
        self.source.names = Names.of(self)  # the user may have set them since
        parts = self.source.split([parse(Positive, share, name) for name, share in shares.items()])
        found = {name: type(self)(part, None) for name, part in zip(shares, parts, strict=True)}
        for name in (name for name, part in found.items() if not len(part)):
            raise DefinitionError("this share is too small to hold a sample; raise it", (name,))
        return found

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        return self.source.columns(names, rows)

    def describe(self) -> dict[str, Any]:
        identity = {"classes": list(self.classes), "sha256": self.source.sha256()}
        return {"type": "RecordedTSDataset", "n_samples": len(self), **identity}

    def __repr__(self) -> str:
        kind = f"classes={self.classes}" if self.classes else "real targets"
        steps = f"{'up to ' * ('length' in self._keys)}{self.n_timesteps} steps"
        size = f"{len(self):,} samples of {self.n_channels} channel(s) x {steps}"
        return f"RecordedTSDataset({size}, {kind})"

    def _marked(self, name: str, index: Indices) -> Tensor:
        if name not in self._keys:
            raise ValueError(f"this RecordedTSDataset has no {name}")
        return self._read([name], index)[name]

    @property
    def _keys(self) -> list[str]:
        return [
            k
            for k in ("x", "y", "mask", "decoy_mask", "frequency_mask", "length")
            if k in self.fields
        ]

    def _read(self, names: Sequence[str], index: Indices) -> dict[str, Tensor]:
        """Return copies in the user's layout, so that editing a sample leaves the data as it is."""
        rows = torch.from_numpy(resolve_indices(index, len(self)))
        found, layout = self.source.columns(names, rows.view(-1)), self.layout
        turned = {k: layout.from_standard(v) if v.ndim == 3 else v for k, v in found.items()}
        return {name: turned[name].view(rows.shape + turned[name].shape[1:]) for name in names}


def _parse(keywords: dict[str, Any], file_keys: bool) -> tuple[TableLayout, Loading]:
    """Sort keywords into those that state a table's layout, and the constructor's."""
    if "columns" in keywords and keywords.get("channels") is None:
        keywords["channels"] = keywords.pop("columns")
    own = TableLayout.model_fields.keys() - (() if file_keys else ("header", "skip_rows"))
    own -= set() if isinstance(keywords.get("mask"), str | int) else {"mask"}
    for name in keywords.keys() - own - {field.name for field in fields(Loading)}:
        raise TypeError(f"unexpected keyword argument {name!r}")
    table = TableLayout.parse({k: v for k, v in keywords.items() if k in own})
    return table, Loading(**{k: v for k, v in keywords.items() if k not in own})


def _labelled(raw: RawSeries) -> RawSeries:
    if raw.labels is None:
        raise DefinitionError("there are no labels; such series can still serve in recordings()")
    return raw
