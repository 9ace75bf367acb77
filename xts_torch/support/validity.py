"""Warnings about a result. They are collected while a public call runs, and raised at its end."""

import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType


class ValidityWarning(UserWarning):
    """The call ran, but its numbers may not mean what they seem to.

    The message names the evidence and the argument that settles it. `compare` keeps each in
    `results.settings["warnings"]`.
    """


@dataclass(frozen=True)
class WarningRecord:
    """One warning: its kind as a short `code`, and the `subject`, such as a method's label."""

    code: str
    subject: str
    message: str


Warnings = dict[tuple[str, str], WarningRecord]  # by code and subject

_COLLECTED: ContextVar[Warnings | None] = ContextVar("warnings", default=None)
_PACKAGE = str(Path(__file__).parents[1])


def warn(code: str, message: str, subject: str = "") -> None:
    """Note a warning. Of several with the same code and subject, a call keeps the first."""
    with collect_warnings() as found:
        found.setdefault((code, subject), WarningRecord(code, subject, message))


@contextmanager
def collect_warnings(known: Collection[tuple[str, str]] = ()) -> Iterator[Warnings]:
    """Collect the block's warnings. The outermost block raises those that are not `known`."""
    if (outer := _COLLECTED.get()) is not None:
        yield outer
        return
    found: Warnings = {}
    token = _COLLECTED.set(found)
    try:
        yield found
    except Exception as error:
        if found:  # one of them may be the cause
            vars(error).setdefault("__notes__", []).extend(w.message for w in found.values())
        raise
    finally:
        _COLLECTED.reset(token)
    for key, warning in found.items():
        if key not in known:
            warnings.warn(warning.message, ValidityWarning, stacklevel=_callers_level())


@contextmanager
def muted() -> Iterator[None]:
    """Drop the block's warnings, which are about something that the user did not bring."""
    token = _COLLECTED.set({})
    try:
        yield
    finally:
        _COLLECTED.reset(token)


def _callers_level() -> int:
    """Count the frames up to the user's own line."""
    level, ours = 1, (_PACKAGE, contextmanager.__code__.co_filename)
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(ours):
        level, frame = level + 1, frame.f_back
    return level
