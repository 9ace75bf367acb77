"""What is said of some scores: their leaderboards, notes and caveats."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from xts_torch.core.columns import SETTING, run_keys
from xts_torch.core.names import listed
from xts_torch.core.schema import with_values
from xts_torch.results import statistics
from xts_torch.results.leaderboard import Leaderboard, defined_metrics
from xts_torch.results.record import EASY_MASK, Record, Run

_NAMED = 4  # names in one sentence


@dataclass(frozen=True)
class Analysis:
    """What is said of some scores. Each part is computed once, for the page and the terminal."""

    scores: pd.DataFrame
    record: Record

    @cached_property
    def metrics(self) -> list[str]:
        """Those that have any value, without the `costs`."""
        return [metric for metric in defined_metrics(self.scores) if metric not in self.costs]

    @cached_property
    def costs(self) -> list[str]:
        return [metric for metric in defined_metrics(self.scores) if self.record.is_cost(metric)]

    @cached_property
    def boards(self) -> list[Leaderboard]:
        """A leaderboard for each metric that has any value, and always at least one."""
        metrics = self.metrics or [self.scores["metric"].iloc[0]]
        return [Leaderboard(self.scores, self.record, metric) for metric in metrics]

    def board(self, metric: str | None = None) -> Leaderboard:
        """Return a metric's leaderboard; by default the first that can speak for a method."""
        listed = self.scores["metric"].unique().tolist()
        metric = metric or next(filter(self.record.judges, listed), listed[0])
        known = (board for board in self.boards if board.metric == metric)
        return next(known, None) or Leaderboard(self.scores, self.record, metric)

    @cached_property
    def performance(self) -> pd.DataFrame:
        return statistics.performance(self.scores, self.record)

    @cached_property
    def notes(self) -> list[str]:
        """Say which maps were changed before they were scored, and what the runs noted."""
        signs: dict[str, set[str | None]] = {}
        for run in self.record.runs:
            for label, options in run.methods.items():
                if label in run.retired:
                    continue
                signs.setdefault(label, set()).add(options.get("sign"))
        notes = []
        for sign, what in (("abs", "made absolute"), ("positive", "cut off at 0")):
            changed = [
                label + (" (in some runs)" if len(used) > 1 else "")
                for label, used in signs.items()
                if sign in used
            ]
            if changed:
                which = "Maps" if changed == list(signs) else f"The maps of {', '.join(changed)}"
                notes.append(f"{which} were {what} before scoring (sign={sign!r}).")
        for model, tuned in {run.model: run.tuned for run in self.record.runs if run.tuned}.items():
            chosen = ", ".join(with_values(label, options) for label, options in tuned.items())
            notes.append(f"For {model}, the validation split chose these settings: {chosen}.")
        return notes + self._by_run(lambda run: run.notes)

    @cached_property
    def caveats(self) -> list[tuple[str, str]]:
        """Each reason for caution, as a heading and a sentence."""
        audits = {run.dataset: run.audit for run in self.record.runs if run.audit}
        leaky = [name for name, audit in audits.items() if audit.leaks]
        easy = [
            f"{k} ({a.shortcut:.2f})" for k, a in audits.items() if (a.shortcut or 0) > EASY_MASK
        ]
        found = []
        if leaky:
            leak = f"in {_some(leaky)} the class leaks outside the mask"
            found.append(("Leak", f"{leak}, so a faithful map may point there."))
        if easy:
            finds = f"a map that never sees the model finds the mask of {_some(easy)}"
            proves = "a high localisation score alone proves little there"
            found.append(("Easy mask", f"{finds}, so {proves}."))
        messages = self._by_run(lambda run: [warning.message for warning in run.warning_records])
        messages += [warning.message for warning in self.record.warnings]
        return found + [("Warning", message) for message in messages]

    @cached_property
    def weakness(self) -> str:
        """Name the models that have not learned their task, if there are any."""
        keys = run_keys(self.scores)
        weak: dict[str, str] = {}
        runs = self.scores.groupby(keys, sort=False) if keys else None
        for row in self.performance.to_dict("records"):
            rows = runs.get_group(tuple(row[key] for key in keys)) if runs else self.scores
            kind = self.record.kind_of(rows)
            if weakness := kind.weakness(row, rows[kind.columns[0]].to_numpy()):
                where = " / ".join(str(row[key]) for key in SETTING if key in keys) or "the model"
                weak.setdefault(where, f"{where} has {weakness}")
        reason = ". Its maps may show that it has not learned the task."
        return _some([*weak.values()]) + reason if weak else ""

    def _by_run(self, messages_of: Callable[[Run], list[str]]) -> list[str]:
        """Return the runs' messages. One that several share is given once, with their names."""
        places: dict[str, list[str]] = {}
        for run in self.record.runs:
            for message in messages_of(run):
                places.setdefault(message, []).append(run.name(self.record.keys))
        return [f"{_some(at)}: {message}" if any(at) else message for message, at in places.items()]


def _some(names: list[str]) -> str:
    more = len(names) - _NAMED
    return listed([*names[:_NAMED], f"{more} more"] if more > 1 else names)
