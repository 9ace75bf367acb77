"""From a user's arguments to rows of points, and from their scores to an average."""

import warnings
from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from xts_torch.batch import Batch, RowIndex, require_match, standard
from xts_torch.data.adapter import MaskLike, is_dataset, mask_source
from xts_torch.data.source import Source
from xts_torch.metrics.context import MetricContext
from xts_torch.metrics.explained import Explained, explained, per_length
from xts_torch.metrics.maps import Maps, Scope
from xts_torch.support.devices import send
from xts_torch.support.docstrings import forwards_to
from xts_torch.support.errors import choose
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.tensors import TensorLike, as_mask, as_tensor, require_finite
from xts_torch.support.validity import warn

Average = Literal["macro", "per_sample", "per_dimension"]
Mean = Literal["macro", "per_sample"] | None


def averaged(scores: Tensor, average: str | None) -> Tensor:
    """Return `(N,)` scores as they are, or their mean without NaN."""
    macro = average is not None and choose("average", average, ("macro", "per_sample")) == "macro"
    return scores.nanmean() if macro else scores


def warn_masks(n_full: int, n_empty: int, n: int) -> None:
    """Warn of masks that make scores meaningless. Some empty ones are usual, and are left out."""
    if n_full:
        warn(
            "full_mask",
            f"the mask covers every point in {n_full} of {n} series, so any map lies inside it and "
            "their scores say nothing of the method. Mark only the features, or leave those series "
            "out",
        )
    if n_empty == n:
        warn(
            "empty_mask",
            "every mask is empty, so there is nothing to find and the scores are NaN. Mark the "
            "features with 1, or leave the masks out",
        )


def without_mask(
    formula: Callable[[Explained], Tensor],
    /,
    attributions: TensorLike,
    *,
    average: Mean = "macro",
    lengths: TensorLike | None = None,
    data_format: str | None = None,
    **options: Any,
) -> Tensor:
    """Apply a metric that reads nothing but the maps.

    Args:
        attributions: The maps, as a tensor or an array `(N, C, T)` or `(N, T)`.
        average: `"macro"` gives the mean over the samples. `"per_sample"` or None gives each score.
        lengths: Each series' own number of steps. The padding after them is not counted.
        data_format: `"channels_last"` for `(N, T, C)`.

    Returns:
        One number or `(N,)`, as `average` says, on the device of the attributions.
    """
    batch = Batch.of(standard(attributions, data_format, "attributions"), None, lengths)
    batch.require_finite(batch.x, "attributions")
    e = explained(batch.x, batch.ids, MetricContext(batch))
    return averaged(per_length(e, formula), average)


