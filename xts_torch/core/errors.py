"""Errors that say where the mistake is, and warnings that are given once for each public call."""

import difflib
import re
import reprlib
import sys
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import FrameType


class DefinitionError(ValueError):
    """A mistake in something a user wrote: a data set, a study, a method's options.

    Args:
        problem: What was found and what was expected.
        place: Keys and list positions that lead to the mistake.
        file: The file that holds it, if any.
    """

    def __init__(self, problem: str, place: tuple[str | int, ...] = (), file: str = "") -> None:
        super().__init__(problem, place, file)
        self.problem = problem
        self.place = place
        self.file = file

    def __str__(self) -> str:
        path = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in self.place)
        return ": ".join(filter(None, [self.file, path.removeprefix("."), self.problem]))


class TooLargeError(DefinitionError, MemoryError):
    """A request that cannot fit in memory."""


class NotApplicableError(ValueError):
    """A method cannot serve this kind of model, as one that needs gradients or a convolution."""


class TooFewError(ValueError):
    """There are too few series to measure anything."""


class NonFiniteError(ValueError):
    """A series, an attribution or a model's output holds NaN or infinity."""


def is_out_of_memory(error: BaseException) -> bool:
    """Tell whether an allocation failed. On a CPU and on MPS, torch raises a plain RuntimeError."""
    if isinstance(error, MemoryError):
        return not isinstance(error, TooLargeError)
    words = "out of memory|can't allocate memory|not enough memory|OutOfMemoryError"
    return isinstance(error, RuntimeError) and bool(re.search(words, repr(error)))


@contextmanager
def located(*place: str | int, file: object = "") -> Iterator[None]:
    """Put `place` and `file` in front of any `DefinitionError` raised inside."""
    try:
        yield
    except DefinitionError as error:
        if error.file:  # its place counts from the top of that other file
            raise
        raise type(error)(error.problem, place + error.place, str(file)) from None


def choose(what: str, name: object, valid: Collection[str]) -> str:
    """Return the member of `valid` that `name` spells, in any letter case."""
    if isinstance(name, str) and name in valid:
        return name
    if name is None:  # which would otherwise spell "none"
        raise DefinitionError(f"expected one of: {', '.join(valid)}; got an empty value")
    spellings = {option.casefold(): option for option in valid}
    typed = str(name).strip().casefold()
    if typed in spellings:
        return spellings[typed]
    problem = f"unknown {what} {reprlib.repr(name)}"
    if not valid:
        raise DefinitionError(f"{problem}; expected none")
    expected = f"expected one of: {', '.join(valid)}"
    if nearest := _nearest(typed[:100], spellings):
        raise DefinitionError(f"{problem}; the nearest is {spellings[nearest]!r} ({expected})")
    raise DefinitionError(f"{problem}; {expected}")


def _nearest(typed: str, names: Collection[str]) -> str | None:
    """Return the name that `typed` misspells or shortens, or the only one there is."""
    close = difflib.get_close_matches(typed, names, n=1, cutoff=0.6 if len(names) > 1 else 0)
    return next(iter(close or [n for n in names if len(typed) > 2 and n.startswith(typed)]), None)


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
    level = 1
    ours = (_PACKAGE, contextmanager.__code__.co_filename)
    frame: FrameType | None = sys._getframe(1)
    while frame and frame.f_code.co_filename.startswith(ours):
        level += 1
        frame = frame.f_back
    return level
