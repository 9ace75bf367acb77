"""The pictures of a report: drawn from the scores and the maps, or read from a folder."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from xts_torch.core.columns import SETTING, method_label
from xts_torch.core.errors import choose
from xts_torch.core.files import current
from xts_torch.metrics.registry import in_words, title_of
from xts_torch.plots.attributions import Traces, plot_traces
from xts_torch.plots.canvas import render, text
from xts_torch.plots.scores import plot_ranks, plot_sweep
from xts_torch.results import storage
from xts_torch.results.analysis import Analysis
from xts_torch.results.attributions import Importance, StoredAttributions, plot_batch
from xts_torch.results.leaderboard import MeanRanks, by_method, pooled_mean, rows_of_metric
from xts_torch.results.record import Record, Run
from xts_torch.results.verdict import verdict_of

CAPTIONS = {
    storage.IMPORTANCE: "what the model looks at",
    storage.EXTREMES: "best and worst samples of the leading method",
    storage.FIGURE: "the first samples under every method",
}


def _rising(scores: pd.DataFrame, record: Record, method: str, metric: str) -> pd.DataFrame:
    """Return a method's rows from the worst to the best, each with a `title`."""
    rows = rows_of_metric(scores, metric)
    metric = rows["metric"].iloc[0]
    rows = rows[rows["method"] == method].dropna(subset="value")
    if rows.empty:
        raise ValueError(f"{method} has no defined value of {metric}")
    kind = record.kind_of(rows)
    names = record.run_of(rows).names
    titles = [
        f"sample {row['sample']}, {f'output {row.output}, ' if 'output' in row else ''}"
        f"{kind.describe(row[kind.columns[0]], row[kind.columns[1]], names)}\n"
        f"{title_of(metric)} {row['value']:.3f}"
        for _, row in rows.iterrows()
    ]
    is_rising = record.scale(metric).higher_is_better
    return rows.assign(title=titles).sort_values("value", ascending=is_rising, kind="stable")


def plot_worst(
    scores: pd.DataFrame,
    record: Record,
    stored: StoredAttributions,
    method: str,
    metric: str,
    n: int,
) -> Figure:
    """See `Results.plot_worst`."""
    method = choose("method", method, stored.maps)
    rows = _rising(scores, record, method, metric)[:n]
    samples, maps = stored.of_rows(method, rows)
    return plot_batch(samples, {method: maps}, rows["title"].tolist(), record.run_of(rows).names)


def of_maps(scores: pd.DataFrame, record: Record, stored: StoredAttributions) -> dict[str, bytes]:
    """Draw the leading method's maps: their mean, and two best and two worst samples."""
    analysis = Analysis(scores, record)
    drawn = {}
    leader = leading(analysis)
    with suppress(ValueError):  # there is none, or its maps are all 0
        if not record.run_of(scores).diagnosis:  # which describes the model already
            figure = Importance.of(scores, record, stored, leader).plot()
            figure.suptitle(
                text(f"according to {leader}"), fontsize="small", color="0.35", x=0.99, ha="right"
            )
            drawn[storage.IMPORTANCE] = render(figure, "png")
        rising = _rising(scores, record, leader, analysis.board().metric)
        rows = pd.concat({"best": rising[2:][::-1][:2], "worst": rising[:2]})
        samples, maps = stored.of_rows(leader, rows)
        masks = [None] * len(maps) if samples.mask is None else samples.mask
        panels = [
            Traces(f"{end}: {title}".replace("\n", ", "), x[:, :n], own[:, :n], mask=mask)
            for (end, _), title, x, own, mask, n in zip(
                rows.index, rows["title"], samples.x, maps, masks, samples.lengths, strict=True
            )
        ]
        drawn[storage.EXTREMES] = render(plot_traces(panels, record.run_of(rows).names, 3), "png")
    return drawn


def leading(analysis: Analysis) -> str:
    """Return the verdict's method; if there is none, the first that has any rank."""
    board = analysis.boards[0]
    ranked = [*board.methods, *board.table.dropna(subset="rank")["method"]]
    return verdict_of(analysis).best or str(next(iter(ranked), ""))


def read_pictures(folder: Path, settings: Mapping[str, Any]) -> dict[str, bytes]:
    """Return a folder's pictures. Of a study, those of one seed for each data set and model."""
    paths = {
        caption: current(folder, f"{storage.PICTURES}/{number}.png")
        for number, caption in enumerate(settings.get("pictures", ()))
    }
    for run in (Run.model_validate(cell) for cell in settings.get("cells", ())):
        for name, caption in CAPTIONS.items():
            path = (
                folder / storage.CELLS / storage.cell_name(run.dataset, run.model, run.seed) / name
            )
            if path.exists():
                paths.setdefault(f"{run.name(SETTING)}: {caption}", path)
    return {caption: path.read_bytes() for caption, path in paths.items() if path.exists()}


def ranks_figure(ranking: MeanRanks, metric: str) -> Figure:
    """Return the critical-difference diagram."""
    table = ranking.table
    names = map(method_label, table["method"], table["reference"])
    title = f"mean rank under {in_words(metric)}, {table['n_datasets'][0]} data sets"
    if pd.notna(p_value := table["p_value"][0]):
        title += f"\nFriedman's p = {p_value:.2g}"
    if math.comb(len(table), 2) * 2.0 ** (1 - table["n_datasets"][0]) >= 0.05:  # Holm's least p
        title += "\ntoo few data sets to tell any two of so many methods apart"
    return plot_ranks(dict(zip(names, table["mean_rank"], strict=True)), ranking.groups, title)


def sweeps(analysis: Analysis) -> Iterator[tuple[str, Figure]]:
    """Yield, for each model and varied parameter, the scores against it; the others stay fixed."""
    lines: dict[tuple[str, str, str], dict[str, object]] = {}
    for run, sweep in ((run, run.sweep) for run in analysis.record.runs if run.sweep):
        for parameter, value in sweep.values.items():
            fixed = "".join(f", {k}={v}" for k, v in sweep.values.items() if k != parameter)
            lines.setdefault((sweep.of + fixed, run.model, parameter), {})[run.dataset] = value
    for (name, model, parameter), values in lines.items():
        table = pd.DataFrame(list(_points(analysis, model, values)))
        if len(values) > 1 and len(table):
            numbers = pd.to_numeric(table["at"], errors="coerce")
            table["at"] = numbers if numbers.notna().all() else table["at"].astype(str)
            if numbers.notna().all():
                table = table.sort_values("at", kind="stable")
            yield f"{name} / {model}, against {parameter}", plot_sweep(table, parameter)


def _points(
    analysis: Analysis, model: str, values: dict[str, object]
) -> Iterator[dict[str, object]]:
    references = analysis.record.references
    for metric in analysis.metrics:
        rows = rows_of_metric(analysis.scores, metric)
        scale = analysis.record.scale(metric)
        for dataset, value in values.items():
            wide = by_method(rows[(rows["dataset"] == dataset) & (rows["model"] == model)])
            for method in wide.dropna(axis=1, how="all"):
                mean, low, high = pooled_mean(wide[method], scale.bounds)
                yield {
                    "metric": f"{title_of(metric)}\n{scale.better}",
                    "method": method_label(method, method in references),
                    "reference": method in references,
                    "at": value,
                    "mean": mean,
                    "low": low,
                    "high": high,
                }
