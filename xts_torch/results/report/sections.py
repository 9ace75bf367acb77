"""What a report says, for the terminal and the page alike."""

from collections.abc import Mapping
from contextlib import suppress

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.core.names import method_label
from xts_torch.plots.canvas import render
from xts_torch.results import storage
from xts_torch.results.columns import SETTING
from xts_torch.results.diagnosis import RELIES_ON, Diagnosis
from xts_torch.results.estimates import fixed, with_interval
from xts_torch.results.findings import Findings
from xts_torch.results.leaderboard import MeanRanks
from xts_torch.results.report import glossary, pictures, tables
from xts_torch.results.report.rendering import Block, Paragraph, Picture, Sections, Table
from xts_torch.results.styled import means_table
from xts_torch.results.verdict import verdict_of

_ENOUGH_DATASETS = 6  # with fewer, Wilcoxon's test tells no two methods apart
_HOW_TO_READ = (
    "A reference is a simple map that ignores the model, so a method has to beat it. The brackets "
    "hold a 95% interval. It is over the seeds where there are several, and otherwise over the "
    "samples, which says nothing of another training run. Data sets and models weigh equally."
)


def first_sections(findings: Findings, drawn: Mapping[str, bytes]) -> Sections:
    """Return what `print` shows. `drawn` holds pictures by their captions."""
    return {
        "The model": _model(findings, drawn),
        "Which method to trust": _methods(findings),
        "By data set and model": _by_setting(findings),
    }


def sections(findings: Findings, drawn: Mapping[str, bytes]) -> Sections:
    """Return the whole report."""
    looks_at = {k: v for k, v in drawn.items() if k.endswith(pictures.CAPTIONS[storage.IMPORTANCE])}
    examples = {k: v for k, v in drawn.items() if k not in looks_at and RELIES_ON not in k}
    sweeps = [Picture(_vector(figure), name, name) for name, figure in pictures.sweeps(findings)]
    return first_sections(findings, drawn) | {
        "Mean ranks": _introduced(
            "A bar joins methods that Wilcoxon's test, with Holm's correction, cannot tell apart.",
            _diagrams(findings),
        ),
        "What the model looks at": _introduced(
            "This is the mean of the samples' absolute maps. A feature that moves from sample to "
            "sample is spread out here. The examples below show single samples.",
            _folded(looks_at),
        ),
        "Examples": _introduced(
            "Red speaks for the answer, and blue against it. Where the data has masks, orange "
            "marks the features.",
            _folded(examples),
        ),
        "Class gaps": _introduced(
            "A method may find one class's feature and miss another's. A gap that the references "
            "share belongs to the data.",
            [Table(cells, caption) for caption, cells in tables.by_class(findings).items()],
        ),
        "Sweeps": [*sweeps],
        "Is the mask the whole truth?": _introduced(
            "A probe tries to name the class of each series with its features removed. The "
            "shortcut is the score of a map that only looks for what is loud.",
            _audits(findings),
        ),
        "Do localisation and degradation agree?": _introduced(
            "This is Spearman's correlation across samples.",
            [Table(cells, caption) for caption, cells in tables.correlations(findings).items()],
        ),
    }


def _introduced(text: str, blocks: list[Block]) -> list[Block]:
    return [Paragraph(text, "small"), *blocks] if blocks else []


def _folded(drawn: Mapping[str, bytes]) -> list[Block]:
    return [Picture(png, name, name, k == 0) for k, (name, png) in enumerate(drawn.items())]


def _model(findings: Findings, drawn: Mapping[str, bytes]) -> list[Block]:
    measured, record, blocks = tables.performance(findings), findings.record, list[Block]()
    if len(measured) > 1:
        blocks.append(Table(measured, "On the explained samples"))
    for run in record.runs:
        prefix = f"{name}: " if (name := run.name(record.keys)) else ""
        if run.diagnosis:
            pngs = {k.removeprefix(prefix): v for k, v in drawn.items() if k.startswith(prefix)}
            blocks += Diagnosis.from_settings(run.diagnosis).blocks(pngs, prefix)
    says_accuracy = any(
        run.diagnosis and run.diagnosis["accuracy"] is not None for run in record.runs
    )
    if len(measured) == 1 and not says_accuracy:
        name, value = measured.columns[0], str(measured.iloc[0, 0])
        text = f"On the explained samples, the model's {name} is {value}."
        blocks.insert(0, Paragraph(text))
    return blocks


