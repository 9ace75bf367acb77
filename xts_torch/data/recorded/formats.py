"""The file formats of recorded series. A new one is a reader and a line in one of two tables."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.npz import read_npz
from xts_torch.data.recorded.raw import RawSeries, require_size
from xts_torch.data.recorded.tables import read_parquet, read_text
from xts_torch.data.recorded.ts import read_ts
from xts_torch.support.errors import DefinitionError

if TYPE_CHECKING:
    import pandas as pd

Table = tuple["pd.DataFrame", TableLayout]

# These say themselves where their series are. A reader also gets the layout of any arrays.
READERS: dict[str, Callable[[Path, str | None], RawSeries]] = {".ts": read_ts, ".npz": read_npz}
TABLE_READERS: dict[str, Callable[[Path, TableLayout], Table]] = {
    ".tsv": read_text,
    ".txt": read_text,
    ".csv": read_text,
    ".parquet": read_parquet,
}
SUFFIXES = (*READERS, *TABLE_READERS)


def read_file(path: Path, layout: TableLayout, data_format: str | None = None) -> RawSeries | Table:
    """Read a file by its ending."""
    require_size(path)
    suffix = path.suffix.casefold() or ".txt"  # the UCR archive of 2015 has no endings
    if suffix in TABLE_READERS:
        return TABLE_READERS[suffix](path, layout)
    if suffix not in READERS:
        raise DefinitionError(f"expected a file that ends in one of {', '.join(SUFFIXES)}")
    if layout.model_copy(update={"window": None, "stride": None}).is_stated:
        raise DefinitionError(
            f"a {suffix} file has no columns; of the keywords for tables it takes only window and "
            "stride"
        )
    return READERS[suffix](path, data_format)
