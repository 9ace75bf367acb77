"""Which method to trust, in a few sentences."""

from dataclasses import dataclass

from xts_torch.core.names import listed
from xts_torch.metrics.registry import in_words
from xts_torch.results.analysis import Analysis
from xts_torch.results.leaderboard import Leaderboard, unranked_sentence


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
    record = analysis.record
    board = analysis.board(metric)
    said = [f"Weak model: {analysis.weakness}"] if analysis.weakness else []
    if not record.judges(board.metric):
        said.append(
            f"No method is named: even a map that ignores the model can do well under "
            f"{in_words(board.metric)}. Add a metric such as faithfulness."
        )
        return Verdict(None, [], False, " ".join(said))
    if not board.methods:
        said.append(f"No method is named, since none has a score under {in_words(board.metric)}.")
        return Verdict(None, [], False, " ".join(said))

    leader = board.methods[0]
    level = [leader, *(name for name in board.methods[1:] if not board.leads(leader, name))]
    best = min(level, key=lambda k: (bool(board.unbeaten_by(k)), not record.is_contribution(k)))
    tied = [name for name in level if name != best]
    unbeaten = board.unbeaten_by(best)
    declared = record.declaration(board.metric)
    is_unfair = bool(analysis.weakness) and (declared is None or "mask" in declared.needs)
    trusted = bool(board.references) and not unbeaten and not is_unfair
    place = (
        f"{'comes first' if best == leader else 'is tied for first'} under {in_words(board.metric)}"
    )
    if trusted:
        said.append(f"Trust {best}. It {place}. It also beats the simple reference maps.")
    elif not board.references:
        said.append(
            f"{best} {place}. Nothing shows that it beats a simple map, such as a random one. Add "
            "such reference maps with references=True."
        )
    else:
        said.append(f"No method can be trusted on this evidence. {best} {place}.")
        said.append(
            f"It does not clearly beat these simple reference maps: {listed(unbeaten)}."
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
        f"{other.methods[0]} under {in_words(other.metric)}"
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
