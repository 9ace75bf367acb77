"""Files and folders that appear whole or not at all, and locks on them."""

import errno
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_DRAFT_PREFIX = ".xts-draft-"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a draft to write, as a file or a folder; it becomes `path` if the block succeeds."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=path.parent) as scratch:
            draft = Path(scratch) / path.name
            yield draft
            draft.replace(path)
    except OSError as error:  # which names the draft, or no file at all
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    except RuntimeError as error:  # torch.save's answer to a full disk
        raise OSError(errno.EIO, str(error), str(path)) from error


def discard(folder: Path) -> None:
    """Remove a folder so that it is never seen half emptied."""
    with tempfile.TemporaryDirectory(prefix=_DRAFT_PREFIX, dir=folder.parent) as scratch:
        folder.rename(Path(scratch) / folder.name)


def sweep_drafts(folder: Path) -> None:
    """Remove the drafts that a killed process left in `folder`."""
    for draft in folder.glob(f"{_DRAFT_PREFIX}*"):
        shutil.rmtree(draft)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[bool]:
    """Hold a lock among processes and leave no file; yield False if it is taken and not `wait`.

    The system frees the lock of a killed process.
    """
    lock = filelock.FileLock(path)
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout:
        yield False
        return
    try:
        yield True
    finally:
        with suppress(OSError):  # while it is held; whoever waits sees that, and starts again
            path.unlink()
        lock.release()
