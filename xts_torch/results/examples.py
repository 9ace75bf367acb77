"""A few explained samples, kept for a figure."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from matplotlib.figure import Figure
from torch import Tensor

from xts_torch.core.batch import Batch
from xts_torch.core.names import Names
from xts_torch.plots.attributions import plot_attributions
from xts_torch.plots.canvas import label_time

_MAX_EXAMPLES = 4
_HOST = torch.device("cpu")


def plot_batch(
    batch: Batch, maps: Mapping[str, Tensor], titles: Sequence[str], names: Names
) -> Figure:
    """Plot every sample of a batch under its maps."""
    figure = plot_attributions(
        batch.x,
        maps,
        batch.mask,
        decoy_mask=batch.decoy_mask,
        lengths=None if batch.valid is None else batch.valid.sum((1, 2)),
        sample_indices=range(len(batch)),
        titles=titles,
        channel_names=names.channels or None,
        sampling_rate=names.sampling_rate,
    )
    if names.spectrum_of:
        for ax in figure.axes:
            if ax.get_xlabel():
                label_time(ax, names)
        figure.axes[0].set_ylabel("amplitude")
    return figure


@dataclass
class Examples:
    """The first sample of each class that this rank explained; of a regression, the first few."""

    names: Names
    samples: dict[int, Batch] = field(default_factory=dict)
    maps: dict[str, dict[int, Tensor]] = field(default_factory=dict)
    kind: str = "class"

    def keep(self, batch: Batch, method: str, attributions: Tensor) -> None:
        """Take from a batch what is still missing."""
        assert batch.y is not None
        by_class = not batch.y.is_floating_point() and batch.output is None and batch.y.min() >= 0
        maps, self.kind = self.maps.setdefault(method, {}), "class" if by_class else "sample"
        if any(kept.x.shape[1:] != batch.x.shape[1:] for kept in self.samples.values()):
            return  # a loader may pad each batch to its own length
        labels = (batch.y if by_class else batch.ids).tolist()
        for label in sorted(set(labels) - set(maps))[: _MAX_EXAMPLES - len(maps)]:
            row = torch.tensor([labels.index(label)], device=_HOST)
            maps[label] = attributions[int(row)].to(_HOST, copy=True)
            if label not in self.samples:
                self.samples[label] = batch[row].to(_HOST)

    def plot(self) -> Figure:
        """Plot the series, masks and attributions."""
        labels = sorted(self.samples)
        batch = Batch.join([self.samples[label] for label in labels])
        titles = [self.names.of_class(k) if self.kind == "class" else f"sample {k}" for k in labels]
        if batch.output is not None:
            titles = [
                f"{a}, output {b}" for a, b in zip(titles, batch.output.tolist(), strict=True)
            ]
        return plot_batch(
            batch,
            {name: torch.stack([maps[k] for k in labels]) for name, maps in self.maps.items()},
            titles,
            self.names,
        )
