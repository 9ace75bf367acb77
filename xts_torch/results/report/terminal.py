"""Results as text: what `print` shows, and what `xts run` prints at its end."""

import textwrap
from typing import Any

import pandas as pd

from xts_torch.metrics.table import METRICS
from xts_torch.results.columns import run_keys, spread
from xts_torch.results.estimates import fixed, with_interval
from xts_torch.results.findings import Findings
from xts_torch.results.leaderboard import Leaderboard
from xts_torch.results.report import tables
from xts_torch.results.styled import means_table
from xts_torch.results.summaries import set_apart, summary
from xts_torch.results.verdict import verdict_of
from xts_torch.support.columns import method_label

_MAX_COLUMNS = 8


def overview(findings: Findings) -> tuple[str, list[pd.DataFrame], list[str]]:
    """Return the verdict, the leaderboard with every metric's means, and the caveats."""
    board = findings.boards[0]
    table = summary(findings.scores, findings.record)
    table["score"] = [
        _estimate(row, findings) + f" ({row.n_undefined} undefined)" * bool(row.n_undefined)
        for row in table.itertuples()
    ]
    rows = [*run_keys(table), "method"]
    notes = [*findings.notes, *(f"{kind}: {sentence}" for kind, sentence in findings.caveats)]
    means = spread(set_apart(table, findings.record), rows, ["metric"], "score")
    names = [*map(method_label, board.table["method"], board.table["reference"])]
    ranked = pd.DataFrame(
        {"rank": board.table["rank"].astype("string").fillna("").to_numpy()},
        pd.Index(names, name="method"),
    )
    if len(rows) == 1:
        tables = [ranked.join(means)]
    else:
        estimates = board.table[["mean", "low", "high"]].to_numpy()
        tables = [
            ranked.assign(**{board.metric: [with_interval(m, a, b, 3) for m, a, b in estimates]}),
            means,
        ]
    return verdict_of(findings).text, tables, notes


def _estimate(row: Any, findings: Findings) -> str:
    if _is_runtime(row.metric, findings):  # measured once for each batch, so no interval
        return f"{1000 * row.mean:.2f} ms"
    return f"{row.mean:.3f} [{row.low:.3f}, {row.high:.3f}]"


def _is_runtime(metric: str, findings: Findings) -> bool:
    return findings.record.declaration(metric) is METRICS["runtime"]


def terminal_summary(findings: Findings) -> str:
    """Return the models' accuracy, a table for each metric, the caveats, and the leaderboard."""
    record = findings.record
    measured: Any = tables.performance(findings).drop(
        columns=["weighted F1", "RMSE"], errors="ignore"
    )
    lines = [
        f"{data} / {model}: test {name} {text}"
        for (data, model, name), text in measured.stack().items()
        if text
    ]
    marked = {name: method_label(name, True) for name in record.references}
    for metric in findings.metrics:
        means = means_table(findings.scores, record, metric, "method", "dataset")[0].rename(marked)
        if means.shape[1] > 1:
            means["mean"] = means.mean(axis=1, skipna=False)
        title = metric
        if _is_runtime(metric, findings):  # in seconds, most would round to 0
            title, means = f"{metric} in ms", 1000 * means
        shown = means.rename_axis(index=None, columns=None).to_string(
            float_format=lambda value: fixed(value, 2),
            na_rep="--",
            max_cols=_MAX_COLUMNS + 1,
        )
        lines += ["", f"{title} ({record.scale(metric).better})", shown]
    caveats = [f"{kind}: {sentence}" for kind, sentence in findings.caveats]
    board = findings.boards[0]
    lines += ["", *(textwrap.fill(note, 100) for note in [*findings.notes, *caveats])]
    lines += [
        "",
        f"Leaderboard: {board.metric} ({board.scale.better})",
        _board(board, marked),
    ]
    return "\n".join([*lines, textwrap.fill(verdict_of(findings).text, 100)])


def _board(board: Leaderboard, marked: dict[str, str]) -> str:
    names = [marked.get(name, name) for name in board.table["method"]]
    return "\n".join(
        f"{'-' if pd.isna(row['rank']) else row['rank']:>3}  {name:<{max(map(len, names))}}  "
        + with_interval(row["mean"], row["low"], row["high"], 3)
        for name, (_, row) in zip(names, board.table.iterrows(), strict=True)
    )
