"""Which method to trust, in a few plain sentences."""

from dataclasses import dataclass

from xts_torch.results.findings import Findings
from xts_torch.results.leaderboard import Leaderboard, listed, unranked_sentence


@dataclass(frozen=True)
class Verdict:
    """The answer of `Results.verdict`. Print it for its `text`.

    Attributes:
        best: The leading method's label. It is None if no method has a score.
        tied: The other methods that are not shown to be worse.
        trusted: Whether `best` is shown to beat every reference and, for a metric that needs masks,
            the model is not weak.
        text: All of this in a few sentences.
    """

    best: str | None
    tied: list[str]
    trusted: bool
    text: str

    def __str__(self) -> str:
        return self.text


def verdict_of(findings: Findings, metric: str | None = None) -> Verdict:
    """See `Results.verdict`."""
    board = (
        findings.boards[0]
        if metric is None
        else Leaderboard(findings.scores, findings.record, metric)
    )
    if not board.methods:
        return Verdict(None, [], False, f"No method has a score under {board.metric}.")
    best, *others = board.methods
    tied = [name for name in others if not board.leads(best, name)]
    unbeaten = [name for name in board.references if not board.leads(best, name)]
    declared = findings.record.declaration(board.metric)
    weak = bool((declared is None or "mask" in declared.needs) and findings.weakness)
    first = f"{best} comes first under {board.metric}"
    if not board.references:
        said = [f"{first}. There are no references, so nothing shows that it explains the model."]
    elif unbeaten:
        said = [
            f"No method can be trusted on this evidence. {first}, but it is not shown to beat "
            f"{listed(unbeaten)}, which need{'s' * (len(unbeaten) == 1)} no explanation of the "
            "model."
        ]
    elif weak:
        said = [
            f"No method can be trusted on this evidence. {first} and beats every reference, but "
            "the model is weak, so it need not use what the masks mark."
        ]
    else:
        said = [f"Trust {best}. It comes first under {board.metric}, and beats every reference."]
    said += [f"It cannot be told apart from {listed(tied)}."] * bool(tied)
    said.append(_disagreement(findings, board))
    said.append(unranked_sentence(board.unranked, board.metric))
    trusted = bool(board.references) and not unbeaten and not weak
    return Verdict(best, tied, trusted, " ".join(filter(None, said)))


def _disagreement(findings: Findings, board: Leaderboard) -> str:
    """Name the other winners, but not under metrics such as runtime, which any map can win."""
    winners = []
    for other in findings.boards:
        declared = findings.record.declaration(other.metric)
        judges = (
            declared is None
            or not declared.is_ours
            or "mask" in declared.needs
            or declared.perturbs
        )
        if judges and other.methods and other.methods[0] != board.methods[0]:
            winners.append(f"{other.methods[0]} under {other.metric}")
    if not winners:
        return ""
    return (
        f"Other metrics name another winner: {listed(winners)}. Metrics can disagree because they "
        "ask different questions, such as where the feature lies or what the model needs, and "
        "because what replaces a point changes the answer."
    )
