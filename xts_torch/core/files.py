"""Write files that appear whole or not at all."""

import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock

_DRAFT = ".xts-draft-"
_SAVING = ".xts-saving"


@contextmanager
def _draft(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`. A temporary folder would pass on its private permissions."""
    draft = path.with_name(f"{_DRAFT}{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
    except OSError as error:  # which names the draft, or no file at all
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        _remove(draft)


def _remove(draft: Path) -> None:
    if draft.is_dir():
        shutil.rmtree(draft)
    elif draft.exists():
        draft.unlink()


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a file to write, which becomes `path` if the block succeeds."""
    with _draft(path) as draft:
        yield draft
        draft.replace(path)


def write_folder(path: Path, files: Mapping[str, bytes]) -> None:
    """Write a new folder, which appears whole or not at all."""
    with _draft(path) as draft:
        for name, content in files.items():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        draft.rename(path)


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """Put files into a folder that may hold others. Through `current`, all change at once."""
    finish_writing(folder)
    write_folder(folder / _SAVING, files)
    finish_writing(folder)


def current(folder: Path, name: str) -> Path:
    """Return where a file's latest content is, even if `write_together` was interrupted."""
    return waiting if (waiting := folder / _SAVING / name).exists() else folder / name


def finish_writing(folder: Path) -> None:
    """Move into place what `write_together` has written."""
    if (waiting := folder / _SAVING).exists():
        for path in [path for path in waiting.rglob("*") if path.is_file()]:
            (target := folder / path.relative_to(waiting)).parent.mkdir(exist_ok=True)
            path.replace(target)
        shutil.rmtree(waiting)


def sweep_drafts(folder: Path) -> None:
    """Remove the drafts that a killed process left in `folder`."""
    for draft in folder.glob(f"{_DRAFT}*"):
        _remove(draft)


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
