"""What a report says and shows, for the terminal and the page alike."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from xts_torch.attribution.registry import METHODS
from xts_torch.core.columns import SETTING, method_label
from xts_torch.core.intervals import Bounds, Row, t_interval
from xts_torch.core.names import Names
from xts_torch.diagnosis.result import CAPTION as RELIES_ON, Diagnosis
from xts_torch.metrics.registry import METRICS, in_words, title_of
from xts_torch.plots.canvas import render
from xts_torch.plots.rendering import Block, Paragraph, Picture, Sections, Table
from xts_torch.predict.outputs import KINDS
from xts_torch.results import statistics, storage
from xts_torch.results.analysis import Analysis
from xts_torch.results.grouping import per_group
from xts_torch.results.leaderboard import MeanRanks, rows_of_metric
from xts_torch.results.pictures import CAPTIONS, ranks_figure, sweeps
from xts_torch.results.record import Record
from xts_torch.results.storage import as_json
from xts_torch.results.tables import MeansTable, fixed, with_interval
from xts_torch.results.verdict import verdict_of
from xts_torch.synthetic.presets import PRESETS, describe, preset

_MINUS = "\N{MINUS SIGN}"
_ENOUGH_DATASETS = 6  # with fewer, Wilcoxon's test tells no two methods apart
_HOW_TO_READ = (
    "A reference is a simple map that a method has to beat. The brackets hold a 95% interval. It "
    "is over the seeds where there are several, and otherwise over the samples, which says nothing "
    "of another training run. Data sets and models weigh equally."
)


def metric_line(record: Record, metric: str) -> str:
    """Say what a metric measures."""
    if metric in record.retired:
        return record.retired[metric]
    declared = record.declaration(metric)
    return (declared and declared.summary) or "A metric of your own."


def reference_lines(record: Record) -> dict[str, str]:
    """Say what each reference is, and each stored method that no longer exists."""
    lines = {
        label: str(METHODS[name].run.__doc__).partition("\n")[0].replace("`", "")
        for run in record.runs
        for label in run.references
        if (name := run.methods.get(label, {}).get("method")) in METHODS
    }
    return lines | {k: v for k, v in record.retired.items() if record.method(k)[1]}


def preset_lines(record: Record) -> dict[str, str]:
    """Say what each data set is that was made from a preset."""
    lines = {}
    for run in record.runs:
        extra = run.model_extra or {}
        stored = extra.get("definition") or extra.get("original_dataset") or run.dataset
        if isinstance(stored, dict) and "n_timesteps" in stored:
            for name in (name for name in PRESETS if _parts(stored) == _parts_of_preset(name)):
                lines[run.dataset if isinstance(run.dataset, str) else name] = describe(name)
    return lines


def _parts(definition: dict[str, Any]) -> Any:
    return definition.get("classes"), definition.get("process")


@cache
def _parts_of_preset(name: str) -> Any:
    return _parts(as_json(preset(name).to_config()))


def _over_seeds(table: pd.DataFrame, value: str, bounds: Bounds, prefix: str = "") -> str:
    """Write the mean of a row for each seed. A single seed has its own interval."""
    if len(table) > 1:
        return with_interval(*t_interval(table[value].to_numpy(), bounds))
    return with_interval(*table.iloc[0][[value, f"{prefix}low", f"{prefix}high"]])


def _performance(analysis: Analysis) -> pd.DataFrame:
    """Return the models' measures, by data set and model."""
    table = analysis.performance
    keys = [key for key in SETTING if key in analysis.scores]
    table, keys = (table, keys) if keys else (table.assign(model="the model"), ["model"])
    measures = {k: v for kind in KINDS.values() for k, v in kind.measures.items() if k in table}

    def texts(part: pd.DataFrame) -> list[Row]:
        found = {
            title: _over_seeds(part.dropna(subset=name), name, bounds, f"{name}_")
            for name, (title, bounds) in measures.items()
            if part[name].notna().any()
        }
        return [found] if found else []

    return per_group(table, keys, texts).set_index(keys).fillna("")


def _class_tables(
    analysis: Analysis, title: str, table: pd.DataFrame, texts: Callable[[pd.DataFrame, Names], Row]
) -> list[Block]:
    """Return the `texts` of each method's rows. Data sets that name their classes stand apart."""
    record = analysis.record
    scores = analysis.scores
    blocks: list[Block] = []
    keys = [*(key for key in SETTING if key in scores and scores[key].nunique() > 1), "method"]
    parts = {title: table}
    if "dataset" in keys and any(run.class_names for run in record.runs):
        parts = {f"{title}, {name}": part for name, part in table.groupby("dataset", sort=False)}
    for caption, part in parts.items():
        cells = per_group(part, keys, lambda own: [texts(own, record.run_of(own).names)])
        cells = statistics.set_apart(cells, record).set_index(keys)
        cells = cells.where(cells != "undefined").dropna(how="all").dropna(how="all", axis=1)
        if not cells.empty:
            gaps_last = sorted(cells.columns, key=lambda name: _MINUS in name)
            blocks.append(Table(cells[gaps_last].fillna(""), caption))
    return blocks


