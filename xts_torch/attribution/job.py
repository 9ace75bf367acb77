"""What a method is asked to explain."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from xts_torch.fills import RANDOM_FILLS, Fill, fill_values
from xts_torch.streams import Stream
from xts_torch.support.layout import Layout
from xts_torch.support.network import Network


@dataclass(frozen=True)
class Job:
    """Series in the model's layout, with all that a method needs. `rows` caps a forward pass."""

    network: Network
    x: Tensor
    target: Tensor
    baseline: Tensor
    ids: Tensor
    layout: Layout
    fill: Fill
    rows: int
    seed: int
    warn: Callable[[str], None]

    @property
    def n_channels(self) -> int:
        return self.layout.to_standard(self.x).shape[1]

    @property
    def n_steps(self) -> int:
        return self.layout.to_standard(self.x).shape[2]

    @property
    def copies(self) -> int:
        """How many altered copies of `x` fit in one pass."""
        return max(1, self.rows // len(self.x))

    @property
    def random_baseline(self) -> bool:
        return isinstance(self.fill, str) and self.fill in RANDOM_FILLS

    def split(self, size: int) -> list["Job"]:
        """Return jobs of at most `size` samples, as even as can be."""
        n_parts = math.ceil(len(self.x) / size)
        columns = (c.tensor_split(n_parts) for c in (self.x, self.target, self.baseline, self.ids))
        return [
            dataclasses.replace(self, x=x, target=target, baseline=baseline, ids=ids)
            for x, target, baseline, ids in zip(*columns, strict=True)
        ]

    def leaf(self) -> Tensor:
        """Return a copy of `x` to differentiate by."""
        return self.x.clone().requires_grad_()

    def draw_baselines(self, n: int) -> Tensor:
        """Return `(n, *x.shape)` draws of a random fill, or `(1, *x.shape)` of a fixed one."""
        if not self.random_baseline:
            return self.baseline[None]
        stream = Stream.for_rows(self.ids, self.seed).fork("baselines")
        draws = (
            fill_values(self.fill, self.x, self.layout, stream.fork(k), self.seed) for k in range(n)
        )
        return torch.stack(list(draws))

    def segments(self, steps: int | None) -> Tensor:
        """Return Captum's `feature_mask` for runs of `steps` in each channel; by default T / 15."""
        steps = steps or max(1, round(self.n_steps / 15))
        segment = torch.arange(self.n_steps, device=self.x.device) // steps
        channel = torch.arange(self.n_channels, device=self.x.device)[:, None]
        return self.layout.from_standard(
            (channel * math.ceil(self.n_steps / steps) + segment)[None]
        )