def against_mask(
    formula: Callable[[Maps], Tensor],
    /,
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: Average | None = "macro",
    scope: Scope | None = None,
    lengths: TensorLike | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
    **options: Any,
) -> Tensor:
    """Apply a metric that compares each map with its mask.

    Args:
        attributions: The maps, as a tensor or an array `(N, C, T)` or `(N, T)`.
        mask: True or 1 on the features, in the same shape; or a dataset that has masks.
        average: `"macro"` gives one mean. `"per_sample"` gives `(N,)`. `"per_dimension"` gives
            `(C,)`, and implies `scope="channel"`. None gives every score: `(N,)`, or `(N, C)` with
            `scope="channel"`. Means leave out NaN.
        scope: `"sample"` (the default) scores all channels together, so that attribution in a wrong
            channel lowers the score. `"channel"` scores each channel alone.
        lengths: Each series' own number of steps. The padding after them is not counted.
        sample_indices: The samples to score. They are selected from the mask, and also from the
            attributions unless those already have the size of the selection.
        dim_indices: The channels to score. They are selected from the mask, and also from the
            attributions unless those already have the size of the selection.
        data_format: `"channels_last"` for `(N, T, C)`. A dataset brings its own.
        validate: If False, the values are not checked, so the call never waits for the device.

    Returns:
        The scores, averaged as `average` says, on the device of the attributions. A sample with an
        empty mask scores NaN.
    """
    decoy_mask = options.get("decoy_mask")
    mean = None if average is None else choose("average", average, get_args(Average))
    implied = "channel" if mean == "per_dimension" else None
    rows_are = implied if scope is None else choose("scope", scope, get_args(Scope))
    if implied and rows_are != implied:
        raise ValueError("average='per_dimension' needs scope='channel'")

    masks = mask_source(mask, data_format)
    values = _arranged(as_tensor(attributions), masks, sample_indices, dim_indices)
    values, rows = _select(values, 0, sample_indices, len(masks))
    if sample_indices is None and len(values) != len(masks):
        raise ValueError(f"attributions has {len(values)} samples, and mask has {len(masks)}")
    truth = masks.columns(["mask"], rows)["mask"]
    values, channels = _select(values, 1, dim_indices, truth.shape[1])
    truth = send(truth[:, channels], values.device)
    require_match("attributions", values.shape, "mask", truth.shape)
    lengths = masks.column("length") if lengths is None else lengths
    if lengths is not None and as_tensor(lengths).numel() == len(masks):
        lengths = as_tensor(lengths).reshape(-1)[rows]
    padded = None if lengths is None else Batch.of(values, None, lengths)
    if validate:
        counted = padded.padded(values, 0) if padded else values
        require_finite(counted, "attributions", rows if isinstance(rows, Tensor) else None)
    if rows_are is None and masks.is_ours and truth.shape[1] > 1 and decoy_mask is None:
        warnings.warn(
            "all channels are scored together, while xaitimesynth scores each alone. "
            "Choose scope='sample' or scope='channel'",
            stacklevel=3,
        )
    marked, decoys = as_mask(truth) if validate else truth.bool(), None
    if decoy_mask is not None:
        source = mask_source(decoy_mask, masks.layout.given_format)
        if len(source) != len(masks):
            raise ValueError(f"decoy_mask has {len(source)} samples, and mask has {len(masks)}")
        decoys = source.column("decoy_mask" if source.is_ours else "mask", rows)
    if decoys is not None:
        decoys = send(decoys[:, channels], values.device)
        require_match("decoy_mask", decoys.shape, "mask", truth.shape)
        decoys = as_mask(decoys, "decoy_mask") if validate else decoys.bool()

    rows_seen: list[Maps] = []

    def of_rows(*series: Any) -> Tensor:
        maps = Maps.of(*series, scope=rows_are or "sample")  # type: ignore[misc]
        scores = maps.defined(formula(maps))
        rows_seen.append(maps)
        return scores.view(series[0].shape[:2]) if rows_are == "channel" else scores

    def of_one_length(part: RowIndex, length: int) -> Tensor:
        return of_rows(*(s if s is None else s[part, :, :length] for s in (values, marked, decoys)))

    scores = padded.per_length(of_one_length) if padded else of_rows(values, marked, decoys)
    if validate and scores.numel():
        n_full = sum(int((maps.n_unmasked == 0).sum()) for maps in rows_seen)
        # One batch may well have no feature at all, unless a mean is asked of it.
        empty = mean == "macro" and not any(maps.n_masked.any() for maps in rows_seen)
        warn_masks(n_full, scores.numel() * empty, scores.numel())
    if mean == "macro":
        return scores.nanmean()
    if mean is None or scores.ndim == 1:
        return scores
    return scores.nanmean(0 if mean == "per_dimension" else 1)


@forwards_to(against_mask)
def against_decoys(
    formula: Callable[[Maps], Tensor],
    /,
    attributions: TensorLike,
    mask: MaskLike,
    decoy_mask: MaskLike | None = None,
    **options: Any,
) -> Tensor:
    """Apply a metric that needs the decoys too.

    Args:
        decoy_mask: True or 1 on the decoys. A dataset as `mask` brings its own.
    """
    if decoy_mask is None and not is_dataset(mask):
        raise TypeError("decoy_mask: expected the decoys' mask, or a dataset as `mask`")
    decoys = mask if decoy_mask is None else decoy_mask
    return against_mask(formula, attributions, mask, decoy_mask=decoys, **options)


def _arranged(
    values: Tensor, masks: Source, sample_indices: Indices | None, dim_indices: Indices | None
) -> Tensor:
    """Return `(N, C, T)`. Against a dataset, xaitimesynth's shapes pass where they fit one way."""
    if not masks.is_ours:
        return standard(values, masks.layout.data_format, "attributions")
    _, n_channels, n_steps = masks.columns(["mask"], slice(1))["mask"].shape
    n = len(masks) if sample_indices is None else resolve_indices(sample_indices, len(masks)).size
    if values.shape == (n_steps,) and n > 1:
        raise ValueError(
            f"attributions is one series, and the dataset has {n}; say which with "
            "sample_indices=[i]"
        )
    as_rows = values.ndim == 2 and values.shape[1] == n_steps and len(values) in (n, len(masks))
    if n == 1 and values.ndim < 3 and not as_rows:  # one sample, without its batch axis
        values = values[None]
    values = standard(values, masks.layout.data_format, "attributions")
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
            warn(
                "reordered",
                f"{keyword} picks as many {what} as there are, so it rearranges the mask alone: "
                f"the attributions are taken to be in that order already. If they are in the "
                f"mask's order, leave {keyword} out",
                keyword,
            )
        return values, chosen
    if values.shape[axis] != size:
        raise ValueError(
            f"attributions has {values.shape[axis]} {what}; expected the "
            f"mask's {size} or the {len(chosen)} selected"
        )
    return values.index_select(axis, send(chosen, values.device)), chosen
