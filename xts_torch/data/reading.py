"""Read rows or masks of whatever a user passes as a dataset. Labels stay as they are."""

import itertools
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    DataLoader,
    Dataset,
    IterableDataset,
    Subset,
    TensorDataset,
    default_collate,
)
from typing_extensions import TypeAliasType

from xts_torch.core.batch import MASKS, TWINS, Batch, Layout, require_match, standard
from xts_torch.core.names import Names
from xts_torch.core.tensors import (
    TensorLike,
    as_float,
    as_mask,
    as_tensor,
    require_finite,
    resolve_indices,
)
from xts_torch.data.base import TSDataset
from xts_torch.data.recording import Array, Recording

LABELLED = ("y", *MASKS, "frequency_mask")
PRECISE = "precise"  # wanted by an estimator: x in the precision that the user gave
_METHODS = {"mask": "masks", "decoy_mask": "decoy_masks", "twin": "background"}  # by field
_FORMS = "(x, y), (x, y, mask) or a dict with the keys 'x' and 'y'"
MaskLike = TypeAliasType("MaskLike", TensorLike | Dataset[Any])


class KeptSamples:
    """Samples that were kept as they went by, in the order of their ids.

    Attributes:
        parts: A batch for each shape, since a loader may pad each of its own to another length.
    """

    def __init__(self, batches: Sequence[Batch]) -> None:
        by_shape: dict[torch.Size, list[Batch]] = {}
        for batch in batches:
            by_shape.setdefault(batch.x.shape[1:], []).append(batch)
        self.parts = [Batch.join(alike) for alike in by_shape.values()]
        places = [
            (number, k, row)
            for k, part in enumerate(self.parts)
            for row, number in enumerate(part.ids.tolist())
        ]
        self._places = [place[1:] for place in sorted(places)]

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, rows: Sequence[int]) -> Batch:
        """Return rows of one shape."""
        within = torch.tensor([self._places[row][1] for row in rows], device="cpu")
        return self.parts[self.part_of(rows[0])][within]

    def part_of(self, row: int) -> int:
        return self._places[row][0]


def read(
    dataset: Any,
    rows: Sequence[int],
    data_format: str | None = None,
    wanted: Collection[str] = LABELLED,
) -> Batch:
    """Return some samples: their series and further inputs, and those `wanted` fields they have."""
    if isinstance(dataset, KeptSamples):
        return dataset[rows]
    whole, places = underlying(dataset, rows)
    ours = whole.fields if isinstance(whole, TSDataset) else frozenset()
    layout = layout_of(dataset, data_format)
    if is_unchanged(dataset):
        names = ours & {"x", "length", *wanted}
        if PRECISE in wanted and whole.keeps_precision:
            names = names - {"x"} | {PRECISE}
        found = whole.columns(sorted(names), places)
        found = {"x" if name == PRECISE else name: column for name, column in found.items()}
    else:
        found, layout = _standardised(_collated(dataset, rows), layout, wanted)
        for name in ours.intersection(wanted) - {"y", *found}:
            found[name] = own_field(dataset, name, rows)
    return _checked(found, rows, layout, Names.of(whole))


def read_collated(collated: Any, first_id: int, data_format: str | None) -> Batch:
    """Return the samples in what a DataLoader gave, numbered from `first_id`."""
    found, layout = _standardised(_named(collated), Layout.named(data_format), LABELLED)
    return _checked(found, range(first_id, first_id + len(found["x"])), layout, Names())


