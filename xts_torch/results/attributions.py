"""The attributions that `compare` keeps, with the samples that they explain."""

import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from matplotlib.figure import Figure
from torch import Tensor

from xts_torch.batch import Batch, Layout
from xts_torch.results.examples import plot_batch
from xts_torch.support.files import atomic
from xts_torch.support.names import Names

ATTRIBUTIONS = "attributions.pt"
_HOST = torch.device("cpu")


@dataclass(frozen=True)
class StoredAttributions:
    """Samples on the host, and each method's `(N, C, T)` maps of them."""

    samples: Batch
    maps: dict[str, Tensor]

    @classmethod
    def of(cls, batch: Batch, maps: dict[str, Tensor]) -> "StoredAttributions":
        valid = (
            batch.valid
            if batch.valid is not None
            else torch.ones_like(batch.x[:, :1], dtype=torch.bool)
        )
        samples = Batch(
            batch.x,
            batch.ids,
            batch.y,
            batch.mask,
            batch.decoy_mask,
            valid,
            output=batch.output,
            layout=batch.layout,
        )
        return cls(samples.to(_HOST), {k: values.to(_HOST) for k, values in maps.items()})

    @classmethod
    def join(cls, parts: Sequence["StoredAttributions"]) -> "StoredAttributions":
        """Put blocks in the order of their samples. A method that failed in any is left out."""
        samples = Batch.join([part.samples for part in parts])
        order = samples.ids.argsort(stable=True)
        whole = [name for name in parts[0].maps if all(name in part.maps for part in parts)]
        maps = {name: torch.cat([part.maps[name] for part in parts])[order] for name in whole}
        return cls(samples[order], maps)

    def items(self) -> pd.DataFrame:
        """Return the key of each map."""
        keys = {"sample": self.samples.ids, "output": self.samples.output}
        return pd.DataFrame({name: key.numpy() for name, key in keys.items() if key is not None})

    def as_given(self, method: str) -> Tensor:
        """Return a method's maps in the data's layout, with an axis for any outputs."""
        maps, output = self.samples.layout.from_standard(self.maps[method]), self.samples.output
        return maps if output is None else maps.view(-1, len(output.unique()), *maps.shape[1:])

    def plot(self, method: str, items: pd.DataFrame, titles: Sequence[str], names: Names) -> Figure:
        """Plot a method's maps for some rows of the score table."""
        known = self.items()
        rows = torch.tensor(
            items[list(known)].merge(known.reset_index())["index"].to_numpy(), device=_HOST
        )
        return plot_batch(self.samples[rows], {method: self.maps[method][rows]}, titles, names)

    def save(self, folder: Path) -> None:
        plain = {
            "samples": {k: v for k, v in vars(self.samples).items() if isinstance(v, Tensor)},
            "maps": self.maps,
            "layout": vars(self.samples.layout),
        }
        with atomic(folder / ATTRIBUTIONS) as draft:
            torch.save(plain, draft)

    @classmethod
    def load(cls, folder: Path) -> "StoredAttributions":
        try:
            plain = torch.load(folder / ATTRIBUTIONS, _HOST, weights_only=True)
            return cls(Batch(**plain["samples"], layout=Layout(**plain["layout"])), plain["maps"])
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, OSError):
            raise ValueError(
                f"{folder / ATTRIBUTIONS} is damaged. Delete it to load the scores alone"
            ) from None
