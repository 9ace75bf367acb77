"""A dataset's epoch, in memory that its DataLoader workers share."""

import os
from collections.abc import Iterator
from functools import cache
from multiprocessing.context import get_spawning_popen
from multiprocessing.sharedctypes import RawArray
from typing import Any

_SLOTS = 4096
# Never freed: a worker may still read a slot whose dataset this process has dropped.
_BLOCKS: list[Any] = []


def _slots() -> Iterator[tuple[Any, int]]:
    while True:
        _BLOCKS.append(block := RawArray("q", _SLOTS))
        yield from ((block, slot) for slot in range(_SLOTS))


@cache
def _free_slots(process: int) -> Iterator[tuple[Any, int]]:
    return _slots()  # a forked process must not hand out its parent's


class Epoch:
    """An integer that persistent workers see change. Thousands take one file descriptor.

    A copy, or a pickle for anything but starting a process, is a new and independent one.
    """

    def __init__(self, value: int, place: tuple[Any, int] | None = None) -> None:
        self._block, self._slot = place or next(_free_slots(os.getpid()))
        if place is None:
            self.set(value)

    def get(self) -> int:
        return int(self._block[self._slot])

    def set(self, value: int) -> None:
        self._block[self._slot] = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Epoch, (self.get(), (self._block, self._slot) if get_spawning_popen() else None)
