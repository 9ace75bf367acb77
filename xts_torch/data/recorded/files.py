"""The file formats of recorded series."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xts_torch.core.errors import DefinitionError
from xts_torch.data.recorded.arrays import read_npz
from xts_torch.data.recorded.layout import TableLayout
from xts_torch.data.recorded.recording import Recording
from xts_torch.data.recorded.text import require_size
from xts_torch.data.recorded.ts import read_ts

TABLES = (".tsv", ".txt", ".csv", ".xlsx", ".parquet")
SUFFIXES = (".ts", ".npz", *TABLES)


def is_table(path: Path) -> bool:
    """Tell whether a file holds a table. The UCR archive of 2015 has no endings."""
    return path.suffix.casefold() in ("", *TABLES)


def read_file(
    path: Path,
    layout: TableLayout,
    classes: Sequence[Any] | None,
    missing: str,
    data_format: str | None = None,
    at_gaps: bool = False,
) -> tuple[Recording, int | None]:
    """Read a file by its ending. If it holds padded arrays, return their steps too."""
    require_size(path)
    suffix = path.suffix.casefold()
    if is_table(path):
        from xts_torch.data.recorded.frames import read_frame  # pandas loads slowly

        return read_frame(_table(path, layout, missing), layout, classes, missing, at_gaps), None
    if suffix not in SUFFIXES:
        raise DefinitionError(f"expected a file that ends in one of {', '.join(SUFFIXES)}")
    if layout.model_dump(exclude_defaults=True).keys() - {"window", "stride"}:
        raise DefinitionError(
            f"a {suffix} file has no columns; of the keywords for tables it takes only window and "
            "stride"
        )
    if suffix == ".npz":
        return read_npz(path, data_format, classes)
    return read_ts(path, classes, missing), None


def _table(path: Path, layout: TableLayout, missing: str) -> Any:
    import pandas as pd

    from xts_torch.data.recorded.delimited import read_table

    suffix = path.suffix.casefold()
    try:
        if suffix == ".parquet":
            return pd.read_parquet(path).iloc[layout.skip_rows :]
        return read_table(path, layout, missing)
    except ImportError:
        package = "openpyxl" if suffix == ".xlsx" else "pyarrow"
        raise DefinitionError(f"reading {suffix} needs {package}: pip install {package}") from None