def _methods(findings: Findings) -> list[Block]:
    record, verdict = findings.record, verdict_of(findings)
    blocks: list[Block] = [Paragraph(verdict.text, "trusted" if verdict.trusted else "caution")]
    blocks.append(_leaderboard(findings))
    blocks += [Paragraph(f"{kind}: {text}", "caution") for kind, text in findings.caveats]
    blocks += map(Paragraph, findings.notes)
    terms = {
        name: f"{glossary.metric_line(record, name)} {record.scale(name).better.capitalize()}."
        for name in findings.metrics
    }
    terms |= glossary.reference_lines(record) | glossary.preset_lines(record)
    lines = [_HOW_TO_READ, *(f"{name}: {line}" for name, line in terms.items())]
    return [*blocks, *(Paragraph(line, "small") for line in lines)]


def _leaderboard(findings: Findings) -> Table:
    """Rank the methods under the verdict's metric. The others, and the cost, are columns."""
    board, scores, record = findings.board(), findings.scores, findings.record
    table = board.table.set_index("method")
    cells = pd.DataFrame({"rank": table["rank"].astype("string").fillna("")})
    for other in [board, *(other for other in findings.boards if other.metric != board.metric)]:
        own = other.table.set_index("method")
        values = scores[scores["metric"] == other.metric].set_index("method")["value"]
        undefined = values.isna().groupby("method").sum()
        texts = {}
        for name, (mean, low, high) in zip(
            own.index, own[["mean", "low", "high"]].to_numpy(), strict=True
        ):
            texts[name] = with_interval(mean, low, high, 3)
            if pd.notna(mean) and undefined[name]:
                texts[name] += f" ({undefined[name]} undefined)"
        cells[other.metric] = pd.Series(texts)
    for metric in findings.costs:
        seconds = scores[scores["metric"] == metric].groupby("method")["value"].median().dropna()
        cells[metric] = (1000 * seconds).map("{:.2f} ms".format)
    if record.is_cost(board.metric):
        cells = cells.drop(columns="rank")
    cells.index = pd.Index(map(method_label, table.index, table["reference"]), name="method")
    ends = table.assign(zero=0.0)[["zero", "low", "mean", "high"]].to_numpy(float)
    places = (3 + 94 * (ends - np.nanmin(ends)) / (np.nanmax(ends) - np.nanmin(ends) or 1)).round(1)
    return Table(cells.fillna(""), bars=[[] if np.isnan(row).any() else [*row] for row in places])


def _by_setting(findings: Findings) -> list[Block]:
    scores, record, blocks = findings.scores, findings.record, list[Block]()
    several = [name for name in SETTING if name in scores and scores[name].nunique() > 1]
    marked = {name: method_label(name, True) for name in record.references}
    for metric in findings.metrics if several else ():
        # Models go down the rows, so that a table stays narrow.
        grids = means_table(scores, record, metric, [*several[1:], "method"], several[0])
        means, best = (
            grid.rename(marked, level="method").rename_axis(columns=None) for grid in grids
        )
        cells = means.map(fixed, na_action="ignore").fillna("--")
        blocks.append(Table(cells, f"{metric} ({record.scale(metric).better})", best))
    return blocks


def _diagrams(findings: Findings) -> list[Block]:
    blocks: list[Block] = []
    for metric in (c.metric for c in findings.boards if len(c.datasets) >= _ENOUGH_DATASETS):
        with suppress(ValueError):  # there is only one method to rank
            ranks = MeanRanks.of(findings.scores, findings.record, metric)
            blocks.append(
                Picture(_vector(pictures.ranks_figure(ranks, metric)), f"Mean ranks under {metric}")
            )
    return blocks


def _audits(findings: Findings) -> list[Block]:
    rows = {
        run.dataset: {
            "verdict": "leaks" if audit.leaks else "no leak found",
            "probe [99%]": with_interval(audit.probe_accuracy, *audit.interval),
            "chance": fixed(audit.chance),
            "shortcut": "" if audit.shortcut is None else fixed(audit.shortcut, 2),
            "cause and cure": audit.explanation,
        }
        for run in findings.record.runs
        if (audit := run.audit)
    }
    return [Table(pd.DataFrame(rows).T.rename_axis("dataset"))] if rows else []


def _vector(figure: Figure) -> bytes:
    # The browser sets the text, in whatever script the user's names are written.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        return render(figure, "svg")
