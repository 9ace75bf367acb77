"""The report as one page that needs no other file."""

import base64
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import jinja2
import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.plots.canvas import render
from xts_torch.results.audit import Audit
from xts_torch.results.estimates import fixed, with_interval
from xts_torch.results.leaderboard import Leaderboard, MeanRanks
from xts_torch.results.pooling import defined_metrics
from xts_torch.results.report import pictures, tables
from xts_torch.results.report.caveats import caveats
from xts_torch.results.scores import Scores, parts_of, references_of, sign_notes
from xts_torch.results.storage import STUDY_COLUMNS
from xts_torch.results.styled import means_table
from xts_torch.support.files import atomic

_TEMPLATES = jinja2.Environment(
    loader=jinja2.FileSystemLoader(Path(__file__).parent),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
)
_TEMPLATES.globals.update(fixed=fixed, with_interval=with_interval, known=pd.notna)
_ENOUGH_DATASETS = 6  # with fewer, Wilcoxon's test tells no two methods apart


def write_page(results: Scores, path: Path, title: str, examples: Mapping[str, bytes]) -> None:
    """Write the report, with PNG pictures of `examples` under their captions."""
    scores, metrics = results.scores, defined_metrics(results)
    boards = [Leaderboard(results, metric) for metric in metrics or [scores["metric"].iloc[0]]]
    keys = [name for name in STUDY_COLUMNS if name in scores]
    counts = {name: scores[name].nunique() for name in keys}
    several = [name for name in ("dataset", "model") if counts.get(name, 1) > 1]
    sizes = scores.groupby(keys or (lambda _: 0))["sample"].nunique()
    page = _TEMPLATES.get_template("page.html.jinja").render(
        title=title,
        counts=counts,
        sizes=sorted({int(sizes.min()), int(sizes.max())}),
        boards=boards,
        ruler=_ruler,
        references=references_of(results),
        doubts=caveats(results),
        notes=sign_notes(results),
        # Models go down the rows, so that a table stays narrow.
        grids={
            metric: means_table(results, metric, [*several[1:], "method"], several[0])
            for metric in (metrics if several else ())
        },
        diagrams=_diagrams(results, boards),
        by_class=tables.by_class(results, metrics),
        sweeps={name: _vector(figure) for name, figure in pictures.sweeps(results, metrics)},
        examples={caption: _data_url(picture, "png") for caption, picture in examples.items()},
        performance=tables.performance(results),
        audits={
            part["dataset"]: Audit(**part["audit"])
            for part in parts_of(results)
            if part.get("audit")
        },
        correlations=tables.correlations(results, metrics),
    )
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def _ruler(board: Leaderboard) -> Callable[[float], str]:
    """Return the function that places a score on the leaderboard's bars, in percent."""
    ends = pd.Series([0, *board.table[["mean", "low", "high"]].to_numpy().ravel()])
    low, width = ends.min(), ends.max() - ends.min() or 1
    return lambda value: f"{2 + 96 * (value - low) / width:.1f}%"


def _diagrams(results: Scores, boards: list[Leaderboard]) -> dict[str, str]:
    diagrams = {}
    for metric in (c.metric for c in boards if len(c.datasets) >= _ENOUGH_DATASETS):
        with suppress(ValueError):  # there is only one method to rank
            diagrams[metric] = _vector(pictures.ranks_figure(MeanRanks.of(results, metric), metric))
    return diagrams


def _vector(figure: Figure) -> str:
    # The browser sets the text, in whatever script the user's names are written.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        return _data_url(render(figure, "svg"), "svg+xml")


def _data_url(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
