"""The report's figures."""

import math
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure

from xts_torch.plots.canvas import render, text
from xts_torch.plots.scores import plot_ranks, plot_sweep
from xts_torch.results import integrity, storage
from xts_torch.results.attributions import StoredAttributions
from xts_torch.results.columns import SETTING
from xts_torch.results.findings import Findings
from xts_torch.results.importance import Importance
from xts_torch.results.leaderboard import Leaderboard, MeanRanks
from xts_torch.results.pooling import by_method, pooled_mean, rows_of_metric
from xts_torch.results.record import Record, Run
from xts_torch.results.verdict import verdict_of
from xts_torch.support.columns import method_label
from xts_torch.support.errors import choose

LOOKS_AT = "what the model looks at"


def plot_samples(
    scores: pd.DataFrame,
    record: Record,
    stored: StoredAttributions,
    method: str,
    metric: str,
    n_worst: int,
    n_best: int = 0,
) -> Figure:
    """Plot the samples on which a method scored best, and then those on which it scored worst."""
    rows, method = rows_of_metric(scores, metric), choose("method", method, stored.maps)
    metric, rows = rows["metric"].iloc[0], rows[rows["method"] == method].dropna(subset="value")
    if rows.empty:
        raise ValueError(f"{method} has no defined value of {metric}")
    rising = rows.sort_values(
        "value", ascending=record.scale(metric).higher_is_better, kind="stable"
    )
    worst, best = rising[:n_worst], rising[n_worst:][::-1][:n_best]
    truth, names = record.kind_of(rows), record.run_of(rows).names
    titles = [
        f"{kind * bool(n_best)}sample {row['sample']}, "
        f"{f'output {row.output}, ' if 'output' in row else ''}"
        f"{truth.describe(row[truth.columns[0]], row[truth.columns[1]], names)}\n{metric} "
        f"{row['value']:.3f}"
        for kind, part in (("best: ", best), ("worst: ", worst))
        for _, row in part.iterrows()
    ]
    return stored.plot(method, pd.concat([best, worst]), titles, names)


def extremes(scores: pd.DataFrame, record: Record, stored: StoredAttributions) -> bytes | None:
    """Return a picture of the leading method's two best and two worst samples, if it has any."""
    board = Leaderboard(scores, record, None)
    if not (leader := leading(scores, record)):
        return None
    return render(plot_samples(scores, record, stored, leader, board.metric, 2, 2), "png")


def overall(scores: pd.DataFrame, record: Record, stored: StoredAttributions) -> bytes | None:
    """Return a picture of what the model looks at, according to the leading method."""
    with suppress(ValueError):  # there is none, or its maps are all 0
        leader = leading(scores, record)
        figure = Importance.of(scores, record, stored, leader).plot()
        figure.suptitle(
            text(f"according to {leader}"), fontsize="small", color="0.35", x=0.99, ha="right"
        )
        return render(figure, "png")
    return None


def leading(scores: pd.DataFrame, record: Record) -> str:
    """Return the verdict's method; if there is none, the first that has any rank."""
    findings = Findings(scores, record)
    board = findings.boards[0]
    ranked = [*board.methods, *board.table.dropna(subset="rank")["method"]]
    return verdict_of(findings).best or str(next(iter(ranked), ""))


def stored_pictures(study: Path) -> dict[str, bytes]:
    """Return the examples that a study's cells hold, of one seed for each data set and model."""
    folders = integrity.cell_folders(study)
    runs = {cell: Run.model_validate(storage.read_manifest(cell)["settings"]) for cell in folders}
    pictures: dict[str, bytes] = {}
    for cell in sorted(runs, key=lambda cell: (runs[cell].position, runs[cell].seed)):
        name = runs[cell].name(SETTING)
        for file, shows in (
            (storage.IMPORTANCE, LOOKS_AT),
            (storage.EXTREMES, "best and worst samples of the leading method"),
            (storage.FIGURE, "the first samples under every method"),
        ):
            if (cell / file).exists() and f"{name}: {shows}" not in pictures:
                pictures[f"{name}: {shows}"] = (cell / file).read_bytes()
    return pictures


def ranks_figure(ranking: MeanRanks, metric: str) -> Figure:
    """Return the critical-difference diagram."""
    table = ranking.table
    names = map(method_label, table["method"], table["reference"])
    title = f"mean rank under {metric}, {table['n_datasets'][0]} data sets"
    if pd.notna(p_value := table["p_value"][0]):
        title += f"\nFriedman's p = {p_value:.2g}"
    if math.comb(len(table), 2) * 2.0 ** (1 - table["n_datasets"][0]) >= 0.05:  # Holm's least p
        title += "\ntoo few data sets to tell any two of so many methods apart"
    return plot_ranks(dict(zip(names, table["mean_rank"], strict=True)), ranking.groups, title)


def sweeps(findings: Findings) -> Iterator[tuple[str, Figure]]:
    """Yield, for each model and varied parameter, the scores against it; the others stay fixed."""
    lines: dict[tuple[str, str, str], dict[str, object]] = {}
    for run, sweep in ((run, run.sweep) for run in findings.record.runs if run.sweep):
        for parameter, value in sweep.values.items():
            fixed = "".join(f", {k}={v}" for k, v in sweep.values.items() if k != parameter)
            lines.setdefault((sweep.of + fixed, run.model, parameter), {})[run.dataset] = value
    for (name, model, parameter), values in lines.items():
        table = pd.DataFrame(list(_points(findings, model, values)))
        if len(values) > 1 and len(table):
            numbers = pd.to_numeric(table["at"], errors="coerce")
            table["at"] = numbers if numbers.notna().all() else table["at"].astype(str)
            if numbers.notna().all():
                table = table.sort_values("at", kind="stable")
            yield f"{name} / {model}, against {parameter}", plot_sweep(table, parameter)


def _points(
    findings: Findings, model: str, values: dict[str, object]
) -> Iterator[dict[str, object]]:
    references = findings.record.references
    for metric in findings.metrics:
        rows, scale = rows_of_metric(findings.scores, metric), findings.record.scale(metric)
        for dataset, value in values.items():
            wide = by_method(rows[(rows["dataset"] == dataset) & (rows["model"] == model)])
            for method in wide.dropna(axis=1, how="all"):
                mean, low, high = pooled_mean(wide[method], scale.bounds)
                yield {
                    "metric": f"{metric}\n{scale.better}",
                    "method": method_label(method, method in references),
                    "reference": method in references,
                    "at": value,
                    "mean": mean,
                    "low": low,
                    "high": high,
                }