def read_labels(dataset: Any, rows: Sequence[int]) -> Tensor | None:
    """Return `(n, k)` labels, as cheaply as the dataset allows; None if it has none."""
    if isinstance(dataset, KeptSamples):
        parts = [dataset[run].y for run in runs_of_one_shape(dataset, rows)]
    elif is_unchanged(dataset):
        blocks = np.array_split(rows, len(rows) // 4096 + 1)
        parts = [_labels(own_field(dataset, "y", block), len(block)) for block in blocks]
    else:
        blocks = np.array_split(rows, len(rows) // 256 + 1)
        parts = [_labels(_collated(dataset, b.tolist()).get("y"), len(b)) for b in blocks]
    labels = [part for part in parts if part is not None]
    if not labels:
        return None
    shortest = min(part.shape[1] for part in labels)  # a label for each step follows the padding
    return torch.cat([part[:, :shortest] for part in labels])


def rows_apart(dataset: Any) -> list[int] | None:
    """Return as many rows as share no point, if the samples are windows that overlap."""
    order, part = _windows_in_order(dataset, range(len(dataset)))
    return None if part is None else sorted(order[part.rows_apart()].tolist())


def overlap_blocks(dataset: Any, rows: Sequence[int]) -> dict[int, int]:
    """Group overlapping windows into blocks that are nearly independent. Without any, give none."""
    order, part = _windows_in_order(dataset, rows)
    if part is None:
        return {}
    starts = part.starts
    ends = part.ends
    runs = np.append(0, starts[1:] >= ends[:-1]).cumsum()
    if runs[-1] == len(rows) - 1:
        return {}
    # A block spans about two windows. A shorter one would share too much with its neighbours.
    firsts = np.flatnonzero(np.diff(runs, prepend=-1))
    offsets = starts - starts[firsts][runs]
    extents = np.maximum.reduceat(offsets, firsts)[runs] + 1
    counts = np.rint(extents / (2 * (ends - starts))).clip(min=2 if len(firsts) == 1 else 1)
    pieces = offsets * counts // extents
    numbers = np.append(0, (np.diff(runs) != 0) | (np.diff(pieces) != 0)).cumsum()
    return dict(zip(np.asarray(rows)[order].tolist(), numbers.tolist(), strict=True))


def _windows_in_order(dataset: Any, rows: Sequence[int]) -> tuple[Array, Recording | None]:
    """Return the order of the rows in time and, if they are windows, where they lie."""
    whole, places = underlying(dataset, rows)
    order = np.argsort(places, kind="stable")
    return order, whole.windows(np.asarray(places)[order]) if is_ours(whole) else None


def runs_of_one_shape(dataset: Any, rows: Sequence[int]) -> list[Sequence[int]]:
    """Cut rows into runs that can be read together. A loader may pad each batch in its own way."""
    if not isinstance(dataset, KeptSamples):
        return [rows]
    return [list(run) for _, run in itertools.groupby(rows, dataset.part_of)]


def underlying(dataset: Any, rows: Any = slice(0)) -> tuple[Any, Any]:
    """Return the dataset inside any Subsets, and the places of `rows` in it."""
    while isinstance(dataset, Subset):
        rows = [int(dataset.indices[row]) for row in resolve_indices(rows, len(dataset))]
        dataset = dataset.dataset
    return dataset, rows


def is_ours(dataset: Any) -> bool:
    """Tell whether this is one of our datasets, or a Subset of one."""
    return isinstance(underlying(dataset)[0], TSDataset)


def own_field(dataset: Any, name: str, rows: Any = slice(None)) -> Tensor | None:
    """Return one field of one of our datasets, or None if its samples lack it."""
    whole, places = underlying(dataset, rows)
    if name not in whole.fields:
        return None
    if name in _METHODS and not is_unchanged(whole):
        return standard(getattr(whole, _METHODS[name])(places), whole.data_format, name)
    return whole.columns([name], places)[name]  # type: ignore[no-any-return]


def layout_of(dataset: Any, data_format: str | None) -> Layout:
    """Return the layout of a dataset's samples. Ours know their own."""
    stated = Layout.named(data_format)
    own = getattr(underlying(dataset)[0], "layout", None)
    if not isinstance(own, Layout) or not (own.declared or is_ours(dataset)):
        return stated
    if data_format and stated.data_format != own.data_format:
        raise ValueError(
            f"data_format is {data_format!r}, but the dataset is {own.data_format}. "
            "The model's layout goes in Predictor(model, data_format=...)"
        )
    return stated if data_format else own


def names_of(dataset: Any) -> Names:
    """Return what a dataset, or the one inside any Subsets, calls its classes and channels."""
    if isinstance(dataset, KeptSamples):
        return dataset.parts[0].names
    return Names.of(underlying(dataset)[0])


def describe(dataset: Any) -> dict[str, Any]:
    """Return what identifies the data, for the record of a run."""
    own = {"type": type(dataset).__name__, "n_samples": len(dataset)}
    if isinstance(dataset, Subset):
        whole = describe(dataset.dataset)
        shared = {key: whole[key] for key in ("classes", "sha256") if "sha256" in whole}
        return own | shared | {"indices": np.array([*map(int, dataset.indices)]), "of": whole}
    if not isinstance(dataset, TSDataset):
        return own
    return dataset.describe() if is_unchanged(dataset) else dataset.describe() | own


def require_dataset(dataset: Any) -> None:
    """Refuse anything but a map-style dataset with samples."""
    expected = f"dataset: expected a map-style dataset of {_FORMS}"
    if isinstance(dataset, str | PurePath):
        raise TypeError(
            f"{expected}, got the name {str(dataset)!r}. Open a data file with "
            "RecordedTSDataset.from_file(path), a definition with "
            "SyntheticTSDataset.from_yaml(path), and a preset with SyntheticTSDataset(name)"
        )
    indexable = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    columns = isinstance(dataset, tuple) and all(hasattr(item, "shape") for item in dataset)
    named = isinstance(dataset, Mapping) and 0 not in dataset
    if not indexable or columns or named or isinstance(dataset, IterableDataset | Tensor):
        cure = "its .dataset" if isinstance(dataset, DataLoader) else "TensorDataset(x, y, mask)"
        raise TypeError(f"{expected}, such as {cure}; got {type(dataset).__name__}")
    if not len(dataset):
        raise ValueError("dataset: expected at least one sample")


def is_unchanged(dataset: Any) -> bool:
    """Tell whether the samples are ours as they are. A subclass may change them."""
    if type(dataset) is Subset:
        return is_unchanged(dataset.dataset)
    return TSDataset in type(dataset).__bases__


def fetch(dataset: Any, rows: Sequence[int]) -> Any:
    """Return a list of samples, as a DataLoader gets it."""
    many = getattr(dataset, "__getitems__", None)
    return many(list(rows)) if many else [dataset[row] for row in rows]


def _collated(dataset: Any, rows: Sequence[int]) -> dict[str, Any]:
    """Fetch and stack samples as a DataLoader does."""
    samples = fetch(dataset, rows)
    try:
        collated = default_collate(samples)
    except RuntimeError as error:
        raise ValueError(
            f"dataset: its samples do not stack ({error}). Pad series of unequal length to "
            "one T, and make each sample a dict with 'x', 'y' and its 'length'"
        ) from None
    except TypeError as error:
        raise ValueError(
            f"dataset: expected each sample to be {_FORMS}, with numbers as labels ({error})"
        ) from None
    return _named(collated)


def _named(collated: Any) -> dict[str, Any]:
    """Name the columns of collated samples."""
    if isinstance(collated, Mapping):
        if "x" not in collated:
            keys = reprlib.repr(list(collated))
            raise ValueError(f"dataset: a dict sample needs the key 'x', and has {keys}")
        named = dict(collated)
        if "length" not in named and "lengths" in named:
            named["length"] = named.pop("lengths")
        return named
    if not isinstance(collated, tuple | list) or not 1 <= len(collated) <= 3:
        raise ValueError(f"dataset: expected each sample to be {_FORMS}")
    named = dict(zip(("x", "y", "mask"), collated, strict=False))
    if "mask" in named and _is_no_mask(named["mask"], named["x"]):
        del named["mask"]
    if "mask" in named and getattr(named["mask"], "ndim", None) == 1:
        raise ValueError(
            "dataset: the third item of a sample is its mask, shaped like x, and here it is one "
            "value, such as an index or a length. Leave it out, or make each sample a dict with "
            "'x', 'y' and, for padded series, 'length'"
        )
    return named


def _is_no_mask(third: Any, x: Any) -> bool:
    """Tell whether a sample's third item is a note, such as a name or the place of its window."""
    if isinstance(third, Mapping | list | tuple):  # as torch collates dicts, lists and text
        is_text = isinstance(third, Mapping) or isinstance(third[0], str)
        return is_text or len(third) not in x.shape[1:]
    is_flat = third.ndim == 2 and third.shape[1] not in (1, *x.shape[1:])
    return bool(is_flat and ((third != 0) & (third != 1)).any())


def _standardised(
    columns: dict[str, Any], stated: Layout, wanted: Collection[str]
) -> tuple[dict[str, Any], Layout]:
    """Return a user's columns with series and masks as `(n, C, T)`, and the layout they had."""
    given = as_tensor(columns["x"])
    data_format = stated.data_format
    layout = Layout.of(given, stated.stated_format, "x")
    found = {k: v for k, v in columns.items() if k in wanted or k not in (*LABELLED, *TWINS)}
    found["x"] = x = layout.to_standard(given)
    for name in (*MASKS, "frequency_mask"):
        if found.get(name) is not None:
            marked = as_tensor(found[name])
            by_output = name in MASKS and marked.ndim > given.ndim
            planes = standard(marked.flatten(0, 1) if by_output else marked, data_format, name)
            n_points = x.shape[2] if name in MASKS else x.shape[2] // 2 + 1
            other = "x" if name in MASKS else "the spectrum of x"
            require_match(name, (len(marked), *planes.shape[1:]), other, (*x.shape[:2], n_points))
            planes = as_mask(planes, name).to(x.device)
            found[name] = planes.unflatten(0, (len(x), -1)) if by_output else planes
    return found, layout


def _checked(columns: dict[str, Any], ids: Sequence[int], layout: Layout, names: Names) -> Batch:
    """Make a batch. Columns that are none of its fields are further inputs of the model."""
    x = as_float(columns.pop("x"))
    length = columns.pop("length", None)
    fields = {name: columns.pop(name, None) for name in (*LABELLED, *TWINS)}
    fields["y"] = _labels(fields["y"], len(x))
    batch = Batch.of(
        x, np.asarray(ids), length, extras=columns, layout=layout, names=names, **fields
    )
    batch.require_finite(x, "x")
    return batch


def _labels(values: Any, n: int) -> Tensor | None:
    """Return a collated `y` as `(n, k)`, on the host."""
    if values is None:
        return None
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
    return y


class GivenMasks:
    """Masks that can be read by row, as `(n, C, T)`. A dataset may bring further fields."""

    def __init__(self, mask: MaskLike, data_format: str | None) -> None:
        self.is_dataset = isinstance(mask, Dataset)
        self.names = Names()
        if not self.is_dataset:
            self._given: Any = standard(mask, data_format, "mask")
            self.data_format = data_format and Layout.named(data_format).data_format
            return
        if not is_ours(mask):
            raise TypeError(
                "mask: expected a tensor, one of our datasets or a Subset of one, "
                f"got {type(mask).__name__}"
            )
        whole = underlying(mask)[0]
        layout = layout_of(mask, data_format)
        if "mask" not in whole.fields:
            raise ValueError("mask: the dataset has no masks")
        self._given = mask
        self.names = Names.of(whole)
        self.data_format = layout.stated_format

    def __len__(self) -> int:
        return len(self._given)

    def __getitem__(self, rows: Any) -> Tensor:
        masks = own_field(self._given, "mask", rows) if self.is_dataset else self._given[rows]
        assert masks is not None
        return masks

    def field(self, name: str, rows: Any = slice(None)) -> Tensor | None:
        """Return another field of a dataset, such as `length`, or None."""
        return own_field(self._given, name, rows) if self.is_dataset else None


def as_dataset(data: Any) -> Any:
    """Check a dataset, or make one of an array of series."""
    data = TensorDataset(as_tensor(data)) if hasattr(data, "shape") else data
    require_dataset(data)
    return data
