"""Files and folders that appear whole or not at all."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_DRAFT_PREFIX = ".xts-draft-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write, as a file or a folder; it becomes `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=path.parent) as scratch:
        draft = Path(scratch) / path.name
        yield draft
        draft.replace(path)


def discard(folder: Path) -> None:
    """Remove a folder so that it is never seen half emptied."""
    with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder.parent) as scratch:
        folder.rename(Path(scratch) / folder.name)


def sweep_drafts(folder: Path) -> None:
    """Remove the drafts that a killed process left in `folder`."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        shutil.rmtree(draft)
