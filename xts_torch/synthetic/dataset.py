"""The dataset that makes its samples when they are asked for."""

import copy
import dataclasses
import os
from collections.abc import Iterator, Sequence
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from pathlib import Path
from typing import Any, overload

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from xts_torch.core.batch import Layout
from xts_torch.core.schema import Index, Integer, parse
from xts_torch.core.tensors import Indices, require_memory, resolve_indices, usable_device
from xts_torch.data.base import Components, Pair, Sample, SampleList, TSDataset
from xts_torch.synthetic.config import read_definition
from xts_torch.synthetic.definition import Definition, SampleCount
from xts_torch.synthetic.definition_builder import DefinitionBuilder
from xts_torch.synthetic.distributions import Labelling
from xts_torch.synthetic.drawing import Drawing, DrawingPlan
from xts_torch.synthetic.presets import preset

_SLOTS = 4096
# Never freed: a worker may still read a slot whose dataset this process has dropped.
_BLOCKS: list[Any] = []
_INDEX_BYTES = 64  # per sample, for the index and label arithmetic
_REPLACED_KEYS = {
    "feature_masks": "ds['mask']",
    "components": "ds.components(index)",
    "metadata": "ds.to_config(), or ds.components(index) for what was drawn",
}


def _slots() -> Iterator[tuple[Any, int]]:
    while True:
        _BLOCKS.append(block := RawArray("q", _SLOTS))
        yield from ((block, slot) for slot in range(_SLOTS))


@cache
def _free_slots(process: int) -> Iterator[tuple[Any, int]]:
    return _slots()  # a forked process must not hand out its parent's


class Epoch:
    """An integer that persistent workers see change. Thousands take one file descriptor.

    A copy, or a pickle for anything but starting a process, is a new and independent one.
    """

    def __init__(self, value: int, place: tuple[Any, int] | None = None) -> None:
        self._block, self._slot = place or next(_free_slots(os.getpid()))
        if place is None:
            self.set(value)

    def get(self) -> int:
        return int(self._block[self._slot])

    def set(self, value: int) -> None:
        self._block[self._slot] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Epoch, (self.get(), (self._block, self._slot) if get_spawning_popen() else None)


