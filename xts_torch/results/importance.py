"""What the model looks at: each sample's absolute map, scaled to sum to 1, and then averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats

from xts_torch.attribution.registry import Method, segment_steps
from xts_torch.core.errors import choose
from xts_torch.core.names import Names, choose_columns
from xts_torch.plots.importance import plot_shares
from xts_torch.predict.outputs import OutputKind
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.columns import item_keys
from xts_torch.results.record import Record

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
    kind: OutputKind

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
        series = stored.samples.padded(stored.samples.x, np.nan).numpy()
        sizes = _contributions(stored.maps[method].double().numpy(), series, *record.method(method))
        totals = sizes.sum((1, 2))
        used = (totals > 0) & rows["class"].notna().to_numpy()
        if not used.any():
            raise ValueError(f"every map of {method} is 0, so it shows nothing of the model")
        shares = sizes[used] / totals[used, None, None]
        return cls(
            method,
            shares,
            series[used],
            rows[used].reset_index(drop=True),
            run.names,
            record.kind_of(scores),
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
            if "block" in rows:
                samples = samples.groupby(rows.groupby("sample")["block"].first()).mean()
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
        panels, key = {}, "output" if "output" in self.rows else "class"
        groups = list(self.rows.groupby(key))
        for k in np.linspace(0, len(groups) - 1, min(len(groups), _MOST_PANELS)).round():
            number, rows = int(str(groups[int(k)][0])), groups[int(k)][1]
            if key == "output":
                name = f"{'step' if self.kind.has_classes else 'horizon'} {number}"
            else:
                has_classes = self.kind.has_classes or len(groups) > 1
                name = self.names.of_class(number) if has_classes else "all"
            title = f"{name}, {len(rows)} sample{'s' * (len(rows) > 1)}"
            panels[title] = self.shares[rows.index].mean(0), self.series[rows.index[0]]
        is_forecast = self.kind.has_positions and not self.kind.has_classes
        return plot_shares(panels, self.names, lags=is_forecast and not self.names.spectrum_of)

    def _axes(self) -> dict[str, Any]:
        _, n_channels, n_steps = self.shares.shape
        channels = {"channel": list(self.names.channels) or range(n_channels)}
        if self.names.spectrum_of:
            return channels | {"frequency": np.arange(n_steps) * self.names.bin_width}
        return channels | {"step": range(n_steps)}

    def _require(self, keys: list[str]) -> None:
        for key in keys:
            if key not in (*self._axes(), *self.rows):
                raise ValueError(
                    f"these results have no {key}; by takes "
                    f"{', '.join([*self._axes(), *(k for k in _KEYS if k in self.rows)])}"
                )


def _contributions(
    maps: NDArray[Any], series: NDArray[Any], method: Method | None, options: dict[str, Any]
) -> NDArray[Any]:
    """Return absolute maps that depend on neither a channel's unit nor a segment's length."""
    sizes: NDArray[Any] = np.abs(maps)
    if method and (method.per_unit or options.get("multiply_by_inputs") is False):
        return np.asarray(sizes * np.nanstd(series, (0, 2), np.float64)[:, None])
    if not (method and options.keys() & {"segment", "stride"}):
        return sizes
    # These methods repeat a segment's value on each of its steps.
    starts = np.diff(maps, prepend=np.nan) != 0
    if options.get("feature_mask") is None:
        for own, x in zip(starts, series, strict=True):
            length = int(np.isfinite(x[0]).sum())
            own[:, :: segment_steps(options.get("segment", options.get("stride")), length)] = True
    runs = starts.cumsum().reshape(maps.shape)
    return np.asarray(sizes / np.bincount(runs.ravel())[runs])
