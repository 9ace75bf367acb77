"""The samples of one epoch of a synthetic dataset."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import get_worker_info

from xts_torch.batch import Layout
from xts_torch.data.samples import Pair, Sample, SampleList
from xts_torch.data.source import Source
from xts_torch.data.synthetic.definition import Definition
from xts_torch.data.synthetic.drawing import Drawing, DrawingPlan
from xts_torch.data.synthetic.labels import Labelling
from xts_torch.support.devices import require_memory
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.names import Names

_INDEX_BYTES = 64  # per sample, for the index and label arithmetic


@dataclass
class SyntheticSource(Source):
    """Beside its `fields` it gives `background`, `features` and `decoys`, before normalisation.

    Attributes:
        split: Which split's recordings it draws from.
        name: What keys its random numbers beside the seed, usually the split's name.
    """

    plan: DrawingPlan
    labelling: Labelling
    seed: int
    split: str
    name: str
    epoch: int
    device: torch.device
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self.definition = self.plan.definition
        self.layout = Layout(channels_last=self.definition.data_format == "channels_last")
        self.fields = self.definition.fields
        self.names = Names(self.definition.class_ids if self.definition.target is None else ())

    def __len__(self) -> int:
        return self.labelling.n_samples

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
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
            return {"repr": str(self)} | where

    def to(self, device: torch.device) -> "SyntheticSource":
        return dataclasses.replace(self, device=device)

    def to_config(self) -> dict[str, Any]:
        """Write the definition, with this size and seed."""
        return self.definition.to_config() | {"n_samples": len(self), "random_state": self.seed}

    def redrawn(self, definition: Definition, n: int, name: str) -> "SyntheticSource":
        """Return `n` other samples, keyed by `name`, from the recordings of the same split."""
        labelling = Labelling(tuple(spec.weight for spec in definition.classes), n)
        plan = DrawingPlan.of(definition)
        return dataclasses.replace(
            self, plan=plan, labelling=labelling, name=name, epoch=0, dtype=torch.float32
        )

    def samples(self, index: Indices, with_mask: bool) -> Sample | Pair:
        """Return samples as the dataset gives them to users."""
        names = ("x", "mask") if with_mask else ("x",)
        drawing, rows = self.draw(index, names)
        x, *mask = drawing.columns(*names)
        samples = Sample(x, drawing.labels(), *mask) if mask else Pair(x, drawing.labels())
        return SampleList(samples)[0] if rows == 0 else samples

    def draw(self, index: Indices, names: Sequence[str]) -> tuple[Drawing, int | slice]:
        """Return the drawing of `index`, and what to take from it: one row or all."""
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
        key, flat = (self.seed, self.name, len(self), self.epoch), indices.reshape(-1)
        kinds = self.labelling.classes_at(flat, *key)
        drawing = Drawing(self.plan, key, flat, kinds, self.device, self.dtype, self.split)
        return drawing, slice(None) if indices.ndim else 0

    def __str__(self) -> str:
        task = self.definition
        lines = [
            f"SyntheticTSDataset({len(self):,} samples of {task.n_dimensions} channel(s) x "
            f"{task.n_timesteps} steps, normalization={task.normalization!r}, "
            f"seed={self.seed}, split={self.split!r}, epoch={self.epoch}, device='{self.device}')"
        ]
        lines += [f"  the process {task.process}, for output={task.output!r}"] * bool(task.process)
        for spec in () if task.process else task.classes:
            signals = " + ".join(repr(part.function) for part in spec.signals) or "zeros"
            features = ", ".join(repr(part.function) for part in spec.features) or "no feature"
            decoys = "".join(f", and the decoy {part.function!r}" for part in spec.decoys)
            lines.append(f"  class {spec.id}: {signals} with {features}{decoys}")
        return "\n".join(lines)
