"""Scores per sample, and their statistics within each data set, model and seed."""

import html
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.metrics.registry import METRICS, Metric
from xts_torch.plots.scores import plot_intervals
from xts_torch.predict.outputs import KINDS, Logits, OutputKind
from xts_torch.results import statistics, storage
from xts_torch.support.columns import REFERENCE, choose_columns
from xts_torch.support.errors import choose
from xts_torch.support.intervals import ANYWHERE, Bounds, Row


@dataclass(eq=False, repr=False)
class Scores:
    """The part of `Results` that never pools over data sets, models or seeds."""

    scores: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return `mean, low, high, n, n_undefined` by method, metric and the columns `by`."""
        return self._per(
            ["method", "metric", *choose_columns(by or (), self.scores)],
            lambda part: [
                statistics.mean_row(part["value"].to_numpy(), self._scale_of(part).bounds)
            ],
        )

    def class_gaps(self) -> pd.DataFrame:
        """Return, for each pair of true classes, `gap`: the mean of `class_a` less `class_b`'s.

        `adjusted_mean` is the mean over all samples, made worse by half the mean absolute gap.
        Noise alone opens gaps, so its interval reaches further to the better side.
        """

        def gaps(part: pd.DataFrame) -> list[Row]:
            by_class = {k: values.to_numpy() for k, values in part.groupby("true_class")["value"]}
            scale = self._scale_of(part)
            return statistics.gap_rows(by_class, scale.sign, scale.bounds)

        return self._per(["method", "metric"], gaps)

    def correlations(self, a: str, b: str) -> pd.DataFrame:
        """Return Spearman's `correlation` of two metrics across samples, by method and class."""
        a, b = (choose("metric", name, self.scores["metric"].unique().tolist()) for name in (a, b))

        def correlate(part: pd.DataFrame) -> list[Row]:
            wide = part.pivot(index="sample", columns="metric", values="value")
            if a not in wide or b not in wide:  # a data set without masks has fewer metrics
                return []
            return [statistics.correlation_row(wide[a].to_numpy(), wide[b].to_numpy())]

        return self._per(["method", "true_class"], correlate)

    def differences(self) -> pd.DataFrame:
        """Return the paired `difference`, `method_a` less `method_b`, for each metric.

        `p_value` is Wilcoxon's, with Holm's correction over that metric's pairs. It tests whether
        the differences lie symmetrically about 0, which skewed ones do not even when their mean
        is 0. For the mean, read the interval.
        """

        def pairs(part: pd.DataFrame) -> list[Row]:
            wide = part.pivot(index="sample", columns="method", values="value")
            bounds = self._scale_of(part).bounds
            rows = [
                {"method_a": a, "method_b": b}
                | statistics.difference_row(wide[a].to_numpy(), wide[b].to_numpy(), bounds)
                for a, b in combinations(part["method"].unique(), 2)
            ]
            corrected = statistics.holm(
                pd.Series([row["p_value"] for row in rows], dtype=float).to_numpy()
            )
            return [row | {"p_value": p} for row, p in zip(rows, corrected, strict=True)]

        return self._per(["metric"], pairs)

    def performance(self) -> pd.DataFrame:
        """Return the model's `accuracy` and weighted `f1`, or in a regression `r2` and `rmse`.

        They are measured on the explained samples. Labels that are not the model's columns give
        NaN, as does the lack of a model.
        """

        def measure(part: pd.DataFrame) -> list[Row]:
            settings = self._settings_of(part)
            kind = kind_of(part, settings.get("output"))
            true, predicted = part.drop_duplicates("sample")[list(kind.columns)].to_numpy().T
            row = kind.performance(true, predicted, settings.get("n_classes", math.inf))
            return [row | {"n": len(true)}]

        return self._per([], measure)

    def plot(self) -> Figure:
        """Plot the scores by method and class, with their intervals."""
        varying = [name for name in self._cell_columns if self.scores[name].nunique() > 1]
        table = set_apart(self.summary(by="true_class"), self)
        return plot_intervals(table, [*varying, "method"], panels="metric", marks="true_class")

    def __repr__(self) -> str:
        notes = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes_on(self))
        return "\n".join([self._overview().to_string(), *notes])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in notes_on(self))
        return "".join([self._overview().to_html(), *notes])

    def _settings_of(self, part: pd.DataFrame) -> dict[str, Any]:
        """Return the settings behind some rows: in a study, those of their cell."""
        key = {name: part[name].iloc[0] for name in self._cell_columns}
        return next((c for c in parts_of(self) if key.items() <= c.items()), self.settings)

    def _scale_of(self, part: pd.DataFrame) -> "Scale":
        return scale_of(self, part["metric"].iloc[0])

    def _overview(self) -> pd.DataFrame:
        table = self.summary()
        table["score"] = [
            f"{mean:.3f} [{low:.3f}, {high:.3f}]" + f" ({skipped} undefined)" * bool(skipped)
            for mean, low, high, skipped in table[
                ["mean", "low", "high", "n_undefined"]
            ].itertuples(False)
        ]
        return spread(set_apart(table, self), [*self._cell_columns, "method"], ["metric"], "score")

    @property
    def _cell_columns(self) -> list[str]:
        return [name for name in storage.STUDY_COLUMNS if name in self.scores]

    def _per(
        self, columns: list[str], rows: Callable[[pd.DataFrame], Iterable[Row]]
    ) -> pd.DataFrame:
        return per_group(self.scores, list(dict.fromkeys([*self._cell_columns, *columns])), rows)


