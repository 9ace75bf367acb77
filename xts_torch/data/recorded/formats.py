"""Read recorded series from `.ts` files, tables and `.npz` archives."""

from pathlib import Path

from xts_torch.data.recorded.npz import read_npz
from xts_torch.data.recorded.raw import RawSeries, require_size
from xts_torch.data.recorded.tables import read_ucr
from xts_torch.data.recorded.ts import read_ts
from xts_torch.support.errors import DefinitionError, located

SUFFIXES = (".ts", ".tsv", ".txt", ".csv", ".npz")


def read_series(path: Path, data_format: str | None = None) -> RawSeries:
    """Read a file by its ending; `data_format` is the layout of an archive's arrays."""
    require_size(path)
    suffix = path.suffix.casefold()
    with located(file=path):
        if suffix == ".npz":
            return read_npz(path, data_format)
        if suffix not in (*SUFFIXES, ""):  # the archive of 2015 has no endings
            raise DefinitionError(f"expected a file that ends in one of {', '.join(SUFFIXES)}")
        return read_ts(path) if suffix == ".ts" else read_ucr(path)
