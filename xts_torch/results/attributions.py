"""The maps that `compare` keeps, and what they say that the model looks at."""

import io
import pickle
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from numpy.typing import NDArray
from scipy import stats
from torch import Tensor

from xts_torch.attribution.registry import Method, segment_steps
from xts_torch.core.batch import Batch, Layout
from xts_torch.core.columns import choose_columns, item_keys
from xts_torch.core.errors import choose
from xts_torch.core.names import Names
from xts_torch.core.tensors import HOST
from xts_torch.plots.attributions import plot_attributions
from xts_torch.plots.canvas import label_time
from xts_torch.plots.scores import plot_shares
from xts_torch.predict.outputs import OutputKind
from xts_torch.results.record import Record

_MAX_EXAMPLES = 4
_KEYS = ("class", "output", "channel", "step", "frequency")
_MOST_PANELS = 12
_STORED = ("x", "ids", "y", "mask", "decoy_mask", "output", "layout")  # of a `Batch`


@dataclass(frozen=True)
class StoredAttributions:
    """Samples on the host, and each method's `(N, C, T)` maps of them."""

    samples: Batch
    maps: dict[str, Tensor]

    @classmethod
    def of(cls, batch: Batch, maps: dict[str, Tensor]) -> "StoredAttributions":
        valid = batch.padded(torch.ones_like(batch.x[:, :1], dtype=torch.bool), False)
        samples = Batch(**{name: getattr(batch, name) for name in _STORED}, valid=valid)
        return cls(samples.to(HOST), {k: values.to(HOST) for k, values in maps.items()})

    @classmethod
    def join(cls, parts: Sequence["StoredAttributions"]) -> "StoredAttributions":
        """Put blocks in the order of their samples."""
        samples = Batch.join([part.samples for part in parts])
        order = samples.ids.argsort(stable=True)
        maps = {k: torch.cat([part.maps[k] for part in parts])[order] for k in parts[0].maps}
        return cls(samples[order], maps)

    def without(self, methods: Collection[str]) -> "StoredAttributions":
        maps = {name: values for name, values in self.maps.items() if name not in methods}
        return StoredAttributions(self.samples, maps)

    def items(self) -> pd.DataFrame:
        """Return the key of each map."""
        keys = {"sample": self.samples.ids, "output": self.samples.output}
        return pd.DataFrame({name: key.numpy() for name, key in keys.items() if key is not None})

    def as_given(self, method: str) -> Tensor:
        """Return a method's maps in the data's layout, with an axis for any outputs."""
        maps = self.samples.layout.from_standard(self.maps[method])
        output = self.samples.output
        return maps if output is None else maps.view(-1, len(output.unique()), *maps.shape[1:])

    def of_rows(self, method: str, items: pd.DataFrame) -> tuple[Batch, Tensor]:
        """Return the samples, and a method's maps, for some rows of the score table."""
        known = self.items()
        places = items[list(known)].merge(known.reset_index())["index"].to_numpy()
        rows = torch.tensor(places, device=HOST)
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
        plain = torch.load(path, HOST, weights_only=True)
        return {
            one.get("run", ()): StoredAttributions(
                Batch(**one["samples"], layout=Layout(**one["layout"])), one["maps"]
            )
            for one in ([plain] if isinstance(plain, dict) else plain)  # format 1 held one run
        }
    except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, TypeError, OSError):
        raise ValueError(f"{path} is damaged. Delete it to load the scores alone") from None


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
        maps = self.maps.setdefault(method, {})
        self.kind = "class" if by_class else "sample"
        if any(kept.x.shape[1:] != batch.x.shape[1:] for kept in self.samples.values()):
            return  # a loader may pad each batch to its own length
        labels = (batch.y if by_class else batch.ids).tolist()
        for label in sorted(set(labels) - set(maps))[: _MAX_EXAMPLES - len(maps)]:
            row = torch.tensor([labels.index(label)], device=HOST)
            maps[label] = attributions[int(row)].to(HOST, copy=True)
            if label not in self.samples:
                self.samples[label] = batch[row].to(HOST)

    def plot(self) -> Figure:
        """Plot the series, masks and attributions."""
        labels = sorted(self.samples)
        batch = Batch.join([self.samples[label] for label in labels])
        titles = [self.names.of_class(k) if self.kind == "class" else f"sample {k}" for k in labels]
        if batch.output is not None:
            titles = [
                f"{a}, output {b}" for a, b in zip(titles, batch.output.tolist(), strict=True)
            ]
        failed = torch.full_like(batch.x[0], torch.nan)
        maps = {
            name: torch.stack([own.get(k, failed) for k in labels])
            for name, own in self.maps.items()
        }
        return plot_batch(batch, maps, titles, self.names)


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
        method = choose("method", method, stored.maps)
        run = record.run_of(scores)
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
        rows = rows[used].reset_index(drop=True)
        return cls(method, shares, series[used], rows, run.names, record.kind_of(scores))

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
        panels = {}
        key = "output" if "output" in self.rows else "class"
        groups = list(self.rows.groupby(key))
        for k in np.linspace(0, len(groups) - 1, min(len(groups), _MOST_PANELS)).round():
            number = int(str(groups[int(k)][0]))
            rows = groups[int(k)][1]
            if key == "output":
                name = f"{'step' if self.kind.has_classes else 'horizon'} {number}"
            else:
                has_classes = self.kind.has_classes or len(groups) > 1
                name = self.names.of_class(number) if has_classes else "all"
            title = f"{name}, {len(rows)} sample{'s' if len(rows) > 1 else ''}"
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