def _class_gaps(analysis: Analysis) -> list[Block]:
    """Return for each metric the mean of each true class, and the gaps between classes."""
    if analysis.scores["true_class"].nunique() < 2:
        return []
    blocks: list[Block] = []
    for metric in analysis.metrics:
        scale = analysis.record.scale(metric)
        rows = rows_of_metric(analysis.scores, metric)
        texts = partial(_means_and_gaps, scale.bounds)
        blocks += _class_tables(analysis, f"{title_of(metric)}, {scale.better}", rows, texts)
    return blocks


def _means_and_gaps(bounds: Bounds, rows: pd.DataFrame, names: Names) -> Row:
    means, gaps = statistics.class_estimates(rows, bounds)
    left_out = rows["value"].isna().groupby(rows["true_class"]).sum()
    texts = {}
    for k, (mean, low, high) in means.items():
        remark = f" ({left_out[k]} left out)" if left_out[k] and pd.notna(mean) else ""
        texts[names.of_class(k)] = with_interval(mean, low, high) + remark
    for pair, estimate in gaps.items():
        a, b = (names.of_class(k).removeprefix("class ") for k in pair)
        texts[f"gap {a} {_MINUS} {b}"] = with_interval(*estimate)
    return texts


def _correlations(analysis: Analysis) -> list[Block]:
    """Return the correlation of normalised AUC-PR with each metric that perturbs the series."""
    record = analysis.record
    blocks: list[Block] = []
    declared = {label: record.declaration(label) for label in analysis.metrics}
    by_mask = [label for label, known in declared.items() if known is METRICS["auc_pr_norm"]]
    perturbing = [label for label, known in declared.items() if known and known.perturbs]

    def texts(rows: pd.DataFrame, names: Names) -> Row:
        return {
            names.of_class(k): _over_seeds(rows[rows["true_class"] == k], "correlation", (-1, 1))
            for k in sorted(rows["true_class"].unique())
        }

    for a, b in product(by_mask, perturbing):
        table = statistics.correlations(analysis.scores, record, a, b)
        blocks += _class_tables(analysis, f"{title_of(a)} with {in_words(b)}", table, texts)
    return blocks


def first_sections(analysis: Analysis, drawn: Mapping[str, bytes]) -> Sections:
    """Return what `print` shows. `drawn` holds pictures by their captions."""
    return {
        "The model": _model(analysis, drawn),
        "Which method to trust": _methods(analysis),
        "By data set and model": _by_setting(analysis),
    }


def sections(analysis: Analysis, drawn: Mapping[str, bytes]) -> Sections:
    """Return the whole report."""
    looks_at = {k: v for k, v in drawn.items() if k.endswith(CAPTIONS[storage.IMPORTANCE])}
    examples = {k: v for k, v in drawn.items() if k not in looks_at and RELIES_ON not in k}
    return first_sections(analysis, drawn) | {
        "Mean ranks": _introduced(
            "A bar joins methods that Wilcoxon's test, with Holm's correction, cannot tell apart.",
            _diagrams(analysis),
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
            _class_gaps(analysis),
        ),
        "Sweeps": [Picture(_vector(figure), name, name) for name, figure in sweeps(analysis)],
        "Is the mask the whole truth?": _introduced(
            "A probe tries to name the class of each series with its features removed. Beside it "
            "stands the score of a map that only marks the largest values.",
            _audits(analysis),
        ),
        "Do localisation and degradation agree?": _introduced(
            "This is Spearman's correlation across samples.", _correlations(analysis)
        ),
    }


def _introduced(text: str, blocks: list[Block]) -> list[Block]:
    return [Paragraph(text, "small"), *blocks] if blocks else []


def _folded(drawn: Mapping[str, bytes]) -> list[Block]:
    return [Picture(png, name, name, k == 0) for k, (name, png) in enumerate(drawn.items())]


