"""Scores per sample, and the tables that a paper needs from them."""

import html
import math
import textwrap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.evaluation import integrity, statistics, storage
from xts_torch.evaluation.statistics import Row
from xts_torch.plots.scores import plot_intervals
from xts_torch.support.errors import choose


@dataclass(eq=False, repr=False)
class Results:
    """The outcome of `compare` or of a study.

    Intervals (`low`, `high`) are seeded 95% percentile bootstraps over samples. In a study's
    results, `dataset`, `model` and `seed` are further groups of every table.

    Attributes:
        scores: One row per sample, method and metric, with the columns `sample`, `true_class`,
            `predicted_class`, `method`, `metric` and `value`. An undefined value is NaN.
            A regression adds `true_value` and `predicted_value`, and its classes are 0.
        settings: Each option that shaped a score, and under `warnings` each doubt about them.
    """

    scores: pd.DataFrame
    settings: dict[str, Any] = field(default_factory=dict)

    def summary(self, by: str | Sequence[str] | None = None) -> pd.DataFrame:
        """Return `mean, low, high, n, n_undefined` by method, metric and the columns `by`."""
        columns = [by] if isinstance(by, str) else by or []
        extra = [choose("column", name, self.scores.columns.tolist()) for name in columns]
        return self._per(
            ["method", "metric", *extra],
            lambda part: [statistics.mean_row(part["value"].to_numpy())],
        )

    def class_gaps(self) -> pd.DataFrame:
        """Return, for each pair of true classes, `gap`: the mean of `class_a` less `class_b`'s.

        `adjusted_mean` is the mean over all samples less half the mean absolute gap.
        """

        def gaps(part: pd.DataFrame) -> list[Row]:
            by_class = part.groupby("true_class")["value"]
            return statistics.gap_rows({label: values.to_numpy() for label, values in by_class})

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

        `p_value` is Wilcoxon's, with Holm's correction over that metric's pairs.
        """

        def pairs(part: pd.DataFrame) -> list[Row]:
            wide = part.pivot(index="sample", columns="method", values="value")
            rows = [
                {"method_a": a, "method_b": b}
                | statistics.difference_row(wide[a].to_numpy(), wide[b].to_numpy())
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
        NaN.
        """

        def measure(part: pd.DataFrame) -> list[Row]:
            samples = part.drop_duplicates("sample")
            if "true_value" in part and part["true_value"].notna().any():
                columns = samples[list(storage.REGRESSION_COLUMNS)].to_numpy().T
                return [statistics.regression_row(*columns)]
            true, predicted = samples[["true_class", "predicted_class"]].to_numpy().T
            row = statistics.performance_row(true, predicted)
            if true.min() < 0 or true.max() >= self._settings_of(part).get("n_classes", math.inf):
                row = dict.fromkeys(row, math.nan) | {"n": row["n"]}
            return [row]

        return self._per([], measure)

    def plot(self) -> Figure:
        """Plot the scores by method and class, with their intervals."""
        varying = [name for name in self._cell_columns if self.scores[name].nunique() > 1]
        return plot_intervals(set_apart(self.summary(by="true_class"), self), [*varying, "method"])

    def save(self, folder: str | Path, *, overwrite: bool = False) -> None:
        """Write `scores.csv` and `manifest.json` into `folder`."""
        folder = Path(folder)
        for path in (folder / storage.SCORES, folder / storage.MANIFEST):
            if path.exists() and not overwrite:
                raise FileExistsError(f"{path} exists; choose another folder, or overwrite=True")
        storage.write_scores(folder, self.scores)
        storage.write_manifest(folder, self.settings, self.scores)

    @classmethod
    def load(cls, folder: str | Path) -> "Results":
        """Read what `save` or `xts run` wrote. A damaged study is refused, with the remedy."""
        return cls(*integrity.read_verified(Path(folder)))

    def __repr__(self) -> str:
        notes = (textwrap.fill(note, 100, subsequent_indent="  ") for note in notes_on(self))
        return "\n".join([self._overview().to_string(), *notes])

    def _repr_html_(self) -> str:
        notes = (f"<p>{html.escape(note)}</p>" for note in notes_on(self))
        return "".join([self._overview().to_html(), *notes])

    def _settings_of(self, part: pd.DataFrame) -> dict[str, Any]:
        """Return the settings behind some rows: in a study, those of their cell."""
        key = {name: part[name].iloc[0] for name in self._cell_columns}
        cells = (c for c in self.settings.get("cells", ()) if key.items() <= c.items())
        return next(cells, self.settings)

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


def references_of(results: Results) -> set[str]:
    """Return the labels of the methods that know nothing of what the model learned."""
    found = set()
    for cell in results.settings.get("cells") or [results.settings]:
        # Format 1 had one reference, and did not list it.
        named = (
            k for k, options in cell.get("methods", {}).items() if options["method"] == "random"
        )
        found.update(cell.get("references", named))
    return found


def set_apart(table: pd.DataFrame, results: Results) -> pd.DataFrame:
    """Mark the references' rows, and put them after the methods of their data set and model."""
    apart = table["method"].isin(references_of(results))
    cells = [pd.factorize(table[k])[0] for k in reversed(storage.STUDY_COLUMNS) if k in table]
    marked = table.assign(method=table["method"].mask(apart, table["method"] + " (reference)"))
    return marked.iloc[np.lexsort(np.stack([apart.to_numpy(), *cells]))]


def notes_on(results: Results) -> list[str]:
    """Return what a reader of the scores has to know: how maps were changed, and every doubt."""
    cells = results.settings.get("cells") or [results.settings]
    signs = {label: options.get("sign") for label, options in cells[0].get("methods", {}).items()}
    notes = []
    for sign, what in (("abs", "made absolute"), ("positive", "cut off at 0")):
        if changed := [label for label in signs if signs[label] == sign]:
            which = "Maps" if len(changed) == len(signs) else f"The maps of {', '.join(changed)}"
            notes.append(f"{which} were {what} before scoring (sign={sign!r}).")
    return notes + [f"Warning: {message}" for message in results.settings.get("warnings", ())]


def per_group(
    table: pd.DataFrame, keys: list[str], rows: Callable[[pd.DataFrame], Iterable[Row]]
) -> pd.DataFrame:
    """Collect the rows that each group gives. Names keep their order, and numbers are sorted."""
    if not keys:
        return pd.DataFrame(list(rows(table)))
    places = [pd.factorize(table[key], sort=table[key].dtype.kind in "iu")[0] for key in keys]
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
