"""Doubts about a result: gathered while a public call runs, and raised once at its end."""

import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from types import FrameType

Warnings = dict[str, str]  # topic -> message

_OPEN: ContextVar[Warnings | None] = ContextVar("doubts", default=None)
_PACKAGE = str(Path(__file__).parents[1])


class ValidityWarning(UserWarning):
    """The call ran, but its numbers may not mean what they seem to.

    The message names the evidence and the argument that settles it. `compare` keeps each in
    `results.settings["warnings"]`.
    """


def warn(topic: str, message: str) -> None:
    """Note a doubt. Of several on one topic, a call keeps the first."""
    with collect_warnings() as doubts:
        doubts.setdefault(topic, message)


@contextmanager
def collect_warnings(known: Collection[str] = ()) -> Iterator[Warnings]:
    """Gather the block's doubts. The outermost block raises those whose topics are not `known`."""
    if (outer := _OPEN.get()) is not None:
        yield outer
        return
    doubts: Warnings = {}
    token = _OPEN.set(doubts)
    try:
        yield doubts
    except Exception as error:
        if doubts:  # one of them may be the cause
            vars(error).setdefault("__notes__", []).extend(doubts.values())
        raise
    finally:
        _OPEN.reset(token)
    for topic, message in doubts.items():
        if topic not in known:
            warnings.warn(message, ValidityWarning, stacklevel=_callers_level())


def _callers_level() -> int:
    """Count the frames up to the user's own line."""

    level, ours = 1, (_PACKAGE, contextmanager.__code__.co_filename)
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(ours):
        level, frame = level + 1, frame.f_back
    return level
