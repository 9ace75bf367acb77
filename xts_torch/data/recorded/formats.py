"""The file formats of recorded series. A new one is a reader and a line in `READERS`."""

from collections.abc import Callable
from pathlib import Path

from xts_torch.data.recorded.npz import read_npz
from xts_torch.data.recorded.raw import RawSeries, require_size
from xts_torch.data.recorded.tables import read_ucr
from xts_torch.data.recorded.ts import read_ts
from xts_torch.support.errors import DefinitionError, located

# A reader takes a path, and the layout of any arrays in the file.
READERS: dict[str, Callable[[Path, str | None], RawSeries]] = {
    ".ts": read_ts,
    ".tsv": read_ucr,
    ".txt": read_ucr,
    ".csv": read_ucr,
    ".npz": read_npz,
}


def is_table(path: Path) -> bool:
    """Tell whether a file holds rows and columns."""
    return READERS.get(path.suffix.casefold(), read_ucr) is read_ucr


def read_series(path: Path, data_format: str | None = None) -> RawSeries:
    """Read a file by its ending."""
    require_size(path)
    suffix = path.suffix.casefold() or ".txt"  # the UCR archive of 2015 has no endings
    with located(file=path):
        if suffix not in READERS:
            raise DefinitionError(f"expected a file that ends in one of {', '.join(READERS)}")
        return READERS[suffix](path, data_format)
