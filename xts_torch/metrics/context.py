"""What lies behind an `Explained`: the batch, the model and the method."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from xts_torch.batch import Batch
from xts_torch.predict.runner import BatchModel, ModelRunner

Value = TypeVar("Value")


@dataclass(frozen=True)
class MetricContext:
    """One batch under one method.

    Attributes:
        clean: The model's `(N, K)` outputs for the batch.
        explain: `(batch, target, x, draw) -> maps` runs the method again.
        seconds: The time that the method took for a sample.
    """

    batch: Batch
    seed: int = 0
    model: ModelRunner | None = None
    clean: Tensor | None = None
    explain: Callable[[Batch, Tensor, Tensor, int], Tensor] | None = None
    seconds: float = 0.0
    cache: dict[Hashable, Any] = field(default_factory=dict)

    @cached_property
    def outputs(self) -> BatchModel:
        if self.model is None:
            raise ValueError("this metric needs the model, and there is none")
        return BatchModel(self.model, self.batch)

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]  # type: ignore[no-any-return]
