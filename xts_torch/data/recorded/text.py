"""The lines and cells of users' files, and the limit on their size."""

import hashlib
import math
import re
import reprlib
import zipfile
from collections.abc import Iterator
from pathlib import Path

from xts_torch.core.errors import DefinitionError, TooLargeError

MAX_BYTES = 16 * 2**30
MISSING = ("", "?", "nan", "na", "n/a", "#n/a", "null")


def require_size(path: Path, n_bytes: int | None = None) -> None:
    """Refuse a file past the limit before reading any of it."""
    size = path.stat().st_size if n_bytes is None else n_bytes
    if size > MAX_BYTES:
        problem = f"{size / 2**30:,.1f} GiB is over the limit of {MAX_BYTES // 2**30} GiB"
        raise TooLargeError(f"{problem}; split the file", file=str(path))


def require_unpacked_size(path: Path, kind: str) -> None:
    """Do the same for what a zip file unpacks to. Errors call it a `kind`."""
    try:
        with zipfile.ZipFile(path) as archive:
            require_size(path, sum(member.file_size for member in archive.infolist()))
    except zipfile.BadZipFile:
        raise DefinitionError(f"not {kind}") from None


def file_hash(path: Path) -> str:
    """Return the SHA-256 of a file's bytes."""
    require_size(path)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def numbered_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their ends, counted from 1."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            if "\0" in file.read(4096):
                raise UnicodeError
            file.seek(0)
            yield from ((number, line) for number, line in enumerate(file, 1) if not line.isspace())
    except UnicodeError:
        raise DefinitionError("not UTF-8 text; save it as UTF-8") from None


def as_number(text: str) -> float | None:
    """Return a cell's value: NaN if it is missing, and None if it is no number."""
    bare = text.strip().strip("\"'")
    if bare.casefold() in MISSING:
        return math.nan
    try:
        return None if "_" in bare else float(bare)
    except ValueError:
        return None


def is_numeral(text: str) -> bool:
    """Tell whether a cell holds a number with any marks, or stands for a missing one."""
    return as_number(text) is not None or bool(re.fullmatch(r"[-+]?[\d.,]*\d([eE][-+]?\d+)?", text))


def not_a_number(text: str) -> str:
    """Say what is wrong with a cell that should be a number."""
    return f"expected a number, got {reprlib.repr(text.strip())}; write a missing value as NaN"
