"""The attributions that `compare` keeps, with the samples that they explain."""

import io
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from xts_torch.core.batch import Batch, Layout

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

    def of_rows(self, method: str, items: pd.DataFrame) -> tuple[Batch, Tensor]:
        """Return the samples, and a method's maps, for some rows of the score table."""
        known = self.items()
        places = items[list(known)].merge(known.reset_index())["index"].to_numpy()
        rows = torch.tensor(places, device=_HOST)
        return self.samples[rows], self.maps[method][rows]


# Each run's maps, under its labels in the score table, such as (("model", "fcn"),).
ByRun = dict[tuple[tuple[str, Any], ...], StoredAttributions]


def attributions_file(runs: ByRun) -> bytes:
    """Return maps as tensors and plain values, which load safely."""
    plain = [
        {
            "samples": {k: v for k, v in vars(stored.samples).items() if isinstance(v, Tensor)},
            "maps": stored.maps,
            "layout": vars(stored.samples.layout),
            "run": labels,
        }
        for labels, stored in runs.items()
    ]
    torch.save(plain, buffer := io.BytesIO())
    return buffer.getvalue()


def read_attributions(path: Path) -> ByRun:
    try:
        plain = torch.load(path, _HOST, weights_only=True)
        return {
            one.get("run", ()): StoredAttributions(
                Batch(**one["samples"], layout=Layout(**one["layout"])), one["maps"]
            )
            for one in ([plain] if isinstance(plain, dict) else plain)  # format 1 held one run
        }
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, OSError):
        raise ValueError(f"{path} is damaged. Delete it to load the scores alone") from None
