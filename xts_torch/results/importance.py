"""What the model looks at: each sample's absolute map, scaled to sum to 1, and then averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from xts_torch.plots.importance import plot_shares
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.columns import item_keys
from xts_torch.results.record import Record
from xts_torch.support.columns import choose_columns
from xts_torch.support.errors import choose
from xts_torch.support.names import Names

_KEYS = ("class", "output", "channel", "step", "frequency")
_MOST_PANELS = 12


@dataclass(frozen=True)
class Importance:
    """One method's maps.

    Attributes:
        shares: `(rows, C, T)`, for the rows whose map is not 0 everywhere.
        rows: Their `sample`, the `class` that was explained, and any `output`.
    """

    method: str
    shares: NDArray[Any]
    series: NDArray[Any]
    rows: pd.DataFrame
    names: Names
    has_classes: bool

    @classmethod
    def of(
        cls, scores: pd.DataFrame, record: Record, stored: StoredAttributions, method: str
    ) -> "Importance":
        method, run = choose("method", method, stored.maps), record.run_of(scores)
        keys = item_keys(scores)
        rows = stored.items()[keys].merge(scores.drop_duplicates(keys), "left", keys)
        rows["class"] = rows[f"{run.target}_class"].where(
            rows["predicted_class"] >= 0, rows["true_class"]
        )
        sizes = stored.maps[method].abs().double().numpy()
        totals = sizes.sum((1, 2))
        used = (totals > 0) & rows["class"].notna().to_numpy()
        if not used.any():
            raise ValueError(f"every map of {method} is 0, so it shows nothing of the model")
        series = stored.samples.padded(stored.samples.x, np.nan).numpy()[used]
        shares = sizes[used] / totals[used, None, None]
        return cls(
            method,
            shares,
            series,
            rows[used].reset_index(drop=True),
            run.names,
            record.kind_of(scores).has_classes,
        )

    def table(self, by: str | Sequence[str]) -> pd.DataFrame:
        """See `Results.importance`."""
        keys = list(dict.fromkeys(choose_columns(by, _KEYS)))
        self._require(keys)
        groups = [key for key in keys if key in ("class", "output")]
        axes = {k: v for k, v in self._axes().items() if k in keys}
        summed = tuple(k for k, name in enumerate(self._axes(), 1) if name not in keys)
        values = self.shares.sum(summed).reshape(len(self.shares), -1)
        points = pd.MultiIndex.from_product(
            [*axes.values()] or [[0]], names=[*axes] or ["all"]
        ).to_frame(index=False)
        parts = []
        for _, rows in self.rows.groupby(groups or (lambda _: 0)):
            # A sample's outputs are not independent, so they count as one.
            samples = pd.DataFrame(values[rows.index]).groupby(rows["sample"].to_numpy()).mean()
            share = samples.mean().to_numpy()
            margin = samples.sem().to_numpy() * stats.t.ppf(0.975, len(samples) - 1)
            ends = {"low": (share - margin).clip(0, 1), "high": (share + margin).clip(0, 1)}
            parts.append(
                points.assign(**{key: rows[key].iloc[0] for key in groups}, share=share, **ends)
            )
        table = pd.concat(parts, ignore_index=True)
        if "class" in table and self.names.names_classes:
            known = dict(enumerate(self.names.classes))
            table["class"] = [known.get(number, number) for number in table["class"]]
        return table[[*keys, "share", "low", "high"]]

    def plot(self) -> Figure:
        """See `Results.plot_importance`."""
        panels = {}
        for number, rows in list(self.rows.groupby("class"))[:_MOST_PANELS]:
            name = self.names.of_class(int(str(number))) if self.has_classes else "all"
            title = f"{name}, {rows['sample'].nunique()} sample{'s' * (len(rows) > 1)}"
            panels[title] = self.shares[rows.index].mean(0), self.series[rows.index[0]]
        return plot_shares(panels, self.names)

    def _axes(self) -> dict[str, Any]:
        _, n_channels, n_steps = self.shares.shape
        return {"channel": list(self.names.channels) or range(n_channels), "step": range(n_steps)}

    def _require(self, keys: list[str]) -> None:
        for key in keys:
            if key not in (*self._axes(), *self.rows):
                raise ValueError(
                    f"these results have no {key}; by takes class, {', '.join(self._axes())}"
                )
