"""A failure costs only its own score: that of one sample, under one method and one metric."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from xts_torch.core.errors import DefinitionError, NotApplicableError, is_out_of_memory, warn

Value = TypeVar("Value")
_HOPELESS = 64  # rows that have failed, with none that has not


class Task(NamedTuple):
    """A method, or one metric of it."""

    method: str
    metric: str = ""


class Lost(NamedTuple):
    """How many rows of a task have no score, and the first reason."""

    n_rows: int
    why: str
    is_unsuitable: bool
    is_out_of_memory: bool


@dataclass
class Failures:
    """Runs tasks on one rank, and counts the rows on which they fail."""

    errors: dict[Task, Exception] = field(default_factory=dict)
    served: Counter[Task] = field(default_factory=Counter)
    _lost: Counter[Task] = field(default_factory=Counter)
    _ended: set[Task] = field(default_factory=set)
    _out_of_memory: set[Task] = field(default_factory=set)

    def attempts(
        self, task: Task, work: Callable[[Tensor], Value], rows: Tensor, may_split: bool = True
    ) -> Iterator[tuple[Tensor, Value]]:
        """Yield rows with their `work(rows)`. If that fails, try each half of them."""
        if task in self._ended:
            self._lost[task] += len(rows)
            return
        try:
            value = work(rows)
        except Exception as error:
            if isinstance(error, NotApplicableError | DefinitionError):  # no row is to blame
                self._ended.add(task)
            if len(rows) == 1 or not may_split or task in self._ended:
                self.note(task, error, len(rows))
                return
        else:
            yield rows, value
            return
        for half in torch.tensor_split(rows, 2):
            yield from self.attempts(task, work, half)

    def note(self, task: Task, error: Exception, n_rows: int) -> None:
        """Count rows that have failed."""
        self.errors.setdefault(task, error)
        self._lost[task] += n_rows
        if is_out_of_memory(error):
            error.__traceback__ = None  # whose frames hold the tensors
            self._out_of_memory.add(task)
        if self._lost[task] >= _HOPELESS and not self.served[task]:
            self._ended.add(task)

    def lost(self) -> dict[Task, Lost]:
        """Return the failures as plain data, which can be sent to other ranks."""
        return {
            task: Lost(
                self._lost[task],
                str(error) if isinstance(error, NotApplicableError) else _named(error),
                isinstance(error, NotApplicableError),
                task in self._out_of_memory,
            )
            for task, error in self.errors.items()
        }


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"


def joined(shards: Iterable[dict[Task, Lost]]) -> dict[Task, Lost]:
    """Add up the failures of several ranks."""
    total: dict[Task, Lost] = {}
    for task, lost in (item for shard in shards for item in shard.items()):
        first = total.get(task, lost._replace(n_rows=0))
        total[task] = first._replace(
            n_rows=first.n_rows + lost.n_rows,
            is_out_of_memory=first.is_out_of_memory or lost.is_out_of_memory,
        )
    return total


def warn_of(task: Task, lost: Lost, n_rows: int) -> None:
    """Say which scores are NaN, and why."""
    subject = f"the method {task.method}"
    subject = f"the metric {task.metric} of {subject}" if task.metric else subject
    extent = ", so its scores are NaN"
    if lost.n_rows < n_rows:
        extent = f" on {lost.n_rows} of {n_rows} samples, so their scores are NaN"
    code = "out_of_memory" if lost.is_out_of_memory else "failed"
    code += f" {task.metric}" if task.metric else ""
    warn(code, f"{subject} failed{extent}. {lost.why}", task.method)
