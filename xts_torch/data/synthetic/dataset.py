"""The dataset that makes its samples when they are asked for."""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import Dataset, get_worker_info

from xts_torch.data.samples import Components, Pair, Sample, SampleList
from xts_torch.data.synthetic.config import read_definition
from xts_torch.data.synthetic.definition import Definition, SampleCount
from xts_torch.data.synthetic.draft import DefinitionBuilder
from xts_torch.data.synthetic.drawing import Column, Drawing, DrawingPlan
from xts_torch.data.synthetic.epochs import Epoch
from xts_torch.data.synthetic.labels import Labelling
from xts_torch.data.synthetic.presets import preset
from xts_torch.support.devices import require_memory, usable_device
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.schema import Index, Integer, parse

_REPLACED_KEYS = {
    "feature_masks": "ds['mask']",
    "components": "ds.components(index)",
    "metadata": "ds.to_config(), or ds.components(index) for what was drawn",
}
_INDEX_BYTES = 64  # per sample, for the index and label arithmetic


class SyntheticTSDataset(Dataset[Sample]):
    """Synthetic series with ground-truth masks, made on the fly on any device.

    A sample is a pure function of (definition, seed, split, n_samples, epoch, index). Nothing is
    stored, so memory follows the batch.

    Args:
        source: A `TimeSeriesBuilder`, or the name of a preset.
        n_samples: By default the builder's.
        seed: By default the builder's `random_state`; without one it is drawn from torch's
            global generator. It is kept in `dataset.seed`.
        split: Any name. Sets that differ in split or size share no series.
        return_mask: If False, samples are `(x, y)`.

    Examples:
        >>> test = SyntheticTSDataset("amplitude_sine", n_samples=300, seed=0, split="test")
        >>> x, y, mask = test[:8]
        >>> x.shape, y.shape, int(mask[0].sum())
        (torch.Size([8, 1, 150]), torch.Size([8]), 60)
    """

    def __init__(
        self,
        source: DefinitionBuilder | Definition | str,
        n_samples: int | None = None,
        *,
        seed: int | None = None,
        split: str = "train",
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        return_mask: bool = True,
    ) -> None:
        self._definition = definition = definition_of(source)
        self._plan = DrawingPlan.of(definition)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
        size = definition.n_samples if n_samples is None else n_samples
        weights = tuple(spec.weight for spec in definition.classes)
        self._labelling = Labelling(weights, parse(SampleCount, size, "n_samples"))
        self.split: str = parse(str, split, "split")
        definition.check_split(self.split)
        self._share: str | None = None  # of the recordings, if it is not the split's own
        self.device, self.dtype, self.return_mask = usable_device(device), dtype, return_mask
        seed = definition.random_state if seed is None else seed
        drawn = torch.randint(2**63 - 1, (), device="cpu") if seed is None else seed
        self.seed: int = parse(Integer, drawn, "seed")
        self._epoch = Epoch(0)

    @classmethod
    def from_yaml(
        cls, path: str | Path, name: str | None = None, **options: Any
    ) -> "SyntheticTSDataset":
        """Read the data set `name` from a file; a file with only one needs no name."""
        return cls(read_definition(path, name), **options)

    @property
    def classes(self) -> list[int]:
        """The class ids, sorted. `y` is a position in this list."""
        return sorted(spec.id for spec in self._definition.classes)

    @property
    def n_channels(self) -> int:
        """C."""
        return self._definition.n_dimensions

    @property
    def n_timesteps(self) -> int:
        """T."""
        return self._definition.n_timesteps

    @property
    def data_format(self) -> str:
        """`channels_first` for samples `(C, T)`, `channels_last` for `(T, C)`."""
        return self._definition.data_format

    @property
    def epoch(self) -> int:
        """The last value given to `set_epoch`; at first 0."""
        return self._epoch.get()

    def __len__(self) -> int:
        return self._labelling.n_samples

    def __contains__(self, key: object) -> bool:
        """Tell whether `ds[key]` is a column."""
        return isinstance(key, str) and key in ("X", "x", "y", "mask", "decoy_mask")

    def __iter__(self) -> Iterator[Sample]:
        block = max(1, 2**16 // (self.n_channels * self.n_timesteps))
        for first in range(0, len(self), block):
            yield from SampleList(self[first : first + block])

    @overload
    def __getitem__(self, index: str) -> Tensor: ...
    @overload
    def __getitem__(self, index: Indices) -> Sample: ...
    def __getitem__(self, index: str | Indices) -> Any:
        if isinstance(index, str):
            return self._whole_column(index)
        return self._samples(index)

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sample]:
        return SampleList(self[indices])

    def background(self, index: Indices) -> Tensor:
        """Return the twin: the series without its features, equal to `x` outside the mask."""
        return self._column("twin", index)

    def masks(self, index: Indices) -> Tensor:
        """Return masks alone, which is cheaper than making the series."""
        return self._column("mask", index)

    def decoy_masks(self, index: Indices) -> Tensor:
        """Return where the decoys are. A point that is under a feature too is the feature's."""
        return self._column("decoy_mask", index)

    def components(self, index: Indices) -> Components:
        """Return the background, the features, the windows and the drawn parameters."""
        batch, rows = self._draw(index, ("background", "features"))
        background, features = batch.columns("background", "features")
        windows, params = ({k: v[rows] for k, v in table.items()} for table in batch.details())
        return Components(background[rows], features[rows], windows, params)

    def splits(self, **sizes: int) -> dict[str, "SyntheticTSDataset"]:
        """Return an independent dataset for each keyword: `splits(train=1000, test=300)`."""
        splits = {}
        for split, size in (sizes or {"train": 1000, "val": 300, "test": 300}).items():
            size = parse(SampleCount, size, split)
            self._definition.check_split(split)
            labelling = dataclasses.replace(self._labelling, n_samples=size)
            splits[split] = self._with(0, split=split, _labelling=labelling)
        return splits

    def set_epoch(self, epoch: int) -> None:
        """Switch to that epoch's samples, in persistent workers too. Call it between epochs."""
        self._epoch.set(parse(Index, epoch, "epoch"))

    def to(self, device: str | torch.device) -> "SyntheticTSDataset":
        """Return the same data, made on another device."""
        return self._with(self.epoch, device=usable_device(device))

    def to_config(self) -> dict[str, Any]:
        """Write the definition, with this size and seed, as plain data for YAML."""
        return self._definition.to_config() | {"n_samples": len(self), "random_state": self.seed}

    def __repr__(self) -> str:
        lines = [
            f"SyntheticTSDataset({len(self):,} samples of {self.n_channels} channel(s) x "
            f"{self.n_timesteps} steps, normalization={self._definition.normalization!r}, "
            f"seed={self.seed}, split={self.split!r}, epoch={self.epoch}, device='{self.device}')"
        ]
        for spec in self._definition.classes:
            signals = " + ".join(repr(part.function) for part in spec.signals) or "zeros"
            features = ", ".join(repr(part.function) for part in spec.features) or "no feature"
            decoys = "".join(f", and the decoy {part.function!r}" for part in spec.decoys)
            lines.append(f"  class {spec.id}: {signals} with {features}{decoys}")
        return "\n".join(lines)

    def _with(self, epoch: int, **attributes: Any) -> "SyntheticTSDataset":
        other = copy.copy(self)
        other.__dict__.update(attributes, _epoch=Epoch(epoch))
        return other

    def _samples(self, index: Indices, epoch: int | None = None) -> Sample | Pair:
        names: tuple[Column, ...] = ("x", "mask") if self.return_mask else ("x",)
        batch, rows = self._draw(index, names, epoch)
        x, *mask = batch.columns(*names)
        samples = Sample(x, batch.labels(), *mask) if mask else Pair(x, batch.labels())
        return SampleList(samples)[0] if rows == 0 else samples

    def _whole_column(self, key: str) -> Tensor:
        if key in ("X", "x", "mask", "decoy_mask"):
            return self._column(key.lower(), slice(None))  # type: ignore[arg-type]
        if key == "y":
            return labels_at(self, slice(None))
        if key in _REPLACED_KEYS:
            raise KeyError(f"{key!r} is xaitimesynth's key; use {_REPLACED_KEYS[key]}")
        raise KeyError(f"unknown column {key!r}; expected 'X', 'y', 'mask' or 'decoy_mask'")

    def _column(self, name: Column, index: Indices) -> Tensor:
        batch, rows = self._draw(index, (name,))
        return batch.columns(name)[0][rows]

    def _draw(
        self, index: Indices, names: Sequence[Column], epoch: int | None = None
    ) -> tuple[Drawing, int | slice]:
        """Return the batch for `index`, and what to take from it: one row or all."""
        if self.device.type == "cuda" and get_worker_info() and torch.cuda._is_in_bad_fork():
            raise RuntimeError(
                "CUDA data cannot be made in forked DataLoader workers. Use num_workers=0, which "
                "is fastest for a dataset on a GPU, or keep the dataset on the CPU"
            )
        point_bytes = sum(1 if name.endswith("mask") else self.dtype.itemsize for name in names)
        sample_bytes = point_bytes * self.n_channels * self.n_timesteps + _INDEX_BYTES

        def check(count: int) -> None:
            cure = "Take a slice, or read batches with a DataLoader"
            require_memory(count * sample_bytes, self.device, f"{count:,} samples", cure)

        indices: NDArray[np.int64] = resolve_indices(index, len(self), check)
        key = (self.seed, self.split, len(self), self.epoch if epoch is None else epoch)
        flat = indices.reshape(-1)
        kinds = self._labelling.classes_at(flat, *key)
        batch = Drawing(
            self._plan, key, flat, kinds, self.device, self.dtype, self._share or self.split
        )
        return batch, slice(None) if indices.ndim else 0


