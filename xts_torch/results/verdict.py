"""What every account of some results says: the leaderboards, and which method to trust."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from xts_torch.core.names import listed
from xts_torch.core.schema import with_values
from xts_torch.results import statistics
from xts_torch.results.columns import SETTING, run_keys
from xts_torch.results.leaderboard import Leaderboard, defined_metrics, unranked_sentence
from xts_torch.results.record import SHORTCUT, Record, Run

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
                if label == self.record.ceiling:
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
            f"{k} ({a.shortcut:.2f})" for k, a in audits.items() if (a.shortcut or 0) > SHORTCUT
        ]
        found = []
        if leaky:
            leak = f"in {_some(leaky)} the class leaks outside the mask"
            found.append(("Leak", f"{leak}, so a faithful map may point there."))
        if easy:
            finds = f"a map that never sees the model finds the mask of {_some(easy)}"
            proves = "a high localisation score alone proves little there"
            found.append(("Shortcut", f"{finds}, so {proves}."))
        messages = self._by_run(lambda run: [warning.message for warning in run.warning_records])
        messages += [warning.message for warning in self.record.warnings]
        return found + [("Warning", message) for message in messages]

    @cached_property
    def weakness(self) -> str:
        """Name the models that have not learned their task, if there are any."""
        keys, weak = run_keys(self.scores), dict[str, str]()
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


@dataclass(frozen=True)
class Verdict:
    """The answer of `Results.verdict`. Print it for its `text`.

    Attributes:
        best: The label of the method to use. It is None if no metric can speak for one.
        tied: The other methods that are not shown to be worse than the first.
        trusted: Whether `best` clearly beats every reference and, for a metric that needs masks,
            the model is not weak.
        text: All of this in a few sentences.
    """

    best: str | None
    tied: list[str]
    trusted: bool
    text: str

    def __str__(self) -> str:
        return self.text


def verdict_of(analysis: Analysis, metric: str | None = None) -> Verdict:
    """See `Results.verdict`."""
    record, board = analysis.record, analysis.board(metric)
    said = [f"Weak model: {analysis.weakness}"] if analysis.weakness else []
    if not record.judges(board.metric):
        said.append(
            f"No method is named: even a map that ignores the model can do well under "
            f"{board.metric}. Add a metric such as faithfulness."
        )
        return Verdict(None, [], False, " ".join(said))
    if not board.methods:
        said.append(f"No method is named, since none has a score under {board.metric}.")
        return Verdict(None, [], False, " ".join(said))

    leader = board.methods[0]
    level = [leader, *(name for name in board.methods[1:] if not board.leads(leader, name))]
    best = min(level, key=lambda k: (bool(board.unbeaten_by(k)), not record.is_contribution(k)))
    tied, unbeaten = [name for name in level if name != best], board.unbeaten_by(best)
    declared = record.declaration(board.metric)
    is_unfair = bool(analysis.weakness) and (declared is None or "mask" in declared.needs)
    trusted = bool(board.references) and not unbeaten and not is_unfair
    place = f"{'comes first' if best == leader else 'is tied for first'} under {board.metric}"
    if trusted:
        said.append(f"Trust {best}. It {place}. It also beats simple maps that ignore the model.")
    elif not board.references:
        said.append(
            f"{best} {place}. Nothing shows that it beats simple maps that ignore the model: add "
            "those with references=True."
        )
    else:
        said.append(f"No method can be trusted on this evidence. {best} {place}.")
        said.append(
            f"It does not clearly beat these maps that ignore the model: {listed(unbeaten)}."
            if unbeaten
            else "But a weak model need not use what the masks mark."
        )
    if tied:
        said.append(f"It cannot be told apart from {listed(tied)}.")
    said += [_disagreement(analysis, board, best), unranked_sentence(board.unranked, board.metric)]
    return Verdict(best, tied, trusted, " ".join(filter(None, said)))


def _disagreement(analysis: Analysis, board: Leaderboard, best: str) -> str:
    """Name the methods that clearly beat the best one under another metric."""
    winners = [
        f"{other.methods[0]} under {other.metric}"
        for other in analysis.boards
        if other.metric != board.metric
        and analysis.record.judges(other.metric)
        and best in other.methods
        and other.leads(other.methods[0], best)
    ]
    if not winners:
        return ""
    return (
        f"Other metrics name another winner: {listed(winners)}. Metrics can disagree because they "
        "ask different questions, such as where the feature lies or what the model needs."
    )
