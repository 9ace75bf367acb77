"""What lies behind an `Explained`: the batch, the model and the method."""

import dataclasses
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.fills import Fill
from xts_torch.engine.edited_outputs import SetOutputs
from xts_torch.engine.edits import Segments
from xts_torch.predict.prepared import BatchModel, PreparedModel

Value = TypeVar("Value")


@dataclass(frozen=True)
class MetricContext:
    """One batch under one method.

    Attributes:
        explain: `(batch, x, draw) -> maps` runs the method again.
        seconds: The time that the method took for a sample.
        cache: For this method's metrics. `shared` serves all of the batch's `n_methods`.
    """

    batch: Batch
    seed: int = 0
    model: PreparedModel | None = None
    explain: Callable[[Batch, Tensor, int], Tensor] | None = None
    seconds: float = 0.0
    cache: dict[Hashable, Any] = field(default_factory=dict)
    shared: dict[Hashable, Any] = field(default_factory=dict)
    n_methods: int = 1

    @cached_property
    def outputs(self) -> BatchModel:
        if self.model is None:
            raise ValueError("this metric needs the model, and there is none")
        return BatchModel(self.model, self.batch)

    def outputs_with(self, fill: Fill) -> BatchModel:
        """Return the model for series in which `fill` replaces points."""
        return BatchModel(self.outputs.model, self.batch.filled_by(fill, "fill"))

    def part(self, key: Hashable, batch: Batch) -> "MetricContext":
        """Return the context of some samples, or of one donor, with caches of its own."""
        shared = self.shared.setdefault(key, {})
        return dataclasses.replace(self, batch=batch, cache={}, shared=shared)

    def sets(self, x: Tensor, fill: Fill, numbers: Tensor, n_sets: int) -> SetOutputs:
        """Return the outputs for sets of segments. One table serves every method and metric."""
        key = (fill_key(fill), numbers.cpu().numpy().tobytes())
        if key not in self.shared:
            values = self.batch.fill(fill, self.seed, "fill")[..., : x.shape[-1]]
            work = (Segments.of(numbers), self.outputs.model.rows, n_sets * self.n_methods)
            # The fill is kept too, so that its id stays its own.
            self.shared[key] = SetOutputs(self.outputs_with(fill), x, values, *work), fill
        found: SetOutputs = self.shared[key][0]
        return found

    def cached(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        if key not in self.cache:
            self.cache[key] = compute()
        return self.cache[key]  # type: ignore[no-any-return]


def fill_key(fill: Fill) -> Hashable:
    """Return what tells fills apart in a cache."""
    return fill if isinstance(fill, str | float) else ("object", id(fill))