def definition_of(source: SyntheticTSDataset | DefinitionBuilder | Definition | str) -> Definition:
    """Return the definition behind a dataset, a builder or a preset's name."""
    if isinstance(source, SyntheticTSDataset):
        return source._definition
    if isinstance(source, DefinitionBuilder):
        return source._define()
    return source if isinstance(source, Definition) else preset(source)


def at_epoch(dataset: SyntheticTSDataset, epoch: int) -> SyntheticTSDataset:
    """Return a copy that stays at `epoch`, whatever is set on the original."""
    return dataset._with(epoch)


def redrawn(
    dataset: SyntheticTSDataset, definition: Definition, n: int, name: str
) -> SyntheticTSDataset:
    """Return `n` other samples, keyed by `name`, from the recordings of the dataset's own split."""
    fresh = SyntheticTSDataset(
        definition, n, seed=dataset.seed, split=dataset.split, device=dataset.device
    )
    return fresh._with(0, split=name, _share=dataset.split)


def samples_at(dataset: SyntheticTSDataset, index: Indices, epoch: int) -> Sample | Pair:
    """Return samples of any epoch, without switching to it."""
    return dataset._samples(index, epoch)


def decoys_at(dataset: SyntheticTSDataset, index: Indices) -> Tensor:
    """Return the decoys alone, before normalisation."""
    return dataset._column("decoys", index)


def labels_at(dataset: SyntheticTSDataset, index: Indices) -> Tensor:
    """Return `(n,)` labels, without making the series."""
    return dataset._draw(index, ())[0].labels()
