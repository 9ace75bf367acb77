"""Ask a question, and gather what was measured into a `Diagnosis`."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import pandas as pd

from xts_torch.diagnosis import text
from xts_torch.diagnosis.answers import Answered
from xts_torch.diagnosis.measure import Effect, Question, Trial
from xts_torch.diagnosis.picture import Example, plot_diagnosis
from xts_torch.diagnosis.result import COLUMNS, Diagnosis, Finding
from xts_torch.diagnosis.search import PROPERTIES, findings
from xts_torch.parts.base import Part

_MOST_EXAMPLES = 6


@dataclass(frozen=True)
class Account:
    """What was measured for one answer.

    Attributes:
        parts: Those that were found, or that the user named.
        effects: Of each of them alone, and of the properties.
        together: For each later finding, the effect of it and the earlier ones.
        was_searched: False if the user named the parts.
    """

    question: Question
    parts: list[Part]
    effects: dict[Part, Effect]
    together: dict[Part, Effect]
    was_searched: bool
    failure: str = ""

    @classmethod
    def of(cls, question: Question, given: Sequence[Part] | None, n: int) -> "Account":
        """Measure parts with `n` receivers of each side. A search uses other series."""
        is_known = given is not None and all(part.is_complete for part in given)
        searched, measured = (question, question) if is_known else question.halves()
        check = Trial(measured, n)
        failure = ""
        if given is None:
            parts, failure = findings(searched, check, n // 3)
        else:
            parts = [part.completed(searched.sides()) for part in given]
        effects = {
            part: check.effect([part]) for part in (*parts, *(kind() for kind in PROPERTIES))
        }
        if given is not None:
            parts = [part for part in dict.fromkeys(parts) if not effects[part].failure]
            parts.sort(key=lambda part: -effects[part].share.value)
            return cls(question, parts, effects, {}, False)
        together = {part: check.effect(parts[: k + 1]) for k, part in enumerate(parts) if k}
        return cls(question, parts, effects, together, True, failure)

    def reversed(self) -> "Account":
        """Return the same for the other of two answers."""
        old = self.question
        question = replace(old, target=1 - old.target, members=old.others, others=old.members)
        effects, together = (
            {part: effect.reversed() for part, effect in table.items()}
            for table in (self.effects, self.together)
        )
        return replace(self, question=question, effects=effects, together=together)

    def findings(
        self, performance: Mapping[Part, float], sentences: Callable[[Part], str]
    ) -> list[Finding]:
        """Return a finding for each of the parts."""
        found = []
        before = 0.0
        has_classes = self.question.answered.model.kind.has_classes
        for part in self.parts:
            effect = self.effects[part]
            total = self.together.get(part, effect).share
            scores = (performance[part], math.nan) if has_classes else (math.nan, performance[part])
            numbers = (
                *effect.transfer.net,
                effect.removal.net.value,
                total.value - before,
                *scores,
            )
            found.append(Finding(self.question.target, part, *numbers, sentences(part)))
            before = total.value if self.was_searched else 0
        return found

    def rows(self, title: str, performance: Mapping[Part, float]) -> list[dict[str, object]]:
        """Return its rows of the table."""
        answered = self.question.answered
        columns = (*COLUMNS, "accuracy" if answered.model.kind.has_classes else "r2")
        rows = []
        for part in dict.fromkeys([*self.parts, *self.effects]):
            effect = self.effects[part]
            numbers = (*effect.share, effect.transfer.net.value, effect.removal.net.value)
            cells = (title.strip('"'), part.describe(answered.series.names), *numbers)
            rows.append(dict(zip(columns, (*cells, performance[part]), strict=True)))
        return rows


@dataclass(frozen=True)
class Told:
    """An account with its findings, its rows, and the titles of its two sides in the picture."""

    account: Account
    findings: list[Finding]
    rows: list[dict[str, object]]
    side_titles: tuple[str, str]


def diagnosis_of(
    answered: Answered,
    opening: list[str],
    told: Sequence[Told],
    implied: Sequence[Told],
    unexplained: dict[int, str],
    meaning: str,
) -> Diagnosis:
    """Put a diagnosis together.

    Args:
        implied: Accounts that the `told` ones imply, and that are neither printed nor drawn.
        meaning: What a share is, for the picture.
    """
    everything = [*told, *implied]
    names = answered.series.names
    found = [finding for one in everything for finding in one.findings[:1]]
    found += [finding for one in everything for finding in one.findings[1:]]
    paragraphs = [*opening, *(finding.text for one in told for finding in one.findings)]
    paragraphs += dict.fromkeys(unexplained.values())

    accounts = [one.account for one in told]
    effects = [(part, effect) for one in accounts for part, effect in one.effects.items()]
    failures = {part: effect.failure for part, effect in effects if effect.failure}
    matter = {part.kind for part, effect in effects if effect.share.low > 0 or effect.failure}
    idle = dict.fromkeys(part for part, _ in effects if part.kind not in matter)
    series = accounts[0].question.answered.series if accounts else answered.series
    notes = text.unmeasured(failures, names)
    notes += text.partly_searched(max((one.failure for one in accounts), default=""))
    notes += text.constant([part for part in idle if part.hardly_varies(series)], names)
    notes += text.further_inputs(answered) + ([text.INTERVALS] if found else [])

    value = answered.performance()
    scores = (value, math.nan) if answered.model.kind.has_classes else (math.nan, value)
    rows = [row for one in everything for row in one.rows]
    draw = partial(plot_diagnosis, *_drawn(told), meaning) if told else None
    return Diagnosis(found, *scores, unexplained, notes, paragraphs, rows, draw)


def _drawn(told: Sequence[Told]) -> tuple[pd.DataFrame, list[Example]]:
    """Return what the picture shows. It holds nothing of the model."""
    shares = pd.DataFrame(
        row | {"found": k < len(one.findings)} for one in told for k, row in enumerate(one.rows)
    )
    shown = sorted(
        ((rank, one, part) for one in told for rank, part in enumerate(one.account.parts)),
        key=lambda entry: entry[0],
    )
    examples = [
        Example.of(part, one.account.question.sides(), one.side_titles)
        for _, one, part in shown[:_MOST_EXAMPLES]
    ]
    return shares, examples
