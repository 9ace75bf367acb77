"""Training data in which some parts say nothing of the class."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Dataset

from xts_torch.core.batch import Layout
from xts_torch.core.errors import located
from xts_torch.core.tensors import as_float, as_tensor
from xts_torch.data.base import SampleList
from xts_torch.data.reading import (
    as_dataset,
    fetch,
    is_ours,
    is_unchanged,
    layout_of,
    names_of,
    require_dataset,
    underlying,
)
from xts_torch.parts.base import Part, Swap, as_parts
from xts_torch.parts.series import Series

# The other methods of our datasets would give series that are not shuffled.
_SHARED_METHODS = ("set_epoch", "masks", "decoy_masks")


class Shuffled(Dataset[Any]):
    """A dataset whose samples take each part from a random series, anew at each read.

    The parts then say nothing about the class, so a model has no reason to learn them. The series
    may be of any class, since other classes alone would teach the reversed shortcut. It is drawn
    with torch's generator, so `torch.manual_seed` repeats it, and a DataLoader's workers draw
    differently. A DataLoader gets each batch made at once, on the dataset's device.

    Args:
        dataset: Any dataset that `compare` takes. Labels, masks and attributes stay its own.
        *parts: `Region`s, members of `xts_torch.parts`, or functions `(x, other) -> x`.
        donors: The series that give the parts: a dataset or an array. They need no labels. By
            default they are the dataset's own.
        data_format: `channels_last` for samples `(T, C)`. Our datasets bring their own.

    Examples:
        >>> from torch.utils.data import TensorDataset
        >>> from xts_torch import parts
        >>> series = TensorDataset(torch.randn(8, 1, 50), torch.arange(8) % 2)
        >>> x, y = Shuffled(series, parts.Level())[0]
        >>> torch.allclose(x.diff(), series[0][0].diff(), atol=1e-5)
        True
    """

    def __init__(
        self, dataset: Any, *parts: Part | Swap, donors: Any = None, data_format: str | None = None
    ) -> None:
        require_dataset(dataset)
        self.dataset = dataset
        self.parts = as_parts(parts, "Shuffled")
        self.layout = layout_of(dataset, data_format)
        self._names = names_of(dataset)
        with located("donors"):
            self.donors = None if donors is None else as_dataset(donors)
        # What cannot work is refused now, and not in a worker.
        with torch.random.fork_rng(devices=[]):
            first = self._series(fetch(dataset, [0]), self.layout)
            self.layout.require_plausible(first.n_channels, first.n_steps)
            for part in self.parts:
                part.require_fit(first)
            self.__getitems__([0])

    def __len__(self) -> int:
        return len(self.dataset)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("dataset", "splits"):
            raise AttributeError(name)
        value = getattr(self.dataset, name)
        if callable(value) and is_ours(self.dataset) and name not in _SHARED_METHODS:
            raise AttributeError(f"Shuffled has no {name}; its .dataset has the plain series")
        return value

    def to(self, device: str | torch.device) -> "Shuffled":
        """Return the same on another device, if the dataset has a `to` of its own."""
        moved = self.dataset.to(device)
        return Shuffled(
            moved, *self.parts, donors=self.donors, data_format=self.layout.stated_format
        )

    def __getitem__(self, index: int) -> Any:
        return self.__getitems__([operator.index(index)])[0]

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Any]:
        samples = fetch(self.dataset, indices)
        series = plain = self._series(samples, self.layout)
        donors = self.dataset if self.donors is None else self.donors
        for part in self.parts:
            rows = torch.randint(len(donors), (len(series),), device="cpu")
            given = self._given(donors, rows).to(series.x.device)
            if given.n_channels != series.n_channels:
                raise ValueError(
                    f"donors: expected {series.n_channels} channel(s), got {given.n_channels}"
                )
            series = part.shuffle(series, given.holding(given.x.to(series.x.dtype)))
        is_resized = (
            series.lengths is not plain.lengths and (series.own_lengths != plain.own_lengths).any()
        )
        if is_resized and not _length_key(samples[0]):
            raise ValueError(
                "these samples cannot take another length. Pad them, and make each a dict with "
                "'x', 'y' and its 'length', as a RecordedTSDataset of unequal series does"
            )
        return _with_series(samples, series.resized(plain.n_steps), self.layout)

    def _series(self, samples: Sequence[Any], layout: Layout) -> Series:
        """Return the series of some samples. If they differ in T, they are padded."""
        if isinstance(samples, SampleList):
            return Series(_standard(samples.batch.x, layout), None, self._names)
        each = [as_tensor(one["x"] if isinstance(one, Mapping) else one[0]) for one in samples]
        if len({x.shape for x in each}) > 1:
            return Series.join([self._series([one], layout) for one in samples])
        x = _standard(torch.stack(each), layout)
        key = _length_key(samples[0])
        if key is None:
            return Series(x, None, self._names)
        lengths = torch.tensor([int(one[key]) for one in samples], device=x.device)
        return Series(x, lengths, self._names)

    def _given(self, donors: Any, rows: Tensor) -> Series:
        """Read those donors, a batch at a time, with their channels in the dataset's order."""
        if isinstance(donors, ConcatDataset):
            ends = torch.tensor(donors.cumulative_sizes, device="cpu")
            owners = torch.bucketize(rows, ends, right=True)
            batches = [
                self._given(one, rows[owners == k] - (ends[k] - len(one)))  # type: ignore[arg-type]
                for k, one in enumerate(donors.datasets)
                if (owners == k).any()
            ]
            joined = Series.join([batch.to(batches[0].x.device) for batch in batches])
            return joined[owners.argsort(stable=True).argsort()]
        if is_unchanged(donors):  # which spares making the masks
            whole, places = underlying(donors, rows.tolist())
            columns = whole.columns(sorted(whole.fields & {"x", "length"}), places)
            series = Series(columns["x"], columns.get("length"), self._names)
        else:
            layout = layout_of(donors, None)
            layout = layout if layout.declared or is_ours(donors) else self.layout
            series = self._series(fetch(donors, rows.tolist()), layout)
        if donors is self.dataset:
            return series
        order = self._names.channel_order(names_of(donors), "donors")
        return series if order is None else series.holding(series.x[:, order])