@dataclass(frozen=True)
class Scale:
    """A metric's range, and its `sign`: 1 where higher is better, and -1 where lower is."""

    sign: int
    bounds: Bounds

    @property
    def better(self) -> str:
        return f"{'higher' if self.sign > 0 else 'lower'} is better"


def kind_of(rows: pd.DataFrame, output: str | None = None) -> OutputKind:
    """Return the kind of output that was recorded, or else the one that the columns show."""
    if output:
        return KINDS[output]
    filled = [name for name in rows if rows[name].notna().any()]
    shown = (k for k in KINDS.values() if not k.has_classes and k.columns[0] in filled)
    return next(shown, KINDS[Logits.name])


def parts_of(results: Scores) -> list[dict[str, Any]]:
    """Return the settings of a study's cells, of what `concat` joined, or of the one run."""
    return results.settings.get("cells") or results.settings.get("parts") or [results.settings]


def scale_of(results: Scores, metric: str) -> Scale:
    """Return a metric's scale as it was stored, or else as the metric declares it."""
    parts = parts_of(results)
    stored = [part["scales"][metric] for part in parts if metric in part.get("scales", ())]
    if not stored:
        named = (p["metrics"][metric]["metric"] for p in parts if metric in p.get("metrics", ()))
        declared = METRICS.get(next(named, metric))
        if declared is None:
            return Scale(1, ANYWHERE)
        stored = [Metric(declared, {}).scale(kind_of(results.scores))]
    lows, highs = (
        [scale.get(end, far) for scale in stored]
        for end, far in zip(("min", "max"), ANYWHERE, strict=True)
    )
    return Scale(1 if stored[0]["higher_is_better"] else -1, (min(lows), max(highs)))


def references_of(results: Scores) -> set[str]:
    """Return the labels of the methods that know nothing of what the model learned."""
    found = set()
    for cell in parts_of(results):
        # Format 1 had one reference, and did not list it.
        named = (
            k for k, options in cell.get("methods", {}).items() if options["method"] == "random"
        )
        found.update(cell.get("references", named))
    return found


def set_apart(table: pd.DataFrame, results: Scores) -> pd.DataFrame:
    """Mark the references' rows, and put them after the methods of their data set and model."""
    apart = table["method"].isin(references_of(results))
    cells = [pd.factorize(table[k])[0] for k in reversed(storage.STUDY_COLUMNS) if k in table]
    marked = table.assign(method=table["method"].mask(apart, table["method"] + REFERENCE))
    return marked.iloc[np.lexsort(np.stack([apart.to_numpy(), *cells]))]


def notes_on(results: Scores) -> list[str]:
    """Return what a reader of the scores has to know: how maps were changed, and every doubt."""
    warned = results.settings.get("warnings", ())
    return [*sign_notes(results), *(f"Warning: {message}" for message in warned)]


def sign_notes(results: Scores) -> list[str]:
    """Say which maps were changed before they were scored."""
    cells = parts_of(results)
    signs = {label: options.get("sign") for label, options in cells[0].get("methods", {}).items()}
    notes = []
    for sign, what in (("abs", "made absolute"), ("positive", "cut off at 0")):
        if changed := [label for label in signs if signs[label] == sign]:
            which = "Maps" if len(changed) == len(signs) else f"The maps of {', '.join(changed)}"
            notes.append(f"{which} were {what} before scoring (sign={sign!r}).")
    return notes


def per_group(
    table: pd.DataFrame, keys: list[str], rows: Callable[[pd.DataFrame], Iterable[Row]]
) -> pd.DataFrame:
    """Collect the rows that each group gives. Names keep their order, and numbers are sorted."""
    if not keys:
        return pd.DataFrame(list(rows(table)))
    places = [
        pd.factorize(table[key], table[key].dtype.kind in "iu", use_na_sentinel=False)[0]
        for key in keys
    ]
    found = [
        {key: part[key].iloc[0] for key in keys} | row
        for _, part in table.groupby(places)
        for row in rows(part)
    ]
    return pd.DataFrame(found, columns=None if found else keys)


def spread(table: pd.DataFrame, rows: list[str], columns: list[str], value: str) -> pd.DataFrame:
    """Pivot a column of text, keeping the order of rows and columns."""
    order = [table.set_index(keys).index.unique() for keys in (rows, columns)]
    wide = table.pivot(index=rows, columns=columns, values=value)
    return wide.reindex(index=order[0], columns=order[1]).fillna("")
