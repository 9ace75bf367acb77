"""NumPy's `.npz` archives, as `xts generate` writes them. Nothing is ever unpickled."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from xts_torch.batch import standard
from xts_torch.data.recorded.raw import RawSeries, require_size
from xts_torch.support.errors import DefinitionError

_KEYS = ("x", "y", "mask", "decoy_mask", "length", "lengths")


def read_npz(path: Path, data_format: str | None) -> RawSeries:
    """Read `X`, and any of `y`, `mask`, `decoy_mask` and `lengths`."""
    try:
        with zipfile.ZipFile(path) as archive:
            unpacked = sum(member.file_size for member in archive.infolist())
    except zipfile.BadZipFile:
        raise DefinitionError("not an .npz archive; write it with numpy.savez") from None
    require_size(path, unpacked)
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
    x, mask, decoys = (
        standard(found[key], data_format, key).numpy() if key in found else None
        for key in ("x", "mask", "decoy_mask")
    )
    assert x is not None
    lengths = found.get("lengths", found.get("length"))
    return RawSeries(x, found.get("y"), lengths, mask=mask, decoy_mask=decoys)
