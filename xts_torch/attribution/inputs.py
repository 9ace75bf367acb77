"""What a method is asked to explain."""

import dataclasses
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from xts_torch.core.batch import RowIndex
from xts_torch.core.fills import RANDOM_FILLS, Fill, is_named
from xts_torch.core.streams import digest
from xts_torch.predict.prepared import BatchModel, PreparedModel


@dataclass(frozen=True)
class AttributionInput:
    """Series `(N, C, T)` without padding, and all that a method needs.

    Attributes:
        outputs: The model, as a function of such series.
        fill: What `baseline` was made from.
        rows: The cap on rows in one forward pass.
    """

    outputs: BatchModel
    x: Tensor
    target: Tensor
    baseline: Tensor
    fill: Fill
    rows: int
    seed: int

    @property
    def model(self) -> PreparedModel:
        return self.outputs.model

    @property
    def ids(self) -> Tensor:
        return self.outputs.batch.ids

    @property
    def n_channels(self) -> int:
        return self.x.shape[1]

    @property
    def n_steps(self) -> int:
        return self.x.shape[2]

    @property
    def copies(self) -> int:
        """How many altered copies of `x` fit in one pass."""
        return max(1, self.rows // len(self.x))

    @property
    def has_own_baseline(self) -> bool:
        return not (is_named(self.fill, "zero"))

    def select(self, rows: RowIndex, n_steps: int | None = None) -> "AttributionInput":
        """Return the input for some of the samples, cut to `n_steps`."""
        if (
            isinstance(rows, slice)
            and len(self.x[rows]) == len(self.x)
            and n_steps in (None, self.n_steps)
        ):
            return self
        x, baseline = (series[rows][..., :n_steps] for series in (self.x, self.baseline))
        return dataclasses.replace(
            self,
            outputs=self.outputs.select(rows),
            x=x,
            target=self.target[rows],
            baseline=baseline,
        )

    def split(self, size: int) -> list["AttributionInput"]:
        """Return inputs of at most `size` samples, as even as can be."""
        n_parts = math.ceil(len(self.x) / size)
        each, spare = divmod(len(self.x), n_parts)
        ends = [k * each + min(k, spare) for k in range(n_parts + 1)]
        return [self.select(slice(ends[k], ends[k + 1])) for k in range(n_parts)]

    def leaf(self) -> Tensor:
        """Return a copy of `x` to differentiate by."""
        return self.x.clone().requires_grad_()

    def draw_baselines(self, n: int) -> Tensor:
        """Return `(n, *x.shape)` draws of a random fill, or `(1, *x.shape)` of a fixed one."""
        if not (is_named(self.fill, *RANDOM_FILLS)):
            return self.baseline[None]
        draws = [self.outputs.batch.fill(self.fill, self.seed, "baselines", k) for k in range(n)]
        return torch.stack(draws)[..., : self.n_steps]

    def generators(self) -> list[torch.Generator]:
        """Return one for each sample, on the host, so that its draws do not depend on the batch."""
        seeds = (digest(self.seed, sample) % 2**32 for sample in self.ids.tolist())
        return [torch.Generator().manual_seed(seed) for seed in seeds]

    def features(self, segment: int | None, feature_mask: Tensor | None) -> Tensor:
        """Number the `(1, C, T)` points by the groups that are replaced together.

        By default a group is a run of `segment` steps, or else T / 15, in one channel.
        """
        if feature_mask is not None:
            given = feature_mask[..., : self.n_steps].to(self.x.device)
            return given.expand(1, *self.x.shape[1:]).clone()
        steps = segment_steps(segment, self.n_steps)
        run = torch.arange(self.n_steps, device=self.x.device) // steps
        channel = torch.arange(self.n_channels, device=self.x.device)[:, None]
        return (channel * math.ceil(self.n_steps / steps) + run)[None]

    @torch.no_grad()
    def undefined_baseline(self) -> str:
        """Say so if the model is undefined at the baseline; otherwise return an empty string."""
        if self.outputs.in_passes(self.baseline).isfinite().all():
            return ""
        return (
            "the model's output is NaN or infinite at the baseline, as when it divides by a "
            "series' own deviation. Choose another, such as baseline='gaussian'"
        )


def segment_steps(segment: int | None, n_steps: int) -> int:
    """Return the steps in a segment; by default T / 15."""
    return segment or max(1, round(n_steps / 15))
