"""What `xts run` prints at its end."""

import textwrap
from typing import Any

import pandas as pd

from xts_torch.results.estimates import fixed, with_interval
from xts_torch.results.leaderboard import Leaderboard
from xts_torch.results.pooling import defined_metrics
from xts_torch.results.report import tables
from xts_torch.results.report.caveats import caveats
from xts_torch.results.scores import Scores, references_of, scale_of, sign_notes
from xts_torch.results.styled import means_table
from xts_torch.support.columns import REFERENCE

_MAX_COLUMNS = 8


def terminal_summary(results: Scores) -> str:
    """Return the models' accuracy, a table for each metric, the doubts, and the leaderboard."""
    measured: Any = tables.performance(results).drop(
        columns=["weighted F1", "RMSE"], errors="ignore"
    )
    lines = [
        f"{data} / {model}: test {name} {text}"
        for (data, model, name), text in measured.stack().items()
        if text
    ]
    marked = {name: name + REFERENCE for name in references_of(results)}
    for metric in defined_metrics(results):
        means = means_table(results, metric, "method", "dataset")[0].rename(marked)
        if means.shape[1] > 1:
            means["mean"] = means.mean(axis=1, skipna=False)
        shown = means.rename_axis(index=None, columns=None).to_string(
            float_format=lambda value: fixed(value, 2),
            na_rep="--",
            max_cols=_MAX_COLUMNS + 1,
        )
        lines += ["", f"{metric} ({scale_of(results, metric).better})", shown]
    doubts = [f"{kind}: {sentence}" for kind, sentence in caveats(results)]
    board = Leaderboard(results, None)
    lines += ["", *(textwrap.fill(note, 100) for note in [*sign_notes(results), *doubts])]
    lines += [
        "",
        f"Leaderboard: {board.metric} ({board.scale.better})",
        _board(board, marked),
    ]
    return "\n".join([*lines, textwrap.fill(board.verdict(), 100)])


def _board(board: Leaderboard, marked: dict[str, str]) -> str:
    names = [marked.get(name, name) for name in board.table["method"]]
    return "\n".join(
        f"{'-' if pd.isna(row['rank']) else row['rank']:>3}  {name:<{max(map(len, names))}}  "
        + with_interval(row["mean"], row["low"], row["high"], 3)
        for name, (_, row) in zip(names, board.table.iterrows(), strict=True)
    )