class SyntheticTSDataset(TSDataset[Sample]):
    """Synthetic series with ground-truth masks, made on the fly on any device.

    A sample is a pure function of (definition, seed, split, n_samples, epoch, index). Nothing is
    stored, so memory follows the batch.

    `ds[i]` is a `Sample(x, y, mask)`. A slice, a list or a tensor of numbers gives a batch.
    `ds["X"]`, `ds["y"]` and `ds["mask"]` give a column for all samples.

    Args:
        source: A `TimeSeriesBuilder`, or the name of a preset.
        n_samples: The size of the set; by default the builder's.
        seed: By default the builder's `random_state`; without one it is drawn from torch's global
            generator. It is kept in `dataset.seed`.
        split: Any name. Sets that differ in split or size share no series.
        return_mask: If False, samples are `(x, y)`.

    Examples:
        >>> test = SyntheticTSDataset("amplitude_sine", n_samples=300, seed=0, split="test")
        >>> x, y, mask = test[:8]
        >>> x.shape, y.shape, int(mask[0].sum())
        (torch.Size([8, 1, 150]), torch.Size([8]), 60)
    """

    channel_names: None = None
    sampling_rate: None = None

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
        self.definition = definition = as_definition(source)
        self._plan = DrawingPlan.of(definition)
        self.fields = definition.fields
        self.layout = Layout.named(definition.data_format)
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise ValueError(f"dtype: expected a floating-point torch.dtype, got {dtype!r}")
        size = definition.n_samples if n_samples is None else n_samples
        weights = tuple(spec.weight for spec in definition.classes)
        order = (definition.deterministic_class_counts, definition.shuffle)
        self._labelling = Labelling(weights, parse(SampleCount, size, "n_samples"), *order)
        self.split: str = parse(str, split, "split")
        definition.check_split(self.split)
        self._name = self.split  # which keys the random numbers, beside the seed
        self.device = usable_device(device)
        self.dtype = dtype
        self.return_mask = return_mask
        seed = definition.random_state if seed is None else seed
        drawn = torch.randint(2**63 - 1, (), device="cpu") if seed is None else seed
        self.seed: int = parse(Integer, drawn, "seed")
        self._epoch = Epoch(0)

    @classmethod
    def from_yaml(
        cls,
        path: str | Path,
        name: str | None = None,
        *,
        n_samples: int | None = None,
        seed: int | None = None,
        split: str = "train",
        device: str | torch.device = "cpu",
        dtype: torch.dtype = torch.float32,
        return_mask: bool = True,
    ) -> "SyntheticTSDataset":
        """Read a data set from a YAML file. The class describes the keywords.

        Args:
            name: Which of its data sets. A file with only one needs no name.
        """
        return cls(
            read_definition(path, name),
            n_samples,
            seed=seed,
            split=split,
            device=device,
            dtype=dtype,
            return_mask=return_mask,
        )

    @property
    def classes(self) -> list[int]:
        """The class ids, sorted. `y` is a position in this list."""
        return self.definition.class_ids

    @property
    def n_channels(self) -> int:
        """C."""
        return self.definition.n_dimensions

    @property
    def n_timesteps(self) -> int:
        """T."""
        return self.definition.n_timesteps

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
        return self.samples(index, self.epoch)

    def samples(self, index: Indices, epoch: int) -> Any:
        """Internal: return samples of any epoch."""
        names = ("x", "mask") if self.return_mask else ("x",)
        drawing, rows = self.draw(index, names, epoch)
        x, *mask = drawing.columns(*names)
        samples = Sample(x, drawing.labels(), *mask) if mask else Pair(x, drawing.labels())
        return SampleList(samples)[0] if rows == 0 else samples

    def __getitems__(self, indices: Sequence[int]) -> Sequence[Sample]:
        return SampleList(self[indices])

    def background(self, index: Indices) -> Tensor:
        """Make the twins: the same series without their features.

        Returns:
            Series shaped like `x`, and equal to it outside the mask.
        """
        return self._column("twin", index)

    def masks(self, index: Indices) -> Tensor:
        """Make the masks alone, which is cheaper than making the series."""
        return self._column("mask", index)

    def decoy_masks(self, index: Indices) -> Tensor:
        """Make the decoys' masks.

        Returns:
            Booleans shaped like `x`: True on the decoys, except where a feature covers them.
        """
        return self._column("decoy_mask", index)

    def components(self, index: Indices) -> Components:
        """Show what some samples were made of.

        Returns:
            A named tuple. `background` and `features` are the two parts of the series before
            normalisation. `windows` has the first step and the length of each part in each channel,
            and `params` has each drawn parameter.
        """
        batch, rows = self.draw(index, ("background", "features"))
        background, features = batch.columns("background", "features")
        windows, params = ({k: v[rows] for k, v in table.items()} for table in batch.details())
        return Components(background[rows], features[rows], windows, params)

    def splits(self, **sizes: int) -> dict[str, "SyntheticTSDataset"]:
        """Make independent datasets of the same task.

        Args:
            **sizes: The size of each, by name. By default `train=1000, val=300, test=300`.
        """
        splits = {}
        for split, size in (sizes or {"train": 1000, "val": 300, "test": 300}).items():
            size = parse(SampleCount, size, split)
            self.definition.check_split(split)
            labelling = dataclasses.replace(self._labelling, n_samples=size)
            splits[split] = self._with(0, split=split, _name=split, _labelling=labelling)
        return splits

    def set_epoch(self, epoch: int) -> None:
        """Switch to new samples, in persistent workers too. Call it between epochs."""
        self._epoch.set(parse(Index, epoch, "epoch"))

    def to(self, device: str | torch.device) -> "SyntheticTSDataset":
        """Make the same data on another device."""
        return self._with(self.epoch, device=usable_device(device))

    def to_config(self) -> dict[str, Any]:
        """Return the definition, with this size and seed, as plain data, for `yaml.safe_dump`."""
        return self.definition.to_config() | {"n_samples": len(self), "random_state": self.seed}

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        """Internal: it also gives `background`, `features` and `decoys`, before normalisation."""
        series = [name for name in names if name != "y"]
        drawing, _ = self.draw(rows, series)
        drawn = map(self.layout.to_standard, drawing.columns(*series)) if series else ()
        found = dict(zip(series, drawn, strict=True))
        return found | ({"y": drawing.labels()} if "y" in names else {})

    def describe(self) -> dict[str, Any]:
        where = {"split": self.split, "epoch": self.epoch}
        try:
            return self.to_config() | where
        except ValueError:  # it holds a function
            return {"repr": repr(self)} | where

    def redrawn(self, definition: Definition, n: int, name: str) -> "SyntheticTSDataset":
        """Internal: return `n` other samples, keyed by `name`, from this split's recordings."""
        task = definition.changed(shuffle=True, deterministic_class_counts=True)
        other = SyntheticTSDataset(task, n, seed=self.seed, split=self.split, device=self.device)
        other._name = name
        return other

    def draw(
        self, index: Indices, names: Sequence[str], epoch: int | None = None
    ) -> tuple[Drawing, int | slice]:
        """Internal: return the drawing of `index`, and what to take from it: one row or all."""
        if self.device.type == "cuda" and get_worker_info() and torch.cuda._is_in_bad_fork():
            raise RuntimeError(
                "CUDA data cannot be made in forked DataLoader workers. Use num_workers=0, which "
                "is fastest for a dataset on a GPU, or keep the dataset on the CPU"
            )
        task = self.definition
        planes = {"forecast": task.n_outputs, "per_step": task.n_timesteps}.get(task.output, 1)
        point_bytes = sum(
            planes if name.endswith("mask") else self.dtype.itemsize for name in names
        )
        sample_bytes = point_bytes * self.definition.n_points + _INDEX_BYTES

        def check(count: int) -> None:
            cure = "Take a slice, or read batches with a DataLoader"
            require_memory(count * sample_bytes, self.device, f"{count:,} samples", cure)

        indices = resolve_indices(index, len(self), check)
        key = (self.seed, self._name, len(self), self.epoch if epoch is None else epoch)
        flat = indices.reshape(-1)
        kinds = self._labelling.classes_at(flat, *key)
        drawing = Drawing(self._plan, key, flat, kinds, self.device, self.dtype, self.split)
        return drawing, slice(None) if indices.ndim else 0

    def __repr__(self) -> str:
        task = self.definition
        lines = [
            f"SyntheticTSDataset({len(self):,} samples of {task.n_dimensions} channel(s) x "
            f"{task.n_timesteps} steps, normalization={task.normalization!r}, "
            f"seed={self.seed}, split={self.split!r}, epoch={self.epoch}, device='{self.device}')"
        ]
        if task.process:
            return f"{lines[0]}\n  the process {task.process}, for output={task.output!r}"
        for spec in task.classes:
            signals = " + ".join(repr(part.function) for part in spec.signals) or "zeros"
            features = ", ".join(repr(part.function) for part in spec.features) or "no feature"
            decoys = "".join(f", and the decoy {part.function!r}" for part in spec.decoys)
            lines.append(f"  class {spec.id}: {signals} with {features}{decoys}")
        return "\n".join(lines)

    def _with(self, epoch: int, **attributes: Any) -> "SyntheticTSDataset":
        other = copy.copy(self)
        other.__dict__.update(attributes, _epoch=Epoch(epoch))
        return other

    def _whole_column(self, key: str) -> Tensor:
        if key in ("X", "x", "mask", "decoy_mask"):
            return self._column(key.lower(), slice(None))
        if key == "y":
            return self.columns(["y"], slice(None))["y"]
        if key in _REPLACED_KEYS:
            raise KeyError(f"{key!r} is xaitimesynth's key; use {_REPLACED_KEYS[key]}")
        raise KeyError(f"unknown column {key!r}; expected 'X', 'y', 'mask' or 'decoy_mask'")

    def _column(self, name: str, index: Indices) -> Tensor:
        drawing, rows = self.draw(index, (name,))
        return drawing.columns(name)[0][rows]


def as_definition(source: DefinitionBuilder | Definition | str) -> Definition:
    """Return the definition that a builder has so far, or that a preset's name stands for."""
    if isinstance(source, DefinitionBuilder):
        return source._define()
    if isinstance(source, SyntheticTSDataset):
        return source.definition
    return source if isinstance(source, Definition) else preset(source)
