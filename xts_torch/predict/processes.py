"""The processes that share a job."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn

from xts_torch.core.errors import NonFiniteError
from xts_torch.predict.state import is_writable

Value = TypeVar("Value")


def _current(device: torch.device | None) -> AbstractContextManager[Any]:
    """NCCL sends objects through the current card, which is card 0 in every rank unless set."""
    return torch.cuda.device(device) if device and device.type == "cuda" else nullcontext()


@dataclass(frozen=True)
class Processes:
    """This process's place among those that share a job."""

    rank: int = 0
    count: int = 1

    @classmethod
    def current(cls) -> "Processes":
        """Return the default process group, or this process alone."""
        if dist.is_available() and dist.is_initialized():
            return cls(dist.get_rank(), dist.get_world_size())
        return cls()

    def gather(self, work: Callable[[], Value], device: torch.device | None = None) -> list[Value]:
        """Run `work` on each rank and give all the results to all.

        If it fails anywhere it fails everywhere, so that no rank is left waiting.
        """
        if self.count == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.count
        try:
            value = work()
        except Exception as error:
            kind = NonFiniteError if isinstance(error, NonFiniteError) else RuntimeError
            with _current(device):
                dist.all_gather_object(outcomes, kind(f"rank {self.rank} failed: {error}"))
            raise
        with _current(device):
            dist.all_gather_object(outcomes, value)
        for outcome in outcomes:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes

    def copy_first_buffers(self, modules: Iterable[nn.Module]) -> None:
        """Give every rank the buffers of rank 0: BatchNorm's drift apart during an epoch."""
        if self.count > 1:
            for buffer in filter(is_writable, (b for module in modules for b in module.buffers())):
                shared = buffer.detach().clone(memory_format=torch.contiguous_format)
                dist.broadcast(shared, src=0)
                buffer.data.copy_(shared)
