"""A study's report: one page that needs no other file."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.evaluation.leaks import Audit, shortcut_sentence
from xts_torch.evaluation.results import Results, notes_on
from xts_torch.plots.canvas import render
from xts_torch.plots.scores import plot_intervals
from xts_torch.study import tables
from xts_torch.study.folder import FIGURE, REPORT, StudyFolder, cell_of
from xts_torch.support.files import atomic

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)


def write_report(folder: StudyFolder) -> Results | None:
    """Join the finished cells and write `report.html`; return the results, if there are any."""
    folder.require_study()
    with folder.exclusive():
        if results := folder.collect():
            _write_page(folder, results)
    return results


def _write_page(folder: StudyFolder, results: Results) -> None:
    records = results.settings["cells"]
    rows = [*tables.CELL, "method"]
    scores, correlations = tables.scores(results), tables.correlations(results)
    pooled = len(scores.groupby(tables.CELL)) > 1
    overview = (tables.pooled(results), ["dataset"]) if pooled else (scores, ["method"])
    page = _TEMPLATES.get_template("report.html.jinja").render(
        title=folder.path.resolve().name,
        records=records,
        shortcut_sentence=shortcut_sentence,
        notes=notes_on(results),
        audits={
            record["dataset"]: Audit(**record["audit"])
            for record in reversed(records)
            if record["audit"]
        },
        performance=tables.performance(results),
        pooled=pooled,
        overview=_vector(plot_intervals(*overview)),
        scores=_per_metric(scores, rows),
        gaps=tables.gaps(results),
        correlations=_per_metric(correlations, rows),
        agreement=None if correlations.empty else _vector(_agreement(results, correlations)),
        examples=_examples(folder, records),
    )
    with atomic(folder.path / REPORT) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _per_metric(table: pd.DataFrame, rows: list[str]) -> dict[Any, pd.DataFrame]:
    if table.empty:
        return {}
    return {name: tables.by_class(part, rows) for name, part in table.groupby("metric", sort=False)}


def _agreement(results: Results, correlations: pd.DataFrame) -> Figure:
    groups = tables.without_chance(results, correlations).groupby(
        ["dataset", "metric", "true_class"], sort=False
    )
    return plot_intervals(groups["mean"].mean().reset_index(), ["dataset"])


def _examples(folder: StudyFolder, records: list[dict[str, Any]]) -> dict[str, str]:
    """Return the picture of the first seed of each data set and model."""
    cells = {(cell.dataset, cell.model): cell for cell in map(cell_of, reversed(records))}
    paths = {str(cell): folder.cell_path(cell) / FIGURE for cell in reversed(cells.values())}
    return {
        name: _data_url(path.read_bytes(), "png") for name, path in paths.items() if path.exists()
    }


def _vector(figure: Figure) -> str:
    # The browser sets the text, in whatever script the user's names are written.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        return _data_url(render(figure, "svg"), "svg+xml")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
