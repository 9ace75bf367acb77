"""From a user's arguments to rows of points, and from their scores to an average."""

import warnings
from collections.abc import Callable
from typing import Literal, TypedDict, get_args

import torch
from torch import Tensor

from xts_torch.metrics.formulas import Maps
from xts_torch.metrics.truth import MaskLike, Masks, require_match
from xts_torch.support.devices import send
from xts_torch.support.errors import choose
from xts_torch.support.indexing import Indices, resolve_indices
from xts_torch.support.inputs import as_mask, require_finite
from xts_torch.support.layout import TensorLike, standard

Formula = Callable[[Maps], Tensor]
Scope = Literal["sample", "channel"]
Average = Literal["macro", "per_sample", "per_dimension"]


class Options(TypedDict, total=False):
    """The keywords that every localisation metric takes.

    Attributes:
        average: `macro` (default), a scalar; `per_sample`, `(N,)`; `per_dimension`, `(C,)`, which
            implies channel scope; None, `(N,)` or `(N, C)` by scope. Means leave out NaN.
        scope: `sample` (default) scores all channels together; `channel` scores each alone.
        sample_indices, dim_indices: Select from the mask, and from the attributions unless those
            already have the selection's size.
        data_format: `channels_last` for `(N, T, C)`. A dataset brings its own.
        validate: If False, values go unchecked and the call never waits for the device.
    """

    average: Average | None
    scope: Scope | None
    sample_indices: Indices | None
    dim_indices: Indices | None
    data_format: str | None
    validate: bool


def as_rows(attributions: Tensor, mask: Tensor, scope: str) -> Maps:
    """Flatten `(N, C, T)` to the rows that `scope` scores."""
    dims = (1, 2) if scope == "sample" else (0, 1)
    return Maps(attributions.flatten(*dims), mask.flatten(*dims))


def score_rows(formula: Formula, maps: Maps) -> Tensor:
    """Apply a formula; a row with an empty mask has nothing to find, and gets NaN."""
    return formula(maps).where(maps.n_masked > 0, torch.nan)


def score(
    formula: Formula,
    attributions: TensorLike,
    mask: MaskLike,
    *,
    average: str | None = "macro",
    scope: str | None = None,
    sample_indices: Indices | None = None,
    dim_indices: Indices | None = None,
    data_format: str | None = None,
    validate: bool = True,
) -> Tensor:
    """Check the arguments, apply `formula` and average; see `Options`."""
    average = None if average is None else choose("average", average, get_args(Average))
    implied = "channel" if average == "per_dimension" else None
    scope = implied if scope is None else choose("scope", scope, get_args(Scope))
    if implied and scope != implied:
        raise ValueError("average='per_dimension' needs scope='channel'")

    masks = Masks(mask, data_format)
    values = standard(attributions, masks.data_format, "attributions")
    values, rows = _select(values, 0, sample_indices, len(masks))
    if sample_indices is None and len(values) != len(masks):
        raise ValueError(f"attributions has {len(values)} samples, and mask has {len(masks)}")
    truth = masks[rows]
    values, channels = _select(values, 1, dim_indices, truth.shape[1])
    truth = send(truth[:, channels], values.device)
    require_match("attributions", values.shape, "mask", truth.shape)
    if validate:
        require_finite(values, "attributions", rows if isinstance(rows, Tensor) else None)
    if scope is None and masks.truth is not None and truth.shape[1] > 1:
        warnings.warn(
            "all channels are scored together, while xaitimesynth scores each alone. "
            "Choose scope='sample' or scope='channel'",
            stacklevel=3,
        )

    scores = score_rows(formula, as_rows(values, as_mask(truth, validate), scope or "sample"))
    if scope == "channel":
        scores = scores.view(values.shape[:2])
    if average == "macro":
        return scores.nanmean()
    if average is None or scores.ndim == 1:
        return scores
    return scores.nanmean(0 if average == "per_dimension" else 1)


def _select(
    values: Tensor, axis: int, indices: Indices | None, size: int
) -> tuple[Tensor, Tensor | slice]:
    """Apply a selection among the mask's `size` entries to `values`, unless it already was."""
    if indices is None:
        return values, slice(None)
    chosen = torch.from_numpy(resolve_indices(indices, size).reshape(-1))
    if values.shape[axis] == len(chosen):
        return values, chosen
    if values.shape[axis] != size:
        raise ValueError(
            f"attributions has {values.shape[axis]} {('samples', 'channels')[axis]}; expected the "
            f"mask's {size} or the {len(chosen)} selected"
        )
    return values.index_select(axis, send(chosen, values.device)), chosen
