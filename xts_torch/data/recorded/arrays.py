"""Series that come as arrays: in memory, or in an `.npz` file. Nothing is ever unpickled."""

import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from xts_torch.core.batch import MASKS, Batch, Layout, require_match, standard
from xts_torch.core.errors import DefinitionError
from xts_torch.core.tensors import as_mask, as_tensor
from xts_torch.data.recorded.labels import with_labels
from xts_torch.data.recorded.recording import Array, Recording, end_to_end, float_type
from xts_torch.data.recorded.text import require_unpacked_size

_KEYS = ("x", "y", *MASKS, "length", "lengths")


def recording_of(
    given: Any, data_format: str | None, lengths: Any = None, name: str = "X"
) -> Recording:
    """Copy an array, or a list of series of any lengths."""
    if not len(given):
        raise DefinitionError("expected at least one series", (name,))
    if hasattr(given, "columns") and hasattr(given.iat[0, 0], "__len__"):
        given = _unnested(given, data_format)
    if not isinstance(given, list | tuple) and getattr(given, "dtype", None) != np.dtype(object):
        x = _floats(given, data_format, name)
        own = Batch.of(torch.from_numpy(x), lengths=lengths).lengths.numpy()
        return Recording.of(end_to_end(x, own), own)
    series = [_floats(as_tensor(one)[None], data_format, name)[0] for one in given]
    for row, one in enumerate(series):
        if len(one) != len(series[0]):
            raise DefinitionError(
                f"sample {row} has {len(one)} channel(s), and the first has {len(series[0])}. "
                "For series (T, C), pass data_format='channels_last'",
                (name,),
            )
    if lengths is not None:
        return recording_of(np.stack(series), "channels_first", lengths, name)
    return Recording.of(np.concatenate(series, 1), np.array([one.shape[1] for one in series]))


def _floats(given: Any, data_format: str | None, name: str) -> Array:
    x = standard(given, data_format, name).cpu()
    values = (x.float() if x.dtype == torch.bfloat16 else x).numpy()
    return values.astype(float_type([values.dtype]), copy=False)


def _unnested(frame: Any, data_format: str | None) -> list[Array]:
    """Read sktime's nested frames, which hold one channel of one series in each cell."""
    axis = int(Layout.named(data_format).channels_last)
    try:
        return [np.stack(list(row), axis) for row in frame.to_numpy()]
    except ValueError:
        raise DefinitionError(
            "expected an array (N, C, T), or a nested frame whose cells in a row are equally long. "
            "For a table with named columns, use RecordedTSDataset.from_frame"
        ) from None


def marks_of(given: Any, data_format: str | None, name: str, shape: tuple[int, ...]) -> Array:
    """Return a mask as `(N, C, T)`. It may lack channels, or be one of steps for all samples."""
    is_one = np.ndim(given[0]) == 0
    read = recording_of(as_tensor(given)[None] if is_one else given, data_format, None, name)
    mask = as_mask(read.cut(read.values, int(read.lengths.max())), name)
    mask = mask.expand(shape[0] if is_one else -1, shape[1] if mask.shape[1] == 1 else -1, -1)
    require_match(name, mask.shape, "the series", shape)
    return mask.numpy().copy()


def with_mask(
    recording: Recording, given: Any, data_format: str | None, name: str, n_steps: int
) -> Recording:
    """Give whole series a mask that is shaped like them, at `n_steps`."""
    if given is None:
        return recording
    mask = marks_of(given, data_format, name, (len(recording), len(recording.values), n_steps))
    return recording.changed(
        by_step={**recording.by_step, name: end_to_end(mask, recording.lengths)}
    )


def read_npz(
    path: Path, data_format: str | None, classes: Sequence[Any] | None
) -> tuple[Recording, int | None]:
    """Read `X`, and any of `y`, `mask`, `decoy_mask` and `lengths`. If padded, also return T."""
    require_unpacked_size(path, "an .npz archive; write it with numpy.savez")
    with np.load(path, allow_pickle=False) as archive:
        names = {name.casefold(): name for name in archive.files}
        if "x" not in names:
            raise DefinitionError(f"expected the arrays X and y, got {', '.join(archive.files)}")
        try:
            found: dict[str, Any] = {key: archive[names[key]] for key in _KEYS if key in names}
        except (ValueError, zipfile.BadZipFile, zlib.error) as error:
            raise DefinitionError(
                f"an array is damaged or holds Python objects, which are never loaded ({error}). "
                "Save numbers and plain text only; pad unequal series, and add their `lengths`"
            ) from None
    lengths = found.get("lengths", found.get("length"))
    recording = recording_of(found["x"], data_format, lengths)
    n_steps = padded_steps(found["x"], data_format)
    for name in MASKS:
        recording = with_mask(recording, found.get(name), data_format, name, n_steps)
    return with_labels(recording, found.get("y"), classes), None if lengths is None else n_steps


def padded_steps(given: Any, data_format: str | None) -> int:
    """Return the steps of an array of padded series."""
    return standard(as_tensor(given[0])[None], data_format, "X").shape[-1]
