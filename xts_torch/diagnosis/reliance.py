"""What each answer rests on: the series that get it, against those that do not."""

import math
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from xts_torch.diagnosis import text
from xts_torch.diagnosis.account import Account, Told, diagnosis_of
from xts_torch.diagnosis.answers import FEWEST, Answered
from xts_torch.diagnosis.measure import Question
from xts_torch.diagnosis.result import Diagnosis
from xts_torch.diagnosis.search import kinds_tried
from xts_torch.parts.base import Part

_N_SEARCHED, _N_GIVEN = 48, 128  # receivers of each side


def questions(answered: Answered, fewest: int = FEWEST) -> list[Question]:
    """Ask about each answer that has enough series on both sides. Two answers are one question."""
    boundary = answered.boundary()
    counts = answered.counts(boundary).tolist()
    targets = [k for k, count in enumerate(counts) if min(count, len(answered) - count) >= fewest]
    targets = targets[-1:] if len(counts) == 2 else targets
    return [Question.about(answered, target, boundary) for target in targets]


def reliance(answered: Answered, given: Sequence[Part] | None, n_series: int) -> Diagnosis:
    """Say what the model's answers rest on, or how far they rest on the `given` parts."""
    boundary = answered.boundary()
    counts = answered.counts(boundary).tolist()
    titles = text.titles(answered, float(boundary))
    opening = text.performance(answered, n_series)
    if not (asked := questions(answered)):
        most = int(np.argmax(counts))
        why = text.one_answer(answered, titles[most], counts[most], max(counts) < FEWEST)
        return diagnosis_of(answered, opening, [], [], dict.fromkeys(range(len(counts)), why), "")

    progress = answered.model.options.progress
    hidden = None if progress is None else not progress
    accounts = [
        Account.of(question, given, _N_SEARCHED if given is None else _N_GIVEN)
        for question in tqdm(asked, "diagnosing", leave=False, disable=hidden, unit="class")
    ]
    performance = _shuffled_performance(answered, accounts)
    implied = []
    if len(counts) == 2:
        accounts, implied = ([one] for one in _side_that_has_it_first(accounts[0]))
    accounts.sort(key=lambda one: -one.effects[one.parts[0]].share.value if one.parts else 0)

    unexplained = {k: text.too_few(titles[k], n) for k, n in enumerate(counts) if n < FEWEST}
    unanswered = [one.question.target for one in (*accounts, *implied) if not one.parts]
    if given is None and unanswered:
        subjects = [titles[target] for target in sorted(unanswered)]
        why = text.nothing_found(text.answers(subjects), kinds_tried(answered.series))
        unexplained |= dict.fromkeys(unanswered, why)

    def told(account: Account) -> Told:
        title = titles[account.question.target]
        sides = account.question.sides()

        def sentences(part: Part) -> str:
            said = text.reliance(
                title, part, sides, account.effects[part], account.together.get(part)
            )
            return said + text.shuffled(answered, performance[part])

        side_titles = f"series with the answer {title}", "series with another answer"
        findings = account.findings(performance, sentences)
        rows = account.rows(title, performance)
        return Told(account, findings, rows, side_titles)

    return diagnosis_of(
        answered,
        opening,
        [*map(told, accounts)],
        [*map(told, implied)],
        unexplained,
        "the part's share in the answer",
    )


def _side_that_has_it_first(account: Account) -> tuple[Account, Account]:
    """Of two answers, tell of the one whose series have more of the first part."""
    difference = account.parts[0].difference(account.question.sides()) if account.parts else None
    if difference and abs(difference.own) < abs(difference.other):
        return account.reversed(), account
    return account, account.reversed()


def _shuffled_performance(answered: Answered, accounts: Sequence[Account]) -> dict[Part, float]:
    """Return one number for each part, however many answers it was measured for."""
    losses: dict[Part, list[float]] = {}
    for account in accounts:
        for part, effect in account.effects.items():
            losses.setdefault(part, []).append(effect.loss)
    lowest = 0 if answered.model.kind.has_classes else -math.inf
    before = answered.performance()
    return {part: float(np.clip(before - np.mean(own), lowest, 1)) for part, own in losses.items()}
