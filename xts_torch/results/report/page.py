"""The report as one page that needs no other file."""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.plots.canvas import render
from xts_torch.results.columns import SETTING, run_keys
from xts_torch.results.estimates import fixed, with_interval
from xts_torch.results.findings import Findings
from xts_torch.results.leaderboard import Leaderboard, MeanRanks
from xts_torch.results.report import glossary, pictures, tables
from xts_torch.results.styled import means_table
from xts_torch.results.verdict import verdict_of
from xts_torch.support.columns import method_label
from xts_torch.support.files import atomic

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals.update(
    fixed=fixed, with_interval=with_interval, known=pd.notna, method_label=method_label
)
_ENOUGH_DATASETS = 6  # with fewer, Wilcoxon's test tells no two methods apart


def write_page(findings: Findings, path: Path, title: str, examples: Mapping[str, bytes]) -> None:
    """Write the report, with PNG pictures of `examples` under their captions."""
    scores, record, metrics = findings.scores, findings.record, findings.metrics
    keys = run_keys(scores)
    counts = {name: scores[name].nunique() for name in keys}
    several = [name for name in SETTING if counts.get(name, 1) > 1]
    sizes = scores.groupby(keys or (lambda _: 0))["sample"].nunique()
    urls = {caption: _data_url(picture, "png") for caption, picture in examples.items()}
    page = _TEMPLATES.get_template("page.html.jinja").render(
        title=title,
        counts=counts,
        sizes=sorted({int(sizes.min()), int(sizes.max())}),
        boards=findings.boards,
        ruler=_ruler,
        references=record.references,
        verdict=verdict_of(findings),
        caveats_of=findings.caveats_of,
        meaning=partial(glossary.metric_line, record),
        reference_lines=glossary.reference_lines(record),
        preset_lines=glossary.preset_lines(record),
        ceiling=record.ceiling,
        looks_at={k: v for k, v in urls.items() if k.endswith(pictures.LOOKS_AT)},
        notes=findings.notes,
        # Models go down the rows, so that a table stays narrow.
        grids={
            metric: means_table(scores, record, metric, [*several[1:], "method"], several[0])
            for metric in (metrics if several else ())
        },
        diagrams=_diagrams(findings),
        by_class=tables.by_class(findings),
        sweeps={name: _vector(figure) for name, figure in pictures.sweeps(findings)},
        examples={k: v for k, v in urls.items() if not k.endswith(pictures.LOOKS_AT)},
        performance=tables.performance(findings),
        audits={run.dataset: run.audit for run in record.runs if run.audit},
        correlations=tables.correlations(findings),
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _ruler(board: Leaderboard) -> Callable[[float], str]:
    """Return the function that places a score on the leaderboard's bars, in percent."""
    ends = pd.Series([0, *board.table[["mean", "low", "high"]].to_numpy().ravel()])
    low, width = ends.min(), ends.max() - ends.min() or 1
    return lambda value: f"{2 + 96 * (value - low) / width:.1f}%"


def _diagrams(findings: Findings) -> dict[str, str]:
    diagrams = {}
    for metric in (c.metric for c in findings.boards if len(c.datasets) >= _ENOUGH_DATASETS):
        with suppress(ValueError):  # there is only one method to rank
            ranks = MeanRanks.of(findings.scores, findings.record, metric)
            diagrams[metric] = _vector(pictures.ranks_figure(ranks, metric))
    return diagrams


def _vector(figure: Figure) -> str:
    # The browser sets the text, in whatever script the user's names are written.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        return _data_url(render(figure, "svg"), "svg+xml")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
