"""From a user's maps and masks to rows of points, and from their scores to one result."""

import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, TypedDict, get_args

import torch
from torch import Tensor
from typing_extensions import Unpack

from xts_torch.core.batch import Batch, RowIndex, require_match, standard
from xts_torch.core.errors import choose, warn
from xts_torch.core.tensors import (
    Indices,
    TensorLike,
    as_float,
    as_mask,
    as_tensor,
    cumulative,
    require_finite,
    resolve_indices,
    send,
)
from xts_torch.data.reading import GivenMasks, MaskLike
from xts_torch.metrics.keywords import showing

Scope = Literal["sample", "channel"]
Average = Literal["macro", "per_sample", "per_dimension"]
Mean = Literal["macro", "per_sample"] | None


@dataclass(frozen=True)
class Ranking:
    """Rows of n points from the most relevant down. Every tensor is `(R, n)`.

    Attributes:
        keys: By point: its score, or an integer that stands for it; see `scores`.
        hits: By point: 1 if it is masked.
        group: By point: the number of its group of equal scores.
        size, size_before: By group: its points, and the points ranked above it.
        masked, masked_before: The same for masked points. Groups past the last are empty.
    """

    keys: Tensor
    packed: bool
    hits: Tensor
    group: Tensor
    size: Tensor
    size_before: Tensor
    masked: Tensor
    masked_before: Tensor

    @classmethod
    def of(cls, values: Tensor, mask: Tensor, dtype: torch.dtype) -> "Ranking":
        """Rank `values` `(R, n)`, counting in `dtype`."""
        packable = values.is_cpu and values.is_floating_point() and values.itemsize <= 4
        ordered, hits = (_sort_packed if packable else _sort)(values, mask)
        hits = hits.to(dtype)
        group = torch.zeros_like(ordered, dtype=torch.long)
        group[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
        group.cumsum_(1)
        size = torch.zeros_like(hits).scatter_add_(1, group, hits.new_ones(()).expand_as(hits))
        masked = torch.zeros_like(hits).scatter_add_(1, group, hits)
        size_before = cumulative(size, 1).sub_(size)
        masked_before = cumulative(masked, 1).sub_(masked)
        return cls(ordered, packable, hits, group, size, size_before, masked, masked_before)

    def scores(self) -> Tensor:
        """Return the sorted scores."""
        if not self.packed:
            return self.keys.to(self.hits.dtype)
        return -(self.keys ^ ((self.keys >> 31) & 0x7FFFFFFF)).view(torch.float32)


def _sort(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    # Integers are sorted as they are: as floats, large ones would tie.
    comparable = values.to(torch.uint8) if values.dtype == torch.bool else values
    ordered, order = comparable.sort(dim=1, descending=True)
    return ordered, mask.gather(1, order)


def _sort_packed(values: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Sort integers that hold a score's order and its mask bit.

    NumPy sorts plain integers with vector instructions, several times faster than torch sorts
    values with their indices on a CPU.
    """
    bits = (0.0 - values.float()).view(torch.int32)  # negated to sort upwards, with one zero
    bits ^= (bits >> 31) & 0x7FFFFFFF  # now ordered as the floats are
    pairs = bits.new_empty(*bits.shape, 2)  # the low and the high half of an int64
    pairs[..., 0] = mask
    pairs[..., 1] = bits
    pairs.view(torch.int64).numpy().sort(axis=1)
    return pairs[..., 1], pairs[..., 0]


@dataclass
class Maps:
    """Attributions and masks `(R, n)`, with what several metrics share."""

    raw: Tensor
    mask: Tensor
    decoys: Tensor | None = None

    @classmethod
    def of(cls, attributions: Tensor, mask: Tensor, decoys: Tensor | None, scope: str) -> "Maps":
        """Flatten `(N, C, T)` to the rows that `scope` scores."""
        dims = (1, 2) if scope == "sample" else (0, 1)
        flat = None if decoys is None else decoys.flatten(*dims)
        return cls(attributions.flatten(*dims), mask.flatten(*dims), flat)

    @cached_property
    def values(self) -> Tensor:
        return as_float(self.raw)

    @cached_property
    def inside(self) -> Tensor:
        """The mask as floats."""
        return self.mask.view(torch.uint8).to(self.values.dtype)  # bytes convert faster than bools

    @cached_property
    def n_masked(self) -> Tensor:
        return self.inside.sum(1)

    @property
    def n_unmasked(self) -> Tensor:
        return self.raw.shape[1] - self.n_masked

    @property
    def prevalence(self) -> Tensor:
        return self.n_masked / self.raw.shape[1]

    @cached_property
    def ranking(self) -> Ranking:
        return Ranking.of(self.raw, self.mask, self.values.dtype)

    def above_chance(self, score: Tensor) -> Tensor:
        """Rescale so that the prevalence becomes 0 and 1 stays 1."""
        return (score - self.prevalence) / (1 - self.prevalence)

    def in_unit_range(self) -> "Maps":
        """Scale each row to [0, 1]; a constant one becomes zeros."""
        low, high = self.values.aminmax(dim=1, keepdim=True)
        return Maps((self.values - low) / (high - low).where(high > low, 1), self.mask)

    def defined(self, scores: Tensor) -> Tensor:
        """Give NaN where the mask is empty or full, since any map is then as good as another."""
        return scores.where((self.n_masked > 0) & (self.n_unmasked > 0), torch.nan)


def averaged(scores: Tensor, average: str | None) -> Tensor:
    """Return `(N,)` scores as they are, or their mean without NaN."""
    macro = average is not None and choose("average", average, ("macro", "per_sample")) == "macro"
    return scores.nanmean() if macro else scores


class MaskOptions(TypedDict, total=False):
    """The keywords of every function that compares maps with masks.

    Attributes:
        average: `"macro"` (the default) gives one mean. `"per_sample"` gives `(N,)`.
            `"per_dimension"` gives `(C,)`, and implies `scope="channel"`. None gives every score:
            `(N,)`, or `(N, C)` with `scope="channel"`.
        scope: `"sample"` (the default) scores all channels together, so that attribution in a wrong
            channel lowers the score. `"channel"` scores each channel alone.
        lengths: Each series' own number of steps. The padding after them is not counted.
        sample_indices: The samples to score. They are selected from the mask, and also from the
            attributions unless those already have the size of the selection.
        dim_indices: Likewise, the channels to score.
        data_format: `"channels_last"` for `(N, T, C)`. A dataset brings its own.
        validate: If False, the values are not checked, so the call never waits for the device.
    """

    average: Average | None
    scope: Scope | None
    lengths: TensorLike | None
    sample_indices: Indices | None
    dim_indices: Indices | None
    data_format: str | None
    validate: bool


shows_mask_options = showing(MaskOptions, {"average": "macro", "validate": True})


def require_keywords(given: Mapping[str, object], known: Collection[str]) -> None:
    """Refuse a keyword that `**options` would swallow."""
    if unknown := given.keys() - known:
        expected = ", ".join(sorted(known))
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; expected {expected}")


def warn_empty_masks() -> None:
    """Some empty masks are usual, and are left out. This is for when all are."""
    warn(
        "empty_mask",
        "every mask is empty, so there is nothing to find and the scores are NaN. Mark the "
        "features with 1, or leave the masks out",
    )


def against_mask(
    formula: Callable[[Maps], Tensor],
    attributions: TensorLike,
    mask: MaskLike,
    decoy_mask: MaskLike | None = None,
    /,
    **options: Unpack[MaskOptions],
) -> Tensor:
    """Check the arguments, and apply a formula to the maps as rows of points."""
    require_keywords(options, MaskOptions.__annotations__)
    average = options.get("average", "macro")
    scope = options.get("scope")
    mean = None if average is None else choose("average", average, get_args(Average))
    implied = "channel" if mean == "per_dimension" else None
    rows_are = implied if scope is None else choose("scope", scope, get_args(Scope))
    if implied and rows_are != implied:
        raise ValueError("average='per_dimension' needs scope='channel'")
    masks = GivenMasks(mask, options.get("data_format"))
    batch = _selected(as_tensor(attributions), masks, decoy_mask, options)
    if rows_are is None and masks.is_dataset and batch.x.shape[1] > 1 and decoy_mask is None:
        warnings.warn(
            "all channels are scored together, while xaitimesynth scores each alone. "
            "Choose scope='sample' or scope='channel'",
            stacklevel=3,
        )

    def of_one_length(rows: RowIndex, length: int) -> Tensor:
        part = batch[rows]
        series: Any = [
            s if s is None else s[..., :length] for s in (part.x, part.mask, part.decoy_mask)
        ]
        maps = Maps.of(series[0], series[1], series[2], rows_are or "sample")
        scores = maps.defined(formula(maps))
        return scores.view(part.x.shape[:2]) if rows_are == "channel" else scores

    scores = batch.per_length(of_one_length)
    if mean == "macro":
        # One batch may well have no feature at all, unless a mean is asked of it.
        result = scores.nanmean()
        is_undefined = options.get("validate", True) and scores.numel() and result.isnan()
        if is_undefined and batch.mask is not None and not batch.mask.any():
            warn_empty_masks()
        return result
    if mean is None or scores.ndim == 1:
        return scores
    return scores.nanmean(0 if mean == "per_dimension" else 1)


def _selected(
    given: Tensor, masks: GivenMasks, decoy_mask: MaskLike | None, options: MaskOptions
) -> Batch:
    """Return the chosen samples and channels, with the maps as `x`."""
    samples = options.get("sample_indices")
    dimensions = options.get("dim_indices")
    values, rows = _select(_arranged(given, masks, samples, dimensions), 0, samples, len(masks))
    if samples is None and len(values) != len(masks):
        raise ValueError(f"attributions has {len(values)} samples, and mask has {len(masks)}")
    found: dict[str, Any] = {"mask": masks[rows]}
    values, channels = _select(values, 1, dimensions, found["mask"].shape[1])
    if decoy_mask is not None:
        decoys = GivenMasks(decoy_mask, masks.data_format)
        if len(decoys) != len(masks):
            raise ValueError(f"decoy_mask has {len(decoys)} samples, and mask has {len(masks)}")
        found["decoy_mask"] = (
            decoys.field("decoy_mask", rows) if decoys.is_dataset else decoys[rows]
        )
    validate = options.get("validate", True)
    for name in (name for name in found if found[name] is not None):
        marked = send(found[name][:, channels], values.device)
        require_match("attributions", values.shape, name, marked.shape)
        found[name] = as_mask(marked, name) if validate else marked.bool()
    lengths = masks.field("length") if options.get("lengths") is None else options["lengths"]
    if lengths is not None and as_tensor(lengths).numel() == len(masks):
        lengths = as_tensor(lengths).reshape(-1)[rows]
    batch = Batch.of(values, None, lengths, **found)
    if validate:
        ids = rows if isinstance(rows, Tensor) else None
        require_finite(batch.padded(values, 0), "attributions", ids)
    return batch


def _arranged(
    values: Tensor, masks: GivenMasks, sample_indices: Indices | None, dim_indices: Indices | None
) -> Tensor:
    """Return `(N, C, T)`. Against a dataset, xaitimesynth's shapes pass where they fit one way."""
    if not masks.is_dataset:
        return standard(values, masks.data_format, "attributions")
    _, n_channels, n_steps = masks[:1].shape
    n = len(masks) if sample_indices is None else resolve_indices(sample_indices, len(masks)).size
    if values.shape == (n_steps,) and n > 1:
        raise ValueError(
            f"attributions is one series, and the dataset has {n}; say which with "
            "sample_indices=[i]"
        )
    as_rows = values.ndim == 2 and values.shape[1] == n_steps and len(values) in (n, len(masks))
    if n == 1 and values.ndim < 3 and not as_rows:  # one sample, without its batch axis
        values = values[None]
    values = standard(values, masks.data_format, "attributions")
    counts = (
        n_channels,
        0 if dim_indices is None else resolve_indices(dim_indices, n_channels).size,
    )
    swapped = values.shape[1] == n_steps != values.shape[2] and values.shape[2] in counts
    return values.mT if swapped else values


def _select(
    values: Tensor, axis: int, indices: Indices | None, size: int
) -> tuple[Tensor, RowIndex]:
    """Apply a selection among the mask's `size` entries to `values`, unless it already was."""
    if indices is None:
        return values, slice(None)
    keyword, what = (("sample_indices", "samples"), ("dim_indices", "channels"))[axis]
    places = resolve_indices(indices, size).reshape(-1)
    chosen = torch.from_numpy(places)
    if values.shape[axis] == len(chosen):
        if len(chosen) == size and places.tolist() != list(range(size)):
            raise ValueError(
                f"{keyword} reorders all {what}, so it is unclear whether the attributions are in "
                f"that order or in the mask's. Put both in one order, and leave {keyword} out"
            )
        return values, chosen
    if values.shape[axis] != size:
        raise ValueError(
            f"attributions has {values.shape[axis]} {what}; expected the "
            f"mask's {size} or the {len(chosen)} selected"
        )
    return values.index_select(axis, send(chosen, values.device)), chosen
