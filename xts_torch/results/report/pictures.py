"""The report's figures."""

import math
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from xts_torch.plots.canvas import render
from xts_torch.plots.scores import plot_ranks, plot_sweep
from xts_torch.results import integrity, storage
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.leaderboard import Leaderboard, MeanRanks
from xts_torch.results.pooling import by_method, pooled_mean, rows_of_metric
from xts_torch.results.scores import Scores, kind_of, parts_of, references_of, scale_of
from xts_torch.support.columns import REFERENCE
from xts_torch.support.errors import choose


def plot_samples(
    results: Scores,
    kept: StoredAttributions,
    method: str,
    metric: str,
    n_worst: int,
    n_best: int = 0,
) -> Figure:
    """Plot the samples on which a method scored best, and then those on which it scored worst."""
    rows, method = rows_of_metric(results, metric), choose("method", method, kept.maps)
    metric, rows = rows["metric"].iloc[0], rows[rows["method"] == method].dropna(subset="value")
    if rows.empty:
        raise ValueError(f"{method} has no defined value of {metric}")
    rising = rows.sort_values("value", ascending=scale_of(results, metric).sign > 0, kind="stable")
    worst, best = rising[:n_worst], rising[n_worst:][::-1][:n_best]
    truth = kind_of(rows, results.settings.get("output"))
    titles = [
        f"{kind * bool(n_best)}sample {row['sample']}, "
        f"{truth.describe(*row[list(truth.columns)])}\n{metric} {row['value']:.3f}"
        for kind, part in (("best: ", best), ("worst: ", worst))
        for _, row in part.iterrows()
    ]
    return kept.plot(method, [*best["sample"], *worst["sample"]], titles)


def extremes(results: Scores, kept: StoredAttributions) -> bytes | None:
    """Return a picture of the leading method's two best and two worst samples, if it has any."""
    board = Leaderboard(results, None)
    ranked = board.table.dropna(subset="mean").sort_values("reference", kind="stable")
    if ranked.empty:
        return None
    return render(plot_samples(results, kept, ranked["method"].iloc[0], board.metric, 2, 2), "png")


def stored_pictures(study: Path) -> dict[str, bytes]:
    """Return the examples that a study's cells hold, of one seed for each data set and model."""
    cells = {
        cell: storage.read_manifest(cell)["settings"] for cell in integrity.cell_folders(study)
    }
    pictures: dict[str, bytes] = {}
    for cell in sorted(cells, key=lambda cell: (cells[cell]["position"], cells[cell]["seed"])):
        name = f"{cells[cell]['dataset']} / {cells[cell]['model']}"
        for file, shows in (
            (storage.EXTREMES, "best and worst samples of the leading method"),
            (storage.FIGURE, "the first samples under every method"),
        ):
            if (cell / file).exists() and f"{name}: {shows}" not in pictures:
                pictures[f"{name}: {shows}"] = (cell / file).read_bytes()
    return pictures


def ranks_figure(ranking: MeanRanks, metric: str) -> Figure:
    """Return the critical-difference diagram."""
    table = ranking.table
    names = table["method"].mask(table["reference"], table["method"] + REFERENCE)
    title = f"mean rank under {metric}, {table['n_datasets'][0]} data sets"
    if pd.notna(p_value := table["p_value"][0]):
        title += f"\nFriedman's p = {p_value:.2g}"
    if math.comb(len(table), 2) * 2.0 ** (1 - table["n_datasets"][0]) >= 0.05:  # Holm's least p
        title += "\ntoo few data sets to tell any two of so many methods apart"
    return plot_ranks(dict(zip(names, table["mean_rank"], strict=True)), ranking.groups, title)


def sweeps(results: Scores, metrics: list[str]) -> Iterator[tuple[str, Figure]]:
    """Yield, for each model and varied parameter, the scores against it; the others stay fixed."""
    lines: dict[tuple[str, str, str], dict[str, object]] = {}
    for part in parts_of(results):
        values = part.get("sweep", {}).get("values", {})
        for parameter, value in values.items():
            fixed = "".join(f", {k}={v}" for k, v in values.items() if k != parameter)
            key = (part["sweep"]["of"] + fixed, part["model"], parameter)
            lines.setdefault(key, {})[part["dataset"]] = value
    for (name, model, parameter), values in lines.items():
        table = pd.DataFrame(list(_points(results, metrics, model, values)))
        if len(values) > 1 and len(table):
            numbers = pd.to_numeric(table["at"], errors="coerce")
            table["at"] = numbers if numbers.notna().all() else table["at"].astype(str)
            if numbers.notna().all():
                table = table.sort_values("at", kind="stable")
            yield f"{name} / {model}, against {parameter}", plot_sweep(table, parameter)


def _points(
    results: Scores, metrics: list[str], model: str, values: dict[str, object]
) -> Iterator[dict[str, object]]:
    references = references_of(results)
    for metric in metrics:
        rows, scale = rows_of_metric(results, metric), scale_of(results, metric)
        for dataset, value in values.items():
            wide = by_method(rows[(rows["dataset"] == dataset) & (rows["model"] == model)])
            for method in wide.dropna(axis=1, how="all"):
                mean, low, high = pooled_mean(wide[method], scale.bounds)
                yield {
                    "metric": f"{metric}\n{scale.better}",
                    "method": f"{method}{REFERENCE * (method in references)}",
                    "reference": method in references,
                    "at": value,
                    "mean": mean,
                    "low": low,
                    "high": high,
                }
