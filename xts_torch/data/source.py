"""How the package reads a dataset. `adapter.as_source` gives the source of any dataset."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from xts_torch.batch import Batch, Layout
from xts_torch.predict.outputs import OutputKind
from xts_torch.support.names import Names
from xts_torch.support.tensors import as_float, as_tensor, require_finite

MASKS, TWINS = ("mask", "decoy_mask"), ("twin", "decoy_twin")


class Source(Protocol):
    """Samples that can be read by row. Series and masks are always `(n, C, T)`.

    Attributes:
        layout: The layout in which the user sees the samples.
        fields: What `columns` can give: `x`, `y`, `length`, and the masks and twins of a `Batch`.
        is_ours: Whether it is a dataset of ours, or acts like one, and so knows its own layout.
        is_recorded: Whether its samples were recorded. Such data is often sorted by class.
    """

    layout: Layout
    fields: frozenset[str]
    is_ours: bool = True
    is_recorded: bool = False
    names: Names = Names()

    def __len__(self) -> int: ...

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        """Return some of the `fields`, for a list, a tensor or a slice of rows."""

    def describe(self) -> dict[str, Any]:
        """Return what identifies the data, for the record of a run."""

    def column(self, name: str, rows: Any = slice(None)) -> Tensor | None:
        """Return one field, or None if the samples lack it."""
        return self.columns([name], rows)[name] if name in self.fields else None

    def labels(self, rows: list[int], kind: OutputKind) -> Tensor:
        """Return `(n,)` labels on the host, as cheaply as the dataset allows."""
        return as_labels(self.column("y", rows), len(rows), kind)

    def read(self, rows: list[int], kind: OutputKind | None, twin: bool = False) -> list[Batch]:
        """Return those samples, as one batch for each run of samples that have the same shape.

        They have labels and masks if a `kind` is given, and twins if those are asked for.
        """
        unwanted = {*(() if twin else TWINS), *(() if kind else MASKS)}
        columns = self.columns(sorted(self.fields - unwanted), rows)
        twins: Any = {name: columns.pop(name, None) for name in TWINS}
        return [dataclasses.replace(checked_batch(columns, rows, kind), **twins)]

    def to(self, device: torch.device) -> "Source":
        """Return a source that makes its samples on `device`, if it can."""
        return self


@dataclass
class TensorSource(Source):
    """Fields that are held in memory."""

    tensors: dict[str, Tensor]
    layout: Layout
    is_ours: bool = True
    names: Names = Names()  # noqa: RUF009

    def __post_init__(self) -> None:
        self.fields = frozenset(self.tensors)

    def __len__(self) -> int:
        return len(next(iter(self.tensors.values())))

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        return {name: self.tensors[name][rows] for name in names}

    def describe(self) -> dict[str, Any]:
        return {"n_samples": len(self)}


class SubsetSource(Source):
    """Some rows of another source."""

    def __init__(self, whole: Source, indices: NDArray[np.int64]) -> None:
        self.whole, self.indices = whole, indices
        self.layout, self.fields = whole.layout, whole.fields
        self.is_ours, self.is_recorded = whole.is_ours, whole.is_recorded
        self.names = whole.names

    def __len__(self) -> int:
        return len(self.indices)

    def columns(self, names: Sequence[str], rows: Any) -> dict[str, Tensor]:
        chosen = self.indices[rows.cpu().numpy() if isinstance(rows, Tensor) else rows]
        return self.whole.columns(names, chosen)

    def describe(self) -> dict[str, Any]:
        whole = self.whole.describe()
        shared = {key: whole[key] for key in ("classes", "sha256") if self.is_recorded}
        own = {"type": "Subset", "n_samples": len(self), "indices": self.indices, "of": whole}
        return own | shared

    def to(self, device: torch.device) -> Source:
        return SubsetSource(self.whole.to(device), self.indices)


def checked_batch(columns: Mapping[str, Any], ids: list[int], kind: OutputKind | None) -> Batch:
    """Make a batch of `(n, C, T)` columns. Those that are no field are the model's extra inputs."""
    extras = dict(columns)
    x, y, length = as_float(extras.pop("x")), extras.pop("y", None), extras.pop("length", None)
    masks = {name: extras.pop(name, None) for name in (*MASKS, "frequency_mask")}
    labels = kind and as_labels(y, len(x), kind)
    batch = Batch.of(x, ids, length, y=labels, extras=extras, **masks)
    batch.require_finite(x, "x")
    return batch


def as_labels(values: Any, n: int, kind: OutputKind) -> Tensor:
    """Return the `(n,)` labels in a collated `y`, on the host; or one for each position."""
    if values is None:
        if kind.needs_labels:
            raise ValueError("dataset: the samples have no labels; name their column in label=")
        return torch.full((n,), kind.unknown, device="cpu")
    if isinstance(values, list | tuple) and isinstance(values[0], str):
        raise ValueError(
            f"y: the labels are text, such as {values[0]!r}. Give each class the number of its "
            "column in the model's output, 0..K-1"
        )
    if isinstance(values, list) and isinstance(values[0], Tensor) and values[0].shape == (n,):
        values = torch.stack(values, 1)  # a list for each sample, as torch collates it
    y = as_tensor(values).cpu()
    y = y.reshape(n, -1) if y.ndim else y.expand(n, 1)
    require_finite(y, "y")
    return kind.read_labels(y)