def _model(analysis: Analysis, drawn: Mapping[str, bytes]) -> list[Block]:
    measured = _performance(analysis)
    record = analysis.record
    blocks: list[Block] = []
    if len(measured) > 1:
        blocks.append(Table(measured, "On the explained samples"))
    for run in record.runs:
        prefix = f"{name}: " if (name := run.name(record.keys)) else ""
        if run.diagnosis:
            pngs = {k.removeprefix(prefix): v for k, v in drawn.items() if k.startswith(prefix)}
            blocks += Diagnosis.from_settings(run.diagnosis).blocks(pngs, prefix)
    says_accuracy = any(
        run.diagnosis and (run.diagnosis["accuracy"], run.diagnosis["r2"]) != (None, None)
        for run in record.runs
    )
    if len(measured) == 1 and not says_accuracy:
        name = measured.columns[0]
        value = str(measured.iloc[0, 0])
        text = f"On the explained samples, the model's {name} is {value}."
        blocks.insert(0, Paragraph(text))
    return blocks


def _methods(analysis: Analysis) -> list[Block]:
    record = analysis.record
    verdict = verdict_of(analysis)
    blocks: list[Block] = [Paragraph(verdict.text, "trusted" if verdict.trusted else "caution")]
    blocks.append(_leaderboard(analysis))
    blocks += [Paragraph(f"{kind}: {text}", "caution") for kind, text in analysis.caveats]
    blocks += map(Paragraph, analysis.notes)
    terms = {
        title_of(name): f"{metric_line(record, name)} {record.scale(name).better.capitalize()}."
        for name in analysis.metrics
    }
    terms |= reference_lines(record) | preset_lines(record)
    lines = [_HOW_TO_READ, *(f"{name}: {line}" for name, line in terms.items())]
    return [*blocks, *(Paragraph(line, "small") for line in lines)]


def _leaderboard(analysis: Analysis) -> Table:
    """Rank the methods under the verdict's metric. The others, and the cost, are columns."""
    board = analysis.board()
    scores = analysis.scores
    record = analysis.record
    table = board.table.set_index("method")
    cells = pd.DataFrame({"rank": table["rank"].astype("string").fillna("")})
    for other in [board, *(other for other in analysis.boards if other.metric != board.metric)]:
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
        cells[title_of(other.metric)] = pd.Series(texts)
    for metric in analysis.costs:
        seconds = scores[scores["metric"] == metric].groupby("method")["value"].median().dropna()
        cells[title_of(metric)] = (1000 * seconds).map("{:.2f} ms".format)
    if record.is_cost(board.metric):
        cells = cells.drop(columns="rank")
    cells.index = pd.Index(map(method_label, table.index, table["reference"]), name="method")
    ends = table.assign(zero=0.0)[["zero", "low", "mean", "high"]].to_numpy(float)
    places = (3 + 94 * (ends - np.nanmin(ends)) / (np.nanmax(ends) - np.nanmin(ends) or 1)).round(1)
    return Table(cells.fillna(""), bars=[[] if np.isnan(row).any() else [*row] for row in places])


def _by_setting(analysis: Analysis) -> list[Block]:
    scores = analysis.scores
    record = analysis.record
    blocks: list[Block] = []
    several = [name for name in SETTING if name in scores and scores[name].nunique() > 1]
    if not several:
        return []
    marked = {name: method_label(name, True) for name in record.references}
    for metric in analysis.metrics:
        # Models go down the rows, so that a table stays narrow.
        table = MeansTable.of(scores, record, [metric], [*several[1:], "method"], several[0])
        grids = table.spread(table.entries["mean"]), table.spread(table.entries["best"]).eq(True)
        means, best = (
            grid.rename(marked, level="method").rename_axis(columns=None) for grid in grids
        )
        cells = means.map(fixed, na_action="ignore").fillna("--")
        blocks.append(Table(cells, f"{title_of(metric)}, {record.scale(metric).better}", best))
    return blocks


def _diagrams(analysis: Analysis) -> list[Block]:
    blocks: list[Block] = []
    for metric in (c.metric for c in analysis.boards if len(c.datasets) >= _ENOUGH_DATASETS):
        with suppress(ValueError):  # there is only one method to rank
            ranks = MeanRanks.of(analysis.scores, analysis.record, metric)
            blocks.append(
                Picture(
                    _vector(ranks_figure(ranks, metric)), f"Mean ranks under {in_words(metric)}"
                )
            )
    return blocks


def _audits(analysis: Analysis) -> list[Block]:
    rows = {
        run.dataset: {
            "verdict": "leaks" if audit.leaks else "no leak found",
            "probe [99%]": with_interval(audit.probe_accuracy, *audit.interval),
            "chance": fixed(audit.chance),
            "map without a model": "" if audit.shortcut is None else fixed(audit.shortcut, 2),
            "cause and cure": audit.explanation,
        }
        for run in analysis.record.runs
        if (audit := run.audit)
    }
    return [Table(pd.DataFrame(rows).T.rename_axis("dataset"))] if rows else []


def _vector(figure: Figure) -> bytes:
    # The browser sets the text, in whatever script the user's names are written.
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        return render(figure, "svg")
