"""A few explained samples, kept for a figure."""

from dataclasses import dataclass, field

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xts_torch.batch import Batch
from xts_torch.plots import plot_attributions

_MAX_EXAMPLES = 4


@dataclass
class Examples:
    """The first sample of each class that this rank explained, as `(C, T)` tensors."""

    series: dict[int, Tensor] = field(default_factory=dict)
    masks: dict[int, Tensor] = field(default_factory=dict)
    maps: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    kind: str = "class"

    def keep(self, batch: Batch, method: str, attributions: Tensor, regression: bool) -> None:
        """Take from a batch what is still missing; of a regression, the first samples."""
        assert batch.y is not None
        maps, self.kind = self.maps.setdefault(method, {}), "sample" if regression else "class"
        labels = (batch.ids if regression else batch.y).tolist()
        for label in sorted(set(labels) - set(maps))[: _MAX_EXAMPLES - len(maps)]:
            if self.series and batch.x.shape[1:] != next(iter(self.series.values())).shape:
                continue  # a loader may pad each batch to its own length
            for kept, values in (
                (maps, attributions),
                (self.series, batch.x),
                (self.masks, batch.mask),
            ):
                if values is not None:
                    kept[label] = values[labels.index(label)].to("cpu", copy=True)

    def plot(self) -> Figure:
        """Plot the series, masks and attributions."""
        labels = sorted(self.series)

        def stack(rows: dict[int, Tensor]) -> Tensor:
            return torch.stack([rows[label] for label in labels])

        return plot_attributions(
            stack(self.series),
            {method: stack(maps) for method, maps in self.maps.items()},
            stack(self.masks) if self.masks else None,
            titles=[f"{self.kind} {label}" for label in labels],
        )