def _standard(x: Tensor, layout: Layout) -> Tensor:
    return Layout.of(x, layout.data_format, "x").to_standard(as_float(x))


def _length_key(sample: Any) -> str | None:
    keys = ("length", "lengths") if isinstance(sample, Mapping) else ()
    return next((key for key in keys if key in sample), None)


def _with_series(samples: Sequence[Any], series: Series, layout: Layout) -> Sequence[Any]:
    """Return the samples with other series, each in the form that it had."""
    first = samples.batch.x[0] if isinstance(samples, SampleList) else samples[0]
    if not isinstance(first, Tensor):
        first = first["x"] if isinstance(first, Mapping) else first[0]
    layout = Layout(layout.channels_last, flat=as_tensor(first).ndim == 1)
    if isinstance(samples, SampleList):
        return SampleList(samples.batch._replace(x=layout.from_standard(series.x)))
    changed: list[Any] = []
    key = _length_key(samples[0])
    lengths = series.own_lengths.tolist()
    time = 0 if layout.channels_last or layout.flat else 1
    for sample, x, length in zip(samples, layout.from_standard(series.x), lengths, strict=True):
        if key:
            own = sample[key]
            declared = torch.full_like(own, length) if isinstance(own, Tensor) else length
            changed.append({**sample, "x": x, key: declared})
        elif isinstance(sample, Mapping):
            changed.append({**sample, "x": x.narrow(time, 0, length)})
        else:
            changed.append(
                getattr(sample, "_make", tuple)([x.narrow(time, 0, length), *sample[1:]])
            )
    return changed
